"""Randomness as a function of the seed and the step, so a resumed run repeats itself without any generator state."""

import hashlib
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


def derive_seed(*parts: int | str) -> int:
    """Returns a 56-bit seed that depends on all of `parts`, such as the run's seed, a stage's name and a step."""
    digest = hashlib.sha256(repr(parts).encode()).digest()
    return int.from_bytes(digest[:7])


def batch_rows(seed: int, count: int, batch_size: int, step: int) -> NDArray[np.int64]:
    """Returns batch number `step` of an endless stream that goes through `range(count)` in a new order each epoch."""
    start = step * batch_size
    stop = start + batch_size
    first_epoch = start // count
    last_epoch = (stop - 1) // count

    pieces = []
    for epoch in range(first_epoch, last_epoch + 1):
        epoch_start = epoch * count
        order = _epoch_order(seed, count, epoch)
        pieces.append(order[max(start - epoch_start, 0) : stop - epoch_start])
    return np.concatenate(pieces)


@lru_cache(maxsize=2)
def _epoch_order(seed: int, count: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(count)
