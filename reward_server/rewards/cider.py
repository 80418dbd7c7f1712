"""Computes CIDEr-D with compiled kernels. It follows pycocoevalcap, except that the document frequencies are frozen."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from capcritic.common.compiler import kernel, kernel_helper
from capcritic.embedder.serving.models import Models
from capcritic.reward_server.kernels.ngrams import (
    END_BIT,
    MAX_ORDER,
    ORDER_BITS,
    Ngrams,
    count_ngrams,
    empty_slots,
    find_entry,
    home_slot,
    table_size,
)
from capcritic.reward_server.rewards.base import FloatArray, Reward
from capcritic.reward_server.rewards.batch import Batch
from capcritic.reward_server.rewards.traits import Traits
from capcritic.reward_server.sets.caption_set import CaptionSet

_SIGMA = 6.0  # The standard deviation of the Gaussian length penalty, in words.
_SCALE = 10.0
_WARN_BELOW_LENGTH_PENALTY = 0.2

# A caption's hash table is sparse so that most reference n-grams, which match nothing, cost one well-predicted branch.
_SLOTS_PER_WORD = 16 * MAX_ORDER
_SLOTS_PER_IMAGE_NGRAM = 2
_SLOTS_PER_IDF_ENTRY = 3

# The indices on the middle axis of an array of inverse norms.
_WITHOUT_END = 0
_WITH_END = 1


class IdfTable(NamedTuple):
    """A hash table of inverse document frequencies (IDF), where a document is all the references of one image.

    It holds only the n-grams that two or more images have. All other n-grams have the same weight as an unseen n-gram.
    """

    keys: NDArray[np.uint64]
    """The n-gram in each slot. A free slot has the key 0."""
    weights: NDArray[np.float64]
    """The IDF in each slot. A free slot has the weight of an unseen n-gram."""


class CiderIndex(NamedTuple):
    """A set's references as TF-IDF vectors.

    The references are counted with the end token. The end token adds n-grams and changes no other n-gram's frequency,
    so the same arrays also serve CIDEr-D without the end token, which needs only different norms.
    """

    references: Ngrams
    image_starts: NDArray[np.int64]
    """Image `i` has the references from `image_starts[i]` up to `image_starts[i + 1]`."""
    idf: IdfTable
    inverse_norms: NDArray[np.float64]
    """One over the norm of each TF-IDF vector, as [reference, whether the end token counts, n-gram order]."""


class Cider(Reward):
    """CIDEr-D measures the n-grams that a caption shares with its references, from 0 to 10.

    It is the mean cosine of their TF-IDF vectors, so an n-gram that few images have counts for more. Counts are
    clipped, and a difference in length is penalised.
    """

    needs = ("references", "corpus")
    traits = Traits(
        title="CIDEr",
        corpus_reason="it weighs each n-gram by how few images have it, so on one image alone every score is 0",
        scores_prefixes=True,
    )

    def prepare(self, data: CaptionSet, models: Models) -> CiderIndex:
        return data.derived(build_index)

    def score(self, batch: Batch, state: CiderIndex) -> FloatArray:
        index = state
        if state.references is not batch.data.ngrams:
            # The batch has other references than the corpus, which still gives the document frequencies.
            index = build_index(batch.data, state.idf)
        return cider_d(index, batch.numbers, batch.tokenized, batch.with_end_token, batch.end_token)

    def warnings(self, batch: Batch, state: CiderIndex) -> list[str]:
        """Warns if the captions and the references differ so much in length that the length penalty dominates."""
        caption_lengths = np.array([len(text.split()) for text in batch.tokenized])
        reference_lengths = batch.data.ngrams.lengths - 1
        length_gaps = np.repeat(caption_lengths, np.diff(batch.data.image_starts)) - reference_lengths
        mean_penalty = np.exp(-(length_gaps**2) / (2 * _SIGMA**2)).mean()
        if mean_penalty >= _WARN_BELOW_LENGTH_PENALTY:
            return []

        fraction_kept = f"only {mean_penalty:.1%}" if mean_penalty >= 0.001 else "under 0.1%"
        return [
            f"Length alone keeps CIDEr near 0: the predictions have {caption_lengths.mean():.0f} words on average and "
            f"the references {reference_lengths.mean():.0f}, and for their differences in length CIDEr keeps "
            f"{fraction_kept} of any match. It says little about what these captions say."
        ]


def build_index(data: CaptionSet, idf: IdfTable | None = None) -> CiderIndex:
    """Returns the index of a set's references, with the set's own document frequencies unless `idf` is given."""
    if idf is None:
        idf = _build_idf(data.ngrams, data.image_starts)
    _, inverse_norms = _compute_weights(data.ngrams, idf)
    return CiderIndex(references=data.ngrams, image_starts=data.image_starts, idf=idf, inverse_norms=inverse_norms)


def cider_d(
    index: CiderIndex, images: NDArray[np.int64], captions: Sequence[str], ended: NDArray[np.bool_], end_token: bool
) -> NDArray[np.float64]:
    """Returns the score of each tokenized `captions[i]` against the references of image number `images[i]`.

    If `end_token` is set, the references and the captions marked in `ended` get the end token as a last word.
    """
    candidates = count_ngrams(captions, ended & end_token)
    weights, inverse_norms = _compute_weights(candidates, index.idf)
    slots = empty_slots(_SLOTS_PER_WORD, candidates.lengths)
    scores = np.empty(len(images))
    _fill_scores(
        index.references,
        index.image_starts,
        index.inverse_norms,
        candidates,
        weights,
        inverse_norms,
        images,
        end_token,
        slots,
        scores,
    )
    return scores


def _compute_weights(ngrams: Ngrams, idf: IdfTable) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Returns the IDF of each n-gram, and the inverse norms of each caption as `CiderIndex` lays them out."""
    weights = np.empty(len(ngrams.keys))
    inverse_norms = np.zeros((len(ngrams.lengths), 2, MAX_ORDER))
    _fill_weights(ngrams, idf, weights, inverse_norms)
    return weights, inverse_norms


@kernel
def _fill_weights(ngrams: Ngrams, idf: IdfTable, weights: NDArray[np.float64], norms: NDArray[np.float64]) -> int:
    """Fills `weights` with IDFs. `norms` starts at zero, gathers sums of squares, and ends as the inverse norms."""
    keys, counts, starts, lengths = ngrams
    idf_keys, idf_weights = idf

    # The look-ups have a loop of their own, so that the CPU can overlap their cache misses.
    for entry in range(len(keys)):
        weights[entry] = idf_weights[_find_idf_slot(idf_keys, keys[entry])]

    for caption in range(len(lengths)):
        for entry in range(starts[caption], starts[caption + 1]):
            key = keys[entry]
            square = (counts[entry] * weights[entry]) ** 2
            norms[caption, _WITH_END, key & ORDER_BITS] += square
            if not key & END_BIT:
                norms[caption, _WITHOUT_END, key & ORDER_BITS] += square

        for end_token in range(2):
            for order in range(MAX_ORDER):
                squared_norm = norms[caption, end_token, order]
                norms[caption, end_token, order] = 1.0 / np.sqrt(squared_norm) if squared_norm > 0 else 0.0
    return 0


@kernel
def _fill_scores(
    references: Ngrams,
    image_starts: NDArray[np.int64],
    reference_inverse_norms: NDArray[np.float64],
    candidates: Ngrams,
    weights: NDArray[np.float64],
    inverse_norms: NDArray[np.float64],
    images: NDArray[np.int64],
    end_token: int,
    slots: NDArray[np.int64],
    scores: NDArray[np.float64],
) -> int:
    """Fills `scores`. `weights` and `inverse_norms` belong to the candidates, and `slots` is scratch space."""
    keys, counts, starts, lengths = candidates
    reference_keys, reference_counts, reference_starts, reference_lengths = references
    for caption in range(len(images)):
        start = starts[caption]
        for entry in range(start, starts[caption + 1]):
            slots[find_entry(slots, keys, start, keys[entry])] = entry

        first_reference = image_starts[images[caption]]
        stop_reference = image_starts[images[caption] + 1]
        total = 0.0
        for reference in range(first_reference, stop_reference):
            similarity = 0.0
            for reference_entry in range(reference_starts[reference], reference_starts[reference + 1]):
                key = reference_keys[reference_entry]
                entry = slots[find_entry(slots, keys, start, key)]
                if entry >= start:
                    order = key & ORDER_BITS
                    reference_count = reference_counts[reference_entry]
                    clipped_product = min(counts[entry], reference_count) * reference_count * weights[entry] ** 2
                    # A candidate has the end token only if the end token counts, so its norm always covers all its
                    # n-grams.
                    similarity += (
                        clipped_product
                        * inverse_norms[caption, _WITH_END, order]
                        * reference_inverse_norms[reference, end_token, order]
                    )

            # pycocoevalcap takes a caption's length to be its number of bigrams.
            caption_bigrams = max(lengths[caption] - 1, 0)
            reference_bigrams = max(reference_lengths[reference] + end_token - 2, 0)
            length_gap = caption_bigrams - reference_bigrams
            total += similarity * math.exp(-(length_gap * length_gap) / (2 * _SIGMA**2))
        scores[caption] = _SCALE * total / (MAX_ORDER * (stop_reference - first_reference))
    return 0


def _build_idf(references: Ngrams, image_starts: NDArray[np.int64]) -> IdfTable:
    # Each n-gram is listed once for every image that has it.
    image_key_starts = references.starts[image_starts]
    slots = empty_slots(_SLOTS_PER_IMAGE_NGRAM, np.diff(image_key_starts))
    keys = np.empty_like(references.keys)
    key_count = _list_distinct_per_image(references.keys, image_key_starts, slots, keys)
    keys = keys[:key_count]

    # After sorting, the length of each run of equal keys is that n-gram's document frequency.
    keys.sort()
    run_starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
    frequencies = np.diff(run_starts, append=len(keys))
    is_shared = frequencies > 1

    log_image_count = np.log(float(len(image_starts) - 1))
    size = table_size(_SLOTS_PER_IDF_ENTRY * int(is_shared.sum()))
    table = IdfTable(keys=np.zeros(size, np.uint64), weights=np.full(size, log_image_count))
    _insert_idf(table, keys[run_starts[is_shared]], log_image_count - np.log(frequencies[is_shared]))
    return table


@kernel_helper
def _find_idf_slot(keys: NDArray[np.uint64], key: np.uint64) -> int:
    """Returns the slot of an `IdfTable` that holds `key`, or else the free slot where it belongs."""
    mask = len(keys) - 1
    slot = home_slot(key, mask)
    while keys[slot] != key and keys[slot] != 0:
        slot = (slot + 1) & mask
    return slot


@kernel
def _list_distinct_per_image(
    keys: NDArray[np.uint64],
    image_key_starts: NDArray[np.int64],
    slots: NDArray[np.int64],
    distinct_keys: NDArray[np.uint64],
) -> int:
    """Writes each image's distinct keys to `distinct_keys`, one image after another. Returns how many it wrote."""
    key_count = 0
    for image in range(len(image_key_starts) - 1):
        start = key_count
        for entry in range(image_key_starts[image], image_key_starts[image + 1]):
            slot = find_entry(slots, distinct_keys, start, keys[entry])
            if slots[slot] < start:
                slots[slot] = key_count
                distinct_keys[key_count] = keys[entry]
                key_count += 1
    return key_count


@kernel
def _insert_idf(table: IdfTable, keys: NDArray[np.uint64], weights: NDArray[np.float64]) -> int:
    table_keys, table_weights = table
    for index in range(len(keys)):
        slot = _find_idf_slot(table_keys, keys[index])
        table_keys[slot] = keys[index]
        table_weights[slot] = weights[index]
    return 0
