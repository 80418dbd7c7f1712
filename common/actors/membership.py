"""Service discovery and load balancing for an actor pool, as seen from one calling process."""

from collections.abc import Collection
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from threading import Condition, Event, Thread
from typing import Any

import ray
from ray.exceptions import RayError

from capcritic.common.actors.pool_address import PoolAddress, send_health_check
from capcritic.common.console import say

_DISCOVERY_INTERVAL_SECONDS = 0.5
# Callers may be waiting while no actor is ready, so discovery then runs more often.
_EMPTY_POOL_DISCOVERY_INTERVAL_SECONDS = 0.05
_CLOSE_TIMEOUT_SECONDS = 5


@dataclass(eq=False)
class Member:
    """One actor of a pool, and what this process knows about it."""

    name: str
    actor: Any
    ready: bool = False
    """Whether the actor has passed its first health check, and can take calls."""
    wrong_version: bool = False
    """Whether the actor's version differs from the pool's, so that it gets no calls."""
    removed: bool = False
    """Whether the actor has died or become unreachable."""
    calls: int = 0
    """The number of calls from this process that the actor has not answered yet."""
    reserved: bool = False
    """Whether one call has exclusive use of the actor."""


class PoolMembership:
    """Tracks which actors of a pool can take calls, and picks the least busy one for each call.

    A background thread discovers actors by listing the pool's Ray namespace.
    """

    def __init__(self, pool: PoolAddress) -> None:
        self._pool = pool
        self._changed = Condition()
        self._closing = Event()
        # Ordered from the least recently used actor to the most recently used.
        self._members: dict[str, Member] = {}
        self.last_problem = "None has started."
        """The latest reason why no actor may be available, for error messages."""

        self._thread = Thread(target=self._discovery_loop, name=f"{pool.title} discovery", daemon=True)
        self._thread.start()

    @property
    def closed(self) -> bool:
        return self._closing.is_set()

    def ready(self) -> list[Member]:
        """Returns the actors that can take calls, with the least recently used first."""
        with self._changed:
            return [member for member in self._members.values() if member.ready]

    def all_have_wrong_version(self) -> bool:
        """Returns whether the pool has actors, and every one of them has the wrong version."""
        with self._changed:
            return bool(self._members) and all(member.wrong_version for member in self._members.values())

    def acquire(
        self, timeout_seconds: float, *, exclude: Collection[Member], preferred_index: int | None, exclusive: bool
    ) -> Member | None:
        """Picks an actor for one call, or returns None if none has capacity in time. `release` must follow.

        If `exclusive` is true, the actor gets no further calls until it is released.
        """
        with self._changed:
            member = self._changed.wait_for(lambda: self._choose(exclude, preferred_index), timeout_seconds)
            if member is None:
                return None

            member.calls += 1
            member.reserved = exclusive
            # Moving the actor to the end makes equally busy actors take turns.
            self._members[member.name] = self._members.pop(member.name)
            return member

    def wait_until_drained(self, member: Member, timeout_seconds: float) -> bool:
        """Waits for the other calls on a reserved actor to finish. Returns False on a timeout, or if the actor dies."""
        with self._changed:
            in_time = self._changed.wait_for(lambda: member.calls == 1 or member.removed, timeout_seconds)
            return in_time and not member.removed

    def release(self, member: Member, exclusive: bool) -> None:
        """Records the end of a call. `exclusive` is the value that the actor was acquired with."""
        with self._changed:
            member.calls -= 1
            if exclusive:
                member.reserved = False
            self._changed.notify_all()

    def remove(self, member: Member, reason: str | None = None) -> None:
        """Stops using an actor that seems dead. If it was only briefly unreachable, discovery adds it again."""
        with self._changed:
            member.ready = False
            member.removed = True
            self.last_problem = reason or f"The last one, {member.name}, died or stopped answering."
            if self._members.get(member.name) is member:
                del self._members[member.name]
            self._changed.notify_all()

    def close(self) -> None:
        """Stops discovery. The actors keep running."""
        self._closing.set()
        self._thread.join(_CLOSE_TIMEOUT_SECONDS)

    def _choose(self, exclude: Collection[Member], preferred_index: int | None) -> Member | None:
        """Returns the preferred actor if it has capacity, or else the least busy actor with capacity."""
        # An actor queues one call more than it runs, so that it never idles. Other calls wait in this process, where
        # they can go to whichever actor is free first.
        capacity = self._pool.calls_at_once + 1
        ready = self.ready()
        available = [
            member for member in ready if member.calls < capacity and not member.reserved and member not in exclude
        ]
        if not available:
            return None

        if preferred_index is not None:
            sorted_by_name = sorted(ready, key=lambda member: member.name)
            preferred = sorted_by_name[preferred_index % len(ready)]
            if preferred in available:
                return preferred
        return min(available, key=lambda member: member.calls)

    def _discovery_loop(self) -> None:
        while not self._closing.wait(self._discovery_interval()):
            with suppress(RayError):
                self._discover()

    def _discovery_interval(self) -> float:
        return _DISCOVERY_INTERVAL_SECONDS if self.ready() else _EMPTY_POOL_DISCOVERY_INTERVAL_SECONDS

    def _discover(self) -> None:
        """Brings the members up to date with the actors that Ray lists in the pool's namespace."""
        named_actors = ray.util.list_named_actors(all_namespaces=True)
        live_names = {entry["name"] for entry in named_actors if entry["namespace"] == self._pool.namespace}
        with self._changed:
            known_members = dict(self._members)

        for name in known_members.keys() - live_names:
            self.remove(known_members[name])

        for name in sorted(live_names - known_members.keys()):
            with suppress(ValueError):  # The actor has died since it was listed.
                actor = ray.get_actor(name, self._pool.namespace)
                self._add(Member(name, actor))

    def _add(self, member: Member) -> None:
        """Adds a new actor, which becomes ready when it passes its first health check."""
        with self._changed:
            self._members[member.name] = member
        health_check = send_health_check(member.actor)
        health_check.add_done_callback(partial(self._on_first_health_check, member))

    def _on_first_health_check(self, member: Member, health_check: Future[int]) -> None:
        error = health_check.exception()
        if error:
            self.remove(member, str(self._pool.to_reward_error(error)))
            return

        version = health_check.result()
        if version != self._pool.version:
            self.last_problem = (
                f"{member.name} is refused: its node has scorer version {version}, and this capcritic "
                f"has {self._pool.version}. Install the same capcritic on every node."
            )
            member.wrong_version = True
            say(f"Warning: {self.last_problem}")
            return

        with self._changed:
            member.ready = not member.removed
            self._changed.notify_all()
