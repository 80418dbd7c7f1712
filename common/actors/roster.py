"""How a pool is found, and one process's view of it: which actors can take work, and how much each has."""

import uuid
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from threading import Condition, Event, Thread
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from capcritic.common.console import say
from capcritic.common.errors import CapcriticError, RewardError

# An actor answers `version` in this thread of its own, however long its other calls take.
HEALTH = "health"


@dataclass(frozen=True)
class PoolAddress:
    """The pool is every named actor in the namespace, so this is all that another process needs to use it."""

    title: str
    """Of one actor, in messages and in the Ray dashboard."""
    version: int
    """An actor whose `version()` differs is given no work."""
    calls_at_once: int
    start_seconds: float
    namespace: str = field(default_factory=lambda: f"capcritic-{uuid.uuid4().hex}")

    def failure(self, error: BaseException | None) -> RewardError:
        """Whatever Ray raised, as the one error that a user sees."""
        cause = error.cause if isinstance(error, RayTaskError) else error
        if isinstance(cause, RewardError):
            return cause
        if isinstance(cause, CapcriticError):
            return RewardError(str(cause))
        return RewardError(f"One of the {self.title}s failed: {cause if cause is error else repr(cause)}")


def ask_version(actor: Any) -> Future[int]:
    return actor.version.options(concurrency_group=HEALTH).remote().future()


_SECONDS_BETWEEN_LOOKS, _SECONDS_WHILE_EMPTY = 0.5, 0.05


@dataclass(eq=False)
class Member:
    name: str
    actor: Any
    ready: bool = False
    refused: bool = False
    gone: bool = False
    calls: int = 0
    reserved: bool = False
    """For one call alone."""


class Roster:
    def __init__(self, pool: PoolAddress) -> None:
        self._pool, self._changed, self._closing = pool, Condition(), Event()
        self._members: dict[str, Member] = {}
        self.trouble = "None has started."
        """Why there may be no actor."""
        self._thread = Thread(target=self._follow, name=f"{pool.title} roster", daemon=True)
        self._thread.start()

    @property
    def closed(self) -> bool:
        return self._closing.is_set()

    def ready(self) -> list[Member]:
        """The one that was given work longest ago comes first."""
        with self._changed:
            return [member for member in self._members.values() if member.ready]

    def all_refused(self) -> bool:
        with self._changed:
            return bool(self._members) and all(member.refused for member in self._members.values())

    def take(self, seconds: float, other_than: Collection[Member], prefer: int | None, alone: bool) -> Member | None:
        """Count one more call on the least busy actor that has room. `alone` keeps further calls from it."""

        def choose() -> Member | None:
            ready = self.ready()
            # One call more than it runs, so that it never idles. The rest wait here, for whichever is free first.
            room = self._pool.calls_at_once + 1
            free = [each for each in ready if each.calls < room and not each.reserved and each not in other_than]
            if prefer is not None and free:
                preferred = sorted(ready, key=lambda each: each.name)[prefer % len(ready)]
                free = [preferred] if preferred in free else free
            return min(free, key=lambda each: each.calls, default=None)

        with self._changed:
            if member := self._changed.wait_for(choose, seconds):
                member.calls, member.reserved = member.calls + 1, alone
                self._members[member.name] = self._members.pop(member.name)
            return member

    def wait_until_alone(self, member: Member, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: member.calls == 1 or member.gone, seconds) and not member.gone

    def give_back(self, member: Member, alone: bool) -> None:
        with self._changed:
            member.calls -= 1
            member.reserved = member.reserved and not alone
            self._changed.notify_all()

    def lose(self, member: Member, cause: str | None = None) -> None:
        """If it was only out of reach for a moment, it is found again."""
        with self._changed:
            member.ready, member.gone = False, True
            self.trouble = cause or f"The last one, {member.name}, died or stopped answering."
            if self._members.get(member.name) is member:
                del self._members[member.name]
            self._changed.notify_all()

    def close(self) -> None:
        self._closing.set()
        self._thread.join(5)

    def _follow(self) -> None:
        while not self._closing.wait(_SECONDS_BETWEEN_LOOKS if self.ready() else _SECONDS_WHILE_EMPTY):
            with suppress(RayError):
                self._look()

    def _look(self) -> None:
        listed = ray.util.list_named_actors(all_namespaces=True)
        names = {each["name"] for each in listed if each["namespace"] == self._pool.namespace}
        with self._changed:
            known = dict(self._members)
        for name in known.keys() - names:
            self.lose(known[name])
        for name in sorted(names - known.keys()):
            with suppress(ValueError):  # It has died since.
                self._greet(Member(name, ray.get_actor(name, self._pool.namespace)))

    def _greet(self, member: Member) -> None:
        def answered(answer: Future[int]) -> None:
            if error := answer.exception():
                self.lose(member, str(self._pool.failure(error)))
            elif answer.result() != self._pool.version:
                self.trouble = (
                    f"{member.name} is refused: its node has scorer version {answer.result()}, and this capcritic "
                    f"has {self._pool.version}. Install the same capcritic on every node."
                )
                member.refused = True
                say(f"Warning: {self.trouble}")
            else:
                with self._changed:
                    member.ready = not member.gone
                    self._changed.notify_all()

        with self._changed:
            self._members[member.name] = member
        ask_version(member.actor).add_done_callback(answered)
