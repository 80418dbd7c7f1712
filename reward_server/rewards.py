"""The rewards by name. A new one is a class with a `score` method and a line in `REWARDS`."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from capcritic.common.errors import RewardError, suggest
from capcritic.reward_server.cider import cider_d
from capcritic.reward_server.reference_set import ReferenceSet


@dataclass(frozen=True)
class Candidates:
    """A request's captions in one flat list, each with the number of its image in the reference set."""

    captions: list[str]
    images: NDArray[np.int64]
    ended: NDArray[np.bool_]
    end_token: bool


class Reward(Protocol):
    def score(self, candidates: Candidates, references: ReferenceSet) -> NDArray[np.float64]:
        """One number per caption, which does not depend on the other captions."""


class CiderReward:
    def score(self, candidates: Candidates, references: ReferenceSet) -> NDArray[np.float64]:
        return cider_d(references.cider, candidates.images, candidates.captions, candidates.ended, candidates.end_token)


REWARDS: dict[str, Reward] = {"cider": CiderReward()}


def find_reward(name: str) -> Reward:
    if name not in REWARDS:
        raise RewardError(f"There is no reward '{name}'. {suggest(name, REWARDS)}")
    return REWARDS[name]
