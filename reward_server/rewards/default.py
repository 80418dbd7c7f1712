"""Chooses the default reward, for a user who names none, from the length and the language of the references."""

from collections.abc import Sequence
from itertools import chain
from statistics import median

from capcritic.common.caption_stats import BAD_ENDINGS
from capcritic.common.console import say

DEFAULT_FOR_SHORT_REFERENCES = "cider"
"""The default reward for short references, and for references that are not in English."""
DEFAULT_FOR_LONG_REFERENCES = "critic"
"""The default reward for long English references."""
DEFAULT_WITHOUT_REFERENCES = "fact_check"
"""The default reward when there are no references."""

# References count as long above this median length. CIDEr-D suits them badly, because its Gaussian length penalty has a
# standard deviation of 6 words however long they are.
LONG_REFERENCE_WORDS = 30

_ANNOUNCEMENTS = {
    DEFAULT_FOR_LONG_REFERENCES: (
        f"The references are long, so the reward is {DEFAULT_FOR_LONG_REFERENCES}: {DEFAULT_FOR_SHORT_REFERENCES} "
        "would pay for their length and phrasing, and not for what is true. "
        f"To keep {DEFAULT_FOR_SHORT_REFERENCES}, name it."
    ),
    DEFAULT_WITHOUT_REFERENCES: (
        f"With no captions, the reward is {DEFAULT_WITHOUT_REFERENCES}, which checks each claim against the photo."
    ),
}
_MAX_SAMPLED_IMAGES = 2000
# These words make up about a third of the words in an English description, and under a tenth in other languages.
_ENGLISH_FUNCTION_WORDS = (BAD_ENDINGS | {"is", "are", "it", "has"}) - {"a", "in"}
_MIN_FUNCTION_WORD_FRACTION = 0.1


def default_reward(references: Sequence[Sequence[str]]) -> str:
    """Returns the name of the default reward. `references` has a list of texts for each image."""
    if not references:
        return DEFAULT_WITHOUT_REFERENCES

    word_lists = _sample_word_lists(references)
    are_long = median(len(words) for words in word_lists) > LONG_REFERENCE_WORDS
    if are_long and _is_english(word_lists):  # The critic's default models read only English.
        return DEFAULT_FOR_LONG_REFERENCES
    return DEFAULT_FOR_SHORT_REFERENCES


def announce_default_reward(default: str) -> None:
    """Tells the user why `default` was chosen as the reward, unless it is CIDEr."""
    if default in _ANNOUNCEMENTS:
        say(_ANNOUNCEMENTS[default])


def references_seem_english(references: Sequence[Sequence[str]]) -> bool:
    """Returns whether the references, given as a list of texts for each image, appear to be in English."""
    return _is_english(_sample_word_lists(references))


def _sample_word_lists(references: Sequence[Sequence[str]]) -> list[list[str]]:
    """Returns the lower-case words of each reference of some evenly spaced images. The result is never empty."""
    stride = len(references) // _MAX_SAMPLED_IMAGES + 1
    word_lists = []
    for image in range(0, len(references), stride):
        word_lists += [text.lower().split() for text in references[image]]
    return word_lists or [[]]


def _is_english(word_lists: list[list[str]]) -> bool:
    words = list(chain.from_iterable(word_lists))
    function_word_count = sum(word in _ENGLISH_FUNCTION_WORDS for word in words)
    return function_word_count >= _MIN_FUNCTION_WORD_FRACTION * len(words)
