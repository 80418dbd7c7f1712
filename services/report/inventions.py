"""Counts the things that a system's captions invent most often, for the page of an evaluation."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from capcritic.common.explanations import Explanation

MAX_INVENTIONS_SHOWN = 12


class Invention(NamedTuple):
    """A word that a metric found to be false of some photos."""

    word: str
    false_captions: int
    """The number of captions in which the word was found to be false."""
    captions: int
    """The number of captions that have the word."""


def most_often_invented(explanations: Sequence[Explanation]) -> list[Invention]:
    """Returns the words that are false most often, and most reliably.

    A false claim also holds innocent words, such as "man" in "a man holds a kite". They are common in true claims too,
    so a word's count is weighted by the share of its uses that are false.
    """
    false_counts: Counter[str] = Counter()
    for explanation in explanations:
        false_counts.update(dict.fromkeys((word.text.lower() for word in explanation.unsupported_words), 1))

    captions = [explanation.caption.lower() for explanation in explanations]
    inventions = []
    for word, false_count in false_counts.most_common(10 * MAX_INVENTIONS_SHOWN):
        has_word = re.compile(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])").search
        caption_count = sum(word in caption and bool(has_word(caption)) for caption in captions)
        inventions.append(Invention(word, false_count, max(caption_count, false_count)))

    inventions.sort(key=lambda invention: invention.false_captions**2 / invention.captions, reverse=True)
    return inventions[:MAX_INVENTIONS_SHOWN]
