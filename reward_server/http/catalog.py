"""Manages a running server's reference sets.

The store holds every set, and an LRU cache holds the sets that are in use, ready to score.
"""

import asyncio
import math
import re
import time
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Protocol

from capcritic.common.completions.setting import Extract
from capcritic.common.deadline import Deadline
from capcritic.common.errors import CapcriticError, DataError, StorageError, format_name_list
from capcritic.common.messages import SET_NAME_PATTERN, ScoreAnswer, ScoreRequest
from capcritic.common.photos import Photo
from capcritic.embedder.serving.models import Models
from capcritic.reward_server.http import limits
from capcritic.reward_server.http.limits import HttpError
from capcritic.reward_server.http.work_queues import WorkQueues
from capcritic.reward_server.rewards.base import Reward
from capcritic.reward_server.rewards.default import default_reward
from capcritic.reward_server.rewards.language_check import require_supported_language
from capcritic.reward_server.rewards.registry import has_fixed_needs
from capcritic.reward_server.rewards.traits import shares_state
from capcritic.reward_server.scoring.prepared_set import PreparedSet, prepare_set
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.reward_server.sets.store import SetStore
from capcritic.reward_server.sets.stored_form import content_hash_name, from_bytes, to_bytes
from capcritic.reward_server.sets.summary import DamagedSet, SetSummary, summarize

EMPTY_SET_NAME = ""
"""The name of a set with no images. It stands in for a stored set when a request's items bring all that they need."""
_MAX_CACHE_BYTES = 2048 * limits.MIB
# An estimate of the memory that a set takes as Python objects, for each byte of its stored form.
_MEMORY_PER_STORED_BYTE = 3
_STORE_POLL_SECONDS = 1

ScoreFunction = Callable[[ScoreRequest], ScoreAnswer]
# A cache key is a set's name, and the names of the slow rewards that the entry is prepared for.
_CacheKey = tuple[str, frozenset[str]]
_Summaries = list[SetSummary | DamagedSet]


class ScoringBackend(Protocol):
    """Whatever does a server's scoring: its own process, or a pool of Ray actors."""

    models: Models
    is_in_this_process: bool

    def scorer_for(self, prepared: PreparedSet) -> ScoreFunction:
        """Returns a function that scores requests against this set."""

    def check(self) -> None:
        """Raises `CapcriticError` if the back end is not answering."""


@dataclass(frozen=True)
class ServiceSettings:
    """The settings that a server was started with."""

    rewards: Mapping[str, Reward]
    """The rewards that requests may ask for, by name."""
    fingerprints: Mapping[str, str]
    """The fingerprint of each reward, by name."""
    tokenizer: str
    """The tokenizer for sets and requests that name none."""
    max_sets: int
    """The number of sets that the store may hold."""
    extract: Extract
    """The `extract` option for requests that do not set it."""
    photos: Mapping[str, Photo] = field(default_factory=dict)
    """The photos of the default set, by digest."""

    @cached_property
    def quick_rewards(self) -> dict[str, Reward]:
        """The built-in rewards that only compare texts. Every set is prepared for these rewards when it is loaded.

        All other rewards are called slow rewards. A set is prepared for a slow reward when a request first asks for it.
        """
        return {name: reward for name, reward in self.rewards.items() if has_fixed_needs(name) and not reward.models}


@dataclass(frozen=True)
class LoadedSet:
    """A reference set that is in memory and ready to score against."""

    prepared: PreparedSet
    references: Mapping[str, Sequence[str]]
    """The reference captions, by image id."""
    score: ScoreFunction
    nbytes: int
    """An estimate of the memory that the set takes."""

    @property
    def data(self) -> CaptionSet:
        """The set's images and references."""
        return self.prepared.data

    @cached_property
    def default_reward(self) -> str:
        """The name of the reward for requests that name none."""
        return default_reward(self.data.references)


class Catalog:
    """Creates, loads, caches and deletes reference sets. It has no locks, so only the event loop may call it.

    A set never changes, so a cached set is still correct while the store is down.
    """

    def __init__(self, store: SetStore, backend: ScoringBackend, queues: WorkQueues, settings: ServiceSettings) -> None:
        self._store = store
        self._backend = backend
        self._queues = queues
        self._settings = settings
        # The least recently used entry is first.
        self._cache: OrderedDict[_CacheKey, LoadedSet] = OrderedDict()
        self._loading_tasks: dict[_CacheKey, asyncio.Task[LoadedSet]] = {}
        self._names_by_label: dict[str, list[str]] = {}
        self._labels_expire_at = 0.0
        self.default: SetSummary | None = None
        """The summary of the set for requests that name none, if the server has one."""

    async def create(self, data: CaptionSet, label: str | None, as_default: bool = False) -> SetSummary:
        """Stores a set and caches it. With `as_default`, it becomes the set for requests that name none."""
        if data.ranked_as:
            ranked_as = await self.get(data.ranked_as)
            _require_compatible(data, ranked_as.data)

        summary, loaded = await self._queues.uploads.run(lambda: self._build_and_store(data, label, as_default))
        self._names_by_label = {}
        if as_default:
            self.default = summary
        self._add_to_cache((summary.reference_set, frozenset()), loaded)
        return summary

    async def resolve(self, name_or_label: str) -> str:
        """Returns a set's name. Raises a 404 error if no set has the label, or a 409 error if several have it."""
        if re.fullmatch(SET_NAME_PATTERN, name_or_label):
            return name_or_label

        label = name_or_label
        if label not in self._names_by_label:
            await self._read_labels()
        elif time.monotonic() > self._labels_expire_at:
            with suppress(CapcriticError):  # A label that is known goes on working while the store is down.
                await self._read_labels()

        names = self._names_by_label.get(label, [])
        if not names:
            raise _not_found_error(f"with the name or label {label!r:.80}")
        if len(names) > 1:
            raise HttpError(409, f"Several sets have the label {label!r:.80}. Name one: {format_name_list(names)}.")
        return names[0]

    async def _read_labels(self) -> None:
        # This comes first, so that the requests that arrive meanwhile do not each read the store too.
        self._labels_expire_at = time.monotonic() + _STORE_POLL_SECONDS
        names_by_label: dict[str, list[str]] = {}
        for summary in _undamaged(await self.summaries()):
            if summary.label:
                names_by_label.setdefault(summary.label, []).append(summary.reference_set)
        self._names_by_label = names_by_label

    async def get(self, name: str, slow_rewards: frozenset[str] = frozenset()) -> LoadedSet:
        """Returns a set that is prepared for the quick rewards and for `slow_rewards`, loading it on a cache miss."""
        key = (name, slow_rewards)
        if key in self._cache:
            self._cache.move_to_end(key)
            return self._cache[key]

        if key not in self._loading_tasks:
            load = self._prepare_slow_rewards(name, slow_rewards) if slow_rewards else self._load(name)
            self._start_loading(key, load)
        # The shield lets the loading go on after this request times out, so that a retry finds it done.
        return await asyncio.shield(self._loading_tasks[key])

    async def summaries(self) -> _Summaries:
        """Returns a summary of every set in the store, including those that are damaged."""
        return await self._queues.store_calls.run(self._store.summaries)

    async def summary(self, name: str) -> SetSummary:
        """Returns one set's summary. Raises a 404 error if there is no such set, or a 409 error if it is damaged."""
        summary = _find_summary(await self.summaries(), name)
        if summary is None:
            raise _not_found_error(name)
        if isinstance(summary, DamagedSet):
            raise _damaged_set_error(summary.detail)
        return summary

    async def delete(self, name: str) -> None:
        """Deletes a set. Raises a 404 error if there is no such set, or a 409 error if it is still needed."""
        summaries = await self.summaries()
        if _find_summary(summaries, name) is None:
            raise _not_found_error(name)
        if self._is_pinned(name):
            raise HttpError(409, f"The server was started with reference set {name}, so it cannot be deleted.")
        for other in _undamaged(summaries):
            if other.ranked_as == name:
                raise HttpError(409, f"Reference set {other.reference_set} is ranked as {name}. Delete that one first.")

        await self._queues.store_calls.run(lambda: self._store.delete(name))
        self._names_by_label = {}
        self._evict({name})

    def check_store(self) -> None:
        """Raises `CapcriticError` if the store does not answer. It blocks, and may be called from any thread."""
        self._store.names()

    async def watch_store(self) -> None:
        """Polls the store until it is cancelled, since other servers may share the store and change it."""
        while True:
            await asyncio.sleep(_STORE_POLL_SECONDS)
            # A failure of the store is ignored here, because /readyz reports it.
            with suppress(CapcriticError), Deadline(limits.SET_DEADLINE_SECONDS).applied():
                await self._sync_with_store()

    async def _sync_with_store(self) -> None:
        """Evicts the sets that other servers have deleted, and stores the default set again if the store lost it."""
        cached_names = {name for name, _ in self._cache}
        stored_names = await self._queues.store_calls.run(self._store.names)
        missing_names = cached_names - stored_names
        self._evict(missing_names)

        if self.default and self.default.reference_set in missing_names:
            default_set = self._cache[self.default.reference_set, frozenset()]
            await self.create(default_set.data, self.default.label, as_default=True)

    def _build_and_store(self, data: CaptionSet, label: str | None, as_default: bool) -> tuple[SetSummary, LoadedSet]:
        content = to_bytes(data)
        name = content_hash_name(content)
        summaries = self._store.summaries()
        previous = _find_summary(summaries, name)
        if previous is None and not as_default:
            self._require_room_in_store(summaries, len(content))

        loaded = self._build(name, content)
        summary = summarize(loaded.data, len(content))
        if isinstance(previous, SetSummary):
            summary.created = previous.created
            if as_default:
                # The default set's label is only its file's name, so a label that a user gave takes precedence.
                summary.label = previous.label or label
            else:
                summary.label = label or previous.label
        else:
            summary.created = datetime.now(UTC).replace(microsecond=0)
            summary.label = label

        self._store.put(summary, content)
        return summary, loaded

    def _require_room_in_store(self, summaries: _Summaries, new_bytes: int) -> None:
        max_sets = self._settings.max_sets
        if len(summaries) >= max_sets:
            raise HttpError(409, f"The store has its limit of {max_sets:,} reference sets. Delete one.")

        used_bytes = sum(summary.stored_bytes for summary in _undamaged(summaries))
        if used_bytes + new_bytes > limits.MAX_STORED_BYTES:
            max_gib = limits.MAX_STORED_BYTES // 2**30
            raise HttpError(409, f"With this set, the store would be over its limit of {max_gib} GiB. Delete a set.")

    def _build(self, name: str, content: bytes) -> LoadedSet:
        """Parses a set's stored bytes, and prepares the set for the quick rewards."""
        if name == EMPTY_SET_NAME:
            data = CaptionSet(tokenizer=self._settings.tokenizer)
        else:
            data = from_bytes(name, content, self._settings.photos)

        rewards = self._settings.quick_rewards
        if not data.references:
            rewards = {reward_name: reward for reward_name, reward in rewards.items() if "corpus" not in reward.needs}
        prepared = prepare_set(data, rewards, self._backend.models)
        return LoadedSet(
            prepared=prepared,
            references=dict(zip(data.ids, data.references, strict=False)),
            score=self._backend.scorer_for(prepared),
            nbytes=prepared.nbytes + _MEMORY_PER_STORED_BYTE * len(content),
        )

    async def _load(self, name: str) -> LoadedSet:
        """Reads a set from the store, and prepares it for the quick rewards."""
        content: bytes | None = b""
        if name != EMPTY_SET_NAME:
            content = await self._queues.store_calls.run(lambda: self._store.get(name))
        if content is None:
            raise _not_found_error(name)

        try:
            return await self._queues.set_loading.run(lambda: self._build(name, content))
        except StorageError as error:
            raise _damaged_set_error(str(error)) from error

    async def _prepare_slow_rewards(self, name: str, slow_rewards: frozenset[str]) -> LoadedSet:
        """Returns a set that is prepared for these slow rewards, as well as for the quick rewards."""
        base = await self.get(name)
        data = base.data
        prepared = base.prepared
        unprepared: dict[str, Reward] = {}
        shared_states = None
        if len(slow_rewards) > 1:
            # Each reward has a cache entry of its own, so it is prepared only once, whatever it is combined with.
            for reward_name in slow_rewards:
                with_one_reward = await self.get(name, frozenset([reward_name]))
                prepared = prepared.with_rewards(with_one_reward.prepared.rewards)
        else:
            (reward_name,) = slow_rewards
            unprepared[reward_name] = self._settings.rewards[reward_name]
            if data.ranked_as and shares_state(unprepared[reward_name]):
                ranked_as = await self.get(data.ranked_as, slow_rewards)
                shared_states = ranked_as.prepared.rewards

        def prepare() -> LoadedSet:
            require_supported_language(unprepared.values(), data.references)
            newly_prepared = prepare_set(data, unprepared, self._backend.models, shared_states)
            complete = prepared.with_rewards(newly_prepared.rewards)
            added_bytes = complete.nbytes - base.prepared.nbytes
            return LoadedSet(
                prepared=complete,
                references=base.references,
                score=self._backend.scorer_for(complete),
                nbytes=base.nbytes + added_bytes,
            )

        return await self._queues.reward_preparation.run(prepare)

    def _start_loading(self, key: _CacheKey, load: Coroutine[Any, Any, LoadedSet]) -> None:
        """Runs `load` as a task that all the requests for this key share, and caches its result."""

        async def load_without_deadline() -> LoadedSet:
            # The task would otherwise inherit the deadline of the request that started it.
            with Deadline(math.inf).applied():
                return await load

        def cache_result(finished_task: asyncio.Task[LoadedSet]) -> None:
            del self._loading_tasks[key]
            if not finished_task.cancelled() and finished_task.exception() is None:
                self._add_to_cache(key, finished_task.result())

        task = asyncio.create_task(load_without_deadline())
        self._loading_tasks[key] = task
        task.add_done_callback(cache_result)

    def _add_to_cache(self, key: _CacheKey, loaded: LoadedSet) -> None:
        """Caches an entry, and then evicts the least recently used other entries while the cache is too large."""
        self._cache[key] = loaded

        cache_bytes = sum(entry.nbytes for entry in self._cache.values())
        for old_key in list(self._cache):
            if cache_bytes <= _MAX_CACHE_BYTES:
                break
            old_name, _ = old_key
            if old_key != key and not self._is_pinned(old_name):
                evicted = self._cache.pop(old_key)
                cache_bytes -= evicted.nbytes

    def _evict(self, names: set[str]) -> None:
        """Removes all the cache entries of these sets, except for the entries of pinned sets."""
        for key in list(self._cache):
            name, _ = key
            if name in names and not self._is_pinned(name):
                del self._cache[key]

    def _is_pinned(self, name: str) -> bool:
        """Returns whether a set must never be evicted or deleted, which holds for the empty set and the default set."""
        if name == EMPTY_SET_NAME:
            return True
        return self.default is not None and name == self.default.reference_set


def _require_compatible(data: CaptionSet, ranked_as: CaptionSet) -> None:
    """Raises `DataError` unless a new set can share the reward states of the set that its `ranked_as` names."""
    is_compatible = (
        not ranked_as.ranked_as
        and data.tokenizer == ranked_as.tokenizer
        and data.settings == ranked_as.settings
        and _image_vector_size(data) == _image_vector_size(ranked_as)
    )
    if not is_compatible:
        raise DataError(
            "ranked_as must name a set that has no ranked_as of its own, and that has this one's tokenizer, rewards' "
            "settings and size of image vectors."
        )


def _image_vector_size(data: CaptionSet) -> int | None:
    return None if data.image_vectors is None else data.image_vectors.shape[1]


def _undamaged(summaries: _Summaries) -> list[SetSummary]:
    return [summary for summary in summaries if isinstance(summary, SetSummary)]


def _find_summary(summaries: _Summaries, name: str) -> SetSummary | DamagedSet | None:
    for summary in summaries:
        if summary.reference_set == name:
            return summary
    return None


def _damaged_set_error(cause: str) -> HttpError:
    # The status is not 503, because clients retry after a 503, and a retry cannot help here.
    return HttpError(409, f"{cause.rstrip('.')}. Create the set again, or delete it.")


def _not_found_error(name: str) -> HttpError:
    return HttpError(404, f"There is no reference set {name}. GET /v1/reference-sets lists the stored sets.")
