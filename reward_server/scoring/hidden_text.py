"""Counts the letters of a completion that a reader would see, but that no reward sees.

Without a penalty on those letters, a policy could put a false claim beside its answer tag or inside a made-up special
token.
"""

import re

from capcritic.common.completions import Extracted
from capcritic.common.completions.boilerplate import is_boilerplate_word, split_lowercase_words
from capcritic.common.completions.markers import find_markers, remove_markers

# Boilerplate words, as in "here is a caption", are free up to a number that no honest preamble needs.
_FREE_BOILERPLATE_WORDS = 40
_FREE_STYLED_LETTERS = 1  # This allows for the P of a parking sign.

_CAPTION_TAG = re.compile("<caption>", re.IGNORECASE)
# A prompt may also ask a question about the photo, which gives `<caption>A dog.</caption><answer>B</answer>`.
_SHORT_ANSWER = re.compile(
    r"<answer>\s*+(?:[\w.()]{1,12}+(?: [\w.()]{1,12}+)?|[^<]{1,4}+)\s*+</answer>", re.IGNORECASE | re.ASCII
)
# The tokenizers drop parenthesised, circled, squared and mathematical letters, or take them for symbols.
_STYLED_LETTER = re.compile("[\u249c-\u24e9\U0001d400-\U0001d7cb\U0001f110-\U0001f189]")


def count_hidden_letters(extracted: Extracted) -> int:
    """Returns how many letters the completion hides from the rewards, outside its prompt and its reasoning."""
    outside_caption = extracted.unscored
    if _CAPTION_TAG.search(outside_caption):
        outside_caption = _SHORT_ANSWER.sub(" ", outside_caption, count=1)

    letters_outside = _count_letters_beyond_boilerplate(outside_caption)
    letters_in_markers = sum(len(word) for word in _words_in_made_up_markers(extracted.caption_with_markers))
    styled_letters = _count_styled_letters(extracted.caption_with_markers + outside_caption)
    return letters_outside + letters_in_markers + styled_letters


def _words_in_made_up_markers(text: str) -> list[str]:
    """Returns the words inside the text's special tokens, except for boilerplate such as "pad" and "end"."""
    marker_words = split_lowercase_words(" ".join(find_markers(text)))
    return [word for word in marker_words if not is_boilerplate_word(word)]


def _count_letters_beyond_boilerplate(text: str) -> int:
    """Returns the number of letters in all the text's words, except for the boilerplate words that are free."""
    # A batch's padding is not the policy's choice, so real special tokens do not use up the free words.
    words = split_lowercase_words(remove_markers(text)) + _words_in_made_up_markers(text)
    boilerplate_words = [word for word in words if is_boilerplate_word(word)]
    free_words = boilerplate_words[:_FREE_BOILERPLATE_WORDS]
    return sum(map(len, words)) - sum(map(len, free_words))


def _count_styled_letters(text: str) -> int:
    if text.isascii():
        return 0
    return max(len(_STYLED_LETTER.findall(text)) - _FREE_STYLED_LETTERS, 0)
