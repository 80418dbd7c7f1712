"""Telling a sentence from an id, a file name or a label by its look."""

import re
from collections.abc import Callable, Iterable

from capcritic.common.readers.rows import is_a_file_name

_words = re.compile(r"(?<!\S)\S*?[^\W\d_]\S*").findall
# Thai, Lao, Burmese, Khmer, kana and Han have no spaces between words.
_unspaced_letters = re.compile(r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]").findall
_asks = re.compile(
    r"\s*+(?:<image>\s*+\S|(?:please|describe|write|provide|generate|give|caption th\w+|summari[sz]e)\b)|.*\?\s*$",
    re.IGNORECASE | re.DOTALL,
).match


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
