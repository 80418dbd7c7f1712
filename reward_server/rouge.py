"""ROUGE-L, compiled. As in pycocoevalcap, the best precision and the best recall may come from two references."""

import numpy as np
from numpy.typing import NDArray

from capcritic.reward_server.candidates import Candidates
from capcritic.reward_server.compiler import compiled, inlined
from capcritic.reward_server.ngrams import find_entry, table_size
from capcritic.reward_server.reference_set import ReferenceSet
from capcritic.reward_server.sequences import Sequences, words_of

_BETA = 1.2
# A block of positions fits an int64 with room for the carry of an addition.
_BITS = 62
_FULL = (1 << _BITS) - 1


def rouge_l(candidates: Candidates, references: ReferenceSet) -> NDArray[np.float64]:
    words = words_of(candidates.tokenized, candidates.with_end_token)
    return _score(references.words, references.cider.image_starts, words, candidates.images, int(candidates.end_token))


@inlined
def _advance(row: NDArray[np.int64], positions: NDArray[np.int64]) -> int:
    """Read one reference word, found at `positions` of the caption. Gives 1 if the common subsequence grows.

    `row` is a row of the usual table, with a 0 bit wherever its value steps up (Crochemore et al., 2001).
    """
    carry = 0
    for block in range(len(row)):
        matched = row[block] & positions[block]
        total = row[block] + matched + carry
        carry = total >> _BITS
        row[block] = (total | (row[block] - matched)) & _FULL
    return carry


@compiled
def _score(
    references: Sequences,
    image_starts: NDArray[np.int64],
    candidates: Sequences,
    images: NDArray[np.int64],
    with_end: int,
) -> NDArray[np.float64]:
    words, starts = candidates
    reference_words, reference_starts = references
    scores = np.zeros(len(images))
    for caption in range(len(images)):
        own = words[starts[caption] : starts[caption + 1]]
        slots = np.full(table_size(4 * len(own)), -1, np.int64)
        # By the place where a word first stands, a bit for each place where it does.
        positions = np.zeros((len(own), len(own) // _BITS + 1), np.int64)
        for place in range(len(own)):
            slot = find_entry(slots, own, 0, own[place])
            if slots[slot] < 0:
                slots[slot] = place
            positions[slots[slot], place // _BITS] |= 1 << (place % _BITS)

        precision = recall = 0.0
        for reference in range(image_starts[images[caption]], image_starts[images[caption] + 1]):
            theirs = reference_words[reference_starts[reference] : reference_starts[reference + 1] - 1 + with_end]
            row, common = np.full(positions.shape[1], _FULL, np.int64), 0
            for word in theirs:
                first = slots[find_entry(slots, own, 0, word)]
                if first >= 0:
                    common += _advance(row, positions[first])
            if common:
                precision, recall = max(precision, common / len(own)), max(recall, common / len(theirs))
        if precision:
            scores[caption] = (1 + _BETA**2) * precision * recall / (recall + _BETA**2 * precision)
    return scores
