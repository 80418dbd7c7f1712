"""A text as the sentences and words that models read, in any script, each with its place in the text."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import regex

from capcritic.common.tokenizer.any_script import UNSPACED

# Past this, a sentence is read in equal parts, since one vector or verdict cannot hold all that it says.
MOST_WORDS = 60
# Each costs a model's pass, however short it is. Long descriptions, such as those of ImageInWords, have under 30.
MOST_SENTENCES = 100
_LETTERS = rf"[[\p{{L}}\p{{N}}\p{{M}}]--{UNSPACED}]{{1,40}}"
_words = regex.compile(
    rf"(?V1){UNSPACED}\p{{M}}{{0,8}}|{_LETTERS}(?:(?:['\u2019]|(?<=\d)[.,](?=\d)){_LETTERS})?"
).finditer
_ends_a_sentence = regex.compile(r"[\n\u3002\uff01\uff1f]|[\p{Sentence_Terminal};]\S{0,3}\s").search
_ABBREVIATIONS = frozenset("mr mrs ms dr st mt vs approx".split())
_MOST_IN_A_GAP = 4
# By its number of words: how many words later a run counts as a repeat.
_REACH_OF_A_RUN = {1: 1, 2: 6, 3: 12, 6: math.inf}

Span = tuple[int, int]


class Sentence(NamedTuple):
    pieces: tuple[str, ...]
    """Its words in lower case, and between each two of them, what stands there."""
    spans: tuple[Span, ...]
    """Where each word is in the text that the sentence came from."""

    @property
    def words(self) -> tuple[str, ...]:
        return self.pieces[::2]

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def span(self) -> Span:
        return self.spans[0][0], self.spans[-1][1]


def sentences_in(text: str) -> list[Sentence]:
    """Every word of the text is in exactly one of them."""
    return [_sentence(text, part) for spans in _by_punctuation(text) for part in _in_equal_parts(spans)]


def has_too_many_sentences(caption: str) -> bool:
    may_have = len(caption) > 2 * MOST_SENTENCES
    return may_have and len(sentences_in(caption)) > MOST_SENTENCES


def sentences_to_judge(caption: str) -> list[Sentence]:
    """A caption past the limit has none, and so scores as saying nothing."""
    sentences = sentences_in(caption)
    return sentences if len(sentences) <= MOST_SENTENCES else []


def repeats_in(caption: Sequence[Sentence], references: Sequence[Sequence[Sentence]] = ()) -> int:
    """How many of its words only say again what it has said, beyond those that any one reference says again."""
    ours = _echoes(caption)
    return min([ours.total(), *((ours - _echoes(reference)).total() for reference in references if ours)])


def _echoes(sentences: Sequence[Sentence]) -> Counter[str]:
    """The words that end a run which came before. Prose repeats "of the" freely, so a short run must be near."""
    words, last_seen = [word for each in sentences for word in each.words], dict[tuple[str, ...], int]()
    found: Counter[str] = Counter()
    for end in range(1, len(words) + 1):
        runs = {tuple(words[end - size : end]): reach for size, reach in _REACH_OF_A_RUN.items() if size <= end}
        if any(end - last_seen[run] <= reach for run, reach in runs.items() if run in last_seen):
            found[words[end - 1]] += 1
        last_seen |= dict.fromkeys(runs, end)
    return found


def _by_punctuation(text: str) -> Iterator[list[Span]]:
    spans, first = [found.span() for found in _words(text)], 0
    for at, ((start, end), (following, _)) in enumerate(pairwise(spans), 1):
        word, gap = text[start:end], text[end:following]
        is_shortened = gap.strip(" ") == "." and (
            word.lower() in _ABBREVIATIONS or text[start - 1 : end] == f".{word[0]}"
        )
        if gap != " " and _ends_a_sentence(gap) and not is_shortened:
            yield spans[first:at]
            first = at
    if spans:
        yield spans[first:]


def _in_equal_parts(spans: list[Span]) -> list[list[Span]]:
    size = math.ceil(len(spans) / math.ceil(len(spans) / MOST_WORDS))
    return [spans[start : start + size] for start in range(0, len(spans), size)]


def _sentence(text: str, spans: list[Span]) -> Sentence:
    words = [_plain(text[start:end]) for start, end in spans]
    gaps = [_plain_gap(text[end:start]) for (_, end), (start, _) in pairwise(spans)]
    return Sentence(tuple(chain(*zip(words, [*gaps, ""], strict=True)))[:-1], tuple(spans))


def _plain(word: str) -> str:
    return unicodedata.normalize("NFC", word.lower()).replace("\u2019", "'")


def _plain_gap(gap: str) -> str:
    """So that "a dog , running" reads as "a dog, running" does, and a run of symbols takes a model no time."""
    if gap in (" ", ""):
        return gap
    marks = "".join(gap.split())[:_MOST_IN_A_GAP]
    return f"{marks} " if marks in ("", ",", ":") else regex.sub(r"\s+", " ", gap)[:_MOST_IN_A_GAP]
