"""Calling a pool so that a dead or hung actor costs only time, and any failure is one `RewardError`."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from threading import Lock
from typing import Any

import ray
from ray.exceptions import RayActorError
from ray.util.metrics import Gauge

from capcritic.common.actors.roster import Member, PoolAddress, Roster, ask_version
from capcritic.common.deadline import Deadline, seconds_left
from capcritic.common.errors import DeadlineError, RewardError

MOST_CALLS = 1024
_SHARE_OF_DEADLINE_BEFORE_A_COPY = 1 / 24
# Calls that merely shared an actor with a fatal one die with it. Run alone, only the fatal one dies again.
_DEATHS_BEFORE_ALONE = 2
_SECONDS_BETWEEN_CHECKS = 0.25


@dataclass(frozen=True)
class _Attempt:
    member: Member
    alone: bool
    sent_at: float

    @property
    def age(self) -> float:
        return time.monotonic() - self.sent_at


class Dispatcher:
    def __init__(self, pool: PoolAddress) -> None:
        self._pool, self.roster = pool, Roster(pool)
        self._threads = ThreadPoolExecutor(MOST_CALLS, pool.title)
        self._calls, self._lock = 0, Lock()
        self._depth = Gauge("capcritic_queue_depth", "Calls that wait for an actor or are in one.", ("pool",))
        self._depth.set_default_tags({"pool": pool.title})

    def map(self, method: str, calls: Sequence[tuple[Any, ...]], seconds: float, sticky: bool = False) -> list[Any]:
        """Side by side. With `sticky`, call number `n` goes to actor number `n` while that one can take it."""
        with self._queued(len(calls)):
            first, *rest = (
                partial(self._call, method, arguments, seconds, number if sticky else None)
                for number, arguments in enumerate(calls)
            )
            others = [self._threads.submit(copy_context().run, job) for job in rest]
            return [first(), *(other.result() for other in others)]

    def check(self, seconds: float) -> None:
        """Raises unless some actor answers. It does not wait for the actor's work."""
        limit = min(seconds, seconds_left())
        deadline = Deadline(limit)
        asked: dict[Member, Future[int]] = {}
        while not any(answer.done() and not answer.exception() for answer in asked.values()):
            self._raise_unless_an_answer_can_come(deadline, limit)
            asked |= {member: ask_version(member.actor) for member in self.roster.ready() if member not in asked}
            time.sleep(0.005)

    def close(self) -> None:
        self.roster.close()
        self._threads.shutdown()

    @contextmanager
    def _queued(self, count: int) -> Iterator[None]:
        with self._lock:
            if self._calls + count > MOST_CALLS:
                raise RewardError(f"The queue of the {self._pool.title}s is full, at {MOST_CALLS:,} calls.")
            self._calls += count
            self._depth.set(self._calls)
        try:
            yield
        finally:
            with self._lock:
                self._calls -= count
                self._depth.set(self._calls)

    def _call(self, method: str, arguments: tuple[Any, ...], seconds: float, prefer: int | None) -> Any:
        limit = min(seconds, seconds_left())
        deadline, deaths = Deadline(limit), 0
        attempts: dict[Future[Any], _Attempt] = {}
        while True:
            if not deadline.seconds_left and limit == seconds:
                for stuck in (each for each in attempts.values() if each.age > seconds / 2):
                    ray.kill(stuck.member.actor)  # It shows signs of life, so the keeper would leave it.
            self._raise_unless_an_answer_can_come(deadline, limit)

            pause, alone = min(_SECONDS_BETWEEN_CHECKS, deadline.seconds_left), deaths >= _DEATHS_BEFORE_ALONE
            slow = [each.member for each in attempts.values() if each.age > seconds * _SHARE_OF_DEADLINE_BEFORE_A_COPY]
            if not attempts or (len(attempts) == 1 and slow and not alone):
                member = self.roster.take(0 if attempts else pause, slow, prefer, alone)
                if member and (answer := self._send(member, method, arguments, deadline, alone)):
                    attempts[answer] = _Attempt(member, alone, time.monotonic())

            wait(attempts, pause, FIRST_COMPLETED)
            for answer in [answer for answer, each in attempts.items() if answer.done() or each.member.gone]:
                attempt = attempts.pop(answer)
                if answer.done() and not answer.exception():
                    return answer.result()
                if answer.done() and not isinstance(answer.exception(), RayActorError):
                    raise self._pool.failure(answer.exception())
                self.roster.lose(attempt.member)
                deaths += 1
                if attempt.alone:
                    raise RewardError(f"A request killed {deaths} {self._pool.title}s in turn, the last one alone.")

    def _send(
        self, member: Member, method: str, arguments: tuple[Any, ...], deadline: Deadline, alone: bool
    ) -> Future[Any] | None:
        answer = None
        try:
            if not alone or self._is_idle_and_alive(member, deadline):
                answer = getattr(member.actor, method).remote(*arguments).future()
                # Also after the caller has gone: an actor that does not answer stays busy, and gets no more.
                answer.add_done_callback(lambda _: self.roster.give_back(member, alone))
        finally:
            if answer is None:
                self.roster.give_back(member, alone)
        return answer

    def _is_idle_and_alive(self, member: Member, deadline: Deadline) -> bool:
        """A node takes all its actors with it, and that must not count against the call that finds each one dead."""
        if not self.roster.wait_until_alone(member, deadline.seconds_left):
            return False
        answer = ask_version(member.actor)
        while not (answer.done() or member.gone) and deadline.seconds_left:
            wait([answer], _SECONDS_BETWEEN_CHECKS)
        return answer.done() and not answer.exception()

    def _raise_unless_an_answer_can_come(self, deadline: Deadline, limit: float) -> None:
        if self.roster.closed:
            raise RewardError(f"The pool of {self._pool.title}s is closed.")
        if self.roster.all_refused():
            raise RewardError(self.roster.trouble)
        if not deadline.seconds_left:
            cause = "" if self.roster.ready() else f" {self.roster.trouble}"
            raise DeadlineError(f"The {self._pool.title}s gave no answer in {round(limit, 1):g} seconds.{cause}")
