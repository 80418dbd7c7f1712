"""What the benchmarks of the hinge reward share: data in its splits, and rewards as training computes them."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from capcritic.common.dataset import Split
from capcritic.common.messages import RequestItem, RewardRequest
from capcritic.common.tokenizer import TRAINING_TOKENIZER
from capcritic.embedder.sentences import Embedder, SentenceSettings
from capcritic.embedder.server import EmbeddingServer, load_sentence_encoder
from capcritic.reward_server.hinge.ranking import Ranker, Ranking
from capcritic.reward_server.hinge.settings import HINGE, HingeSettings
from capcritic.reward_server.hinge.space import ImageVectors
from capcritic.reward_server.reference_set import ReferenceSet
from capcritic.reward_server.scorer import score
from capcritic.services.cli import default_cache
from capcritic.services.recipes import Recipe, build_recipe, read_recipe
from capcritic.services.training_data import DataPaths, TrainingData, load_data, read_all

RECIPE = "sc-rank-cpu"
_PAIRS_PER_REQUEST = 256

# An image's id, and a caption.
Pairs = Sequence[tuple[str, str]]
Scorer = Callable[[Pairs], NDArray[np.float64]]


def load(path: Path) -> tuple[Recipe, TrainingData]:
    recipe = build_recipe(read_recipe(RECIPE), RECIPE)
    return recipe, data_at(path, recipe)


def data_at(path: Path, recipe: Recipe) -> TrainingData:
    return load_data(read_all(path, DataPaths(path), default_cache()), path, DataPaths(path), recipe)


def server_for(settings: SentenceSettings) -> EmbeddingServer:
    return EmbeddingServer(load_sentence_encoder(settings), cache_bytes=2**31)


def reward_scorer(name: str, references: ReferenceSet, embedder: Embedder | None = None) -> Scorer:
    def rewards(pairs: Pairs) -> NDArray[np.float64]:
        items = [RequestItem(image_id=image_id, captions=[caption]) for image_id, caption in pairs]
        parts = (items[start : start + _PAIRS_PER_REQUEST] for start in range(0, len(items), _PAIRS_PER_REQUEST))
        requests = (RewardRequest(items=part, reference_set=references.name, rewards={name: 1}) for part in parts)
        return np.array([item.rewards[0] for each in requests for item in score(each, references, embedder).items])

    return rewards


def hinge_scorer(
    settings: HingeSettings, embedder: Embedder, data: TrainingData, split: Split, images: Mapping[Split, ImageVectors]
) -> Scorer:
    """Fitted on the training split. `images` may be empty for the text variant."""
    images, references = images if settings.uses_images else {}, data.references(split)
    ranker = Ranker.fit(data.references("train"), images.get("train"), TRAINING_TOKENIZER, settings, embedder)
    ranking = Ranking.build(ranker, references, images.get(split), TRAINING_TOKENIZER)
    return reward_scorer(HINGE, ReferenceSet.build(references).with_ranking(ranking), embedder)
