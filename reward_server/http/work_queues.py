"""Bounded work queues, which run blocking work on threads and shed load with a 429 when they are overloaded.

Each kind of work has its own queue and threads, so that a slow kind does not hold up the other kinds.
"""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Lock
from typing import Any, TypeVar

from capcritic.common.deadline import Deadline, current_deadline
from capcritic.reward_server.http import limits
from capcritic.reward_server.http.limits import HttpError

Result = TypeVar("Result")

# A new job is refused if the oldest queued job has waited for more than this fraction of the new job's time left. A
# queue of slow work can be too long well before it is full, and a quick refusal is better than a timeout.
_SHED_LOAD_AFTER_FRACTION = 0.25


class CapacityLimiter:
    """A thread-safe limit on the amount of work in progress. It is like a semaphore that fails instead of blocking."""

    def __init__(self, description: str, capacity: int) -> None:
        """Creates a limiter. `description` names the work in error messages, as a plural such as "uploads"."""
        self._description = description
        self._available = capacity
        self._lock = Lock()

    def acquire(self, amount: int) -> None:
        """Reserves some of the capacity. Raises a 429 error if too little is left."""
        with self._lock:
            if amount > self._available:
                raise self.overload_error()
            self._available -= amount

    def release(self, amount: int) -> None:
        """Frees capacity that `acquire` reserved."""
        with self._lock:
            self._available += amount

    def overload_error(self) -> HttpError:
        """Returns the error that tells a client to try again later."""
        return HttpError(429, f"The server has too many {self._description} in progress. Try again shortly.")


class WorkQueue:
    """A thread pool with a limit on the total weight of its running and queued jobs."""

    def __init__(self, description: str, threads: int, capacity: int) -> None:
        self._executor = ThreadPoolExecutor(threads, thread_name_prefix=description)
        self._limiter = CapacityLimiter(description, capacity)
        # The time at which each unfinished job was submitted, and its deadline. The oldest job is first.
        self._jobs: dict[Future[Any], tuple[float, Deadline]] = {}

    async def run(self, function: Callable[[], Result], weight: int = 1) -> Result:
        """Calls a function on a thread, under the caller's deadline. Raises a 429 error if the queue is overloaded.

        A running job counts against the capacity until it ends, even if the caller has stopped waiting for it.
        """
        deadline = current_deadline()

        def call_with_deadline() -> Result:
            with deadline.applied():
                return function()

        def release_capacity(finished_job: Future[Result]) -> None:
            del self._jobs[finished_job]
            self._limiter.release(weight)

        if self._queueing_delay() > _SHED_LOAD_AFTER_FRACTION * deadline.seconds_left:
            raise self._limiter.overload_error()
        self._limiter.acquire(weight)

        job = self._executor.submit(call_with_deadline)
        self._jobs[job] = (time.monotonic(), deadline)
        job.add_done_callback(release_capacity)
        return await asyncio.wrap_future(job)

    def close(self) -> None:
        """Cancels the queued jobs, and makes the running jobs stop at their next deadline check."""
        for _, deadline in self._jobs.copy().values():
            deadline.expire()
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _queueing_delay(self) -> float:
        """Returns the seconds that the oldest queued job has waited for a thread, or -inf if no job is queued."""
        # The dict is copied because other threads remove jobs from it as they finish.
        for job, (submitted_at, _) in self._jobs.copy().items():
            if not (job.running() or job.done()):
                return time.monotonic() - submitted_at
        return -math.inf


class WorkQueues:
    """The server's work queues, one for each kind of work."""

    def __init__(self) -> None:
        self.quick_scoring = WorkQueue("scoring requests", threads=4, capacity=1024)
        self.slow_scoring = WorkQueue("large scoring requests", threads=2, capacity=256)
        # These threads mostly wait. There are many, so that the model server has several requests to batch. A job's
        # weight here is its number of texts.
        self.model_scoring = WorkQueue("requests for models", threads=64, capacity=2 * limits.MAX_TEXTS_FOR_MODELS)
        self.evaluations = WorkQueue("evaluations", threads=1, capacity=8)
        self.store_calls = WorkQueue("calls to the store", threads=8, capacity=256)
        self.uploads = WorkQueue("uploads", threads=1, capacity=8)
        self.set_loading = WorkQueue("loads of reference sets", threads=2, capacity=16)
        self.reward_preparation = WorkQueue("preparations of rewards", threads=1, capacity=16)
        self.readiness_checks = WorkQueue("readiness checks", threads=4, capacity=64)

    def close(self) -> None:
        """Closes every queue."""
        for queue in vars(self).values():
            queue.close()
