"""What captions look like, apart from their score."""

from collections.abc import Sequence

from capcritic.common.endings import BAD_ENDINGS
from capcritic.common.tokenizer import TRAINING_TOKENIZER, tokenize


def caption_stats(captions: Sequence[str], tokenizer: str = TRAINING_TOKENIZER) -> dict[str, float]:
    """Mean words per caption, and the share that end on an English article, preposition or conjunction."""
    words = [tokenize(caption, tokenizer) for caption in captions]
    return {
        "length": sum(map(len, words)) / len(words),
        "bad_endings": sum(caption[-1] in BAD_ENDINGS for caption in words if caption) / len(words),
    }
