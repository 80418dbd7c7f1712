"""Computes chrF with a compiled kernel.

It follows sacrebleu's defaults: raw text, character n-grams of orders 1 to 6, and a beta of 2.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from capcritic.common.compiler import kernel, kernel_helper
from capcritic.common.tokenizer import normalize_nfc
from capcritic.embedder.serving.models import Models
from capcritic.reward_server.kernels.ngrams import FNV_OFFSET_BASIS, Sequences, empty_slots, extend_hash, find_entry
from capcritic.reward_server.rewards.base import FloatArray
from capcritic.reward_server.rewards.batch import Batch
from capcritic.reward_server.rewards.protocols import SummedReward
from capcritic.reward_server.rewards.traits import Traits
from capcritic.reward_server.sets.caption_set import CaptionSet

_MAX_ORDER = 6
_BETA = 2
_END_CHARACTER = "\n"  # White space is removed from the captions, so no caption can contain this character.
_SLOTS_PER_CHARACTER = 4 * _MAX_ORDER

# The offsets in a row of statistics. Each of the three counts of n-grams has one column for each order.
_IN_CAPTION = 0
_IN_REFERENCE = _MAX_ORDER
_MATCHED = 2 * _MAX_ORDER
_STATISTICS_WIDTH = 3 * _MAX_ORDER

# The columns of the entry that is kept for each distinct n-gram of a caption.
_SLOT = 0  # The n-gram's slot in the hash table.
_COUNT = 1  # How often the caption has the n-gram.
_UNMATCHED = 2  # How many of those occurrences the current reference has not matched yet.
_ENTRY_WIDTH = 3


class Chrf(SummedReward):
    """chrF is the F-score of the character n-grams that a caption shares with its best reference, from 0 to 1.

    It needs no tokenizer, so it works in any language. sacrebleu reports the same score times 100.
    """

    # chrF favours recall, so without a KL penalty it teaches a captioner to repeat phrases.
    traits = Traits(title="chrF", reads_tokens=False, needs_kl_penalty=True, scores_prefixes=True)

    def prepare(self, data: CaptionSet, models: Models) -> Sequences:
        return data.derived(_reference_characters)

    def statistics(self, batch: Batch, state: Sequences) -> FloatArray:
        """Returns each caption's n-gram counts against the reference that gives it the highest score."""
        references = batch.data.derived(_reference_characters)
        candidates = _to_code_points(batch.captions, batch.with_end_token)
        lengths = np.diff(candidates.starts)

        max_ngrams = _MAX_ORDER * int(lengths.max(initial=0))
        slots = empty_slots(_SLOTS_PER_CHARACTER, lengths)
        keys = np.empty(max_ngrams, np.uint64)
        entries = np.empty((max_ngrams, _ENTRY_WIDTH), np.int64)
        row = np.empty(_STATISTICS_WIDTH)

        statistics = np.zeros((len(lengths), _STATISTICS_WIDTH))
        _count_matches(
            references,
            batch.data.image_starts,
            candidates,
            batch.numbers,
            batch.end_token,
            slots,
            keys,
            entries,
            row,
            statistics,
        )
        return statistics

    def from_statistics(self, rows: FloatArray) -> FloatArray:
        scores = np.empty(len(rows))
        _fill_scores(rows, scores)
        return scores


def _to_code_points(captions: Sequence[str], ended: NDArray[np.bool_]) -> Sequences:
    """Returns the captions' code points, without white space. The captions marked in `ended` get the end character."""
    texts = []
    for caption, has_ended in zip(captions, ended.tolist(), strict=True):
        text = normalize_nfc(caption)
        # The space is the only white space that is printable, and replacing it is far quicker than splitting.
        text = text.replace(" ", "") if text.isprintable() else "".join(text.split())
        if has_ended:
            text += _END_CHARACTER
        texts.append(text)

    code_points = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), np.uint32)
    starts = np.cumsum([0, *map(len, texts)], dtype=np.int64)
    return Sequences(code_points, starts)


def _reference_characters(data: CaptionSet) -> Sequences:
    references = list(chain.from_iterable(data.references))
    all_ended = np.ones(data.image_starts[-1], np.bool_)
    return _to_code_points(references, all_ended)


@kernel
def _fill_scores(statistics: NDArray[np.float64], scores: NDArray[np.float64]) -> int:
    for row in range(len(scores)):
        scores[row] = _f_score_percent(statistics[row]) / 100
    return 0


@kernel_helper
def _f_score_percent(row: NDArray[np.float64]) -> float:
    """Returns chrF, from 0 to 100, for a row of statistics.

    The operations are in sacrebleu's order, so that a tie between two references is broken the same way.
    """
    precision = 0.0
    recall = 0.0
    orders_present = 0
    for order in range(_MAX_ORDER):
        if row[_IN_CAPTION + order] > 0:
            precision += row[_MATCHED + order] / row[_IN_CAPTION + order]
            recall += row[_MATCHED + order] / row[_IN_REFERENCE + order]
            orders_present += 1
    if precision == 0:
        return 0.0

    precision /= orders_present
    recall /= orders_present
    return 100 * ((1 + _BETA**2) * precision * recall / (_BETA**2 * precision + recall))


@kernel
def _count_matches(
    references: Sequences,
    image_starts: NDArray[np.int64],
    candidates: Sequences,
    images: NDArray[np.int64],
    end_token: int,
    slots: NDArray[np.int64],
    keys: NDArray[np.uint64],
    entries: NDArray[np.int64],
    row: NDArray[np.float64],
    statistics: NDArray[np.float64],
) -> int:
    """Fills a row of `statistics` for each caption, from its best reference.

    The other arrays are scratch space. `slots`, `keys` and `entries` are a hash table of one caption's n-grams, and
    `row` holds its statistics against one reference.
    """
    characters, starts = candidates
    reference_characters, reference_starts = references
    for caption in range(len(images)):
        image = images[caption]
        start = starts[caption]
        stop = starts[caption + 1]

        # Count the caption's n-grams in the hash table.
        entry_count = 0
        for position in range(start, stop):
            key = FNV_OFFSET_BASIS
            for order in range(min(_MAX_ORDER, stop - position)):
                key = extend_hash(key, np.uint64(characters[position + order]))
                slot = find_entry(slots, keys, 0, key)
                if slots[slot] < 0:
                    slots[slot] = entry_count
                    keys[entry_count] = key
                    entries[entry_count, _SLOT] = slot
                    entries[entry_count, _COUNT] = 0
                    entry_count += 1
                entries[slots[slot], _COUNT] += 1

        best_score = -1.0
        for reference in range(image_starts[image], image_starts[image + 1]):
            reference_start = reference_starts[reference]
            # References are stored with the end character.
            reference_stop = reference_starts[reference + 1] - 1 + end_token
            reference_length = reference_stop - reference_start

            for entry in range(entry_count):
                entries[entry, _UNMATCHED] = entries[entry, _COUNT]
            for order in range(_MAX_ORDER):
                row[_IN_REFERENCE + order] = max(reference_length - order, 0)
                # As in sacrebleu, an order is left out if the reference is too short to have it.
                row[_IN_CAPTION + order] = max(stop - start - order, 0) if reference_length > order else 0
                row[_MATCHED + order] = 0

            # Match each of the reference's n-grams with an n-gram of the caption that is still unmatched.
            for position in range(reference_start, reference_stop):
                key = FNV_OFFSET_BASIS
                for order in range(min(_MAX_ORDER, reference_stop - position)):
                    key = extend_hash(key, np.uint64(reference_characters[position + order]))
                    entry = slots[find_entry(slots, keys, 0, key)]
                    if entry < 0:
                        break  # The caption cannot have a longer n-gram that starts with this one.
                    if entries[entry, _UNMATCHED]:
                        entries[entry, _UNMATCHED] -= 1
                        row[_MATCHED + order] += 1

            score = _f_score_percent(row)
            if score > best_score:
                best_score = score
                for column in range(len(row)):
                    statistics[caption, column] = row[column]

        # Empty the hash table for the next caption.
        for entry in range(entry_count):
            slots[entries[entry, _SLOT]] = -1
    return 0
