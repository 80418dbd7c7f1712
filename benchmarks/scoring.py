"""Helpers for the benchmarks of the hinge reward: they load a data set, and compute rewards as training does."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capcritic.common.dataset import Split
from capcritic.common.files import default_cache
from capcritic.common.messages import ScoreItem, ScoreRequest
from capcritic.embedder.serving.models import Models, ServerPlan, Vectors
from capcritic.embedder.serving.server import NO_MODELS, ModelServer
from capcritic.reward_server.rewards.base import Reward
from capcritic.reward_server.rewards.registry import BUILT_IN
from capcritic.reward_server.rewards.settings import with_settings
from capcritic.reward_server.scoring.answers import score
from capcritic.reward_server.scoring.prepared_set import PreparedSet, prepare_set
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.services.recipes import Recipe, build_recipe, read_recipe
from capcritic.services.train.data import DataPaths, TrainingData, load_data, read_all

RECIPE = "sc-rank-cpu"
_PAIRS_PER_REQUEST = 256

Pairs = Sequence[tuple[str, str]]
"""Pairs of an image's id and a caption."""
PairScorer = Callable[[Pairs], NDArray[np.float64]]
"""A function that returns the reward of each pair."""


def load_recipe_and_data(path: Path) -> tuple[Recipe, TrainingData]:
    """Returns the benchmarks' recipe, and the data set at `path` as that recipe would load it."""
    recipe = build_recipe(read_recipe(RECIPE), RECIPE)
    return recipe, load_training_data(path, recipe)


def load_training_data(path: Path, recipe: Recipe) -> TrainingData:
    """Loads the data set at `path`, with the splits that training on `recipe` would use."""
    paths = DataPaths(path)
    examples = read_all(path, paths, default_cache())
    return load_data(examples, path, paths, recipe)


def make_hinge_reward(settings: Mapping[str, Any]) -> Reward:
    """Returns the hinge reward with these settings."""
    return with_settings(BUILT_IN["hinge"], settings, "hinge")


def make_model_server(reward: Reward) -> ModelServer:
    """Returns a model server, in this process, for the reward's frozen models."""
    return ModelServer(ServerPlan([reward], cache_mib=2048))


def reward_scorer(name: str, references: PreparedSet, models: Models = NO_MODELS) -> PairScorer:
    """Returns a function that scores pairs with the named reward, through the same requests as training."""

    def score_pairs(pairs: Pairs) -> NDArray[np.float64]:
        items = [ScoreItem(image_id=image_id, captions=[caption]) for image_id, caption in pairs]
        rewards: list[float] = []
        for start in range(0, len(items), _PAIRS_PER_REQUEST):
            request = ScoreRequest(items=items[start : start + _PAIRS_PER_REQUEST], rewards={name: 1})
            answer = score(request, references, models)
            rewards.extend(item.rewards[0] for item in answer.items)
        return np.array(rewards)

    return score_pairs


def hinge_scorer(
    hinge: Reward, models: Models, data: TrainingData, split: Split, images: Mapping[Split, Vectors]
) -> PairScorer:
    """Returns a scorer for `split`, with the hinge reward fitted on the training split.

    `images` has each split's image vectors. It may be empty for the reward's text variant.
    """
    training_set = CaptionSet.from_references(data.references("train"), image_vectors=images.get("train"))
    scored_set = CaptionSet.from_references(data.references(split), image_vectors=images.get(split))

    rewards = {"hinge": hinge}
    fitted = prepare_set(training_set, rewards, models)
    prepared = prepare_set(scored_set, rewards, models, ranked_as=fitted.rewards)
    return reward_scorer("hinge", prepared, models)
