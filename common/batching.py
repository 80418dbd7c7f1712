"""Splits work into batches, and runs work in a background thread."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def batches_by_weight(items: Iterable[Item], weight: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    """Yields the items in order, in batches whose total weight is at most `limit`.

    An item that is heavier than the limit is a batch by itself.
    """
    batch: list[Item] = []
    batch_weight = 0
    for item in items:
        item_weight = weight(item)
        if batch and batch_weight + item_weight > limit:
            yield batch
            batch = []
            batch_weight = 0
        batch.append(item)
        batch_weight += item_weight
    if batch:
        yield batch


def run_in_daemon_thread(work: Callable[[], Result]) -> Future[Result]:
    """Runs a function in a new daemon thread, and returns a future of its result.

    An executor is not used, because its thread would delay Ctrl-C and the process's exit until the work was done.
    """
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:  # Every error must reach the caller, which is waiting on the future.
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future
