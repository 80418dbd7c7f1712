"""ROUGE-L, compiled. As in pycocoevalcap, the best precision and the best recall may come from two references."""

import numpy as np
from numpy.typing import NDArray

from capcritic.common.compiler import helper, kernel
from capcritic.embedder.serving.models import Models
from capcritic.reward_server.kernels.ngrams import Sequences, empty_slots, find_entry, hash_words
from capcritic.reward_server.rewards.base import Batch, Reward, Table
from capcritic.reward_server.rewards.traits import Traits
from capcritic.reward_server.sets.caption_set import CaptionSet

_BETA = 1.2
# A block of positions fits an int64 with room for the carry of an addition.
_BITS = 62
_FULL = (1 << _BITS) - 1


class RougeL(Reward):
    traits = Traits(title="ROUGE_L")
    needs = ("references",)

    def prepare(self, data: CaptionSet, models: Models) -> Sequences:
        return data.derived(_words)

    def score(self, batch: Batch, state: Sequences) -> Table:
        words = _words_of(batch.tokenized, batch.with_end_token)
        lengths = np.diff(words.starts)
        longest = int(lengths.max(initial=0))
        blocks, scores = longest // _BITS + 1, np.zeros(len(lengths))
        scratch = (empty_slots(4, lengths), np.empty((longest, blocks), np.int64), np.empty(blocks, np.int64))
        theirs = (batch.data.derived(_words), batch.data.image_starts)
        _score(*theirs, words, batch.numbers, batch.end_token, *scratch, scores)
        return scores


def _words(data: CaptionSet) -> Sequences:
    return _words_of(data.tokenized, np.ones(data.image_starts[-1], np.bool_))


def _words_of(tokenized: list[str], ended: NDArray[np.bool_]) -> Sequences:
    words, lengths = hash_words(tokenized, ended)
    return Sequences(words, np.append(0, lengths.cumsum()))


@helper
def _advance(row: NDArray[np.int64], positions: NDArray[np.int64], blocks: int) -> int:
    """Read one reference word, found at `positions` of the caption. Gives 1 if the common subsequence grows.

    `row` is a row of the usual table, with a 0 bit wherever its value steps up (Crochemore et al., 2001).
    """
    carry = 0
    for block in range(blocks):
        matched = row[block] & positions[block]
        total = row[block] + matched + carry
        carry = total >> _BITS
        row[block] = (total | (row[block] - matched)) & _FULL
    return carry


@kernel
def _score(
    references: Sequences,
    image_starts: NDArray[np.int64],
    candidates: Sequences,
    images: NDArray[np.int64],
    with_end: int,
    slots: NDArray[np.int64],
    positions: NDArray[np.int64],
    row: NDArray[np.int64],
    scores: NDArray[np.float64],
) -> int:
    words, starts = candidates
    reference_words, reference_starts = references
    for caption in range(len(images)):
        start, length = starts[caption], starts[caption + 1] - starts[caption]
        blocks = length // _BITS + 1
        # By the place where a word first stands, `positions` has a bit for each place where it does.
        for place in range(length):
            for block in range(blocks):
                positions[place, block] = 0
            slot = find_entry(slots, words, start, words[start + place])
            if slots[slot] < start:
                slots[slot] = start + place
            positions[slots[slot] - start, place // _BITS] |= 1 << (place % _BITS)

        precision = recall = 0.0
        for reference in range(image_starts[images[caption]], image_starts[images[caption] + 1]):
            first, last = reference_starts[reference], reference_starts[reference + 1] - 1 + with_end
            common = 0
            for block in range(blocks):
                row[block] = _FULL
            for theirs in range(first, last):
                ours = slots[find_entry(slots, words, start, reference_words[theirs])]
                if ours >= start:
                    common += _advance(row, positions[ours - start], blocks)
            if common:
                precision, recall = max(precision, common / length), max(recall, common / (last - first))
        if precision:
            scores[caption] = (1 + _BETA**2) * precision * recall / (recall + _BETA**2 * precision)
    return 0
