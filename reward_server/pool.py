"""Rewards computed by a pool of Ray actors."""

import itertools
import math
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import ray

from capcritic.common.messages import RewardAnswer, RewardRequest
from capcritic.embedder.ray_calls import RESTARTING, answers_of
from capcritic.embedder.replicas import DEADLINE_SECONDS as EMBEDDING_DEADLINE_SECONDS
from capcritic.embedder.sentences import Embedder
from capcritic.reward_server.hinge.settings import HINGE
from capcritic.reward_server.reference_set import ReferenceSet
from capcritic.reward_server.scorer import find_set, score

# Below this, one more round trip costs more than the scoring that it shares.
_MIN_IMAGES_PER_CALL = 32


class RewardActor:
    """Holds only views of reference sets in the node's object store, so a restarted one needs no setting up."""

    def __init__(self) -> None:
        self._sets: dict[str, ReferenceSet] = {}

    def score(self, request: RewardRequest, stored_set: list[Any], embedder: Embedder | None) -> RewardAnswer:
        # The set's handle comes inside a list, or Ray would unpack the set again for every call.
        if request.reference_set not in self._sets:
            self._sets[request.reference_set] = ray.get(stored_set[0])
        return score(request, self._sets[request.reference_set], embedder)


class RayRewards:
    """Shares each request among the actors. A dead actor is restarted and its call repeated, within the deadline."""

    def __init__(
        self, sets: Iterable[ReferenceSet], actors: int, deadline_seconds: float = 120, embedder: Embedder | None = None
    ) -> None:
        self.embedder = embedder
        self._sets = {references.name: ray.put(references) for references in sets}
        actor_class = ray.remote(RewardActor).options(num_cpus=1, **RESTARTING)
        self._actors: list[Any] = [actor_class.remote() for _ in range(actors)]
        self._turns = itertools.cycle(self._actors)
        self._deadline_seconds = deadline_seconds
        self._waiters = ThreadPoolExecutor(max_workers=2 * actors, thread_name_prefix="rewards")

    def add(self, references: ReferenceSet) -> None:
        self._sets[references.name] = ray.put(references)

    def submit(self, request: RewardRequest) -> Future[RewardAnswer]:
        return self._waiters.submit(self._score, request)

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        self._waiters.shutdown(cancel_futures=True)

    def _score(self, request: RewardRequest) -> RewardAnswer:
        stored_set = [find_set(self._sets, request)]
        size = max(math.ceil(len(request.items) / len(self._actors)), _MIN_IMAGES_PER_CALL)
        shares = [request.items[start : start + size] for start in range(0, len(request.items), size)] or [[]]
        embedder = self.embedder if HINGE in request.rewards else None
        calls = [
            next(self._turns).score.remote(request.model_copy(update={"items": items}), stored_set, embedder)
            for items in shares
        ]
        deadline = self._deadline_seconds + (EMBEDDING_DEADLINE_SECONDS if embedder else 0)
        answers: list[RewardAnswer] = answers_of(calls, "reward actor", deadline)
        return answers[0].model_copy(update={"items": [item for answer in answers for item in answer.items]})
