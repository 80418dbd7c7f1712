"""Preparing a run's hinge reward: checked before any long work, and fitted once the image features are final."""

from collections.abc import Mapping

from capcritic.common.console import say
from capcritic.common.dataset import Split
from capcritic.embedder.sentences import Embedder, ServerPlan
from capcritic.embedder.server import load_sentence_encoder
from capcritic.learner.captioner import Captioner
from capcritic.learner.feature_statistics import image_vectors
from capcritic.learner.features import ImageSet
from capcritic.reward_server.hinge.ranking import Draw, Ranker, Ranking
from capcritic.reward_server.hinge.settings import HINGE, HingeSettings
from capcritic.reward_server.reference_set import ReferenceSet
from capcritic.services.recipes import Recipe
from capcritic.services.training_data import TrainingData

RANKED_SPLITS: tuple[Split, ...] = ("train", "val")
_BYTES_FOR_VECTORS = 128 * 2**20


def plan_embedding(recipe: Recipe, device: str, replicas: int, cache_mib: int) -> ServerPlan | None:
    """Load the encoder here, once, so that it is downloaded as the user, and a wrong one fails at the start."""
    if HINGE not in recipe.rl.rewards and recipe.hinge != HingeSettings():
        say("rl.rewards has no hinge, so the recipe's hinge settings do not apply.")
    if HINGE not in recipe.rl.rewards or not recipe.rl.steps:
        return None
    return ServerPlan(recipe.hinge, load_sentence_encoder(recipe.hinge).fingerprint(), device, replicas, cache_mib)


def require_rankable(recipe: Recipe, data: TrainingData) -> None:
    training, tokenizer = data.references("train"), recipe.model.tokenizer
    draw = Draw.of(training, tokenizer, recipe.hinge)
    for split in RANKED_SPLITS:
        draw.require_unpaired(training, data.references(split), tokenizer)


def ranking_bytes(recipe: Recipe, captioner: Captioner, sets: Mapping[Split, ReferenceSet]) -> int:
    """About what the sets take again once they hold their rankings, with room for vectors on their way."""
    image_bytes = 4 * sum(captioner.inputs.values()) * recipe.hinge.uses_images
    each_set = (sets[split].nbytes + len(sets[split].image_numbers) * image_bytes for split in RANKED_SPLITS)
    return sum(each_set) + _BYTES_FOR_VECTORS


def fit_rankings(
    recipe: Recipe,
    data: TrainingData,
    captioner: Captioner,
    images: Mapping[Split, ImageSet],
    embedder: Embedder,
    fingerprint: str,
) -> dict[Split, Ranking]:
    settings, tokenizer = recipe.hinge, recipe.model.tokenizer
    vectors = {split: image_vectors(captioner, images[split]) for split in RANKED_SPLITS if settings.uses_images}
    ranker = Ranker.fit(data.references("train"), vectors.get("train"), tokenizer, settings, embedder, fingerprint)
    return {
        split: Ranking.build(ranker, data.references(split), vectors.get(split), tokenizer) for split in RANKED_SPLITS
    }
