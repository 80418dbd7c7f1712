"""Threads and a bounded queue for each kind of work, so that a slow kind holds up no other."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Lock
from typing import Any, TypeVar

from capcritic.common.deadline import Deadline, current_deadline
from capcritic.reward_server.http import limits

Result = TypeVar("Result")
# A queue of slow work can be too long well before it is full. A refusal now is better than a timeout later.
_SHARE_OF_DEADLINE_IN_A_QUEUE = 0.25


class Budget:
    def __init__(self, of_what: str, limit: int) -> None:
        self._of_what, self._left, self._lock = of_what, limit, Lock()

    def take(self, amount: int) -> None:
        with self._lock:
            if amount > self._left:
                raise self.overloaded()
            self._left -= amount

    def overloaded(self) -> limits.Refusal:
        return limits.Refusal(429, f"The server has too many {self._of_what} in progress. Try again shortly.")

    def give_back(self, amount: int) -> None:
        with self._lock:
            self._left += amount


class Lane:
    def __init__(self, of_what: str, threads: int, capacity: int) -> None:
        self._threads, self._budget = ThreadPoolExecutor(threads, of_what), Budget(of_what, capacity)
        self._jobs: dict[Future[Any], tuple[float, Deadline]] = {}

    async def run(self, work: Callable[[], Result], weight: int = 1) -> Result:
        """Under the caller's deadline. The work keeps its place until its thread ends, even if the caller gives up."""
        deadline = current_deadline()

        def in_time() -> Result:
            with deadline.applied():
                return work()

        def release(done: Future[Result]) -> None:
            del self._jobs[done]
            self._budget.give_back(weight)

        if self._seconds_behind() > _SHARE_OF_DEADLINE_IN_A_QUEUE * deadline.seconds_left:
            raise self._budget.overloaded()
        self._budget.take(weight)
        future = self._threads.submit(in_time)
        self._jobs[future] = time.monotonic(), deadline
        future.add_done_callback(release)
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        for _, deadline in self._jobs.copy().values():
            deadline.expire()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _seconds_behind(self) -> float:
        """How long the first job in the queue has waited for a thread."""
        queued = (since for job, (since, _) in self._jobs.copy().items() if not (job.running() or job.done()))
        return time.monotonic() - next(queued, math.inf)


class Lanes:
    def __init__(self) -> None:
        self.quick = Lane("scoring requests", threads=4, capacity=1024)
        self.large = Lane("large scoring requests", threads=2, capacity=256)
        # Many threads, which mostly wait, so that the model server has requests to merge. It counts in texts.
        self.with_models = Lane("requests for models", threads=64, capacity=2 * limits.TEXTS_FOR_MODELS)
        self.evaluating = Lane("evaluations", threads=1, capacity=8)
        self.store = Lane("calls to the store", threads=8, capacity=256)
        self.creating = Lane("uploads", threads=1, capacity=8)
        self.loading = Lane("loads of reference sets", threads=2, capacity=16)
        self.fitting = Lane("preparations of rewards", threads=1, capacity=16)
        self.checking = Lane("readiness checks", threads=4, capacity=64)

    def close(self) -> None:
        for lane in vars(self).values():
            lane.close()
