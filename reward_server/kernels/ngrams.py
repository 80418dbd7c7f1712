"""Captions as counts of integer n-grams, and as sequences of words or characters, in flat arrays.

An n-gram's key is a 61-bit hash of its words, then one bit that says it holds the end token, then two for its
order. Keys need no vocabulary, so two different words never match, however rare they are, and new words cost no
memory. The chance that any two of ten million n-grams share a key is about one in 100,000.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from capcritic.common.compiler import helper, kernel

MAX_ORDER = 4
ORDER_BITS = np.uint64(0b011)
END_BIT = np.uint64(0b100)

_HASH_BITS = ~np.uint64(0b111)
HASH_START = np.uint64(0xCBF29CE484222325)
FNV_PRIME = np.uint64(0x100000001B3)
_ODD = np.uint64(0x9E3779B97F4A7C15)
_END_WORD = np.uint64(0)  # Not the hash of any text, so a caption cannot spell the end token.
_SPACE, _NEWLINE = 32, 10


class Ngrams(NamedTuple):
    """Caption `i` has the distinct n-grams `keys[starts[i]:starts[i + 1]]`, and `lengths[i]` tokens."""

    keys: NDArray[np.uint64]
    counts: NDArray[np.int32]
    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]


def count_ngrams(captions: Sequence[str], ended: NDArray[np.bool_]) -> Ngrams:
    """Count in tokenized captions. Those marked in `ended` get the end token as a last word."""
    # A PTB token such as "3 1/2" holds a no-break space. In pycocoevalcap that parts words, except for ROUGE-L.
    words, lengths = hash_words([text if text.isascii() else " ".join(text.split()) for text in captions], ended)
    keys, counts = np.empty(MAX_ORDER * len(words), np.uint64), np.empty(MAX_ORDER * len(words), np.int32)
    starts = np.zeros(len(lengths) + 1, np.int64)
    total = _count(words, empty_slots(8 * MAX_ORDER, lengths), Ngrams(keys, counts, starts, lengths))
    return Ngrams(keys[:total], counts[:total], starts, lengths)


def hash_words(captions: Sequence[str], ended: NDArray[np.bool_]) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
    """The hashes of all the words of tokenized captions, and how many each caption has."""
    text = "\n".join([*captions, ""]).encode(errors="surrogatepass")
    assert text.count(b"\n") == len(ended), "tokenized captions hold no line break"
    words, lengths = np.empty(text.count(b" ") + 2 * len(ended), np.uint64), np.empty(len(ended), np.int64)
    return words[: _hash_words(np.frombuffer(text, np.uint8), ended, words, lengths)], lengths


def empty_slots(per_unit: int, lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """A table for `find_entry`, with room for the longest caption."""
    return np.full(table_size(per_unit * int(lengths.max(initial=0))), -1, np.int64)


@helper
def find_entry(slots: NDArray[np.int64], keys: NDArray[np.uint64], start: int, key: np.uint64) -> int:
    """The slot that holds the index of `key` in `keys`, or else the free one where that belongs.

    An index below `start` is an earlier caption's and counts as free, so the table never needs clearing.
    """
    mask = len(slots) - 1
    slot = home_slot(key, mask)
    while slots[slot] >= start and keys[slots[slot]] != key:
        slot = (slot + 1) & mask
    return slot


@helper
def extend_hash(state: np.uint64, unit: np.uint64) -> np.uint64:
    return _mix(state * _ODD + unit)


@helper
def home_slot(key: np.uint64, mask: int) -> int:
    """Where the search for `key` starts, in an open-addressing table of `mask + 1` slots."""
    return np.int64(key >> np.uint64(24)) & mask  # type: ignore[return-value]


def table_size(at_least: int) -> int:
    return max(16, 1 << (at_least - 1).bit_length())


@helper
def _mix(value: np.uint64) -> np.uint64:
    value = (value ^ (value >> np.uint64(32))) * _ODD
    return value ^ (value >> np.uint64(29))


@kernel
def _hash_words(
    text: NDArray[np.uint8], ended: NDArray[np.bool_], words: NDArray[np.uint64], lengths: NDArray[np.int64]
) -> int:
    total = first = caption = 0
    word = HASH_START
    for byte in text:
        if byte != _SPACE and byte != _NEWLINE:
            word = (word ^ np.uint64(byte)) * FNV_PRIME
            continue
        if word != HASH_START:
            words[total] = _mix(word)
            total += 1
            word = HASH_START
        if byte == _NEWLINE:
            if ended[caption]:
                words[total] = _END_WORD
                total += 1
            lengths[caption] = total - first
            first = total
            caption += 1
    return total


@kernel
def _count(words: NDArray[np.uint64], slots: NDArray[np.int64], ngrams: Ngrams) -> int:
    keys, counts, starts, lengths = ngrams
    total = end = 0
    for caption in range(len(lengths)):
        start = total
        end += lengths[caption]
        for first in range(end - lengths[caption], end):
            state = HASH_START
            for order in range(min(MAX_ORDER, end - first)):
                word = words[first + order]
                state = extend_hash(state, word)
                key = (state & _HASH_BITS) | np.uint64(order)
                if word == _END_WORD:
                    key |= END_BIT
                slot = find_entry(slots, keys, start, key)
                if slots[slot] >= start:
                    counts[slots[slot]] += 1
                else:
                    slots[slot], keys[total], counts[total] = total, key, 1
                    total += 1
        starts[caption + 1] = total
    return total


class Sequences(NamedTuple):
    """Caption `i` is `units[starts[i]:starts[i + 1]]`. If it has the end token, that is its last unit."""

    units: NDArray[Any]
    starts: NDArray[np.int64]
