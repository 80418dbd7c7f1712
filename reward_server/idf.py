"""Frozen inverse document frequencies, as a hash table in flat arrays. A document is one image's references."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from capcritic.reward_server.compiler import compiled, inlined
from capcritic.reward_server.ngrams import Ngrams, home_slot, table_size


class IdfTable(NamedTuple):
    """Holds only n-grams of two images or more. The rest weigh the same as unseen ones, and are most of them."""

    keys: NDArray[np.uint64]
    weights: NDArray[np.float64]
    """A free slot (key 0) holds the weight of an unseen n-gram."""


def build_idf(references: Ngrams, image_starts: NDArray[np.int64]) -> IdfTable:
    keys = _distinct_per_image(references.keys, references.starts[image_starts])
    keys, frequencies = np.unique(keys, return_counts=True)
    shared = frequencies > 1
    log_images = np.log(float(len(image_starts) - 1))
    return IdfTable(*_fill(keys[shared], log_images - np.log(frequencies[shared]), log_images))


@inlined
def slot_of(keys: NDArray[np.uint64], key: np.uint64) -> int:
    """The slot that holds `key`, or else the free one where it belongs."""
    mask = len(keys) - 1
    slot = home_slot(key, mask)
    while keys[slot] != key and keys[slot] != 0:
        slot = (slot + 1) & mask
    return slot


@compiled
def _distinct_per_image(keys: NDArray[np.uint64], bounds: NDArray[np.int64]) -> NDArray[np.uint64]:
    distinct = np.empty_like(keys)
    total = 0
    for image in range(len(bounds) - 1):
        seen = np.zeros(table_size(2 * (bounds[image + 1] - bounds[image])), np.uint64)
        for key in keys[bounds[image] : bounds[image + 1]]:
            slot = slot_of(seen, key)
            if seen[slot] == 0:
                seen[slot] = distinct[total] = key
                total += 1
    return distinct[:total]


@compiled
def _fill(
    keys: NDArray[np.uint64], weights: NDArray[np.float64], unseen_weight: float
) -> tuple[NDArray[np.uint64], NDArray[np.float64]]:
    table_keys = np.zeros(table_size(3 * len(keys)), np.uint64)
    table_weights = np.full(len(table_keys), unseen_weight)
    for index in range(len(keys)):
        slot = slot_of(table_keys, keys[index])
        table_keys[slot], table_weights[slot] = keys[index], weights[index]
    return table_keys, table_weights
