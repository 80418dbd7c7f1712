"""BLEU-1 to BLEU-4, compiled. They follow pycocoevalcap: the closest reference length, and no real smoothing."""

import numpy as np
from numpy.typing import NDArray

from capcritic.reward_server.candidates import Candidates
from capcritic.reward_server.compiler import kernel
from capcritic.reward_server.ngrams import MAX_ORDER, ORDER_BITS, Ngrams, count_ngrams, empty_slots, find_entry
from capcritic.reward_server.reference_set import ReferenceSet

# The columns of the statistics: matched n-grams by order, all n-grams by order, and the closest reference's length.
_MATCHED, _WRITTEN, _REFERENCE_LENGTH = 0, MAX_ORDER, 2 * MAX_ORDER
# pycocoevalcap adds these to each numerator and denominator. They show in the score of a caption with no 4-gram.
_ABOVE, _BELOW = 1e-15, 1e-9


def bleu_statistics(candidates: Candidates, references: ReferenceSet) -> NDArray[np.float64]:
    """A row per caption. A corpus's row is the sum of its captions' rows."""
    ngrams, index = count_ngrams(candidates.tokenized, candidates.with_end_token), references.cider
    scratch = (empty_slots(16 * MAX_ORDER, ngrams.lengths), np.zeros_like(ngrams.counts))
    statistics = np.zeros((len(candidates.images), _REFERENCE_LENGTH + 1))
    _count(index.references, index.image_starts, ngrams, candidates.images, candidates.end_token, *scratch, statistics)
    return statistics


def bleu_scores(statistics: NDArray[np.float64]) -> NDArray[np.float64]:
    """BLEU-1 to BLEU-4 of each row."""
    matched, written = statistics[:, _MATCHED:_WRITTEN], statistics[:, _WRITTEN:_REFERENCE_LENGTH]
    precisions = ((matched + _ABOVE) / (written + _BELOW)).cumprod(axis=1) ** (1 / np.arange(1, MAX_ORDER + 1))
    length, reference_length = written[:, :1], statistics[:, _REFERENCE_LENGTH:]
    brevity = np.exp(np.minimum(1 - (reference_length + _BELOW) / (length + _ABOVE), 0))
    return precisions * brevity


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
