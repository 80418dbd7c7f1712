"""Tells the ids at the start of lines from the numbers that captions start with, as in "2 dogs run"."""

import re
from collections.abc import Sequence

from capcritic.common.readers.prose import share

_is_a_bare_number = re.compile(r"[1-9]\d* (?![-: ])").match
_starts_a_sentence = re.compile(
    r"(?:a|an|the|this|these|there|some|several|many|one|two|three|four|five|six|someone|\d+)\b", re.IGNORECASE
).match
_FEWEST_IN_A_NUMBERING = 20
_YEARS = range(1900, 2100)


def numbers_are_ids(lines: Sequence[str]) -> bool | None:
    """Judges a sample of lines that each start with a word that has a digit. None means that both readings fit."""
    if share(lines, _is_a_bare_number) < 0.75:
        return True  # As in "007 A dog", "1. A dog" and "img_1 A dog".
    pairs = [line.split(" ", 1) for line in lines if _is_a_bare_number(line)]
    numbers = [int(number[:18]) for number, _ in pairs]
    rests = [rest for _, rest in pairs]
    distinct = set(numbers)
    if share(rests, _starts_a_sentence) >= 0.5:
        return True
    if all(number in _YEARS for number in numbers):
        return None
    leaves_few_gaps = len(distinct) >= 0.8 * (max(distinct) - min(distinct) + 1)
    if sum(number >= 100 for number in numbers) > len(numbers) / 2:
        return True
    if leaves_few_gaps and len(distinct) >= _FEWEST_IN_A_NUMBERING:
        return True
    counts_the_lines = sorted(numbers) == list(range(1, len(numbers) + 1))
    is_grouped = numbers == sorted(numbers) and numbers[0] == 1 and leaves_few_gaps
    if share(rests, lambda rest: rest[0].islower()) >= 0.8 and not (counts_the_lines or is_grouped):
        return False
    return None
