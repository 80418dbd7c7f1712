"""Rewards computed in the learner's own process."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future

from capcritic.common.errors import RewardError
from capcritic.common.messages import RewardAnswer, RewardRequest
from capcritic.embedder.sentences import Embedder
from capcritic.reward_server.reference_set import ReferenceSet
from capcritic.reward_server.scorer import find_set, score


class InlineRewards:
    def __init__(self, sets: Iterable[ReferenceSet], embedder: Embedder | None = None) -> None:
        self._sets = {references.name: references for references in sets}
        self.embedder = embedder

    def scorer_for(self, references: ReferenceSet) -> Callable[[RewardRequest], RewardAnswer]:
        return lambda request: score(request, references, self.embedder)

    def check(self) -> None:
        """There is nothing that could have died."""

    def add(self, references: ReferenceSet) -> str:
        self._sets[references.name] = references
        return references.name

    def submit(self, request: RewardRequest) -> Future[RewardAnswer]:
        future: Future[RewardAnswer] = Future()
        try:
            future.set_result(score(request, find_set(self._sets, request), self.embedder))
        except RewardError as error:
            future.set_exception(error)
        return future
