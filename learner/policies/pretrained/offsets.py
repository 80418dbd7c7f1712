"""Moves token offsets from a tokenizer's raw output to the tidied caption that is scored."""

from collections.abc import Iterable
from itertools import accumulate

from capcritic.learner.policies.vocabulary import Span


def align_spans(raw_spans: Iterable[Span], raw_text: str, text: str) -> list[Span]:
    """Maps spans of `raw_text` to spans of `text`, which must differ from it only in whitespace.

    The n-th visible character of one text is then the n-th of the other. Each span is trimmed to its visible
    characters, and a span that has none becomes an empty span at the end of the span before it.
    """
    visible_before = list(accumulate((not character.isspace() for character in raw_text), initial=0))
    visible_positions = [position for position, character in enumerate(text) if not character.isspace()]

    spans = []
    end = 0
    for raw_start, raw_end in raw_spans:
        positions = visible_positions[visible_before[raw_start] : visible_before[raw_end]]
        if positions:
            start = positions[0]
            end = positions[-1] + 1
        else:
            start = end
        spans.append((start, end))
    return spans


def common_prefix_length(first: str, second: str) -> int:
    """Returns the number of characters that both texts begin with."""
    for position, (left, right) in enumerate(zip(first, second, strict=False)):
        if left != right:
            return position
    return min(len(first), len(second))
