"""chrF, compiled. It follows sacrebleu's defaults, on a scale of 0 to 1: raw text, orders 1 to 6, beta 2."""

import numpy as np
from numpy.typing import NDArray

from capcritic.reward_server.candidates import Candidates
from capcritic.reward_server.compiler import compiled, inlined
from capcritic.reward_server.ngrams import HASH_START, extend_hash, find_entry, table_size
from capcritic.reward_server.reference_set import ReferenceSet
from capcritic.reward_server.sequences import Sequences, characters_of

_ORDERS = 6
_BETA = 2
# The statistics hold each of these three counts of n-grams for every order.
_WRITTEN, _WANTED, _MATCHED = 0, _ORDERS, 2 * _ORDERS


def chrf_statistics(candidates: Candidates, references: ReferenceSet) -> NDArray[np.float64]:
    """A row per caption, against the reference that suits it best. A corpus's row is the sum of its captions' rows."""
    characters, image_starts = (
        characters_of(candidates.captions, candidates.with_end_token),
        references.cider.image_starts,
    )
    return _statistics(references.characters, image_starts, characters, candidates.images, int(candidates.end_token))


@compiled
def chrf_scores(statistics: NDArray[np.float64]) -> NDArray[np.float64]:
    scores = np.empty(len(statistics))
    for row in range(len(statistics)):
        scores[row] = _percent(statistics[row]) / 100
    return scores


@inlined
def _percent(row: NDArray[np.float64]) -> float:
    """With sacrebleu's order of operations, so that a tie between two references falls the same way."""
    precision = recall = 0.0
    orders = 0
    for order in range(_ORDERS):
        if row[_WRITTEN + order] > 0:
            precision += row[_MATCHED + order] / row[_WRITTEN + order]
            recall += row[_MATCHED + order] / row[_WANTED + order]
            orders += 1
    if precision == 0:
        return 0.0
    precision, recall = precision / orders, recall / orders
    return 100 * ((1 + _BETA**2) * precision * recall / (_BETA**2 * precision + recall))


@compiled
def _statistics(
    references: Sequences,
    image_starts: NDArray[np.int64],
    candidates: Sequences,
    images: NDArray[np.int64],
    with_end: int,
) -> NDArray[np.float64]:
    characters, starts = candidates
    reference_characters, reference_starts = references
    statistics = np.zeros((len(images), 3 * _ORDERS))
    row = np.empty(3 * _ORDERS)
    for caption in range(len(images)):
        own = characters[starts[caption] : starts[caption + 1]]
        keys, counts, distinct = np.empty(_ORDERS * len(own), np.uint64), np.zeros(_ORDERS * len(own), np.int32), 0
        slots = np.full(table_size(4 * len(keys)), -1, np.int64)
        for first in range(len(own)):
            key = HASH_START
            for order in range(min(_ORDERS, len(own) - first)):
                key = extend_hash(key, np.uint64(own[first + order]))
                slot = find_entry(slots, keys, 0, key)
                if slots[slot] < 0:
                    slots[slot], keys[distinct] = distinct, key
                    distinct += 1
                counts[slots[slot]] += 1

        best = -1.0
        for reference in range(image_starts[images[caption]], image_starts[images[caption] + 1]):
            theirs = reference_characters[reference_starts[reference] : reference_starts[reference + 1] - 1 + with_end]
            unmatched = counts.copy()
            for order in range(_ORDERS):
                row[_WANTED + order] = max(len(theirs) - order, 0)
                row[_WRITTEN + order] = max(len(own) - order, 0) if len(theirs) > order else 0
                row[_MATCHED + order] = 0
            for first in range(len(theirs)):
                key = HASH_START
                for order in range(min(_ORDERS, len(theirs) - first)):
                    key = extend_hash(key, np.uint64(theirs[first + order]))
                    ours = slots[find_entry(slots, keys, 0, key)]
                    if ours < 0:
                        break  # Then the caption has no longer n-gram that starts so, either.
                    if unmatched[ours]:
                        unmatched[ours] -= 1
                        row[_MATCHED + order] += 1
            percent = _percent(row)
            if percent > best:
                best = percent
                for column in range(len(row)):  # numba takes seconds longer to compile an assignment of a whole row.
                    statistics[caption, column] = row[column]
    return statistics
