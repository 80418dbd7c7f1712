"""Computes ROUGE-L with a compiled kernel, which finds the longest common subsequence (LCS) by bit-parallelism."""

import numpy as np
from numpy.typing import NDArray

from capcritic.common.compiler import kernel, kernel_helper
from capcritic.embedder.serving.models import Models
from capcritic.reward_server.kernels.ngrams import Sequences, empty_slots, find_entry, hash_words
from capcritic.reward_server.rewards.base import FloatArray, Reward
from capcritic.reward_server.rewards.batch import Batch
from capcritic.reward_server.rewards.traits import Traits
from capcritic.reward_server.sets.caption_set import CaptionSet

_BETA = 1.2
_SLOTS_PER_WORD = 4
# A bit set has one bit for each word of a caption. One block of the set fits an int64 with room for the carry of an
# addition.
_BITS_PER_BLOCK = 62
_FULL_BLOCK = (1 << _BITS_PER_BLOCK) - 1


class RougeL(Reward):
    """ROUGE-L is the F-score of the longest common subsequence of a caption's and a reference's words, from 0 to 1.

    As in pycocoevalcap, the best precision and the best recall may come from two different references.
    """

    traits = Traits(title="ROUGE_L", scores_prefixes=True)
    needs = ("references",)

    def prepare(self, data: CaptionSet, models: Models) -> Sequences:
        return data.derived(_reference_words)

    def score(self, batch: Batch, state: Sequences) -> FloatArray:
        references = batch.data.derived(_reference_words)
        candidates = _to_word_hashes(batch.tokenized, batch.with_end_token)
        lengths = np.diff(candidates.starts)

        max_length = int(lengths.max(initial=0))
        max_blocks = max_length // _BITS_PER_BLOCK + 1
        slots = empty_slots(_SLOTS_PER_WORD, lengths)
        match_masks = np.empty((max_length, max_blocks), np.int64)
        lcs_row = np.empty(max_blocks, np.int64)

        scores = np.zeros(len(lengths))
        _fill_scores(
            references,
            batch.data.image_starts,
            candidates,
            batch.numbers,
            batch.end_token,
            slots,
            match_masks,
            lcs_row,
            scores,
        )
        return scores


def _reference_words(data: CaptionSet) -> Sequences:
    all_ended = np.ones(data.image_starts[-1], np.bool_)
    return _to_word_hashes(data.tokenized, all_ended)


def _to_word_hashes(tokenized: list[str], ended: NDArray[np.bool_]) -> Sequences:
    words, lengths = hash_words(tokenized, ended)
    starts = np.append(0, lengths.cumsum())
    return Sequences(words, starts)


@kernel_helper
def _advance_lcs(lcs_row: NDArray[np.int64], match_mask: NDArray[np.int64], block_count: int) -> int:
    """Updates `lcs_row` for the next word of the reference. Returns 1 if the LCS grows, and otherwise 0.

    `match_mask` has a bit for each position of that word in the caption. `lcs_row` is a row of the dynamic programming
    table, with a 0 bit wherever its value steps up (Crochemore et al., 2001).
    """
    carry = 0
    for block in range(block_count):
        matched = lcs_row[block] & match_mask[block]
        total = lcs_row[block] + matched + carry
        carry = total >> _BITS_PER_BLOCK
        lcs_row[block] = (total | (lcs_row[block] - matched)) & _FULL_BLOCK
    return carry


@kernel
def _fill_scores(
    references: Sequences,
    image_starts: NDArray[np.int64],
    candidates: Sequences,
    images: NDArray[np.int64],
    end_token: int,
    slots: NDArray[np.int64],
    match_masks: NDArray[np.int64],
    lcs_row: NDArray[np.int64],
    scores: NDArray[np.float64],
) -> int:
    """Fills `scores`, which starts at zero. `slots`, `match_masks` and `lcs_row` are scratch space."""
    words, starts = candidates
    reference_words, reference_starts = references
    for caption in range(len(images)):
        image = images[caption]
        start = starts[caption]
        length = starts[caption + 1] - start
        block_count = length // _BITS_PER_BLOCK + 1

        # A word's mask has a bit for each of its positions in the caption, and is stored at the first of them.
        for position in range(length):
            for block in range(block_count):
                match_masks[position, block] = 0
            slot = find_entry(slots, words, start, words[start + position])
            if slots[slot] < start:
                slots[slot] = start + position
            first_position = slots[slot] - start
            match_masks[first_position, position // _BITS_PER_BLOCK] |= 1 << (position % _BITS_PER_BLOCK)

        precision = 0.0
        recall = 0.0
        for reference in range(image_starts[image], image_starts[image + 1]):
            reference_start = reference_starts[reference]
            # References are stored with the end token.
            reference_stop = reference_starts[reference + 1] - 1 + end_token

            lcs_length = 0
            for block in range(block_count):
                lcs_row[block] = _FULL_BLOCK
            for reference_index in range(reference_start, reference_stop):
                word_index = slots[find_entry(slots, words, start, reference_words[reference_index])]
                if word_index >= start:
                    lcs_length += _advance_lcs(lcs_row, match_masks[word_index - start], block_count)

            if lcs_length:
                precision = max(precision, lcs_length / length)
                recall = max(recall, lcs_length / (reference_stop - reference_start))

        if precision:
            scores[caption] = (1 + _BETA**2) * precision * recall / (recall + _BETA**2 * precision)
    return 0
