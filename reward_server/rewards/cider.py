"""CIDEr-D, compiled. It follows pycocoevalcap, except that the document frequencies are frozen."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from capcritic.common.compiler import helper, kernel
from capcritic.embedder.serving.models import Models
from capcritic.reward_server.kernels import ngrams as tables
from capcritic.reward_server.kernels.ngrams import END_BIT, MAX_ORDER, ORDER_BITS, Ngrams, count_ngrams, find_entry
from capcritic.reward_server.rewards.base import Batch, Reward, Table
from capcritic.reward_server.rewards.traits import Traits
from capcritic.reward_server.sets.caption_set import CaptionSet

_CRUSHING_PENALTY = 0.2
_SIGMA = 6.0
_SCALE = 10.0


class IdfTable(NamedTuple):
    """Inverse document frequencies, of n-grams that two images or more have. The rest weigh as unseen ones do."""

    keys: NDArray[np.uint64]
    weights: NDArray[np.float64]
    """A free slot (key 0) holds the weight of an unseen n-gram."""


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


class Cider(Reward):
    needs = ("references", "corpus")
    traits = Traits(
        title="CIDEr",
        corpus_reason="it weighs each n-gram by how few images have it, and would be 0 for any caption without others",
    )

    def prepare(self, data: CaptionSet, models: Models) -> CiderIndex:
        return data.derived(build_index)

    def score(self, batch: Batch, state: CiderIndex) -> Table:
        index = state if state.references is batch.data.ngrams else build_index(batch.data, state.idf)
        return cider_d(index, batch.numbers, batch.tokenized, batch.with_end_token, batch.end_token)

    def warnings(self, batch: Batch, state: CiderIndex) -> list[str]:
        ours, theirs = np.array([len(text.split()) for text in batch.tokenized]), batch.data.ngrams.lengths - 1
        gaps = np.repeat(ours, np.diff(batch.data.image_starts)) - theirs
        if (penalty := np.exp(-(gaps**2) / (2 * _SIGMA**2)).mean()) >= _CRUSHING_PENALTY:
            return []
        kept = f"only {penalty:.1%}" if penalty >= 0.001 else "under 0.1%"
        return [
            f"Length alone keeps CIDEr near 0: the predictions have {ours.mean():.0f} words on average and the "
            f"references {theirs.mean():.0f}, and for their differences in length CIDEr keeps {kept} of any match. "
            "It says little about what these captions say."
        ]


def build_index(data: CaptionSet, idf: IdfTable | None = None) -> CiderIndex:
    """With the set's own document frequencies, unless others are given."""
    idf = idf or _build_idf(data.ngrams, data.image_starts)
    return CiderIndex(data.ngrams, data.image_starts, idf, _weigh(data.ngrams, idf)[1])


def cider_d(
    index: CiderIndex, images: NDArray[np.int64], captions: Sequence[str], ended: NDArray[np.bool_], end_token: bool
) -> NDArray[np.float64]:
    """Score the tokenized `captions[i]` against the references of image number `images[i]`."""
    candidates = count_ngrams(captions, ended & end_token)
    weights, inverse_norms = _weigh(candidates, index.idf)
    # The table is sparse so that most reference n-grams, which match nothing, cost one well-predicted branch.
    slots, scores = tables.empty_slots(16 * MAX_ORDER, candidates.lengths), np.empty(len(images))
    references = (index.references, index.image_starts, index.inverse_norms)
    _score(*references, candidates, weights, inverse_norms, images, end_token, slots, scores)
    return scores


def _weigh(ngrams: Ngrams, idf: IdfTable) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The weight of each n-gram, and the inverse norms of each caption."""
    weights, inverse_norms = np.empty(len(ngrams.keys)), np.zeros((len(ngrams.lengths), 2, MAX_ORDER))
    _fill_weights(ngrams, idf, weights, inverse_norms)
    return weights, inverse_norms


@kernel
def _fill_weights(ngrams: Ngrams, idf: IdfTable, weights: NDArray[np.float64], norms: NDArray[np.float64]) -> int:
    keys, counts, starts, lengths = ngrams
    idf_keys, idf_weights = idf
    for entry in range(len(keys)):  # In a loop of their own, the look-ups wait for memory side by side.
        weights[entry] = idf_weights[slot_of(idf_keys, keys[entry])]
    for caption in range(len(lengths)):
        for entry in range(starts[caption], starts[caption + 1]):
            key, square = keys[entry], (counts[entry] * weights[entry]) ** 2
            norms[caption, 1, key & ORDER_BITS] += square
            if not key & END_BIT:
                norms[caption, 0, key & ORDER_BITS] += square
        for with_end in range(2):
            for order in range(MAX_ORDER):
                square = norms[caption, with_end, order]
                norms[caption, with_end, order] = 1.0 / np.sqrt(square) if square > 0 else 0.0
    return 0


@kernel
def _score(
    references: Ngrams,
    image_starts: NDArray[np.int64],
    their_norms: NDArray[np.float64],
    candidates: Ngrams,
    weights: NDArray[np.float64],
    own_norms: NDArray[np.float64],
    images: NDArray[np.int64],
    with_end: int,
    slots: NDArray[np.int64],
    scores: NDArray[np.float64],
) -> int:
    keys, counts, starts, lengths = candidates
    reference_keys, reference_counts, reference_starts, reference_lengths = references
    for caption in range(len(images)):
        start = starts[caption]
        for entry in range(start, starts[caption + 1]):
            slots[find_entry(slots, keys, start, keys[entry])] = entry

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
                    similarity += clipped * own_norms[caption, 1, order] * their_norms[reference, with_end, order]
            # pycocoevalcap takes a caption's length to be its number of bigrams.
            gap = max(lengths[caption] - 1, 0) - max(reference_lengths[reference] + with_end - 2, 0)
            total += similarity * np.exp(-(gap * gap) / (2 * _SIGMA**2))
        scores[caption] = _SCALE * total / (MAX_ORDER * (last - first))
    return 0


def _build_idf(references: Ngrams, image_starts: NDArray[np.int64]) -> IdfTable:
    bounds, distinct = references.starts[image_starts], np.empty_like(references.keys)
    distinct = distinct[
        : _distinct_per_image(references.keys, bounds, tables.empty_slots(2, np.diff(bounds)), distinct)
    ]
    distinct.sort()
    firsts = np.flatnonzero(np.append(True, distinct[1:] != distinct[:-1]))
    frequencies = np.diff(firsts, append=len(distinct))
    shared = frequencies > 1
    log_images, size = np.log(float(len(image_starts) - 1)), tables.table_size(3 * int(shared.sum()))
    table = IdfTable(np.zeros(size, np.uint64), np.full(size, log_images))
    _fill(table, distinct[firsts[shared]], log_images - np.log(frequencies[shared]))
    return table


@helper
def slot_of(keys: NDArray[np.uint64], key: np.uint64) -> int:
    """The slot that holds `key`, or else the free one where it belongs."""
    mask = len(keys) - 1
    slot = tables.home_slot(key, mask)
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
