"""Frozen inverse document frequencies, as a hash table in flat arrays. A document is one image's references."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from capcritic.reward_server.kernels.compiler import helper, kernel
from capcritic.reward_server.kernels.ngrams import Ngrams, empty_slots, find_entry, home_slot, table_size


class IdfTable(NamedTuple):
    """Holds only n-grams of two images or more. The rest weigh the same as unseen ones, and are most of them."""

    keys: NDArray[np.uint64]
    weights: NDArray[np.float64]
    """A free slot (key 0) holds the weight of an unseen n-gram."""


def build_idf(references: Ngrams, image_starts: NDArray[np.int64]) -> IdfTable:
    bounds, distinct = references.starts[image_starts], np.empty_like(references.keys)
    distinct = distinct[: _distinct_per_image(references.keys, bounds, empty_slots(2, np.diff(bounds)), distinct)]
    distinct.sort()
    firsts = np.flatnonzero(np.append(True, distinct[1:] != distinct[:-1]))
    frequencies = np.diff(firsts, append=len(distinct))
    shared = frequencies > 1
    log_images, size = np.log(float(len(image_starts) - 1)), table_size(3 * int(shared.sum()))
    table = IdfTable(np.zeros(size, np.uint64), np.full(size, log_images))
    _fill(table, distinct[firsts[shared]], log_images - np.log(frequencies[shared]))
    return table


@helper
def slot_of(keys: NDArray[np.uint64], key: np.uint64) -> int:
    """The slot that holds `key`, or else the free one where it belongs."""
    mask = len(keys) - 1
    slot = home_slot(key, mask)
    while keys[slot] != key and keys[slot] != 0:
        slot = (slot + 1) & mask
    return slot


@kernel
def _distinct_per_image(
    keys: NDArray[np.uint64], bounds: NDArray[np.int64], slots: NDArray[np.int64], distinct: NDArray[np.uint64]
) -> int:
    total = 0
    for image in range(len(bounds) - 1):
        start = total
        for entry in range(bounds[image], bounds[image + 1]):
            slot = find_entry(slots, distinct, start, keys[entry])
            if slots[slot] < start:
                slots[slot], distinct[total] = total, keys[entry]
                total += 1
    return total


@kernel
def _fill(table: IdfTable, keys: NDArray[np.uint64], weights: NDArray[np.float64]) -> int:
    table_keys, table_weights = table
    for index in range(len(keys)):
        slot = slot_of(table_keys, keys[index])
        table_keys[slot], table_weights[slot] = keys[index], weights[index]
    return 0
