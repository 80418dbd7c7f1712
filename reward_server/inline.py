"""Rewards computed in the learner's own process."""

from collections.abc import Iterable
from concurrent.futures import Future

from capcritic.common.errors import RewardError
from capcritic.common.messages import RewardAnswer, RewardRequest
from capcritic.reward_server.reference_set import ReferenceSet
from capcritic.reward_server.scorer import find_set, score


class InlineRewards:
    def __init__(self, sets: Iterable[ReferenceSet]) -> None:
        self._sets = {references.name: references for references in sets}

    def submit(self, request: RewardRequest) -> Future[RewardAnswer]:
        future: Future[RewardAnswer] = Future()
        try:
            future.set_result(score(request, find_set(self._sets, request)))
        except RewardError as error:
            future.set_exception(error)
        return future
