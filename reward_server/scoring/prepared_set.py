"""A set of images together with the rewards that have been prepared for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from capcritic.common.errors import SettingError
from capcritic.embedder.serving.models import Models
from capcritic.reward_server.rewards import calls
from capcritic.reward_server.rewards.base import Reward
from capcritic.reward_server.rewards.settings import with_settings
from capcritic.reward_server.rewards.traits import shares_state
from capcritic.reward_server.sets.caption_set import CaptionSet


class PreparedReward(NamedTuple):
    """A reward, and the state that its `prepare` returned."""

    # The reward comes first, because unpickling it loads a user's module, whose classes the state may use.
    reward: Reward
    state: Any


@dataclass(frozen=True, eq=False, repr=False)
class PreparedSet:
    """All that it takes to score captions of a set's images, apart from the model server."""

    rewards: Mapping[str, PreparedReward]
    """The prepared rewards, by canonical name."""
    data: CaptionSet

    @property
    def name(self) -> str:
        return self.data.name

    @property
    def nbytes(self) -> int:
        """The size of the arrays that were built for the rewards."""
        return _array_bytes([*self.data.cached_results, *self.rewards.values()], counted=set())

    def with_rewards(self, rewards: Mapping[str, PreparedReward]) -> "PreparedSet":
        """Returns a copy of the set that also has these prepared rewards."""
        return PreparedSet({**self.rewards, **rewards}, self.data)

    def packed(self) -> "PreparedSet":
        """Returns a copy of the set with its data in flat arrays, which Ray's actors share without a copy."""
        return PreparedSet(self.rewards, self.data.packed())


def prepare_set(
    data: CaptionSet,
    rewards: Mapping[str, Reward],
    models: Models,
    ranked_as: Mapping[str, PreparedReward] | None = None,
) -> PreparedSet:
    """Prepares each reward for the set, with any settings that the set chooses for it.

    `ranked_as` has the rewards of the set that `data.ranked_as` names. A reward with the trait `shares_state` is taken
    from `ranked_as`, and is not prepared again.
    """
    prepared = {}
    for name, server_reward in rewards.items():
        reward = with_settings(server_reward, data.settings.get(name, {}), name)
        if "image_vectors" in reward.needs and data.image_vectors is None:
            raise SettingError(f"With these settings, {name} needs a set that was created with image_vectors.")
        if ranked_as is not None and shares_state(reward):
            prepared[name] = ranked_as[name]
        else:
            prepared[name] = PreparedReward(reward, calls.prepare(reward, data, models))
    data.forget_tokenized()
    return PreparedSet(prepared, data)


def _array_bytes(value: Any, counted: set[int]) -> int:
    """Returns the size of the arrays inside `value`, leaving out the objects whose ids are in `counted`."""
    if id(value) in counted or isinstance(value, type):
        return 0
    counted.add(id(value))
    if isinstance(value, np.ndarray):
        return value.nbytes
    members = value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()
    return sum(_array_bytes(member, counted) for member in members)
