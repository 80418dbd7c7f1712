"""One caption against its references, word by word, in the space of a text encoder. docs/rewards.md has the method."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from statistics import fmean
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from capcritic.common.deadline import check_deadline
from capcritic.common.sentences import Sentence, repeats_in
from capcritic.embedder.serving.models import Vectors

Rows = Mapping[tuple[str, ...], Vectors]
"""The word model's, by a sentence's pieces."""
Numbers = NDArray[np.float64]
# It stands before, between and after the sentences, so that how they begin and end is matched too.
# It is not empty, since that has the hash of padding.
_BREAK = " "
# Vectors hardly tell "in a grass" from "in the grass", so this share of a phrase's match is for the very same words.
_SAME_WORDS = 0.25
_SENTENCES_AT_ONCE, _PLACES_IN_A_STACK = 12, 1024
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


class _Stack(NamedTuple):
    """Some references' arrays, one above another. Their padding is zeros, which match nothing."""

    vectors: Vectors
    hashes: NDArray[np.int64]
    meanings: Vectors
    is_word: NDArray[np.bool_]
    is_pair: NDArray[np.bool_]
    is_sentence: NDArray[np.bool_]

    @classmethod
    def of(cls, passages: Sequence[Passage]) -> Self:
        def arrays(each: Passage) -> list[NDArray[Any]]:
            real = (np.ones(count, np.bool_) for count in (len(each.places) - 1, len(each.sentences)))
            return [each.vectors, each.hashes, each.meanings, each.is_word, *real]

        def padded(rows: Sequence[NDArray[Any]]) -> Any:
            table = np.zeros((len(rows), max(map(len, rows)), *rows[0].shape[1:]), rows[0].dtype)
            for number, row in enumerate(rows):
                table[number, : len(row)] = row
            return table

        return cls(*map(padded, zip(*map(arrays, passages), strict=True)))


class References:
    """An image's, laid out once for all its captions. A flat array has one reference's entries after another's."""

    def __init__(self, passages: Sequence[Passage]) -> None:
        self.passages, count = passages, len(passages)
        at_once = max(_PLACES_IN_A_STACK // max(len(each.places) for each in passages), 1)
        self.stacks = [_Stack.of(passages[start : start + at_once]) for start in range(0, count, at_once)]
        pairs = [len(each.places) - 1 for each in passages]
        self.mean_weight = float(sum(each.weights.sum() for each in passages) / count)
        self.mean_pairs, self.mean_sentences = fmean(pairs), fmean(len(each.sentences) for each in passages)
        # What each word, pair and sentence counts for. Each kind adds up to 1, and every reference counts the same.
        self.word_shares = np.concatenate([each.weights / each.weights.sum() for each in passages]) / count
        self.pair_shares = np.repeat(np.divide(1 / count, pairs), pairs)
        self.sentence_shares = np.concatenate([each.sentence_weights / each.weights.sum() for each in passages]) / count


class Match(NamedTuple):
    word_support: Numbers
    """From 0 to 1 for each of the caption's words, from the reference that gives it most."""
    phrase_support: Numbers
    """The same for each pair of neighbouring places."""
    sentence_support: Numbers
    word_coverage: Numbers
    """For each of the references' words. The next two are for their pairs of places, and their sentences."""
    phrase_coverage: Numbers
    sentence_coverage: Numbers
    order: float
    """How well its pairs of places match, beside how well they would if the matched places were neighbours."""
    direction: float
    """How well its pairs match, beside how well they would backwards. About 1 for shuffled words."""
    repeats: int


def match(caption: Passage, references: References, is_cut_off: bool) -> Match:
    earlier, parts = np.array(_times_before(caption.places)), [*_parts_of(caption)]
    supports, coverages = [], []
    for stack in references.stacks:
        support, coverage = zip(
            *(_match_part(caption, part, earlier, stack, is_cut_off) for part in parts), strict=True
        )
        supports.append(_each_kind(np.concatenate, support))
        coverages.append(_each_kind(np.maximum.reduce, coverage))
    words, phrases, meanings, pairs, backwards, firsts, seconds = _each_kind(np.maximum.reduce, supports)
    by_word, by_phrase, by_meaning = _each_kind(np.concatenate, coverages)
    order, direction = (pairs.sum() / (each.sum() + _TINY) for each in (np.minimum(firsts, seconds), backwards))
    repeats = repeats_in(caption.sentences, [each.sentences for each in references.passages])
    return Match(words, phrases, meanings, by_word, by_phrase, by_meaning, order, direction, repeats)


def _each_kind(join: Callable[[Any], Any], found: Iterable[Sequence[NDArray[Any]]]) -> list[Numbers]:
    return [(join(kind) if kind[1:] else kind[0]).astype(float) for kind in zip(*found, strict=True)]


def _parts_of(caption: Passage) -> Iterator[tuple[slice, slice]]:
    """Some sentences, and their places with the breaks on both sides. So memory grows with one text, not both."""
    breaks = np.flatnonzero(~caption.is_word)
    for first in range(0, len(caption.sentences), _SENTENCES_AT_ONCE):
        last = min(first + _SENTENCES_AT_ONCE, len(caption.sentences))
        yield slice(first, last), slice(breaks[first], breaks[last] + 1)


def _match_part(
    caption: Passage, part: tuple[slice, slice], earlier: NDArray[np.int64], stack: _Stack, is_cut_off: bool
) -> tuple[list[Vectors], list[Vectors]]:
    """The best matches of the part's words, pairs and sentences, and what `order` is made of. Then the references'.

    A table of matches is [the caption's, references, the reference's].
    """
    check_deadline()
    sentences, places = part
    is_word, cosines = caption.is_word[places], _cosines(caption.vectors[places], stack.vectors)
    same = caption.hashes[places, None, None] == stack.hashes
    alike = (1 - _SAME_WORDS) * cosines + np.float32(_SAME_WORDS) * same
    if is_cut_off and places.stop == len(caption.places):
        alike[-1] = 0
    words, phrases, meanings = cosines[is_word], _by_pairs(alike), _cosines(caption.meanings[sentences], stack.meanings)
    before = earlier[places][is_word, None]
    by_word = _nth_best(words, np.where(before < same[is_word].sum(axis=2), 0, before)).max(axis=1)
    tables = (phrases, meanings, _by_pairs(cosines), _by_pairs(cosines[..., ::-1]), cosines)
    *support, best = (each.max(axis=(1, 2)) for each in tables)
    theirs = ((words, stack.is_word), (phrases, stack.is_pair), (meanings, stack.is_sentence))
    return [by_word, *support, best[:-1], best[1:]], [table.max(axis=0)[is_real] for table, is_real in theirs]


def _cosines(ours: Vectors, theirs: Vectors) -> Vectors:
    return (ours @ theirs.reshape(-1, ours.shape[1]).T).clip(0, 1).reshape(len(ours), *theirs.shape[:2])


def _by_pairs(matches: Vectors) -> Vectors:
    """Two neighbours match two others as well as the worse of them does."""
    return np.minimum(matches[:-1, :, :-1], matches[1:, :, 1:])


def _times_before(places: Sequence[str]) -> list[int]:
    counters: dict[str, Iterator[int]] = defaultdict(count)
    return [next(counters[place]) for place in places]


def _nth_best(cosines: Vectors, ranks: NDArray[np.int64]) -> Vectors:
    """A word that is used more often than the reference uses it gets ever worse matches, as BLEU clips its counts."""
    found, later = cosines.max(axis=2), np.nonzero(ranks)
    if len(later[0]):  # A break matches no word, so the worst is 0.
        found[later] = np.sort(cosines[later])[
            np.arange(len(later[0])), -1 - ranks[later].clip(max=cosines.shape[2] - 1)
        ]
    return found


def _unit(vectors: Vectors) -> Vectors:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + _TINY)
