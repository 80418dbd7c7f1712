"""What the benchmarks of the hinge reward share: data in its splits, and rewards as training computes them."""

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

# An image's id, and a caption.
Pairs = Sequence[tuple[str, str]]
Scorer = Callable[[Pairs], NDArray[np.float64]]


def load(path: Path) -> tuple[Recipe, TrainingData]:
    recipe = build_recipe(read_recipe(RECIPE), RECIPE)
    return recipe, data_at(path, recipe)


def data_at(path: Path, recipe: Recipe) -> TrainingData:
    return load_data(read_all(path, DataPaths(path), default_cache()), path, DataPaths(path), recipe)


def hinge_with(settings: Mapping[str, Any]) -> Reward:
    return with_settings(BUILT_IN["hinge"], settings, "hinge")


def server_for(reward: Reward) -> ModelServer:
    return ModelServer(ServerPlan([reward], cache_mib=2048))


def reward_scorer(name: str, references: PreparedSet, models: Models = NO_MODELS) -> Scorer:
    def rewards(pairs: Pairs) -> NDArray[np.float64]:
        items = [ScoreItem(image_id=image_id, captions=[caption]) for image_id, caption in pairs]
        parts = (items[start : start + _PAIRS_PER_REQUEST] for start in range(0, len(items), _PAIRS_PER_REQUEST))
        requests = (ScoreRequest(items=part, rewards={name: 1}) for part in parts)
        return np.array([item.rewards[0] for each in requests for item in score(each, references, models).items])

    return rewards


def hinge_scorer(
    hinge: Reward, models: Models, data: TrainingData, split: Split, images: Mapping[Split, Vectors]
) -> Scorer:
    """Fitted on the training split. `images` may be empty for the text variant."""
    splits: tuple[Split, Split] = ("train", split)
    train, own = (CaptionSet.of(data.references(each), image_vectors=images.get(each)) for each in splits)
    rewards = {"hinge": hinge}
    fitted = prepare_set(train, rewards, models)
    return reward_scorer("hinge", prepare_set(own, rewards, models, ranked_as=fitted.rewards), models)
