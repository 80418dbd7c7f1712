"""Telling a sentence from an id, a file name or a label by its look."""

import re
from collections.abc import Callable, Iterable
from itertools import combinations, pairwise
from statistics import fmean

from capcritic.common.readers.rows import is_a_file_name

_words = re.compile(r"(?<!\S)\S*?[^\W\d_]\S*").findall
# Thai, Lao, Burmese, Khmer, kana and Han have no spaces between words.
_unspaced_letters = re.compile(r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]").findall
_asks = re.compile(
    r"\s*+(?:<image>\s*+\S|(?:please|describe|write|provide|generate|give|caption th\w+|summari[sz]e)\b)|.*\?\s*$",
    re.IGNORECASE | re.DOTALL,
).match
_LONGEST_LABEL = 80
_MOST_WORDS_IN_A_LABEL = 4
_FULL_STOPS = (".", "!", "?", "\u2026", "\u3002", "\uff01", "\uff1f", "\u0964", "\u061f")
_FUNCTION_WORDS = frozenset(
    "a an the of in on at with and is are to for by from its it his her their there this that some has have while as "
    "image photo picture shows".split()
)


def word_count(text: str) -> int:
    """Roughly, and of the start alone."""
    start = text[:300]
    return 1 if is_a_file_name(text) else max(len(_words(start)), len(_unspaced_letters(start)) // 2)


def is_a_sentence(text: str) -> bool:
    return word_count(text) >= 3


def is_a_prompt(text: str) -> bool:
    return bool(_asks(text[:2000]))


def share(texts: Iterable[str], test: Callable[[str], object]) -> float:
    results = [bool(test(text)) for text in texts]
    return sum(results) / len(results) if results else 0


def is_short(text: str) -> bool:
    """Whether it could be a label, such as a model's name or a status."""
    return len(text) <= _LONGEST_LABEL and word_count(text) <= _MOST_WORDS_IN_A_LABEL


def ends_a_sentence(text: str) -> bool:
    return text.rstrip(" \t\n\"')]*\u201d\u2019").endswith(_FULL_STOPS)


def is_a_tag_list(text: str) -> bool:
    """Whether it is such as "no humans, owl, bird, outdoors"."""
    tags = [tag for tag in re.split("[,\n]", text[:2000]) if tag.strip()]
    return len(tags) >= 3 and share(tags, lambda tag: word_count(tag) <= 2) >= 0.75


def overlap(texts: Iterable[str]) -> float:
    """The share of the shorter text's content words that the other has too, as a mean over all different pairs."""
    word_sets = [_content_words(text) for text in dict.fromkeys(texts)]
    shares = [len(a & b) / max(min(len(a), len(b)), 1) for a, b in combinations(word_sets, 2)]
    return fmean(shares) if shares else 0


def _content_words(text: str) -> set[str]:
    """A word's first five letters stand in for its stem. A script without spaces has pairs of letters for words."""
    start = text[:2000].lower()
    letter_pairs = {first + second for first, second in pairwise(_unspaced_letters(start))}
    return letter_pairs or {word[:5] for word in re.findall(r"[^\W\d_]+", start) if word not in _FUNCTION_WORDS}
