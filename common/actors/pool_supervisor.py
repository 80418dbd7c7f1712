"""Starts the actors of a pool, and restarts those that die or stop answering."""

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
from capcritic.common.actors.pool_address import HEALTH_CHECK_GROUP, PoolAddress, send_health_check
from capcritic.common.console import say

HEALTH_CHECK_TIMEOUT_SECONDS = 15
_POLL_SECONDS = 0.5
# The back-off before an actor that failed to start is replaced, counted from its creation.
_FAILED_START_BACKOFF_POLLS = 10


@dataclass
class _SupervisedActor:
    """An actor, and the state of its latest health check."""

    name: str
    handle: Any
    health_check: Future[int]
    polls_waited: int = 0
    """The age of the health check. It is in polls, not seconds, so that a pause of this process causes no timeout."""
    has_started: bool = False


class PoolSupervisor:
    """The supervisor of a pool. A background thread keeps one healthy actor in each slot of the placement.

    `arguments` returns the constructor arguments of the actor for a slot.
    """

    def __init__(
        self, pool: PoolAddress, actor_class: type, placement: Placement, arguments: Callable[[Slot], tuple[Any, ...]]
    ) -> None:
        self._pool = pool
        self._placement = placement
        self._constructor_arguments = arguments
        concurrency_options: dict[str, Any] = {
            "concurrency_groups": {HEALTH_CHECK_GROUP: 1},
            "max_concurrency": pool.calls_at_once,
        }
        self._remote_class: Any = ray.remote(**concurrency_options)(actor_class)
        self._actor_numbers = itertools.count()
        self._closing = Event()
        self._actors: dict[Slot, _SupervisedActor] = {}

        self._reconcile()
        self._thread = Thread(target=self._supervision_loop, name=f"{pool.title} supervisor", daemon=True)
        self._thread.start()

    def wait_for_start(self) -> None:
        """Waits until each actor has started or failed to start. Raises `RewardError` if all of them failed."""
        actors = list(self._actors.values())  # A snapshot, since the background thread changes the dict.
        health_checks = [actor.health_check for actor in actors]
        finished, _ = wait(health_checks, self._pool.start_seconds)

        all_finished = bool(finished) and len(finished) == len(health_checks)
        if all_finished and all(health_check.exception() for health_check in finished):
            raise self._pool.to_reward_error(health_checks[0].exception())

    def close(self) -> None:
        """Stops supervising, and kills the actors."""
        self._closing.set()
        self._thread.join(HEALTH_CHECK_TIMEOUT_SECONDS)
        for actor in list(self._actors.values()):
            ray.kill(actor.handle)

    def _supervision_loop(self) -> None:
        while not self._closing.wait(_POLL_SECONDS):
            # Ray raises while the head node is unreachable. Callers learn of that when their deadlines pass.
            with suppress(RayError):
                self._kill_unhealthy_actors()
                self._reconcile()

    def _kill_unhealthy_actors(self) -> None:
        for slot, actor in list(self._actors.items()):
            problem = self._poll_health(actor)
            if problem:
                say(f"{actor.name} {problem}, and is being replaced.")
                self._kill_actor(slot)

    def _poll_health(self, actor: _SupervisedActor) -> str | None:
        """Returns why the actor must be replaced, or None.

        An actor that passed its health check is sent a new health check.
        """
        actor.polls_waited += 1

        if not actor.health_check.done():
            timeout_seconds = HEALTH_CHECK_TIMEOUT_SECONDS if actor.has_started else self._pool.start_seconds
            if actor.polls_waited * _POLL_SECONDS > timeout_seconds:
                return f"did not answer a health check in {timeout_seconds:g} seconds"
            return None

        if actor.health_check.exception() is None:
            actor.health_check = send_health_check(actor.handle)
            actor.polls_waited = 0
            actor.has_started = True
            return None

        if actor.has_started:
            return "died"
        if actor.polls_waited > _FAILED_START_BACKOFF_POLLS:
            return "failed to start"
        return None

    def _reconcile(self) -> None:
        """Makes the actors match the placement's slots, which change as nodes join and leave."""
        slots = self._placement.slots()
        for slot in self._actors.keys() - slots:
            self._kill_actor(slot)
        for slot in slots:
            if slot not in self._actors:
                self._start_actor(slot)

    def _start_actor(self, slot: Slot) -> None:
        name_prefix = self._pool.title.replace(" ", "-")
        name = f"{name_prefix}-{next(self._actor_numbers)}"
        placed_class = self._remote_class.options(name=name, namespace=self._pool.namespace, **slot.ray_options())
        handle = placed_class.remote(*self._constructor_arguments(slot))
        self._actors[slot] = _SupervisedActor(name, handle, send_health_check(handle))

    def _kill_actor(self, slot: Slot) -> None:
        actor = self._actors.pop(slot)
        ray.kill(actor.handle)
