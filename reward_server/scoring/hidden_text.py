"""Counts the words that a reader of a completion would see, and that no reward does.

Without a price on them, a policy could put a false claim beside its answer tag or inside a made-up special token.
"""

import re

from capcritic.common.completions import Extracted
from capcritic.common.completions.framing import is_framing, words_in
from capcritic.common.completions.markers import markers_in, without_markers

_FREE_FRAMING_WORDS = 40
# Such as the "B" of `<caption>A dog.</caption><answer>B</answer>`, where a question was asked about the photo too.
_SHORT_ANSWER = re.compile(
    r"<answer>\s*+(?:[\w.()]{1,12}+(?: [\w.()]{1,12}+)?|[^<]{1,4}+)\s*+</answer>", re.IGNORECASE | re.ASCII
)
_HAS_A_CAPTION_TAG = re.compile("<caption>", re.IGNORECASE)
# Parenthesised, circled, squared and mathematical letters, which the tokenizers take for symbols or drop.
_STYLED_LETTER = re.compile("[\u249c-\u24e9\U0001d400-\U0001d7cb\U0001f110-\U0001f189]")
_FREE_STYLED_LETTERS = 1  # A parking sign's P is one.


def hidden_letters(extracted: Extracted) -> int:
    """How many letters the completion hides, outside its prompt and its reasoning."""
    outside = extracted.unscored
    if _HAS_A_CAPTION_TAG.search(outside):
        outside = _SHORT_ANSWER.sub(" ", outside, count=1)
    in_markers = sum(map(len, _words_in_made_up_markers(extracted.marked)))
    return _letters_that_say_something(outside) + in_markers + _styled_letters(extracted.marked + outside)


def _words_in_made_up_markers(text: str) -> list[str]:
    return [word for word in words_in(" ".join(markers_in(text))) if not is_framing(word)]


def _letters_that_say_something(outside: str) -> int:
    """Words such as "here is a caption" are free, up to a number that no preamble needs."""
    # A batch's padding is not the policy's choice, so it does not count towards that number.
    words = words_in(without_markers(outside)) + _words_in_made_up_markers(outside)
    framing = [word for word in words if is_framing(word)]
    return sum(map(len, words)) - sum(map(len, framing[:_FREE_FRAMING_WORDS]))


def _styled_letters(text: str) -> int:
    if text.isascii():
        return 0
    return max(len(_STYLED_LETTER.findall(text)) - _FREE_STYLED_LETTERS, 0)
