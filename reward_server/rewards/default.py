"""The reward for a user who names none."""

from collections.abc import Sequence
from statistics import median

from capcritic.common.caption_stats import BAD_ENDINGS
from capcritic.common.console import say

SHORT, LONG, FOR_PHOTOS_ALONE = "cider", "critic", "image_match"
# CIDEr-D's penalty on the gap in length has a deviation of 6 words, however long the references are.
LONG_REFERENCE_WORDS = 30
_WHY = {
    LONG: f"The references are long, so the reward is {LONG}: {SHORT} would pay for their length and phrasing, and not "
    f"for what is true. To keep {SHORT}, name it.",
    FOR_PHOTOS_ALONE: f"With no captions, the reward is {FOR_PHOTOS_ALONE}.",
}
_MOST_IMAGES_READ = 2000
# About a third of an English description's words are these, and under a tenth of other languages'.
_ENGLISH, _LEAST_ENGLISH = (BAD_ENDINGS | {"is", "are", "it", "has"}) - {"a", "in"}, 0.1


def default_reward(references: Sequence[Sequence[str]]) -> str:
    """`references` are by image. The critic's models read English alone."""
    if not references:
        return FOR_PHOTOS_ALONE
    texts = _words_of(references)
    return LONG if median(map(len, texts)) > LONG_REFERENCE_WORDS and _is_english(texts) else SHORT


def announce(default: str) -> None:
    """Says why it is the reward, unless it is the usual one."""
    if default in _WHY:
        say(_WHY[default])


def seem_english(references: Sequence[Sequence[str]]) -> bool:
    return _is_english(_words_of(references))


def _words_of(references: Sequence[Sequence[str]]) -> list[list[str]]:
    images = range(0, len(references), len(references) // _MOST_IMAGES_READ + 1)
    return [text.lower().split() for image in images for text in references[image]] or [[]]


def _is_english(texts: list[list[str]]) -> bool:
    return sum(word in _ENGLISH for words in texts for word in words) >= _LEAST_ENGLISH * sum(map(len, texts))
