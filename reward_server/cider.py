"""CIDEr-D, compiled. It follows pycocoevalcap, except that the document frequencies are frozen."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from capcritic.reward_server.compiler import compiled, frozen, inlined
from capcritic.reward_server.idf import IdfTable, build_idf, slot_of
from capcritic.reward_server.ngrams import END_BIT, MAX_ORDER, ORDER_BITS, Ngrams, count_ngrams, find_entry, table_size

_SIGMA = 6.0
_SCALE = 10.0


class CiderIndex(NamedTuple):
    """References as tf-idf vectors. Image `i` has those from `image_starts[i]` up to `image_starts[i + 1]`.

    They are counted with the end token. That adds n-grams and changes no other's frequency, so the same arrays
    serve plain CIDEr-D, with other norms.
    """

    references: Ngrams
    image_starts: NDArray[np.int64]
    idf: IdfTable
    inverse_norms: NDArray[np.float64]
    """By reference, by whether the end token counts (0 or 1), and by n-gram order."""


def build_index(references: Sequence[Sequence[str]], idf: IdfTable | None = None) -> CiderIndex:
    """Index tokenized references, with their own document frequencies unless others are given."""
    flat = [caption for captions in references for caption in captions]
    ngrams = count_ngrams(flat, np.ones(len(flat), np.bool_))
    image_starts = np.cumsum([0, *map(len, references)], dtype=np.int64)
    idf = IdfTable(*map(frozen, idf or build_idf(ngrams, image_starts)))
    ngrams = Ngrams(*map(frozen, ngrams))
    return CiderIndex(ngrams, frozen(image_starts), idf, frozen(_inverse_norms(ngrams, idf)))


def cider_d(
    index: CiderIndex, images: NDArray[np.int64], captions: Sequence[str], ended: NDArray[np.bool_], end_token: bool
) -> NDArray[np.float64]:
    """Score the tokenized `captions[i]` against the references of image number `images[i]`."""
    candidates = count_ngrams(captions, ended & end_token)
    return _score(*index, candidates, images, int(end_token))


@inlined
def _inverse_root(square: float) -> float:
    return 1.0 / np.sqrt(square) if square > 0 else 0.0


@compiled
def _inverse_norms(ngrams: Ngrams, idf: IdfTable) -> NDArray[np.float64]:
    keys, counts, starts, lengths = ngrams
    idf_keys, idf_weights = idf
    norms = np.zeros((len(lengths), 2, MAX_ORDER))
    for caption in range(len(lengths)):
        for entry in range(starts[caption], starts[caption + 1]):
            key = keys[entry]
            square = (counts[entry] * idf_weights[slot_of(idf_keys, key)]) ** 2
            norms[caption, 1, key & ORDER_BITS] += square
            if not key & END_BIT:
                norms[caption, 0, key & ORDER_BITS] += square
        for with_end in range(2):
            for order in range(MAX_ORDER):
                norms[caption, with_end, order] = _inverse_root(norms[caption, with_end, order])
    return norms


@compiled
def _score(
    references: Ngrams,
    image_starts: NDArray[np.int64],
    idf: IdfTable,
    inverse_norms: NDArray[np.float64],
    candidates: Ngrams,
    images: NDArray[np.int64],
    with_end: int,
) -> NDArray[np.float64]:
    keys, counts, starts, lengths = candidates
    reference_keys, reference_counts, reference_starts, reference_lengths = references
    idf_keys, idf_weights = idf

    weights = np.empty(len(keys))
    for entry in range(len(keys)):
        weights[entry] = idf_weights[slot_of(idf_keys, keys[entry])]

    # The table is sparse so that most reference n-grams, which match nothing, cost one well-predicted branch.
    longest = lengths.max() if len(lengths) else 0
    slots = np.full(table_size(16 * MAX_ORDER * longest), -1, np.int64)
    own_norms = np.empty(MAX_ORDER)
    scores = np.empty(len(images))
    for caption in range(len(images)):
        start = starts[caption]
        own_norms[:] = 0.0
        for entry in range(start, starts[caption + 1]):
            own_norms[keys[entry] & ORDER_BITS] += (counts[entry] * weights[entry]) ** 2
            slots[find_entry(slots, keys, start, keys[entry])] = entry
        for order in range(MAX_ORDER):
            own_norms[order] = _inverse_root(own_norms[order])

        first, last = image_starts[images[caption]], image_starts[images[caption] + 1]
        total = 0.0
        for reference in range(first, last):
            similarity = 0.0
            for theirs in range(reference_starts[reference], reference_starts[reference + 1]):
                key = reference_keys[theirs]
                ours = slots[find_entry(slots, keys, start, key)]
                if ours >= start:
                    order, count = key & ORDER_BITS, reference_counts[theirs]
                    clipped = min(counts[ours], count) * count * weights[ours] ** 2
                    similarity += clipped * own_norms[order] * inverse_norms[reference, with_end, order]
            # pycocoevalcap takes a caption's length to be its number of bigrams.
            gap = max(lengths[caption] - 1, 0) - max(reference_lengths[reference] + with_end - 2, 0)
            total += similarity * np.exp(-(gap**2) / (2 * _SIGMA**2))
        scores[caption] = _SCALE * total / (MAX_ORDER * (last - first))
    return scores
