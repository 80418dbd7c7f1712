"""Randomness as a function of the seed and the step. A resumed run needs no generator state to repeat itself."""

import hashlib
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


def derive_seed(*parts: int | str) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


def batch_rows(seed: int, count: int, batch_size: int, step: int) -> NDArray[np.int64]:
    """Batch number `step` of an endless stream that goes through `range(count)` in a new order each epoch."""
    start, stop = step * batch_size, (step + 1) * batch_size
    return np.concatenate(
        [
            _epoch_order(seed, count, epoch)[max(start - epoch * count, 0) : stop - epoch * count]
            for epoch in range(start // count, (stop - 1) // count + 1)
        ]
    )


@lru_cache(maxsize=2)
def _epoch_order(seed: int, count: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(count)
