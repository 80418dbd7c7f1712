"""Rewards computed in the caller's own process."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import TypeVar

from capcritic.common.errors import RequestError, RewardError
from capcritic.common.messages import ScoreAnswer, ScoreRequest
from capcritic.embedder.serving.models import Models
from capcritic.reward_server.scoring.answers import score
from capcritic.reward_server.scoring.prepared_set import PreparedSet

Held = TypeVar("Held")


class InlineRewards:
    is_in_this_process = True

    def __init__(self, models: Models) -> None:
        self.models = models
        self._sets: dict[str, PreparedSet] = {}

    def scorer_for(self, prepared: PreparedSet) -> Callable[[ScoreRequest], ScoreAnswer]:
        return lambda request: score(request, prepared, self.models)

    def check(self) -> None:
        """There is nothing that could have died."""

    def add(self, prepared: PreparedSet) -> str:
        self._sets[prepared.name] = prepared
        return prepared.name

    def submit(self, request: ScoreRequest) -> Future[ScoreAnswer]:
        future: Future[ScoreAnswer] = Future()
        try:
            future.set_result(score(request, find_set(self._sets, request), self.models))
        except RewardError as error:
            future.set_exception(error)
        return future


def find_set(sets: Mapping[str, Held], request: ScoreRequest) -> Held:
    if request.reference_set is None or request.reference_set not in sets:
        raise RequestError(f"There is no reference set {request.reference_set}.")
    return sets[request.reference_set]
