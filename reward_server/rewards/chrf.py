"""chrF, compiled. It follows sacrebleu's defaults, on a scale of 0 to 1: raw text, orders 1 to 6, beta 2."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from capcritic.common.compiler import helper, kernel
from capcritic.common.tokenizer import with_accents_joined
from capcritic.embedder.serving.models import Models
from capcritic.reward_server.kernels.ngrams import HASH_START, Sequences, empty_slots, extend_hash, find_entry
from capcritic.reward_server.rewards.base import Batch, Table
from capcritic.reward_server.rewards.protocols import SummedReward
from capcritic.reward_server.rewards.traits import Traits
from capcritic.reward_server.sets.caption_set import CaptionSet

_ORDERS = 6
_BETA = 2
_END_CHARACTER = "\n"  # White space is taken out of the captions, so none of them can spell it.
# The statistics hold each of these three counts of n-grams for every order.
_WRITTEN, _WANTED, _MATCHED = 0, _ORDERS, 2 * _ORDERS
# What is kept for each distinct n-gram of a caption.
_SLOT, _COUNT, _UNMATCHED = range(3)


class Chrf(SummedReward):
    # It favours recall, so without a KL penalty it teaches a captioner to repeat phrases.
    traits = Traits(title="chrF", reads_tokens=False, needs_kl_penalty=True)

    def prepare(self, data: CaptionSet, models: Models) -> Sequences:
        return data.derived(_characters)

    def statistics(self, batch: Batch, state: Sequences) -> Table:
        """Each caption is counted against the reference that suits it best."""
        characters = _characters_of(batch.captions, batch.with_end_token)
        lengths = np.diff(characters.starts)
        most = _ORDERS * int(lengths.max(initial=0))
        table = (empty_slots(4 * _ORDERS, lengths), np.empty(most, np.uint64), np.empty((most, 3), np.int64))
        theirs, starts = batch.data.derived(_characters), batch.data.image_starts
        row, statistics = np.empty(3 * _ORDERS), np.zeros((len(lengths), 3 * _ORDERS))
        _count(theirs, starts, characters, batch.numbers, batch.end_token, *table, row, statistics)
        return statistics

    def from_statistics(self, rows: Table) -> Table:
        _score(rows, scores := np.empty(len(rows)))
        return scores


def _characters_of(captions: Sequence[str], ended: NDArray[np.bool_]) -> Sequences:
    """Code points, without white space."""
    captions = [*map(with_accents_joined, captions)]
    # The space is the only white space that is printable, and replacing it is far quicker than splitting.
    packed = [text.replace(" ", "") if text.isprintable() else "".join(text.split()) for text in captions]
    texts = [text + _END_CHARACTER if end else text for text, end in zip(packed, ended.tolist(), strict=True)]
    code_points = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), np.uint32)
    return Sequences(code_points, np.cumsum([0, *map(len, texts)], dtype=np.int64))


def _characters(data: CaptionSet) -> Sequences:
    return _characters_of([*chain.from_iterable(data.references)], np.ones(data.image_starts[-1], np.bool_))


@kernel
def _score(statistics: NDArray[np.float64], scores: NDArray[np.float64]) -> int:
    for row in range(len(scores)):
        scores[row] = _percent(statistics[row]) / 100
    return 0


@helper
def _percent(row: NDArray[np.float64]) -> float:
    """With sacrebleu's order of operations, so that a tie between two references falls the same way."""
    precision = recall = 0.0
    orders = 0
    for order in range(_ORDERS):
        if row[_WRITTEN + order] > 0:
            precision += row[_MATCHED + order] / row[_WRITTEN + order]
            recall += row[_MATCHED + order] / row[_WANTED + order]
            orders += 1
    if precision == 0:
        return 0.0
    precision, recall = precision / orders, recall / orders
    return 100 * ((1 + _BETA**2) * precision * recall / (_BETA**2 * precision + recall))


@kernel
def _count(
    references: Sequences,
    image_starts: NDArray[np.int64],
    candidates: Sequences,
    images: NDArray[np.int64],
    with_end: int,
    slots: NDArray[np.int64],
    keys: NDArray[np.uint64],
    entries: NDArray[np.int64],
    row: NDArray[np.float64],
    statistics: NDArray[np.float64],
) -> int:
    characters, starts = candidates
    reference_characters, reference_starts = references
    for caption in range(len(images)):
        start, stop, distinct = starts[caption], starts[caption + 1], 0
        for first in range(start, stop):
            key = HASH_START
            for order in range(min(_ORDERS, stop - first)):
                key = extend_hash(key, np.uint64(characters[first + order]))
                slot = find_entry(slots, keys, 0, key)
                if slots[slot] < 0:
                    slots[slot], keys[distinct] = distinct, key
                    entries[distinct, _SLOT], entries[distinct, _COUNT] = slot, 0
                    distinct += 1
                entries[slots[slot], _COUNT] += 1

        best = -1.0
        for reference in range(image_starts[images[caption]], image_starts[images[caption] + 1]):
            begin, end = reference_starts[reference], reference_starts[reference + 1] - 1 + with_end
            for entry in range(distinct):
                entries[entry, _UNMATCHED] = entries[entry, _COUNT]
            for order in range(_ORDERS):
                row[_WANTED + order] = max(end - begin - order, 0)
                row[_WRITTEN + order] = max(stop - start - order, 0) if end - begin > order else 0
                row[_MATCHED + order] = 0
            for first in range(begin, end):
                key = HASH_START
                for order in range(min(_ORDERS, end - first)):
                    key = extend_hash(key, np.uint64(reference_characters[first + order]))
                    ours = slots[find_entry(slots, keys, 0, key)]
                    if ours < 0:
                        break  # Then the caption has no longer n-gram that starts so, either.
                    if entries[ours, _UNMATCHED]:
                        entries[ours, _UNMATCHED] -= 1
                        row[_MATCHED + order] += 1
            percent = _percent(row)
            if percent > best:
                best = percent
                for column in range(len(row)):
                    statistics[caption, column] = row[column]
        for entry in range(distinct):
            slots[entries[entry, _SLOT]] = -1
    return 0
