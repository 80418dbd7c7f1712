"""Threads and a bounded queue for each kind of work, so that a slow kind holds up no other."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Lock
from typing import TypeVar

from capcritic.common.deadline import Deadline, current_deadline
from capcritic.reward_server.service import limits

Result = TypeVar("Result")


class Budget:
    def __init__(self, of_what: str, limit: int) -> None:
        self._of_what, self._left, self._lock = of_what, limit, Lock()

    def take(self, amount: int) -> None:
        with self._lock:
            if amount > self._left:
                raise limits.Refusal(429, f"The server has too many {self._of_what} in progress. Try again shortly.")
            self._left -= amount

    def give_back(self, amount: int) -> None:
        with self._lock:
            self._left += amount


class Lane:
    def __init__(self, of_what: str, threads: int, capacity: int) -> None:
        self._threads, self._budget = ThreadPoolExecutor(threads, of_what), Budget(of_what, capacity)
        self._deadlines: dict[object, Deadline] = {}

    async def run(self, work: Callable[[], Result], weight: int = 1) -> Result:
        """Under the caller's deadline. The work keeps its place until its thread ends, even if the caller gives up."""
        deadline = current_deadline()

        def in_time() -> Result:
            with deadline.applied():
                return work()

        def release(done: Future[Result]) -> None:
            del self._deadlines[done]
            self._budget.give_back(weight)

        self._budget.take(weight)
        future = self._threads.submit(in_time)
        self._deadlines[future] = deadline
        future.add_done_callback(release)
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        for deadline in list(self._deadlines.values()):
            deadline.expire()
        self._threads.shutdown(wait=False, cancel_futures=True)


class Lanes:
    def __init__(self) -> None:
        self.quick = Lane("scoring requests", threads=4, capacity=1024)
        self.large = Lane("large scoring requests", threads=2, capacity=256)
        # Many threads, which mostly wait, so that the embedding server has requests to merge. It counts in texts.
        self.embedding = Lane("hinge requests", threads=64, capacity=2 * limits.TEXTS_PER_HINGE_REQUEST)
        self.evaluating = Lane("evaluations", threads=1, capacity=8)
        self.store = Lane("calls to the store", threads=8, capacity=256)
        self.creating = Lane("uploads", threads=1, capacity=8)
        self.loading = Lane("loads of reference sets", threads=2, capacity=16)
        self.fitting = Lane("fits of the hinge reward", threads=1, capacity=16)
        self.checking = Lane("readiness checks", threads=4, capacity=64)

    def close(self) -> None:
        for lane in vars(self).values():
            lane.close()
