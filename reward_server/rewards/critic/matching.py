"""One caption against its references, word by word, in the space of a text encoder. docs/rewards.md has the method."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from capcritic.common.deadline import check_deadline
from capcritic.common.sentences import Sentence, repeats_in
from capcritic.embedder.serving.models import Vectors

Rows = Mapping[tuple[str, ...], Vectors]
"""The word model's, by a sentence's pieces."""
Numbers = NDArray[np.float64]
# It stands before, between and after the sentences, so that how they begin and end is matched too.
_BREAK = ""
# Vectors hardly tell "in a grass" from "in the grass", so this share of a phrase's match is for the very same words.
_SAME_WORDS = 0.25
_SENTENCES_AT_ONCE = 12
_TINY = 1e-9


@dataclass(frozen=True)
class Passage:
    """A text as vectors. Its places are its words, and the breaks around its sentences."""

    sentences: Sequence[Sentence]
    places: list[str]
    hashes: NDArray[np.int64]
    is_word: NDArray[np.bool_]
    vectors: Vectors
    """A unit vector for each place. A break is like every break, and like no word."""
    weights: Numbers
    """Of each word: its vector's length, which the encoder has learned to make large where a word matters."""
    sentence_of: NDArray[np.int64]
    """For each word."""
    sentence_weights: Numbers
    meanings: Vectors
    """A unit vector for each sentence."""

    @classmethod
    def of(cls, sentences: Sequence[Sentence], rows: Rows) -> Self:
        places = [_BREAK, *(place for sentence in sentences for place in (*sentence.words, _BREAK))]
        hashes = np.array([*map(hash, places)])
        is_word, own = hashes != hash(_BREAK), [rows[sentence.pieces].astype(np.float32) for sentence in sentences]
        words = np.concatenate([each[1:] for each in own])
        vectors = np.zeros((len(places), words.shape[1] + 1), np.float32)
        vectors[is_word, :-1], vectors[~is_word, -1] = _unit(words), 1
        weights = np.linalg.norm(words, axis=1).astype(np.float64) + _TINY
        sentence_of = np.arange(len(sentences)).repeat([len(sentence.words) for sentence in sentences])
        masses, meanings = np.bincount(sentence_of, weights).astype(float), _unit(np.array([each[0] for each in own]))
        return cls(sentences, places, hashes, is_word, vectors, weights, sentence_of, masses, meanings)


class Match(NamedTuple):
    word_support: Numbers
    """From 0 to 1 for each of the caption's words, from the reference that gives it most."""
    phrase_support: Numbers
    """The same for each pair of neighbouring places."""
    sentence_support: Numbers
    word_coverage: list[Numbers]
    """For each reference, and each of its words. The next two are for its pairs of places, and its sentences."""
    phrase_coverage: list[Numbers]
    sentence_coverage: list[Numbers]
    order: float
    """How well its pairs of places match, beside how well they would if the matched places were neighbours."""
    direction: float
    """How well its pairs match, beside how well they would backwards. About 1 for shuffled words."""
    repeats: int


def match(caption: Passage, references: Sequence[Passage], is_cut_off: bool) -> Match:
    earlier, parts = np.array(_times_before(caption.places)), [*_parts_of(caption)]
    supports, coverages = [], []
    for reference in references:
        support, coverage = zip(
            *(_match_part(caption, part, earlier, reference, is_cut_off) for part in parts), strict=True
        )
        supports.append([np.concatenate(kind, dtype=float) for kind in zip(*support, strict=True)])
        coverages.append([np.max(kind, axis=0).astype(float) for kind in zip(*coverage, strict=True)])
    words, phrases, meanings, pairs, backwards, firsts, seconds = (
        np.max(kind, axis=0) for kind in zip(*supports, strict=True)
    )
    by_word, by_phrase, by_meaning = map(list, zip(*coverages, strict=True))
    order, direction = (pairs.sum() / (each.sum() + _TINY) for each in (np.minimum(firsts, seconds), backwards))
    repeats = repeats_in(caption.sentences, [each.sentences for each in references])
    return Match(words, phrases, meanings, by_word, by_phrase, by_meaning, order, direction, repeats)


def _parts_of(caption: Passage) -> Iterator[tuple[slice, slice]]:
    """Some sentences, and their places with the breaks on both sides. So memory grows with one text, not both."""
    breaks = np.flatnonzero(~caption.is_word)
    for first in range(0, len(caption.sentences), _SENTENCES_AT_ONCE):
        last = min(first + _SENTENCES_AT_ONCE, len(caption.sentences))
        yield slice(first, last), slice(breaks[first], breaks[last] + 1)


def _match_part(
    caption: Passage, part: tuple[slice, slice], earlier: NDArray[np.int64], reference: Passage, is_cut_off: bool
) -> tuple[list[Vectors], list[Vectors]]:
    """The best matches of the part's words, pairs and sentences, and what `order` is made of. Then the reference's."""
    check_deadline()
    sentences, places = part
    is_word, cosines = caption.is_word[places], np.clip(caption.vectors[places] @ reference.vectors.T, 0, 1)
    same = caption.hashes[places, None] == reference.hashes
    alike = (1 - _SAME_WORDS) * cosines + np.float32(_SAME_WORDS) * same
    if is_cut_off and places.stop == len(caption.places):
        alike[-1] = 0
    words, phrases = cosines[np.ix_(is_word, reference.is_word)], _by_pairs(alike)
    meanings = np.clip(caption.meanings[sentences] @ reference.meanings.T, 0, 1)
    ranks, best = np.where(earlier[places] < same.sum(axis=1), 0, earlier[places])[is_word], cosines.max(axis=1)
    both_ways = (_by_pairs(cosines), _by_pairs(cosines[:, ::-1]))
    support = [_nth_best(words, ranks), *(each.max(axis=1) for each in (phrases, meanings, *both_ways))]
    return [*support, best[:-1], best[1:]], [each.max(axis=0) for each in (words, phrases, meanings)]


def _by_pairs(matches: Vectors) -> Vectors:
    """Two neighbours match two others as well as the worse of them does."""
    return np.minimum(matches[:-1, :-1], matches[1:, 1:])


def _times_before(places: Sequence[str]) -> list[int]:
    counters: dict[str, Iterator[int]] = defaultdict(count)
    return [next(counters[place]) for place in places]


def _nth_best(cosines: Vectors, ranks: NDArray[np.int64]) -> Vectors:
    """A word that is used more often than the reference uses it gets ever worse matches, as BLEU clips its counts."""
    descending = np.pad(-np.sort(-cosines, axis=1), ((0, 0), (0, 1)))
    return descending[np.arange(len(cosines)), np.minimum(ranks, cosines.shape[1])]


def _unit(vectors: Vectors) -> Vectors:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + _TINY)
