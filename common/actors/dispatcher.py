"""Sends calls to an actor pool, with retries, hedged requests and deadlines.

A dead or hung actor only delays a call. A call that cannot succeed raises `RewardError`.
"""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from threading import Lock
from typing import Any

import ray
from ray.exceptions import RayActorError
from ray.util.metrics import Gauge

from capcritic.common.actors.membership import Member, PoolMembership
from capcritic.common.actors.pool_address import PoolAddress, send_health_check
from capcritic.common.deadline import Deadline, seconds_left
from capcritic.common.errors import DeadlineError, RewardError

MAX_PENDING_CALLS = 1024
"""The limit on calls that are queued or running. Further calls fail at once."""

HEDGE_AFTER_FRACTION = 1 / 24
"""A call that has no answer after this fraction of its timeout is also sent to a second actor."""

HUNG_AFTER_FRACTION = 1 / 2
"""When a call times out, an actor that has had it for more than this fraction of the timeout is killed."""

ISOLATE_AFTER_DEATHS = 2
"""A call that has been on this many actors when they died is retried on an actor that runs nothing else.

A call that crashes its actor also fails the calls that share the actor. In isolation, only the faulty call fails again.
"""

_POLL_SECONDS = 0.25
_HEALTH_CHECK_POLL_SECONDS = 0.005


@dataclass(frozen=True)
class _Attempt:
    """One sending of a call to one actor."""

    member: Member
    isolated: bool
    sent_at: float

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self.sent_at


@dataclass
class _Call:
    """One call of an actor's method, and the state of its retries."""

    method: str
    arguments: tuple[Any, ...]
    timeout_seconds: float
    deadline: Deadline
    """The end of the timeout, or the calling thread's deadline if that comes first."""
    preferred_index: int | None
    may_hedge: bool
    attempts: dict[Future[Any], _Attempt] = field(default_factory=dict)
    """The attempts that are in flight, keyed by the futures of their answers."""
    actor_deaths: int = 0

    def members_slower_than(self, fraction: float) -> list[Member]:
        """Returns the actors that have had this call for more than a fraction of its timeout."""
        threshold_seconds = self.timeout_seconds * fraction
        return [attempt.member for attempt in self.attempts.values() if attempt.elapsed_seconds > threshold_seconds]


class Dispatcher:
    """The client of an actor pool. Any number of threads can share one."""

    def __init__(self, pool: PoolAddress) -> None:
        self._pool = pool
        self.membership = PoolMembership(pool)
        self._threads = ThreadPoolExecutor(MAX_PENDING_CALLS, thread_name_prefix=pool.title)
        self._pending_calls = 0
        self._pending_calls_lock = Lock()
        self._queue_depth = Gauge("capcritic_queue_depth", "Calls that wait for an actor or are in one.", ("pool",))
        self._queue_depth.set_default_tags({"pool": pool.title})

    def map(
        self,
        method: str,
        calls: Sequence[tuple[Any, ...]],
        seconds: float,
        sticky: bool = False,
        may_hedge: bool = True,
    ) -> list[Any]:
        """Calls `method` once for each tuple of arguments, concurrently, and returns the results in order.

        Each call times out after `seconds`. If `sticky` is true, call number `n` goes to actor number `n` whenever
        that actor has capacity. Turn `may_hedge` off for a call that costs money, so that it never runs twice at once.
        """
        with self._count_as_pending(len(calls)):
            jobs = []
            for index, arguments in enumerate(calls):
                preferred_index = index if sticky else None
                jobs.append(partial(self._call, method, arguments, seconds, preferred_index, may_hedge))

            # The first job runs in this thread. The other jobs get a copy of its context, which holds the deadline.
            first_job, *other_jobs = jobs
            futures = [self._threads.submit(copy_context().run, job) for job in other_jobs]
            results = [first_job()]
            results.extend(future.result() for future in futures)
            return results

    def check(self, seconds: float) -> None:
        """Raises `RewardError` unless an actor answers a health check in time. A busy actor answers at once."""
        allowed_seconds = min(seconds, seconds_left())
        deadline = Deadline(allowed_seconds)
        health_checks: dict[Member, Future[int]] = {}

        while not any(_has_succeeded(health_check) for health_check in health_checks.values()):
            self._raise_if_no_answer_is_possible(deadline, allowed_seconds)
            for member in self.membership.ready():
                if member not in health_checks:
                    health_checks[member] = send_health_check(member.actor)
            time.sleep(_HEALTH_CHECK_POLL_SECONDS)

    def close(self) -> None:
        """Fails any pending calls and stops this client's threads. The actors keep running."""
        self.membership.close()
        self._threads.shutdown()

    @contextmanager
    def _count_as_pending(self, call_count: int) -> Iterator[None]:
        """Counts calls as pending for the length of the block. Raises `RewardError` if the queue has no room."""
        with self._pending_calls_lock:
            if self._pending_calls + call_count > MAX_PENDING_CALLS:
                raise RewardError(f"The queue of the {self._pool.title}s is full, at {MAX_PENDING_CALLS:,} calls.")
            self._pending_calls += call_count
            self._queue_depth.set(self._pending_calls)
        try:
            yield
        finally:
            with self._pending_calls_lock:
                self._pending_calls -= call_count
                self._queue_depth.set(self._pending_calls)

    def _call(
        self,
        method: str,
        arguments: tuple[Any, ...],
        timeout_seconds: float,
        preferred_index: int | None,
        may_hedge: bool,
    ) -> Any:
        """Makes one call, and retries or hedges it until it has an answer or its deadline passes."""
        allowed_seconds = min(timeout_seconds, seconds_left())
        # If the caller's own deadline is shorter, a timeout does not show that an actor is hung.
        has_full_timeout = allowed_seconds == timeout_seconds
        call = _Call(
            method=method,
            arguments=arguments,
            timeout_seconds=timeout_seconds,
            deadline=Deadline(allowed_seconds),
            preferred_index=preferred_index,
            may_hedge=may_hedge,
        )

        while True:
            if has_full_timeout and not call.deadline.seconds_left:
                # A hung actor still answers health checks, so the pool's supervisor would never replace it.
                for member in call.members_slower_than(HUNG_AFTER_FRACTION):
                    ray.kill(member.actor)
            self._raise_if_no_answer_is_possible(call.deadline, allowed_seconds)

            poll_seconds = min(_POLL_SECONDS, call.deadline.seconds_left)
            self._start_attempt_if_needed(call, poll_seconds)
            wait(call.attempts, poll_seconds, FIRST_COMPLETED)

            answer = self._collect_answer(call)
            if answer is not None:
                return answer.result()

    def _start_attempt_if_needed(self, call: _Call, poll_seconds: float) -> None:
        """Sends the call if no attempt is in flight, or hedges it if its only attempt is slow."""
        isolated = call.actor_deaths >= ISOLATE_AFTER_DEATHS
        slow_members = call.members_slower_than(HEDGE_AFTER_FRACTION)
        should_hedge = call.may_hedge and len(call.attempts) == 1 and bool(slow_members) and not isolated
        if call.attempts and not should_hedge:
            return

        # A hedged request does not wait for a free actor, since the first attempt may answer at any moment.
        wait_seconds = 0 if should_hedge else poll_seconds
        member = self.membership.acquire(
            wait_seconds, exclude=slow_members, preferred_index=call.preferred_index, exclusive=isolated
        )
        if member is None:
            return

        future = self._send(call, member, isolated)
        if future is not None:
            call.attempts[future] = _Attempt(member, isolated, sent_at=time.monotonic())

    def _send(self, call: _Call, member: Member, isolated: bool) -> Future[Any] | None:
        """Sends the call to an actor that was acquired for it, and returns the future of the answer.

        An `isolated` call first waits until the actor is idle and healthy. If that wait fails, the result is None.
        """
        future = None
        try:
            if not isolated or self._wait_until_idle_and_healthy(member, call.deadline):
                sent = getattr(member.actor, call.method).remote(*call.arguments).future()
                future = self._release_when_answered(sent, member, isolated)
        finally:
            if future is None:
                self.membership.release(member, exclusive=isolated)
        return future

    def _release_when_answered(self, sent: Future[Any], member: Member, isolated: bool) -> Future[Any]:
        """Returns a future that gets the outcome of `sent`, once the actor has been released.

        Only an answer releases the actor, even after the caller has given up. So an actor that never answers counts as
        busy. The release comes first, or the caller's next call would find a healthy actor as busy as a frozen one.
        """
        answer: Future[Any] = Future()

        def release_and_answer(_: Future[Any]) -> None:
            self.membership.release(member, exclusive=isolated)
            error = sent.exception()
            if error:
                answer.set_exception(error)
            else:
                answer.set_result(sent.result())

        sent.add_done_callback(release_and_answer)
        return answer

    def _collect_answer(self, call: _Call) -> Future[Any] | None:
        """Removes the attempts that have ended, and returns the future of a successful attempt, or None.

        Raises `RewardError` if the actor's method raised, or if the call killed an actor that ran nothing else.
        """
        ended = [future for future, attempt in call.attempts.items() if future.done() or attempt.member.removed]
        for future in ended:
            attempt = call.attempts.pop(future)
            if future.done():
                error = future.exception()
                if not error:
                    return future
                if not isinstance(error, RayActorError):
                    raise self._pool.to_reward_error(error)

            self.membership.remove(attempt.member)
            call.actor_deaths += 1
            if attempt.isolated:
                raise RewardError(
                    f"A request killed {call.actor_deaths} {self._pool.title}s in turn, the last one alone."
                )
        return None

    def _wait_until_idle_and_healthy(self, member: Member, deadline: Deadline) -> bool:
        """Returns whether the actor finishes its other calls and then passes a health check, before the deadline.

        All actors of a node die with it. Without the health check, a call that tried those dead actors one after
        another would be blamed for killing them.
        """
        if not self.membership.wait_until_drained(member, deadline.seconds_left):
            return False

        health_check = send_health_check(member.actor)
        while not health_check.done() and not member.removed and deadline.seconds_left:
            wait([health_check], _POLL_SECONDS)
        return _has_succeeded(health_check)

    def _raise_if_no_answer_is_possible(self, deadline: Deadline, allowed_seconds: float) -> None:
        if self.membership.closed:
            raise RewardError(f"The pool of {self._pool.title}s is closed.")
        if self.membership.all_have_wrong_version():
            raise RewardError(self.membership.last_problem)
        if not deadline.seconds_left:
            message = f"The {self._pool.title}s gave no answer in {round(allowed_seconds, 1):g} seconds."
            if not self.membership.ready():
                message += f" {self.membership.last_problem}"
            raise DeadlineError(message)


def _has_succeeded(future: Future[Any]) -> bool:
    return future.done() and not future.exception()
