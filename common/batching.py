"""Dividing work into batches, and doing it beside other work."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

Thing = TypeVar("Thing")


def batches_by_weight(things: Iterable[Thing], weight: Callable[[Thing], int], limit: int) -> Iterator[list[Thing]]:
    """In order. A thing that is over the limit by itself is a batch of its own."""
    batch: list[Thing] = []
    total = 0
    for thing in things:
        if batch and total + weight(thing) > limit:
            yield batch
            batch, total = [], 0
        batch.append(thing)
        total += weight(thing)
    if batch:
        yield batch


def in_a_thread(work: Callable[[], Thing]) -> Future[Thing]:
    """An executor's thread would hold up Ctrl-C and the exit, for as long as the work takes."""
    done: Future[Thing] = Future()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            done.set_result(work())
        except Exception as error:  # Whatever it is, the caller is waiting to hear of it.
            done.set_exception(error)

    Thread(target=run, daemon=True).start()
    return done
