"""Stores captions in flat arrays, as counts of hashed n-grams or as sequences of words or characters.

An n-gram's key has 64 bits: a 61-bit hash of its words, one bit that says whether it contains the end token, and two
bits for its order. Keys need no vocabulary, so two different words never match, however rare they are, and new words
cost no memory. The chance that any two of ten million n-grams share a key is about one in 100,000.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from capcritic.common.compiler import kernel, kernel_helper

MAX_ORDER = 4
# The three parts of a key. The order is stored from 0, for unigrams.
ORDER_BITS = np.uint64(0b011)
END_BIT = np.uint64(0b100)
_HASH_BITS = ~np.uint64(0b111)

# The offset basis and the prime of the 64-bit FNV-1a hash.
FNV_OFFSET_BASIS = np.uint64(0xCBF29CE484222325)
FNV_PRIME = np.uint64(0x100000001B3)
_GOLDEN_RATIO_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
# No text has this hash, so a caption cannot spell the end token.
_END_TOKEN_HASH = np.uint64(0)

_SPACE = ord(" ")
_NEWLINE = ord("\n")
# A caption has at most MAX_ORDER n-grams for each word, so its hash table is at most an eighth full.
_SLOTS_PER_WORD = 8 * MAX_ORDER
_MIN_TABLE_SIZE = 16


class Ngrams(NamedTuple):
    """The n-gram counts of several captions.

    Caption `i` has the distinct n-grams `keys[starts[i]:starts[i + 1]]`, with their counts at the same indices of
    `counts`. It has `lengths[i]` tokens.
    """

    keys: NDArray[np.uint64]
    counts: NDArray[np.int32]
    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]


class Sequences(NamedTuple):
    """Several captions as sequences of units, which are words or characters.

    Caption `i` is `units[starts[i]:starts[i + 1]]`. If a caption has the end token, that token is its last unit.
    """

    units: NDArray[Any]
    starts: NDArray[np.int64]


def count_ngrams(captions: Sequence[str], ended: NDArray[np.bool_]) -> Ngrams:
    """Counts the n-grams of tokenized captions. The captions marked in `ended` get the end token as a last word."""
    # A PTB token such as "3 1/2" contains a no-break space. pycocoevalcap splits words there, except for ROUGE-L.
    captions = [text if text.isascii() else " ".join(text.split()) for text in captions]
    words, lengths = hash_words(captions, ended)

    keys = np.empty(MAX_ORDER * len(words), np.uint64)
    counts = np.empty(MAX_ORDER * len(words), np.int32)
    starts = np.zeros(len(lengths) + 1, np.int64)
    slots = empty_slots(_SLOTS_PER_WORD, lengths)
    key_count = _count_ngrams(words, slots, Ngrams(keys, counts, starts, lengths))
    return Ngrams(keys[:key_count], counts[:key_count], starts, lengths)


def hash_words(captions: Sequence[str], ended: NDArray[np.bool_]) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
    """Returns the hashes of all the words of tokenized captions, and the number of words in each caption.

    The captions marked in `ended` get the end token as a last word.
    """
    text = "\n".join([*captions, ""]).encode(errors="surrogatepass")
    assert text.count(b"\n") == len(ended), "tokenized captions hold no line break"

    # A caption has at most one more word than it has spaces, and then the end token.
    words = np.empty(text.count(b" ") + 2 * len(ended), np.uint64)
    lengths = np.empty(len(ended), np.int64)
    word_count = _hash_words(np.frombuffer(text, np.uint8), ended, words, lengths)
    return words[:word_count], lengths


def empty_slots(slots_per_unit: int, lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Returns an empty hash table for `find_entry`, with enough slots for the longest of `lengths`."""
    longest = int(lengths.max(initial=0))
    return np.full(table_size(slots_per_unit * longest), -1, np.int64)


def table_size(at_least: int) -> int:
    """Returns the smallest size of a hash table, always a power of two, that has this many slots."""
    return max(_MIN_TABLE_SIZE, 1 << (at_least - 1).bit_length())


@kernel_helper
def find_entry(slots: NDArray[np.int64], keys: NDArray[np.uint64], start: int, key: np.uint64) -> int:
    """Returns the slot that holds the index of `key` in `keys`, or else the free slot where that index belongs.

    The table uses linear probing. An index below `start` belongs to an earlier caption and counts as free, so the table
    never needs clearing.
    """
    mask = len(slots) - 1
    slot = home_slot(key, mask)
    while slots[slot] >= start and keys[slots[slot]] != key:
        slot = (slot + 1) & mask
    return slot


@kernel_helper
def home_slot(key: np.uint64, mask: int) -> int:
    """Returns the slot where the search for `key` starts, in an open-addressing table of `mask + 1` slots."""
    return np.int64(key >> np.uint64(24)) & mask  # type: ignore[return-value]


@kernel_helper
def extend_hash(state: np.uint64, unit: np.uint64) -> np.uint64:
    """Returns the hash of a sequence, from its last unit and the hash of all the units before it."""
    return _mix_bits(state * _GOLDEN_RATIO_MULTIPLIER + unit)


@kernel_helper
def _mix_bits(value: np.uint64) -> np.uint64:
    """Scrambles a hash, so that its high and low bits depend on each other."""
    value = (value ^ (value >> np.uint64(32))) * _GOLDEN_RATIO_MULTIPLIER
    return value ^ (value >> np.uint64(29))


@kernel
def _hash_words(
    text: NDArray[np.uint8], ended: NDArray[np.bool_], words: NDArray[np.uint64], lengths: NDArray[np.int64]
) -> int:
    """Fills `words` and `lengths` from text that has one caption on each line. Returns the number of words."""
    word_count = 0
    caption = 0
    caption_start = 0
    word_hash = FNV_OFFSET_BASIS
    for byte in text:
        if byte != _SPACE and byte != _NEWLINE:
            word_hash = (word_hash ^ np.uint64(byte)) * FNV_PRIME
            continue

        if word_hash != FNV_OFFSET_BASIS:  # Otherwise the word is empty.
            words[word_count] = _mix_bits(word_hash)
            word_count += 1
            word_hash = FNV_OFFSET_BASIS

        if byte == _NEWLINE:
            if ended[caption]:
                words[word_count] = _END_TOKEN_HASH
                word_count += 1
            lengths[caption] = word_count - caption_start
            caption_start = word_count
            caption += 1
    return word_count


@kernel
def _count_ngrams(words: NDArray[np.uint64], slots: NDArray[np.int64], ngrams: Ngrams) -> int:
    """Fills the keys, counts and starts of `ngrams`, whose lengths are given. Returns the number of keys."""
    keys, counts, starts, lengths = ngrams
    key_count = 0
    caption_end = 0
    for caption in range(len(lengths)):
        first_key = key_count
        caption_start = caption_end
        caption_end += lengths[caption]

        for position in range(caption_start, caption_end):
            ngram_hash = FNV_OFFSET_BASIS
            for order in range(min(MAX_ORDER, caption_end - position)):
                word = words[position + order]
                ngram_hash = extend_hash(ngram_hash, word)
                key = (ngram_hash & _HASH_BITS) | np.uint64(order)
                if word == _END_TOKEN_HASH:
                    key |= END_BIT

                slot = find_entry(slots, keys, first_key, key)
                if slots[slot] >= first_key:
                    counts[slots[slot]] += 1
                else:
                    slots[slot] = key_count
                    keys[key_count] = key
                    counts[key_count] = 1
                    key_count += 1

        starts[caption + 1] = key_count
    return key_count
