"""Splits a text in any script into the sentences and words that models read, and keeps each word's offsets."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import regex

from capcritic.common.tokenizer.any_script import UNSPACED_LETTER

MAX_SENTENCE_WORDS = 60
"""A longer sentence is split into equal parts, since one vector or verdict cannot capture all that it says."""

MAX_SENTENCES = 100
"""The limit on a caption's sentences, since each costs a model's forward pass, however short it is.

Long descriptions, such as those of ImageInWords, have fewer than 30.
"""

_LETTER_RUN = rf"[[\p{{L}}\p{{N}}\p{{M}}]--{UNSPACED_LETTER}]{{1,40}}"
# A word is one character of a script without spaces, or a run of letters and digits. An apostrophe joins two runs, and
# so does a full stop or a comma inside a number.
_WORD = regex.compile(
    rf"(?V1){UNSPACED_LETTER}\p{{M}}{{0,8}}|{_LETTER_RUN}(?:(?:['\u2019]|(?<=\d)[.,](?=\d)){_LETTER_RUN})?"
)
# A sentence ends at a line break, at a CJK full stop, "!" or "?", or at other closing punctuation before white space.
_SENTENCE_END = regex.compile(r"[\n\u3002\uff01\uff1f]|[\p{Sentence_Terminal};]\S{0,3}\s")
_ABBREVIATIONS = frozenset("mr mrs ms dr st mt vs approx".split())
_MAX_SEPARATOR_CHARACTERS = 4
# An n-gram is a repetition if it last occurred at most this many words before. The keys are values of n. Prose repeats
# "of the" freely, so short n-grams count only when they are close together.
_REPETITION_WINDOWS = {1: 1, 2: 6, 3: 12, 6: math.inf}

Span = tuple[int, int]
"""The start and end of a part of a text, as character offsets."""


class Sentence(NamedTuple):
    """One sentence of a text, in normalised form."""

    pieces: tuple[str, ...]
    """The lower-cased words, alternating with the separators between them: `("a", " ", "dog", ", ", "running")`."""
    spans: tuple[Span, ...]
    """The offsets of each word in the original text."""

    @property
    def words(self) -> tuple[str, ...]:
        return self.pieces[::2]

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def span(self) -> Span:
        """The offsets of the whole sentence in the original text."""
        return self.spans[0][0], self.spans[-1][1]


def split_sentences(text: str) -> list[Sentence]:
    """Splits a text into sentences, so that every word is in exactly one of them."""
    sentences = []
    for word_spans in _split_at_punctuation(text):
        for part in _split_if_too_long(word_spans):
            sentences.append(_build_sentence(text, part))
    return sentences


def has_too_many_sentences(caption: str) -> bool:
    """Returns whether a caption is over the limit on the number of sentences."""
    # A sentence takes at least two characters, so a short caption need not be split.
    if len(caption) <= 2 * MAX_SENTENCES:
        return False
    return len(split_sentences(caption)) > MAX_SENTENCES


def sentences_to_judge(caption: str) -> list[Sentence]:
    """Returns a caption's sentences, or no sentences if it has too many, so that it scores as an empty caption."""
    sentences = split_sentences(caption)
    if len(sentences) > MAX_SENTENCES:
        return []
    return sentences


def count_repetitions(caption: Sequence[Sentence], references: Sequence[Sequence[Sentence]] = ()) -> int:
    """Counts the words of a caption that repeat an earlier part of it.

    Repetitions that a reference also has are not counted. Only one reference is used for that: the reference that
    excuses the most repetitions.
    """
    repeated_words = _count_repeated_words(caption)
    if not repeated_words:
        return 0

    fewest = repeated_words.total()
    for reference in references:
        unexcused_words = repeated_words - _count_repeated_words(reference)
        fewest = min(fewest, unexcused_words.total())
    return fewest


def _count_repeated_words(sentences: Sequence[Sentence]) -> Counter[str]:
    words = all_words(sentences)
    return Counter(words[position] for position in repeated_word_positions(sentences))


def all_words(sentences: Sequence[Sentence]) -> list[str]:
    return list(chain.from_iterable(sentence.words for sentence in sentences))


def repeated_word_positions(sentences: Sequence[Sentence]) -> list[int]:
    """Returns the positions of the words that end an n-gram that is a repetition, by `_REPETITION_WINDOWS`."""
    words = all_words(sentences)
    positions = []
    last_end_by_ngram: dict[tuple[str, ...], int] = {}
    for end in range(1, len(words) + 1):
        is_repetition = False
        for size, window in _REPETITION_WINDOWS.items():
            if size > end:
                continue
            ngram = tuple(words[end - size : end])
            last_end = last_end_by_ngram.get(ngram)
            if last_end is not None and end - last_end <= window:
                is_repetition = True
            last_end_by_ngram[ngram] = end

        if is_repetition:
            positions.append(end - 1)
    return positions


def _split_at_punctuation(text: str) -> Iterator[list[Span]]:
    """Yields the spans of the words of each sentence."""
    word_spans = [match.span() for match in _WORD.finditer(text)]
    sentence_start = 0
    for next_index, (span, next_span) in enumerate(pairwise(word_spans), start=1):
        separator = text[span[1] : next_span[0]]
        if separator == " " or not _SENTENCE_END.search(separator):
            continue
        if separator.strip(" ") == "." and _is_abbreviation(text, span):
            continue
        yield word_spans[sentence_start:next_index]
        sentence_start = next_index

    if word_spans:
        yield word_spans[sentence_start:]


def _is_abbreviation(text: str, word_span: Span) -> bool:
    """Returns whether a word is a known abbreviation, or a single letter right after a full stop, as in "U.S."."""
    start, end = word_span
    word = text[start:end]
    return word.lower() in _ABBREVIATIONS or text[start - 1 : end] == f".{word[0]}"


def _split_if_too_long(word_spans: list[Span]) -> list[list[Span]]:
    """Splits a sentence into the fewest nearly equal parts that have at most `MAX_SENTENCE_WORDS` words."""
    part_count = math.ceil(len(word_spans) / MAX_SENTENCE_WORDS)
    part_size = math.ceil(len(word_spans) / part_count)
    return [word_spans[start : start + part_size] for start in range(0, len(word_spans), part_size)]


def _build_sentence(text: str, word_spans: list[Span]) -> Sentence:
    pieces = []
    previous_end = None
    for start, end in word_spans:
        if previous_end is not None:
            pieces.append(_normalize_separator(text[previous_end:start]))
        pieces.append(_normalize_word(text[start:end]))
        previous_end = end
    return Sentence(tuple(pieces), tuple(word_spans))


def _normalize_word(word: str) -> str:
    return unicodedata.normalize("NFC", word.lower()).replace("\u2019", "'")


def _normalize_separator(separator: str) -> str:
    """Normalises the text between two words.

    "a dog , running" then reads the same as "a dog, running", and a long run of symbols costs a model no time.
    """
    if separator in (" ", ""):
        return separator

    punctuation = "".join(separator.split())[:_MAX_SEPARATOR_CHARACTERS]
    if punctuation in ("", ",", ":"):
        return f"{punctuation} "
    return regex.sub(r"\s+", " ", separator)[:_MAX_SEPARATOR_CHARACTERS]
