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

from capcritic.common.actors.dispatcher import Dispatcher
from capcritic.common.actors.keeper import Keeper
from capcritic.common.actors.placement import Placement
from capcritic.common.actors.roster import PoolAddress
from capcritic.common.deadline import Deadline, seconds_left
from capcritic.common.messages import ScoreAnswer, ScoreRequest
from capcritic.embedder.serving.models import Models
from capcritic.embedder.serving.replicas import DEADLINE_SECONDS as MODEL_DEADLINE_SECONDS
from capcritic.reward_server.backends.inline import find_set
from capcritic.reward_server.rewards.registry import canonical
from capcritic.reward_server.scoring.answers import SCORER_VERSION, score
from capcritic.reward_server.scoring.prepared_set import PreparedSet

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
    with_models: frozenset[str]
    """Those of its rewards that wait for the model server."""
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

    def score(self, request: ScoreRequest, stored: StoredSet, models: Models, seconds: float) -> ScoreAnswer:
        with Deadline(seconds).applied():
            answer = score(request, self._unpack(stored.reference), models, self._observe)
        if request.items:
            self._captions.inc(sum(len(item.captions) for item in request.items))
        return answer

    def _observe(self, reward: str, seconds: float) -> None:
        self._seconds.observe(seconds, {"reward": reward})


class ScorerPool:
    """Keeps the actors running, until it is closed."""

    def __init__(self, placement: Placement, calls_at_once: int = 1) -> None:
        """An actor that takes several calls at once can answer others while one waits for the model server."""
        self.address = PoolAddress("reward scorer", SCORER_VERSION, calls_at_once, DEADLINE_SECONDS)
        self._keeper = Keeper(self.address, RewardActor, placement, lambda slot: ())

    def close(self) -> None:
        self._keeper.close()


class RayRewards:
    """One process's use of a pool. It shares each request among the actors."""

    is_in_this_process = False

    def __init__(self, pool: PoolAddress, models: Models, deadline_seconds: float = DEADLINE_SECONDS) -> None:
        self.models, self.dispatcher, self._deadline_seconds = models, Dispatcher(pool), deadline_seconds
        self._sets: dict[str, StoredSet] = {}
        self._waiters = ThreadPoolExecutor(_REQUESTS_AT_ONCE, "rewards")
        self._room = BoundedSemaphore(_MOST_SUBMITTED)

    def scorer_for(self, prepared: PreparedSet) -> Callable[[ScoreRequest], ScoreAnswer]:
        return partial(self._score, self.store(prepared))

    def store(self, prepared: PreparedSet) -> StoredSet:
        with_models = frozenset(name for name, (reward, _) in prepared.rewards.items() if reward.models)
        return StoredSet(prepared.name, with_models, ray.put(prepared.packed()))

    def add(self, stored: StoredSet) -> str:
        self._sets[stored.name] = stored
        return stored.name

    def submit(self, request: ScoreRequest) -> Future[ScoreAnswer]:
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

    def _score(self, stored: StoredSet, request: ScoreRequest) -> ScoreAnswer:
        actors = len(self.dispatcher.roster.ready()) or 1
        size = max(math.ceil(len(request.items) / actors), _MIN_IMAGES_PER_CALL)
        shares = [request.items[start : start + size] for start in range(0, len(request.items), size)] or [[]]
        calls = [(request.model_copy(update={"items": items}), stored, self.models, seconds_left()) for items in shares]
        waits_for_models = not stored.with_models.isdisjoint(map(canonical, request.rewards))
        seconds = self._deadline_seconds + (MODEL_DEADLINE_SECONDS if waits_for_models else 0)
        answers: list[ScoreAnswer] = self.dispatcher.map("score", calls, seconds)
        return answers[0].model_copy(update={"items": [item for answer in answers for item in answer.items]})
