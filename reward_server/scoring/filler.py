"""What a completion holds that no reward would see, such as runs of symbols and made-up tags.

Tokenizers drop these, so without a price a policy may drift into them. Ordinary punctuation and Markdown are free.
"""

import re

import numpy as np
from numpy.typing import NDArray

from capcritic.common.completions import Extracted
from capcritic.common.completions.markers import MARKER
from capcritic.common.completions.wrappers import is_structure
from capcritic.reward_server.scoring.hidden_text import hidden_letters

# A unit is a symbol, a tag, a piece of Markdown, a hidden letter, or eight spaces.
_FREE_BETWEEN_WORDS, _FREE_IN_REASONING, _FREE_FOR_A_WORD = 12, 100, 3
_FREE_TAGS, _FREE_EMOJI, _WORDS_FOR_ONE_MORE = 8, 2, 10
_FREE_AROUND_THE_ANSWER = 40
_SPACES_IN_A_UNIT, _PADS_IN_A_UNIT = 8, 100
_UNITS_FOR_HALF = 100
# So that filler costs something where the reward is 0 too.
_LEAST_STAKE = 0.1

_TAG = re.compile(rf"{MARKER}|(?!<unk>)</?[^\W\d][^\s<>]{{0,60}}>")
_is_padding = re.compile(
    r"(?i)[<\[][|/\uff5c]?(?:pad|s|eos|sep|endoftext|end.of.(?:text|sentence)|eot_id|im_end|image|image_pad|img_context)[|\uff5c]?[>\]]"
).fullmatch
_MARKDOWN = re.compile(r"(?m)^[-=*_|: ]{3,200}$|([-*_#`~.>])\1{1,5}")
_MARKS_OF_MARKDOWN = re.compile(
    r"""(?mx) ^[ \t]{0,8} (?:\#{1,6}|[*+>]|\d{1,2}[.)]) [ \t]{1,4} (?=[*_"]{0,3}[^\W\d_])  # Headings and lists.
    | (?<![\w*]) [*_]{1,3} (?=[^\s*_]) | (?<=[^\s*_]) [*_]{1,3} (?![\w*])  # Emphasis.
    | ^[*_=]{3,200}$ | (?<!\S) \|[-:|]{0,200} (?!\S)  # Rules and tables.
    """
)
_gaps = re.compile(r"[\W_]+").findall
_emoji = re.compile("(?<!\u200d)[\u2600-\u27bf\u2b00-\u2bff\U0001f000-\U0001f3fa\U0001f400-\U0001faff]").findall
_SHAPES = bytes(ord("a") if chr(code).isalnum() else ord(".") for code in range(256))


def has_no_room_for_filler(text: str) -> bool:
    """Quick enough to ask of a whole batch, joined. Tags are not looked for."""
    return text.isascii() and b"...." not in text.encode().translate(_SHAPES)


def may_hold_markdown(text: str) -> bool:
    return any(mark in text for mark in "*_#|\n")


def without_markdown(caption: str) -> str:
    """PTB takes `**` and `#` for words, so they would cost what wrong words do."""
    return _MARKS_OF_MARKDOWN.sub("", caption) if may_hold_markdown(caption) else caption


def filler_in(extracted: Extracted, tokenized: str) -> float:
    """The units beyond what is free. `tokenized` is the caption as the tokenizer gives it."""
    text, tags = _with_tags_as_symbols(extracted.marked)
    gaps = _units_of_gaps(text)
    words = len(gaps)
    in_caption = max(
        sum(max(gap - _FREE_BETWEEN_WORDS, 0) for gap in gaps),
        sum(gaps) - _FREE_BETWEEN_WORDS - _FREE_FOR_A_WORD * words,
        tags - _FREE_TAGS - words / _WORDS_FOR_ONE_MORE,
        len(_emoji(text)) - _FREE_EMOJI - words / _WORDS_FOR_ONE_MORE,
    )
    dropped_letters = 0 if text.isascii() else sum(map(str.isalnum, text)) - sum(map(str.isalnum, tokenized))
    unscored, _ = _with_tags_as_symbols(extracted.unscored)
    around = sum(_units_of_gaps(unscored)) + sum(map(str.isdigit, unscored))
    context, _ = _with_tags_as_symbols(extracted.context)
    in_context = sum(max(gap - _FREE_IN_REASONING, 0) for gap in _units_of_gaps(context))
    return (
        in_caption
        + max(dropped_letters - _FREE_BETWEEN_WORDS, 0)
        + max(around - _FREE_AROUND_THE_ANSWER, 0)
        + in_context
        + hidden_letters(extracted)
    )


def cost_of(units: NDArray[np.float64], rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """A share of the reward that grows with every unit, so that less filler is always better, at any scale."""
    return units / (units + _UNITS_FOR_HALF) * (np.abs(rewards) + _LEAST_STAKE)


def _with_tags_as_symbols(text: str) -> tuple[str, int]:
    """And how many there were. A decoded batch is padded, through no choice of the policy, so padding is cheap."""
    tags = pads = 0

    def symbol(tag: re.Match[str]) -> str:
        nonlocal tags, pads
        if _is_padding(tag[0]) and (pads := pads + 1) % _PADS_IN_A_UNIT:
            return ""
        tags += not is_structure(tag[0])
        return "@"

    text = _TAG.sub(symbol, text)
    return text.rstrip() if pads else text, tags


def _units_of_gaps(text: str) -> list[float]:
    return [*map(_units, _gaps(_MARKDOWN.sub("-", text)))]


def _units(text: str) -> float:
    symbols = len("".join(text.split()))
    return symbols + (len(text) - symbols) / _SPACES_IN_A_UNIT
