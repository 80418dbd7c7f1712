"""Statistics that describe captions apart from their score: their length, their last word and their repetition."""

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

BAD_ENDINGS = frozenset(f"{_ARTICLES} {_PREPOSITIONS} {_CONJUNCTIONS}".split())
"""English words that suggest, as the last word, that a caption is unfinished.

Some of these words also end good sentences ("plays outside"), so counting them overestimates the unfinished captions.
"""


def repeated_bigram_fraction(words: Sequence[str]) -> float:
    """Returns the fraction of bigrams that repeat an earlier bigram or are the same word twice.

    An empty caption gives 1, and a single word gives 0.
    """
    if not words:
        return 1.0
    if len(words) == 1:
        return 0.0

    distinct_bigrams = {(first, second) for first, second in pairwise(words) if first != second}
    return 1 - len(distinct_bigrams) / (len(words) - 1)


def caption_stats(captions: Sequence[str], tokenizer: str = TRAINING_TOKENIZER) -> dict[str, float]:
    """Returns the mean number of words in a caption, and the fraction of captions that end on one of `BAD_ENDINGS`."""
    tokenized_captions = [tokenize(caption, tokenizer) for caption in captions]
    word_count = sum(len(words) for words in tokenized_captions)
    bad_ending_count = sum(words[-1] in BAD_ENDINGS for words in tokenized_captions if words)
    return {
        "length": word_count / len(tokenized_captions),
        "bad_endings": bad_ending_count / len(tokenized_captions),
    }
