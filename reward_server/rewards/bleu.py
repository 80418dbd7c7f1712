"""BLEU-1 to BLEU-4, compiled. They follow pycocoevalcap: the closest reference length, and no real smoothing."""

import numpy as np
from numpy.typing import NDArray

from capcritic.common.compiler import kernel
from capcritic.embedder.serving.models import Models
from capcritic.reward_server.kernels.ngrams import MAX_ORDER, ORDER_BITS, Ngrams, count_ngrams, empty_slots, find_entry
from capcritic.reward_server.rewards.base import Batch, Table
from capcritic.reward_server.rewards.protocols import SummedReward
from capcritic.reward_server.rewards.traits import Traits
from capcritic.reward_server.sets.caption_set import CaptionSet

# The columns of the statistics: matched n-grams by order, all n-grams by order, and the closest reference's length.
_MATCHED, _WRITTEN, _REFERENCE_LENGTH = 0, MAX_ORDER, 2 * MAX_ORDER
# pycocoevalcap adds these to each numerator and denominator. They show in the score of a caption with no 4-gram.
_ABOVE, _BELOW = 1e-15, 1e-9


class Bleu(SummedReward):
    def __init__(self, order: int) -> None:
        self._order = order
        self.traits = Traits(title=f"Bleu_{order}")

    def prepare(self, data: CaptionSet, models: Models) -> Ngrams:
        return data.ngrams

    def statistics(self, batch: Batch, state: Ngrams) -> Table:
        return batch.derived(_statistics)

    def from_statistics(self, rows: Table) -> Table:
        matched, written = rows[:, _MATCHED:_WRITTEN], rows[:, _WRITTEN:_REFERENCE_LENGTH]
        precisions = ((matched + _ABOVE) / (written + _BELOW)).cumprod(axis=1) ** (1 / np.arange(1, MAX_ORDER + 1))
        brevity = np.exp(np.minimum(1 - (rows[:, _REFERENCE_LENGTH] + _BELOW) / (written[:, 0] + _ABOVE), 0))
        return precisions[:, self._order - 1] * brevity


def _statistics(batch: Batch) -> Table:
    ngrams, data = count_ngrams(batch.tokenized, batch.with_end_token), batch.data
    scratch = (empty_slots(16 * MAX_ORDER, ngrams.lengths), np.zeros_like(ngrams.counts))
    statistics = np.zeros((len(batch.numbers), _REFERENCE_LENGTH + 1))
    _count(data.ngrams, data.image_starts, ngrams, batch.numbers, batch.end_token, *scratch, statistics)
    return statistics


@kernel
def _count(
    references: Ngrams,
    image_starts: NDArray[np.int64],
    candidates: Ngrams,
    images: NDArray[np.int64],
    with_end: int,
    slots: NDArray[np.int64],
    allowed: NDArray[np.int32],
    statistics: NDArray[np.float64],
) -> int:
    keys, counts, starts, lengths = candidates
    reference_keys, reference_counts, reference_starts, reference_lengths = references
    for caption in range(len(images)):
        start, own_length = starts[caption], lengths[caption]
        for entry in range(start, starts[caption + 1]):
            slots[find_entry(slots, keys, start, keys[entry])] = entry

        closest = 1 << 40
        for reference in range(image_starts[images[caption]], image_starts[images[caption] + 1]):
            for theirs in range(reference_starts[reference], reference_starts[reference + 1]):
                ours = slots[find_entry(slots, keys, start, reference_keys[theirs])]
                if ours >= start:
                    allowed[ours] = max(allowed[ours], reference_counts[theirs])
            length = reference_lengths[reference] - 1 + with_end
            if (abs(length - own_length), length) < (abs(closest - own_length), closest):
                closest = length

        for entry in range(start, starts[caption + 1]):
            order = np.int64(keys[entry] & ORDER_BITS)
            statistics[caption, _MATCHED + order] += min(counts[entry], allowed[entry])
            statistics[caption, _WRITTEN + order] += counts[entry]
        statistics[caption, _REFERENCE_LENGTH] = closest
    return 0
