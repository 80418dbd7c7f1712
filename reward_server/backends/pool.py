"""The back end that computes rewards in a pool of Ray actors.

One process owns the pool through `ScorerPool`. Any number of processes send it requests, each through a `RayRewards`.
"""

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
from capcritic.common.actors.placement import Placement
from capcritic.common.actors.pool_address import PoolAddress
from capcritic.common.actors.pool_supervisor import PoolSupervisor
from capcritic.common.deadline import Deadline, seconds_left
from capcritic.common.messages import ScoreAnswer, ScoreItem, ScoreRequest
from capcritic.embedder.serving.models import Models
from capcritic.embedder.serving.replicas import DEADLINE_SECONDS as MODEL_DEADLINE_SECONDS
from capcritic.reward_server.backends.shared import find_requested_set, merge_answers
from capcritic.reward_server.rewards.base import remote_models
from capcritic.reward_server.rewards.registry import canonical_name
from capcritic.reward_server.scoring.answers import SCORER_VERSION, score
from capcritic.reward_server.scoring.item_inputs import find_photos
from capcritic.reward_server.scoring.prepared_set import PreparedSet
from capcritic.reward_server.sets.caption_set import CaptionSet

DEADLINE_SECONDS = 120
# With fewer images in a call, the round trip to one more actor takes longer than the scoring that it saves.
_MIN_IMAGES_PER_CALL = 32
_MAX_CACHED_SETS_PER_ACTOR = 8
_MAX_CONCURRENT_REQUESTS = 4
# This counts the requests that are being scored and those that are queued behind them.
_MAX_PENDING_REQUESTS = 16
_LATENCY_BUCKET_SECONDS = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120]


@dataclass(frozen=True)
class StoredSet:
    """A handle to a prepared reference set in Ray's object store.

    The set stays in the store for as long as this handle is kept. Each node holds one copy of it.
    """

    name: str
    with_models: frozenset[str]
    """The names of the set's rewards that call the model server."""
    with_remote_models: frozenset[str]
    """The names of the set's rewards that call a remote judge."""
    with_photos: frozenset[str]
    """The names of the set's rewards that look at the photos."""
    reference: Any
    """The set's `ObjectRef`.

    If the `ObjectRef` were passed to an actor as an argument of its own, Ray would deserialize the set for every call.
    """
    photo_files: Any
    """The `ObjectRef` of a set with only the ids and the photos' paths, or None if no photo needs to be sent."""


class RewardActor:
    """A Ray actor that scores requests.

    Its only state is a cache of views into the node's object store, so a replacement actor needs no setting up.
    """

    def __init__(self) -> None:
        self._load_set: Callable[[Any], Any] = lru_cache(_MAX_CACHED_SETS_PER_ACTOR)(ray.get)
        self._captions_scored = Counter("capcritic_captions_scored", "Captions scored, baseline captions apart.")
        self._reward_seconds = Histogram(
            "capcritic_reward_seconds",
            description="One reward's time in one call.",
            boundaries=_LATENCY_BUCKET_SECONDS,
            tag_keys=("reward",),
        )

    def version(self) -> int:
        """Returns the actor's scorer version, so that a caller with another version can refuse to use it."""
        return SCORER_VERSION

    def score(self, request: ScoreRequest, stored: StoredSet, models: Models, seconds: float) -> ScoreAnswer:
        """Scores a request against a stored set. `seconds` is the time that is left until the caller's deadline."""
        with Deadline(seconds).applied():
            prepared = self._load_set(stored.reference)
            answer = score(request, prepared, models, timer=self._record_reward_time)
        if request.items:
            self._captions_scored.inc(sum(len(item.captions) for item in request.items))
        return answer

    def _record_reward_time(self, reward: str, seconds: float) -> None:
        self._reward_seconds.observe(seconds, {"reward": reward})


class ScorerPool:
    """Starts the reward actors, and replaces any that fail, until it is closed.

    `calls_at_once` is the number of calls that each actor runs concurrently. If it is above 1, an actor can answer
    other calls while one call waits for the model server.
    """

    def __init__(self, placement: Placement, calls_at_once: int = 1) -> None:
        self.address = PoolAddress("reward scorer", SCORER_VERSION, calls_at_once, DEADLINE_SECONDS)
        # The last argument gives each actor's constructor arguments, and `RewardActor` takes none.
        self._supervisor = PoolSupervisor(self.address, RewardActor, placement, lambda slot: ())

    def close(self) -> None:
        self._supervisor.close()


class RayRewards:
    """A client of a pool of reward actors. It splits each request among the actors, and merges their answers.

    With `sends_photos`, a request carries the photos that it needs, for actors on machines that lack their files.
    """

    is_in_this_process = False

    def __init__(
        self, pool: PoolAddress, models: Models, deadline_seconds: float = DEADLINE_SECONDS, sends_photos: bool = False
    ) -> None:
        self.models = models
        self.dispatcher = Dispatcher(pool)
        self._deadline_seconds = deadline_seconds
        self._sends_photos = sends_photos
        self._sets: dict[str, StoredSet] = {}
        self._executor = ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS, thread_name_prefix="rewards")
        self._pending_slots = BoundedSemaphore(_MAX_PENDING_REQUESTS)

    def scorer_for(self, prepared: PreparedSet) -> Callable[[ScoreRequest], ScoreAnswer]:
        """Returns a function that scores any request against this set, which stays stored while the function lives."""
        return partial(self._score, self.store(prepared))

    def store(self, prepared: PreparedSet) -> StoredSet:
        """Puts a reference set in Ray's object store, and returns a handle that other processes can use too."""
        rewards_with_models = frozenset(name for name, (reward, _) in prepared.rewards.items() if reward.models)
        remote_rewards = frozenset(name for name, (reward, _) in prepared.rewards.items() if remote_models(reward))
        photo_rewards = frozenset(name for name, (reward, _) in prepared.rewards.items() if "photo" in reward.needs)

        data = prepared.data
        photo_files = None
        # An uploaded photo has no path, and its bytes are in the set that the actors get.
        if self._sends_photos and photo_rewards and any(photo.path for photo in data.photos):
            photo_files = ray.put(CaptionSet(data.ids, photos=data.photos, name=data.name).packed())

        return StoredSet(
            name=prepared.name,
            with_models=rewards_with_models,
            with_remote_models=remote_rewards,
            with_photos=photo_rewards,
            reference=ray.put(prepared.packed()),
            photo_files=photo_files,
        )

    def add(self, stored: StoredSet) -> str:
        """Makes a stored set available to `submit`, and returns the name that requests must use for it."""
        self._sets[stored.name] = stored
        return stored.name

    def submit(self, request: ScoreRequest) -> Future[ScoreAnswer]:
        """Starts scoring a request, and returns a future. It blocks while too many earlier requests are pending."""

        def score_request() -> ScoreAnswer:
            stored = find_requested_set(self._sets, request)
            return self._score(stored, request)

        self._pending_slots.acquire()
        future = self._executor.submit(score_request)
        future.add_done_callback(lambda _: self._pending_slots.release())
        return future

    def check(self) -> None:
        """Raises `RewardError` unless one of the actors answers a health check in time."""
        self.dispatcher.check(self._deadline_seconds)

    def close(self) -> None:
        self.dispatcher.close()
        self._executor.shutdown(cancel_futures=True)

    def _score(self, stored: StoredSet, request: ScoreRequest) -> ScoreAnswer:
        reward_names = {canonical_name(name) for name in request.rewards}
        items = request.items
        if stored.photo_files is not None and reward_names & stored.with_photos:
            items = _with_photo_contents(items, ray.get(stored.photo_files))

        calls = []
        for shard in self._split_among_actors(items):
            shard_request = request.model_copy(update={"items": shard})
            calls.append((shard_request, stored, self.models, seconds_left()))

        timeout_seconds = self._deadline_seconds
        if reward_names & stored.with_models:
            timeout_seconds += MODEL_DEADLINE_SECONDS

        may_hedge = not reward_names & stored.with_remote_models
        answers: list[ScoreAnswer] = self.dispatcher.map("score", calls, timeout_seconds, may_hedge=may_hedge)
        return merge_answers(answers)

    def _split_among_actors(self, items: list[ScoreItem]) -> list[list[ScoreItem]]:
        """Splits items into at most one shard for each ready actor. An empty request gets a single empty shard."""
        if not items:
            return [[]]
        actor_count = len(self.dispatcher.membership.ready()) or 1
        shard_size = max(math.ceil(len(items) / actor_count), _MIN_IMAGES_PER_CALL)
        return [items[start : start + shard_size] for start in range(0, len(items), shard_size)]


def _with_photo_contents(items: list[ScoreItem], photo_files: CaptionSet) -> list[ScoreItem]:
    """Returns the items, each with the bytes of its photo."""
    photos = find_photos(items, photo_files, needs=["photo"])
    return [item.model_copy(update={"image": photo.with_content()}) for item, photo in zip(items, photos, strict=True)]
