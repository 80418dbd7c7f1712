"""Rewards computed by a pool of Ray actors."""

import itertools
import math
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any

import ray

from capcritic.common.deadline import Deadline, seconds_left
from capcritic.common.messages import RewardAnswer, RewardRequest
from capcritic.embedder.ray_calls import RESTARTING, answers_of
from capcritic.embedder.replicas import DEADLINE_SECONDS as EMBEDDING_DEADLINE_SECONDS
from capcritic.embedder.sentences import Embedder
from capcritic.reward_server.hinge.settings import HINGE
from capcritic.reward_server.reference_set import ReferenceSet
from capcritic.reward_server.scorer import find_set, score

# Below this, one more round trip costs more than the scoring that it shares.
_MIN_IMAGES_PER_CALL = 32
_SETS_PER_ACTOR = 8


class RewardActor:
    """Holds only views of reference sets in the node's object store, so a restarted one needs no setting up."""

    def __init__(self) -> None:
        self._unpack: Callable[[Any], Any] = lru_cache(_SETS_PER_ACTOR)(ray.get)

    def score(
        self, request: RewardRequest, stored_set: list[Any], embedder: Embedder | None, seconds: float
    ) -> RewardAnswer:
        # The set's handle comes inside a list, or Ray would unpack the set again for every call.
        with Deadline(seconds).applied():
            return score(request, self._unpack(stored_set[0]), embedder)


class RayRewards:
    """Shares each request among the actors. A dead actor is restarted and its call repeated, within the deadline."""

    def __init__(
        self,
        sets: Iterable[ReferenceSet],
        actors: int,
        deadline_seconds: float = 120,
        embedder: Embedder | None = None,
        calls_at_once: int = 1,
    ) -> None:
        """An actor that takes several calls at once can answer others while one waits for the embedder."""
        self.embedder = embedder
        self._scorers = {references.name: self.scorer_for(references) for references in sets}
        actor_class = ray.remote(RewardActor).options(num_cpus=1, max_concurrency=calls_at_once, **RESTARTING)
        self._actors: list[Any] = [actor_class.remote() for _ in range(actors)]
        self._turns = itertools.cycle(self._actors)
        self._deadline_seconds = deadline_seconds
        self._waiters = ThreadPoolExecutor(max_workers=2 * actors, thread_name_prefix="rewards")

    def scorer_for(self, references: ReferenceSet) -> Callable[[RewardRequest], RewardAnswer]:
        """The set stays in the object store for as long as the result is kept."""
        return partial(self._score, [ray.put(references)])

    def add(self, references: ReferenceSet) -> None:
        self._scorers[references.name] = self.scorer_for(references)

    def submit(self, request: RewardRequest) -> Future[RewardAnswer]:
        return self._waiters.submit(lambda: find_set(self._scorers, request)(request))

    def check(self) -> None:
        """Raises unless every actor answers."""
        answers_of((actor.__ray_ready__.remote() for actor in self._actors), "reward actor", self._deadline_seconds)

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        self._waiters.shutdown(cancel_futures=True)

    def _score(self, stored_set: list[Any], request: RewardRequest) -> RewardAnswer:
        size = max(math.ceil(len(request.items) / len(self._actors)), _MIN_IMAGES_PER_CALL)
        shares = [request.items[start : start + size] for start in range(0, len(request.items), size)] or [[]]
        embedder = self.embedder if HINGE in request.rewards else None
        calls = (
            next(self._turns).score.remote(
                request.model_copy(update={"items": items}), stored_set, embedder, seconds_left()
            )
            for items in shares
        )
        deadline = self._deadline_seconds + (EMBEDDING_DEADLINE_SECONDS if embedder else 0)
        answers: list[RewardAnswer] = answers_of(calls, "reward actor", deadline)
        return answers[0].model_copy(update={"items": [item for answer in answers for item in answer.items]})
