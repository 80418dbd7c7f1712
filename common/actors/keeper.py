"""Keeping a pool staffed: an actor in every slot, and a new one for each that dies or stops answering."""

import itertools
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from threading import Event, Thread
from typing import Any

import ray
from ray.exceptions import RayError

from capcritic.common.actors.placement import Placement, Slot
from capcritic.common.actors.roster import HEALTH, PoolAddress, ask_version
from capcritic.common.console import say

SILENT_SECONDS = 15
_SECONDS_BETWEEN_ROUNDS = 0.5
_ROUNDS_AFTER_A_FAILED_START = 10


@dataclass
class _Kept:
    name: str
    actor: Any
    answer: Future[int]
    rounds_waited: int = 0
    """Not seconds, so that a pause of this process is not held against the actor."""
    has_started: bool = False


class Keeper:
    def __init__(
        self, pool: PoolAddress, actor_class: type, placement: Placement, arguments: Callable[[Slot], tuple[Any, ...]]
    ) -> None:
        self._pool, self._placement, self._arguments = pool, placement, arguments
        threads: dict[str, Any] = {"concurrency_groups": {HEALTH: 1}, "max_concurrency": pool.calls_at_once}
        self._class: Any = ray.remote(**threads)(actor_class)
        self._serials, self._closing = itertools.count(), Event()
        self._kept: dict[Slot, _Kept] = {}
        self._staff()
        self._thread = Thread(target=self._keep, name=f"{pool.title} keeper", daemon=True)
        self._thread.start()

    def wait_for_start(self) -> None:
        """Until each actor has started or failed to. Raises the cause if none has started."""
        answers = [kept.answer for kept in list(self._kept.values())]
        done, _ = wait(answers, self._pool.start_seconds)
        if done and len(done) == len(answers) and all(answer.exception() for answer in done):
            raise self._pool.failure(answers[0].exception())

    def close(self) -> None:
        self._closing.set()
        self._thread.join(SILENT_SECONDS)
        for kept in list(self._kept.values()):
            ray.kill(kept.actor)

    def _keep(self) -> None:
        while not self._closing.wait(_SECONDS_BETWEEN_ROUNDS):
            with suppress(RayError):  # The head is not answering. Callers hear of it by their deadlines.
                for slot, kept in list(self._kept.items()):
                    if trouble := self._trouble_with(kept):
                        say(f"{kept.name} {trouble}, and is replaced.")
                        ray.kill(self._kept.pop(slot).actor)
                self._staff()

    def _trouble_with(self, kept: _Kept) -> str | None:
        kept.rounds_waited += 1
        if not kept.answer.done():
            limit = SILENT_SECONDS if kept.has_started else self._pool.start_seconds
            overdue = kept.rounds_waited * _SECONDS_BETWEEN_ROUNDS > limit
            return f"gave no sign of life in {limit:g} seconds" if overdue else None
        if kept.answer.exception() is None:
            kept.answer, kept.rounds_waited, kept.has_started = ask_version(kept.actor), 0, True
            return None
        if kept.has_started:
            return "died"
        return "failed to start" if kept.rounds_waited > _ROUNDS_AFTER_A_FAILED_START else None

    def _staff(self) -> None:
        slots = self._placement.slots()
        for slot in self._kept.keys() - slots:
            ray.kill(self._kept.pop(slot).actor)
        for slot in (slot for slot in slots if slot not in self._kept):
            name = f"{self._pool.title.replace(' ', '-')}-{next(self._serials)}"
            options = self._class.options(name=name, namespace=self._pool.namespace, **slot.options())
            actor = options.remote(*self._arguments(slot))
            self._kept[slot] = _Kept(name, actor, ask_version(actor))
