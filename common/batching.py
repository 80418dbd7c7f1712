"""Dividing things of unequal size into batches."""

from collections.abc import Callable, Iterable, Iterator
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
