"""One caption against its references, word by word, in the space of a text encoder. docs/rewards.md has the method."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from capcritic.common.sentences import Sentence, repeats_in
from capcritic.embedder.serving.models import Vectors

Rows = Mapping[tuple[str, ...], Vectors]
"""The word model's, by a sentence's pieces."""
Numbers = NDArray[np.float64]
# It stands before, between and after the sentences, so that how they begin and end is matched too.
_BREAK = ""
# Vectors hardly tell "in a grass" from "in the grass", so this share of a phrase's match is for the very same words.
_SAME_WORDS = 0.25
_TINY = 1e-9


@dataclass(frozen=True)
class Passage:
    """A text as vectors. Its places are its words, and the breaks around its sentences."""

    sentences: Sequence[Sentence]
    places: NDArray[np.str_]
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
        places = np.array([_BREAK, *(place for sentence in sentences for place in (*sentence.words, _BREAK))])
        is_word, own = places != _BREAK, [rows[sentence.pieces].astype(np.float32) for sentence in sentences]
        words = np.concatenate([each[1:] for each in own])
        vectors = np.zeros((len(places), words.shape[1] + 1), np.float32)
        vectors[is_word, :-1], vectors[~is_word, -1] = _unit(words), 1
        weights = np.linalg.norm(words, axis=1).astype(np.float64) + _TINY
        sentence_of = np.arange(len(sentences)).repeat([len(sentence.words) for sentence in sentences])
        masses, meanings = np.bincount(sentence_of, weights).astype(float), _unit(np.array([each[0] for each in own]))
        return cls(sentences, places, is_word, vectors, weights, sentence_of, masses, meanings)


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
    repeats: int


def match(caption: Passage, references: Sequence[Passage], is_cut_off: bool) -> Match:
    earlier = np.array(_times_before(caption.places.tolist()))[caption.is_word]
    found = []
    for reference in references:
        cosines = np.clip(caption.vectors @ reference.vectors.T, 0, 1)
        same = caption.places[:, None] == reference.places
        alike = (1 - _SAME_WORDS) * cosines + np.float32(_SAME_WORDS) * same
        if is_cut_off:
            alike[-1] = 0
        words = cosines[np.ix_(caption.is_word, reference.is_word)]
        phrases = _by_pairs(alike)
        meanings = np.clip(caption.meanings @ reference.meanings.T, 0, 1)
        ranks = np.where(earlier < same.sum(axis=1)[caption.is_word], 0, earlier)
        support = (_nth_best(words, ranks), phrases.max(axis=1), meanings.max(axis=1))
        for_order = (cosines.max(axis=1), _by_pairs(cosines).max(axis=1))
        found.append((*support, *for_order, *(each.max(axis=0) for each in (words, phrases, meanings))))
    by_kind = [[each.astype(np.float64) for each in kind] for kind in zip(*found, strict=True)]
    words, phrases, meanings, places, pairs = (np.max(each, axis=0) for each in by_kind[:5])
    order = pairs.sum() / (np.minimum(places[:-1], places[1:]).sum() + _TINY)
    repeats = repeats_in(caption.sentences, [each.sentences for each in references])
    return Match(words, phrases, meanings, by_kind[5], by_kind[6], by_kind[7], order, repeats)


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
