"""What captions look like, apart from their score: how long they are, how they end and how much they repeat."""

from collections.abc import Sequence
from itertools import pairwise

from capcritic.common.tokenizer import TRAINING_TOKENIZER, tokenize

_ARTICLES = "a an the"
_PREPOSITIONS = (
    "about above across after against along alongside amid among amongst around as at atop before behind below "
    "beneath beside between beyond by down during for from in inside into like near next of off on onto out outside "
    "over past through to toward towards under underneath up upon with within without"
)
_CONJUNCTIONS = "and or but nor so yet while whilst because although though if that when where"
# Some of these also end good sentences ("plays outside"), so a count of them errs on the high side.
BAD_ENDINGS = frozenset(f"{_ARTICLES} {_PREPOSITIONS} {_CONJUNCTIONS}".split())


def repeated_share(words: Sequence[str]) -> float:
    """Of adjacent pairs of words: those that came before, or are one word twice."""
    if len(words) < 2:
        return float(not words)
    new = {(first, second) for first, second in pairwise(words) if first != second}
    return 1 - len(new) / (len(words) - 1)


def caption_stats(captions: Sequence[str], tokenizer: str = TRAINING_TOKENIZER) -> dict[str, float]:
    """Mean words per caption, and the share that end on an English article, preposition or conjunction."""
    words = [tokenize(caption, tokenizer) for caption in captions]
    return {
        "length": sum(map(len, words)) / len(words),
        "bad_endings": sum(caption[-1] in BAD_ENDINGS for caption in words if caption) / len(words),
    }
