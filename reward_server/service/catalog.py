"""The reference sets of a running server: all of them in the store, and those in use ready in memory."""

import asyncio
import math
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Protocol

from capcritic.common.deadline import Deadline
from capcritic.common.errors import CapcriticError, StorageError
from capcritic.common.messages import RewardAnswer, RewardRequest
from capcritic.embedder.sentences import Embedder
from capcritic.reward_server.evaluation.frequencies import Frequencies
from capcritic.reward_server.reference_set import ReferenceSet
from capcritic.reward_server.service import limits
from capcritic.reward_server.service.lanes import Lanes
from capcritic.reward_server.service.limits import Refusal
from capcritic.reward_server.sets import prepared
from capcritic.reward_server.sets.definition import SetDefinition, name_of
from capcritic.reward_server.sets.store import SetStore
from capcritic.reward_server.sets.summary import DamagedSet, SetSummary, summarize

_LOADED_BYTES = 2048 * limits.MIB
_SECONDS_BETWEEN_SWEEPS = 1

Scorer = Callable[[RewardRequest], RewardAnswer]
# A set's name, and whether it is prepared for the hinge reward.
_Key = tuple[str, bool]


class Pool(Protocol):
    embedder: Embedder | None

    def scorer_for(self, references: ReferenceSet) -> Scorer: ...

    def check(self) -> None: ...


@dataclass(frozen=True)
class LoadedSet:
    definition: SetDefinition
    built: ReferenceSet
    score: Scorer
    nbytes: int
    _frequencies: dict[str, Frequencies] = field(default_factory=dict)

    def frequencies(self, tokenizer: str) -> Frequencies:
        """Worked out once, since a trainer asks for them at every validation."""
        if tokenizer not in self._frequencies:
            built = self.built if tokenizer == self.built.tokenizer else None
            self._frequencies[tokenizer] = Frequencies.of([*self.definition.references.values()], tokenizer, built)
        return self._frequencies[tokenizer]


class Catalog:
    """Used from the event loop alone. A set never changes, so one in memory is right even while the store is down."""

    def __init__(self, store: SetStore, pool: Pool, lanes: Lanes, most_sets: int) -> None:
        self._store, self._pool, self._lanes, self._most_sets = store, pool, lanes, most_sets
        self._loaded: OrderedDict[_Key, LoadedSet] = OrderedDict()
        self._loading: dict[_Key, asyncio.Task[LoadedSet]] = {}
        self.default: SetSummary | None = None

    async def create(self, definition: SetDefinition, label: str | None, as_default: bool = False) -> SetSummary:
        if definition.ranked_as:
            prepared.require_like(definition, (await self.get(definition.ranked_as)).definition)
        summary, loaded = await self._lanes.creating.run(lambda: self._create(definition, label, as_default))
        self.default = summary if as_default else self.default
        self._keep((summary.reference_set, False), loaded)
        return summary

    async def get(self, name: str, ranked: bool = False) -> LoadedSet:
        key = (name, ranked)
        if key in self._loaded:
            self._loaded.move_to_end(key)
            return self._loaded[key]
        if key not in self._loading:
            self._start(key, self._rank(name) if ranked else self._load(name))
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
                    definition = self._loaded[self.default.reference_set, False].definition
                    await self.create(definition, self.default.label, as_default=True)

    def _create(self, definition: SetDefinition, label: str | None, as_default: bool) -> tuple[SetSummary, LoadedSet]:
        stored = definition.to_bytes()
        name, existing = name_of(stored), self._store.summaries()
        if not as_default and all(each.reference_set != name for each in existing):
            if len(existing) >= self._most_sets:
                raise Refusal(409, f"The store has its limit of {self._most_sets:,} reference sets. Delete one.")
            if len(stored) + sum(each.stored_bytes for each in _whole(existing)) > limits.STORED_BYTES:
                raise Refusal(409, f"The sets would pass the store's {limits.STORED_BYTES >> 30} GiB. Delete one.")
        loaded = self._build(name, stored)
        summary = summarize(definition, loaded.built, len(stored))
        summary.label, summary.created = label, datetime.now(UTC).replace(microsecond=0)
        if earlier := next((each for each in _whole(existing) if each.reference_set == name), None):
            # The default set's label is only its file's name, so one that a user gave is kept.
            summary.label = (earlier.label or label) if as_default else (label or earlier.label)
            summary.created = earlier.created
        self._store.put(summary, stored)
        return summary, loaded

    def _build(self, name: str, stored: bytes) -> LoadedSet:
        definition = SetDefinition.from_bytes(name, stored)
        built = prepared.build(definition, name)
        return LoadedSet(definition, built, self._pool.scorer_for(built), built.nbytes + 3 * len(stored))

    async def _load(self, name: str) -> LoadedSet:
        stored = await self._lanes.store.run(lambda: self._store.get(name))
        if stored is None:
            raise _no_such_set(name)
        try:
            return await self._lanes.loading.run(lambda: self._build(name, stored))
        except StorageError as error:
            raise _damaged(str(error)) from error

    async def _rank(self, name: str) -> LoadedSet:
        plain, embedder, ranker = await self.get(name), self._pool.embedder, None
        assert embedder is not None
        if other := plain.definition.ranked_as:
            ranking = (await self.get(other, ranked=True)).built.ranking
            ranker = ranking.ranker if ranking else None

        def fit() -> LoadedSet:
            built = prepared.with_hinge(plain.built, plain.definition, embedder, ranker)
            assert built.ranking is not None
            nbytes = plain.nbytes + built.ranking.ranker.nbytes
            return replace(plain, built=built, score=self._pool.scorer_for(built), nbytes=nbytes)

        return await self._lanes.fitting.run(fit)

    def _start(self, key: _Key, loading: Coroutine[Any, Any, LoadedSet]) -> None:
        async def without_deadline() -> LoadedSet:
            with Deadline(math.inf).applied():
                return await loading

        def finish(task: asyncio.Task[LoadedSet]) -> None:
            del self._loading[key]
            if not task.cancelled() and task.exception() is None:
                self._keep(key, task.result())

        self._loading[key] = asyncio.create_task(without_deadline())
        self._loading[key].add_done_callback(finish)

    def _keep(self, key: _Key, loaded: LoadedSet) -> None:
        self._loaded[key] = loaded
        for old in [each for each in self._loaded if each != key and not self._is_default(each[0])]:
            if sum(each.nbytes for each in self._loaded.values()) <= _LOADED_BYTES:
                break
            del self._loaded[old]

    def _forget(self, names: set[str]) -> None:
        for key in [key for key in self._loaded if key[0] in names and not self._is_default(key[0])]:
            del self._loaded[key]

    def _is_default(self, name: str) -> bool:
        return self.default is not None and name == self.default.reference_set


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
