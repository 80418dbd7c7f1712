"""The reference sets of a running server: all of them in the store, and those in use ready in memory."""

import asyncio
import math
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Protocol

from capcritic.common.completions.setting import Extract
from capcritic.common.deadline import Deadline
from capcritic.common.errors import CapcriticError, DataError, StorageError
from capcritic.common.messages import ScoreAnswer, ScoreRequest
from capcritic.common.photos import Photo
from capcritic.embedder.serving.models import Models
from capcritic.reward_server.http import limits
from capcritic.reward_server.http.lanes import Lanes
from capcritic.reward_server.http.limits import Refusal
from capcritic.reward_server.rewards.base import Reward
from capcritic.reward_server.rewards.default import default_reward
from capcritic.reward_server.rewards.language_check import require_readable
from capcritic.reward_server.rewards.own import is_own
from capcritic.reward_server.rewards.traits import shares_state
from capcritic.reward_server.scoring.prepared_set import PreparedSet, prepare_set
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.reward_server.sets.store import SetStore
from capcritic.reward_server.sets.stored_form import from_bytes, name_of, to_bytes
from capcritic.reward_server.sets.summary import DamagedSet, SetSummary, summarize

NO_SET = ""
"""The name of the set without images, for requests whose items bring all that they need."""
_LOADED_BYTES = 2048 * limits.MIB
_SECONDS_BETWEEN_SWEEPS = 1

Scorer = Callable[[ScoreRequest], ScoreAnswer]
# A set's name, and the slow rewards that it is prepared for.
_Key = tuple[str, frozenset[str]]


class Pool(Protocol):
    models: Models
    is_in_this_process: bool

    def scorer_for(self, prepared: PreparedSet) -> Scorer: ...

    def check(self) -> None: ...


@dataclass(frozen=True)
class ServiceSettings:
    rewards: Mapping[str, Reward]
    fingerprints: Mapping[str, str]
    """By reward."""
    tokenizer: str
    most_sets: int
    extract: Extract
    """For requests that do not say."""
    photos: Mapping[str, Photo] = field(default_factory=dict)
    """The default set's, by digest."""

    @cached_property
    def quick(self) -> dict[str, Reward]:
        """Every set is prepared for these, and for the slow others only once they are asked for."""
        return {name: reward for name, reward in self.rewards.items() if not (reward.models or is_own(name))}


@dataclass(frozen=True)
class Loaded:
    prepared: PreparedSet
    references: Mapping[str, Sequence[str]]
    score: Scorer
    nbytes: int

    @property
    def data(self) -> CaptionSet:
        return self.prepared.data

    @cached_property
    def default_reward(self) -> str:
        return default_reward(self.data.references)


class Catalog:
    """Used from the event loop alone. A set never changes, so one in memory is right even while the store is down."""

    def __init__(self, store: SetStore, pool: Pool, lanes: Lanes, settings: ServiceSettings) -> None:
        self._store, self._pool, self._lanes, self._settings = store, pool, lanes, settings
        self._loaded: OrderedDict[_Key, Loaded] = OrderedDict()
        self._loading: dict[_Key, asyncio.Task[Loaded]] = {}
        self.default: SetSummary | None = None

    async def create(self, data: CaptionSet, label: str | None, as_default: bool = False) -> SetSummary:
        if data.ranked_as:
            _require_alike(data, (await self.get(data.ranked_as)).data)
        summary, loaded = await self._lanes.creating.run(lambda: self._create(data, label, as_default))
        self.default = summary if as_default else self.default
        self._keep((summary.reference_set, frozenset()), loaded)
        return summary

    async def get(self, name: str, slow: frozenset[str] = frozenset()) -> Loaded:
        key = (name, slow)
        if key in self._loaded:
            self._loaded.move_to_end(key)
            return self._loaded[key]
        if key not in self._loading:
            self._start(key, self._prepare(name, slow) if slow else self._load(name))
        # It goes on past this request's deadline, so that a retry finds it done.
        return await asyncio.shield(self._loading[key])

    async def summaries(self) -> list[SetSummary | DamagedSet]:
        return await self._lanes.store.run(self._store.summaries)

    async def summary(self, name: str) -> SetSummary:
        found = _find(await self.summaries(), name)
        if isinstance(found, DamagedSet):
            raise _damaged(found.detail)
        return found

    async def delete(self, name: str) -> None:
        summaries = await self.summaries()
        _find(summaries, name)
        if self._is_default(name):
            raise Refusal(409, f"The server was started with reference set {name}, so it cannot be deleted.")
        if users := [each.reference_set for each in _whole(summaries) if each.ranked_as == name]:
            raise Refusal(409, f"Reference set {users[0]} is ranked as {name}. Delete that one first.")
        await self._lanes.store.run(lambda: self._store.delete(name))
        self._forget({name})

    def check(self) -> None:
        self._store.names()

    async def follow_store(self) -> None:
        """Forget what other servers delete, and put the default set back in a store that has lost it."""
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_SWEEPS)
            with suppress(CapcriticError), Deadline(limits.SET_SECONDS).applied():  # /readyz tells of the failure.
                held = {name for name, _ in self._loaded}
                gone = held - await self._lanes.store.run(self._store.names)
                self._forget(gone)
                if self.default and self.default.reference_set in gone:
                    data = self._loaded[self.default.reference_set, frozenset()].data
                    await self.create(data, self.default.label, as_default=True)

    def _create(self, data: CaptionSet, label: str | None, as_default: bool) -> tuple[SetSummary, Loaded]:
        stored = to_bytes(data)
        name, existing = name_of(stored), self._store.summaries()
        if not as_default and all(each.reference_set != name for each in existing):
            if len(existing) >= (most := self._settings.most_sets):
                raise Refusal(409, f"The store has its limit of {most:,} reference sets. Delete one.")
            if len(stored) + sum(each.stored_bytes for each in _whole(existing)) > limits.STORED_BYTES:
                raise Refusal(409, f"The sets would pass the store's {limits.STORED_BYTES >> 30} GiB. Delete one.")
        loaded = self._build(name, stored)
        summary = summarize(loaded.data, len(stored))
        summary.label, summary.created = label, datetime.now(UTC).replace(microsecond=0)
        if earlier := next((each for each in _whole(existing) if each.reference_set == name), None):
            # The default set's label is only its file's name, so one that a user gave is kept.
            summary.label = (earlier.label or label) if as_default else (label or earlier.label)
            summary.created = earlier.created
        self._store.put(summary, stored)
        return summary, loaded

    def _build(self, name: str, stored: bytes) -> Loaded:
        settings = self._settings
        data = from_bytes(name, stored, settings.photos) if name else CaptionSet(tokenizer=settings.tokenizer)
        quick = {key: each for key, each in settings.quick.items() if data.references or "corpus" not in each.needs}
        prepared = prepare_set(data, quick, self._pool.models)
        references = dict(zip(data.ids, data.references, strict=False))
        return Loaded(prepared, references, self._pool.scorer_for(prepared), prepared.nbytes + 3 * len(stored))

    async def _load(self, name: str) -> Loaded:
        stored = await self._lanes.store.run(lambda: self._store.get(name)) if name else b""
        if stored is None:
            raise _no_such_set(name)
        try:
            return await self._lanes.loading.run(lambda: self._build(name, stored))
        except StorageError as error:
            raise _damaged(str(error)) from error

    async def _prepare(self, name: str, slow: frozenset[str]) -> Loaded:
        """Each reward is prepared once for a set, whichever others it is asked for with."""
        plain = await self.get(name)
        data = plain.data
        prepared = plain.prepared
        unprepared = {reward_name: self._settings.rewards[reward_name] for reward_name in slow}
        ranked_as = None
        if len(slow) > 1:
            for reward_name in slow:
                with_one_reward = await self.get(name, frozenset([reward_name]))
                prepared = prepared.with_rewards(with_one_reward.prepared.rewards)
            unprepared = {}
        elif data.ranked_as and all(shares_state(reward) for reward in unprepared.values()):
            ranked_as = (await self.get(data.ranked_as, slow)).prepared.rewards

        def prepare() -> Loaded:
            require_readable(unprepared.values(), data.references)
            ready = prepared.with_rewards(prepare_set(data, unprepared, self._pool.models, ranked_as).rewards)
            nbytes = plain.nbytes + ready.nbytes - plain.prepared.nbytes
            return Loaded(ready, plain.references, self._pool.scorer_for(ready), nbytes)

        return await self._lanes.fitting.run(prepare)

    def _start(self, key: _Key, loading: Coroutine[Any, Any, Loaded]) -> None:
        async def without_deadline() -> Loaded:
            with Deadline(math.inf).applied():
                return await loading

        def finish(task: asyncio.Task[Loaded]) -> None:
            del self._loading[key]
            if not task.cancelled() and task.exception() is None:
                self._keep(key, task.result())

        self._loading[key] = asyncio.create_task(without_deadline())
        self._loading[key].add_done_callback(finish)

    def _keep(self, key: _Key, loaded: Loaded) -> None:
        self._loaded[key] = loaded
        for old in [each for each in self._loaded if each != key and not self._is_default(each[0])]:
            if sum(each.nbytes for each in self._loaded.values()) <= _LOADED_BYTES:
                break
            del self._loaded[old]

    def _forget(self, names: set[str]) -> None:
        for key in [key for key in self._loaded if key[0] in names and not self._is_default(key[0])]:
            del self._loaded[key]

    def _is_default(self, name: str) -> bool:
        return name == NO_SET or (self.default is not None and name == self.default.reference_set)


def _require_alike(data: CaptionSet, ranked_as: CaptionSet) -> None:
    def traits(each: CaptionSet) -> tuple[object, ...]:
        return each.tokenizer, each.settings, None if each.image_vectors is None else each.image_vectors.shape[1]

    if ranked_as.ranked_as or traits(data) != traits(ranked_as):
        raise DataError(
            "ranked_as must name a set that has no ranked_as of its own, and that has this one's tokenizer, rewards' "
            "settings and size of image vectors."
        )


def _whole(summaries: list[SetSummary | DamagedSet]) -> list[SetSummary]:
    return [each for each in summaries if isinstance(each, SetSummary)]


def _find(summaries: list[SetSummary | DamagedSet], name: str) -> SetSummary | DamagedSet:
    if found := next((each for each in summaries if each.reference_set == name), None):
        return found
    raise _no_such_set(name)


def _damaged(cause: str) -> Refusal:
    """Not a 503, which clients would try again."""
    return Refusal(409, f"{cause.rstrip('.')}. Create the set again, or delete it.")


def _no_such_set(name: str) -> Refusal:
    return Refusal(404, f"There is no reference set {name}. GET /v1/reference-sets lists those that there are.")
