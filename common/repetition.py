"""How much a caption repeats itself."""

from collections.abc import Sequence
from itertools import pairwise


def repeated_share(words: Sequence[str]) -> float:
    """Of adjacent pairs of words: those that came before, or are one word twice."""
    if len(words) < 2:
        return float(not words)
    new = {(first, second) for first, second in pairwise(words) if first != second}
    return 1 - len(new) / (len(words) - 1)
