"""Rewards computed by a pool of Ray actors."""

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from threading import BoundedSemaphore
from typing import Any

import ray
from ray.util.metrics import Counter, Histogram

from capcritic.common.deadline import Deadline, seconds_left
from capcritic.common.messages import RewardAnswer, RewardRequest
from capcritic.embedder.actors.dispatcher import Dispatcher
from capcritic.embedder.actors.keeper import Keeper
from capcritic.embedder.actors.placement import Placement
from capcritic.embedder.actors.pooled import PoolAddress
from capcritic.embedder.replicas import DEADLINE_SECONDS as EMBEDDING_DEADLINE_SECONDS
from capcritic.embedder.sentences import Embedder
from capcritic.reward_server.hinge.settings import HINGE
from capcritic.reward_server.reference_set import ReferenceSet
from capcritic.reward_server.scorer import SCORER_VERSION, find_set, score

DEADLINE_SECONDS = 120
# Below this, one more round trip costs more than the scoring that it shares.
_MIN_IMAGES_PER_CALL = 32
_SETS_PER_ACTOR = 8
_REQUESTS_AT_ONCE, _MOST_SUBMITTED = 4, 16
_BUCKETS = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120]


@dataclass(frozen=True)
class StoredSet:
    """A reference set stays in Ray's object store for as long as this is kept. Each node holds one copy."""

    name: str
    reference: Any
    """Passed inside this, since Ray would unpack a bare one again for every call."""


class RewardActor:
    """Holds only views of reference sets in the node's object store, so a new one needs no setting up."""

    def __init__(self) -> None:
        self._unpack: Callable[[Any], Any] = lru_cache(_SETS_PER_ACTOR)(ray.get)
        self._captions = Counter("capcritic_captions_scored", "Captions scored, baseline captions apart.")
        self._seconds = Histogram("capcritic_reward_seconds", "One reward's time in one call.", _BUCKETS, ("reward",))

    def version(self) -> int:
        return SCORER_VERSION

    def score(
        self, request: RewardRequest, stored: StoredSet, embedder: Embedder | None, seconds: float
    ) -> RewardAnswer:
        with Deadline(seconds).applied():
            answer = score(request, self._unpack(stored.reference), embedder, self._observe)
        if request.items:
            self._captions.inc(sum(len(item.captions) for item in request.items))
        return answer

    def _observe(self, reward: str, seconds: float) -> None:
        self._seconds.observe(seconds, {"reward": reward})


class ScorerPool:
    """Keeps the actors running, until it is closed."""

    def __init__(self, placement: Placement, calls_at_once: int = 1) -> None:
        """An actor that takes several calls at once can answer others while one waits for the embedder."""
        self.address = PoolAddress("reward scorer", SCORER_VERSION, calls_at_once, DEADLINE_SECONDS)
        self._keeper = Keeper(self.address, RewardActor, placement, lambda slot: ())

    def close(self) -> None:
        self._keeper.close()


class RayRewards:
    """One process's use of a pool. It shares each request among the actors."""

    def __init__(
        self, pool: PoolAddress, embedder: Embedder | None = None, deadline_seconds: float = DEADLINE_SECONDS
    ) -> None:
        self.embedder, self.dispatcher, self._deadline_seconds = embedder, Dispatcher(pool), deadline_seconds
        self._sets: dict[str, StoredSet] = {}
        self._waiters = ThreadPoolExecutor(_REQUESTS_AT_ONCE, "rewards")
        self._room = BoundedSemaphore(_MOST_SUBMITTED)

    def scorer_for(self, references: ReferenceSet) -> Callable[[RewardRequest], RewardAnswer]:
        return partial(self._score, self.store(references))

    def store(self, references: ReferenceSet) -> StoredSet:
        return StoredSet(references.name, ray.put(references))

    def add(self, stored: StoredSet) -> str:
        self._sets[stored.name] = stored
        return stored.name

    def submit(self, request: RewardRequest) -> Future[RewardAnswer]:
        """Waits while too many earlier requests are unanswered."""
        self._room.acquire()
        answer = self._waiters.submit(lambda: self._score(find_set(self._sets, request), request))
        answer.add_done_callback(lambda _: self._room.release())
        return answer

    def check(self) -> None:
        self.dispatcher.check(self._deadline_seconds)

    def close(self) -> None:
        self.dispatcher.close()
        self._waiters.shutdown(cancel_futures=True)

    def _score(self, stored: StoredSet, request: RewardRequest) -> RewardAnswer:
        actors = len(self.dispatcher.roster.ready()) or 1
        size = max(math.ceil(len(request.items) / actors), _MIN_IMAGES_PER_CALL)
        shares = [request.items[start : start + size] for start in range(0, len(request.items), size)] or [[]]
        embedder = self.embedder if HINGE in request.rewards else None
        calls = [(request.model_copy(update={"items": items}), stored, embedder, seconds_left()) for items in shares]
        seconds = self._deadline_seconds + (EMBEDDING_DEADLINE_SECONDS if embedder else 0)
        answers: list[RewardAnswer] = self.dispatcher.map("score", calls, seconds)
        return answers[0].model_copy(update={"items": [item for answer in answers for item in answer.items]})
