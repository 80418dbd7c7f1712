"""Heuristics that tell a sentence from an id, a file name, a label, a prompt or a list of tags."""

import re
from collections.abc import Callable, Iterable
from itertools import combinations, pairwise
from statistics import fmean

from capcritic.common.readers.rows import is_file_name

# A word is a run of characters without spaces that has at least one letter.
_find_words = re.compile(r"(?<!\S)\S*?[^\W\d_]\S*").findall
# Thai, Lao, Burmese, Khmer, kana and Han have no spaces between words.
_find_unspaced_letters = re.compile(r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]").findall
_match_instruction_or_question = re.compile(
    r"\s*+(?:<image>\s*+\S|(?:please|describe|write|provide|generate|give|caption th\w+|summari[sz]e)\b)|.*\?\s*$",
    re.IGNORECASE | re.DOTALL,
).match
_MAX_LABEL_CHARACTERS = 80
_MAX_LABEL_WORDS = 4
# Beside the ASCII marks, these are the ellipsis and the Chinese, Devanagari and Arabic sentence endings.
_SENTENCE_ENDINGS = (".", "!", "?", "\u2026", "\u3002", "\uff01", "\uff1f", "\u0964", "\u061f")
_STOP_WORDS = frozenset(
    "a an the of in on at with and is are to for by from its it his her their there this that some has have while as "
    "image photo picture shows".split()
)


def word_count(text: str) -> int:
    """Returns a rough count of the words in the first 300 characters. A file name counts as one word."""
    if is_file_name(text):
        return 1
    start = text[:300]
    return max(len(_find_words(start)), len(_find_unspaced_letters(start)) // 2)


def is_sentence(text: str) -> bool:
    """Returns whether the text has at least three words."""
    return word_count(text) >= 3


def is_prompt(text: str) -> bool:
    """Returns whether the text is an instruction or a question, such as "Describe this image."."""
    return bool(_match_instruction_or_question(text[:2000]))


def fraction_passing(texts: Iterable[str], test: Callable[[str], object]) -> float:
    """Returns the fraction of the texts that pass the test, or 0 if there are no texts."""
    results = [bool(test(text)) for text in texts]
    return sum(results) / len(results) if results else 0


def is_short(text: str) -> bool:
    """Returns whether the text is short enough to be a label, such as a model's name or a status."""
    return len(text) <= _MAX_LABEL_CHARACTERS and word_count(text) <= _MAX_LABEL_WORDS


def has_sentence_ending(text: str) -> bool:
    """Returns whether the text ends with a full stop or the like, before any closing quotes or brackets."""
    return text.rstrip(" \t\n\"')]*\u201d\u2019").endswith(_SENTENCE_ENDINGS)


def is_tag_list(text: str) -> bool:
    """Returns whether the text is a list of tags, such as "no humans, owl, bird, outdoors"."""
    tags = [tag for tag in re.split("[,\n]", text[:2000]) if tag.strip()]
    return len(tags) >= 3 and fraction_passing(tags, lambda tag: word_count(tag) <= 2) >= 0.75


def word_overlap(texts: Iterable[str]) -> float:
    """Returns the fraction of the shorter text's content words that are in the longer text, averaged over all pairs."""
    word_sets = [_content_words(text) for text in dict.fromkeys(texts)]
    fractions = []
    for first, second in combinations(word_sets, 2):
        smaller_size = min(len(first), len(second))
        fractions.append(len(first & second) / max(smaller_size, 1))
    return fmean(fractions) if fractions else 0


def _content_words(text: str) -> set[str]:
    """Returns the text's words without stop words, each cut to five letters as a rough stem.

    In a script without spaces, pairs of letters stand in for words.
    """
    start = text[:2000].lower()
    letter_pairs = {first + second for first, second in pairwise(_find_unspaced_letters(start))}
    if letter_pairs:
        return letter_pairs
    return {word[:5] for word in re.findall(r"[^\W\d_]+", start) if word not in _STOP_WORDS}
