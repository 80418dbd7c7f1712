"""Tells ids at the start of lines from the numbers that captions start with, as in "2 dogs run"."""

import re
from collections.abc import Sequence

from capcritic.common.readers.prose import fraction_passing

# A number that could be a caption's first word, since it has no leading zero and no punctuation follows it.
_starts_with_bare_number = re.compile(r"[1-9]\d* (?![-: ])").match
_starts_as_sentence = re.compile(
    r"(?:a|an|the|this|these|there|some|several|many|one|two|three|four|five|six|someone|\d+)\b", re.IGNORECASE
).match
_MIN_NUMBERS_IN_SEQUENCE = 20
_YEARS = range(1900, 2100)


def numbers_are_ids(lines: Sequence[str]) -> bool | None:
    """Returns whether the lines' first words are ids, or None if they could as well be part of the captions.

    `lines` is a sample in which every first word has a digit.
    """
    if fraction_passing(lines, _starts_with_bare_number) < 0.75:
        return True  # The lines are like "007 A dog", "1. A dog" or "img_1 A dog".

    pairs = [line.split(" ", 1) for line in lines if _starts_with_bare_number(line)]
    numbers = [int(number[:18]) for number, _ in pairs]
    texts = [text for _, text in pairs]
    if fraction_passing(texts, _starts_as_sentence) >= 0.5:
        return True
    if all(number in _YEARS for number in numbers):
        return None
    if sum(number >= 100 for number in numbers) > len(numbers) / 2:
        return True  # Captions seldom count that high.

    distinct_count = len(set(numbers))
    has_few_gaps = distinct_count >= 0.8 * (max(numbers) - min(numbers) + 1)
    if has_few_gaps and distinct_count >= _MIN_NUMBERS_IN_SEQUENCE:
        return True

    are_line_numbers = sorted(numbers) == list(range(1, len(numbers) + 1))
    ascend_from_one = numbers == sorted(numbers) and numbers[0] == 1 and has_few_gaps
    texts_are_lower_case = fraction_passing(texts, lambda text: text[0].islower()) >= 0.8
    if texts_are_lower_case and not are_line_numbers and not ascend_from_one:
        return False
    return None
