"""Captions as counts of integer n-grams, in flat arrays.

An n-gram's key is a 61-bit hash of its words, then one bit that says it holds the end token, then two for its
order. Keys need no vocabulary, so two different words never match, however rare they are, and new words cost no
memory. The chance that any two of ten million n-grams share a key is about one in 100,000.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from capcritic.common.tokenizer import spaced_tokens

MAX_ORDER = 4
ORDER_BITS = np.uint64(0b011)
END_BIT = np.uint64(0b100)

_HASH_BITS = ~np.uint64(0b111)
_FNV_START = np.uint64(0xCBF29CE484222325)
_FNV_PRIME = np.uint64(0x100000001B3)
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
    """Tokenize and count. Captions marked in `ended` get the end token as a last word."""
    text = "\n".join([*map(spaced_tokens, captions), ""]).encode()
    words, lengths = _hash_words(np.frombuffer(text, np.uint8), ended)
    return Ngrams(*_count(words, lengths), lengths)


@njit(cache=True, nogil=True, inline="always")
def home_slot(key: np.uint64, mask: int) -> int:
    """Where the search for `key` starts, in an open-addressing table of `mask + 1` slots."""
    return np.int64(key >> np.uint64(24)) & mask  # type: ignore[return-value]


@njit(cache=True, nogil=True, inline="always")
def table_size(at_least: int) -> int:
    size = 16
    while size < at_least:
        size *= 2
    return size


@njit(cache=True, nogil=True, inline="always")
def _mix(value: np.uint64) -> np.uint64:
    value = (value ^ (value >> np.uint64(32))) * _ODD
    return value ^ (value >> np.uint64(29))


@njit(cache=True, nogil=True)
def _hash_words(text: NDArray[np.uint8], ended: NDArray[np.bool_]) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
    words = np.empty(len(text) // 2 + len(ended), np.uint64)
    lengths = np.empty(len(ended), np.int64)
    total = first = caption = 0
    word = _FNV_START
    for byte in text:
        if byte > _SPACE:
            word = (word ^ np.uint64(byte)) * _FNV_PRIME
            continue
        if word != _FNV_START:
            words[total] = _mix(word)
            total += 1
            word = _FNV_START
        if byte == _NEWLINE:
            if ended[caption]:
                words[total] = _END_WORD
                total += 1
            lengths[caption] = total - first
            first = total
            caption += 1
    return words[:total], lengths


@njit(cache=True, nogil=True)
def _count(
    words: NDArray[np.uint64], lengths: NDArray[np.int64]
) -> tuple[NDArray[np.uint64], NDArray[np.int32], NDArray[np.int64]]:
    keys = np.empty(MAX_ORDER * len(words), np.uint64)
    counts = np.empty(len(keys), np.int32)
    starts = np.zeros(len(lengths) + 1, np.int64)
    longest = lengths.max() if len(lengths) else 0
    # A slot holds an index into `keys`. One from before this caption's start is free, so nothing is ever cleared.
    slots = np.full(table_size(8 * MAX_ORDER * longest), -1, np.int64)
    mask = len(slots) - 1
    total = end = 0
    for caption in range(len(lengths)):
        start = total
        end += lengths[caption]
        for first in range(end - lengths[caption], end):
            state = _FNV_START
            for order in range(min(MAX_ORDER, end - first)):
                word = words[first + order]
                state = _mix(state * _ODD + word)
                key = (state & _HASH_BITS) | np.uint64(order)
                if word == _END_WORD:
                    key |= END_BIT
                slot = home_slot(key, mask)
                while slots[slot] >= start and keys[slots[slot]] != key:
                    slot = (slot + 1) & mask
                if slots[slot] >= start:
                    counts[slots[slot]] += 1
                else:
                    slots[slot], keys[total], counts[total] = total, key, 1
                    total += 1
        starts[caption + 1] = total
    return keys[:total], counts[:total], starts
