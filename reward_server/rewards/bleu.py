"""Computes BLEU-1 to BLEU-4 with a compiled kernel.

As in pycocoevalcap, the brevity penalty uses the closest reference length, and there is no real smoothing.
"""

import numpy as np
from numpy.typing import NDArray

from capcritic.common.compiler import kernel
from capcritic.embedder.serving.models import Models
from capcritic.reward_server.kernels.ngrams import MAX_ORDER, ORDER_BITS, Ngrams, count_ngrams, empty_slots, find_entry
from capcritic.reward_server.rewards.base import FloatArray
from capcritic.reward_server.rewards.batch import Batch
from capcritic.reward_server.rewards.protocols import SummedReward
from capcritic.reward_server.rewards.traits import Traits
from capcritic.reward_server.sets.caption_set import CaptionSet

# The offsets in a row of statistics.
_MATCHED = 0  # The caption's n-grams that a reference has too, with one column for each order.
_TOTAL = MAX_ORDER  # All of the caption's n-grams, with one column for each order.
_REFERENCE_LENGTH = 2 * MAX_ORDER  # The length of the reference that is closest in length to the caption.

# pycocoevalcap adds these to each numerator and denominator. They show in the score of a caption with no 4-gram.
_TINY = 1e-15
_SMALL = 1e-9

_SLOTS_PER_WORD = 16 * MAX_ORDER
_LONGER_THAN_ANY_REFERENCE = 1 << 40


class Bleu(SummedReward):
    """BLEU measures how many of a caption's n-grams are in the references, from 0 to 1.

    It is the geometric mean of the clipped n-gram precisions up to `order`, times a penalty for being too short.
    """

    def __init__(self, order: int) -> None:
        self._order = order
        self.traits = Traits(title=f"Bleu_{order}", scores_prefixes=True)

    def prepare(self, data: CaptionSet, models: Models) -> Ngrams:
        return data.ngrams

    def statistics(self, batch: Batch, state: Ngrams) -> FloatArray:
        return batch.derived(_compute_statistics)  # All four orders share the same statistics.

    def from_statistics(self, rows: FloatArray) -> FloatArray:
        matched = rows[:, _MATCHED:_TOTAL]
        total = rows[:, _TOTAL:_REFERENCE_LENGTH]
        precisions = (matched + _TINY) / (total + _SMALL)
        geometric_means = precisions.cumprod(axis=1) ** (1 / np.arange(1, MAX_ORDER + 1))

        caption_lengths = total[:, 0]
        length_ratios = (rows[:, _REFERENCE_LENGTH] + _SMALL) / (caption_lengths + _TINY)
        brevity_penalties = np.exp(np.minimum(1 - length_ratios, 0))
        return geometric_means[:, self._order - 1] * brevity_penalties


def _compute_statistics(batch: Batch) -> FloatArray:
    data = batch.data
    candidates = count_ngrams(batch.tokenized, batch.with_end_token)
    slots = empty_slots(_SLOTS_PER_WORD, candidates.lengths)
    max_reference_counts = np.zeros_like(candidates.counts)
    statistics = np.zeros((len(batch.numbers), _REFERENCE_LENGTH + 1))
    _count_matches(
        data.ngrams,
        data.image_starts,
        candidates,
        batch.numbers,
        batch.end_token,
        slots,
        max_reference_counts,
        statistics,
    )
    return statistics


@kernel
def _count_matches(
    references: Ngrams,
    image_starts: NDArray[np.int64],
    candidates: Ngrams,
    images: NDArray[np.int64],
    end_token: int,
    slots: NDArray[np.int64],
    max_reference_counts: NDArray[np.int32],
    statistics: NDArray[np.float64],
) -> int:
    """Fills a row of `statistics` for each caption. `slots` and `max_reference_counts` are scratch space."""
    keys, counts, starts, lengths = candidates
    reference_keys, reference_counts, reference_starts, reference_lengths = references
    for caption in range(len(images)):
        image = images[caption]
        start = starts[caption]
        caption_length = lengths[caption]
        for entry in range(start, starts[caption + 1]):
            slots[find_entry(slots, keys, start, keys[entry])] = entry

        closest_length = _LONGER_THAN_ANY_REFERENCE
        for reference in range(image_starts[image], image_starts[image + 1]):
            for reference_entry in range(reference_starts[reference], reference_starts[reference + 1]):
                entry = slots[find_entry(slots, keys, start, reference_keys[reference_entry])]
                if entry >= start:
                    max_reference_counts[entry] = max(max_reference_counts[entry], reference_counts[reference_entry])

            # References are stored with the end token. Of two references that are equally close in length, the shorter
            # wins.
            length = reference_lengths[reference] - 1 + end_token
            distance = abs(length - caption_length)
            closest_distance = abs(closest_length - caption_length)
            if (distance, length) < (closest_distance, closest_length):
                closest_length = length

        for entry in range(start, starts[caption + 1]):
            order = np.int64(keys[entry] & ORDER_BITS)
            statistics[caption, _MATCHED + order] += min(counts[entry], max_reference_counts[entry])
            statistics[caption, _TOTAL + order] += counts[entry]
        statistics[caption, _REFERENCE_LENGTH] = closest_length
    return 0
