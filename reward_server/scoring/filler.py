"""Measures filler, which is text in a completion that no reward would see, such as runs of symbols and made-up tags.

Tokenizers drop filler, so without a penalty a policy may drift into writing it. Ordinary punctuation and Markdown are
free.

Filler is counted in units. A unit is a symbol, a tag, a piece of Markdown, a hidden letter, or eight spaces. A "gap" is
everything between two words.
"""

import re

import numpy as np
from numpy.typing import NDArray

from capcritic.common.completions import Extracted
from capcritic.common.completions.markers import MARKER
from capcritic.common.completions.wrappers import is_reasoning_or_answer_tag
from capcritic.reward_server.scoring.hidden_text import count_hidden_letters

# The allowances that are not penalised.
_FREE_UNITS_PER_GAP = 12
_FREE_UNITS_PER_REASONING_GAP = 100
_FREE_UNITS_PER_CAPTION = 12
_FREE_UNITS_PER_WORD = 3
_FREE_UNITS_AROUND_ANSWER = 40
_FREE_DROPPED_LETTERS = 12
_FREE_TAGS = 8
_FREE_EMOJI = 2
_WORDS_PER_EXTRA_TAG_OR_EMOJI = 10

_SPACES_PER_UNIT = 8
_PADDING_TOKENS_PER_UNIT = 100
_UNITS_THAT_HALVE_THE_REWARD = 100
# This is added to the reward's size, so that filler costs something even where the reward is 0.
_MIN_REWARD_SIZE = 0.1

# ASCII text whose gaps are no longer than this cannot exceed any allowance for symbols.
MAX_PLAIN_GAP = 3
# This table translates a letter or digit to "a", and any other byte to ".".
_CHARACTER_CLASSES = bytes(ord("a") if chr(code).isalnum() else ord(".") for code in range(256))
_LONG_GAP = b"." * (MAX_PLAIN_GAP + 1)

_TAG = re.compile(rf"{MARKER}|(?!<unk>)</?[^\W\d][^\s<>]{{0,60}}>")
_PADDING_TOKEN = re.compile(
    r"(?i)[<\[][|/\uff5c]?(?:pad|s|eos|sep|endoftext|end.of.(?:text|sentence)|eot_id|im_end|image|image_pad|img_context)[|\uff5c]?[>\]]"
)
# A rule, a table's divider, or a short run of one Markdown character, which counts as one unit.
_MARKDOWN_RUN = re.compile(r"(?m)^[-=*_|: ]{3,200}$|([-*_#`~.>])\1{1,5}")
_MARKDOWN_SYNTAX = re.compile(
    r"""(?mx) ^[ \t]{0,8} (?:\#{1,6}|[*+>]|\d{1,2}[.)]) [ \t]{1,4} (?=[*_"]{0,3}[^\W\d_])  # Headings and lists.
    | (?<![\w*]) [*_]{1,3} (?=[^\s*_]) | (?<=[^\s*_]) [*_]{1,3} (?![\w*])  # Emphasis.
    | ^[*_=]{3,200}$ | (?<!\S) \|[-:|]{0,200} (?!\S)  # Rules and tables.
    """
)
_GAP = re.compile(r"[\W_]+")
# An emoji after a zero-width joiner is part of the emoji before it. Skin tone modifiers are left out of the ranges.
_EMOJI = re.compile("(?<!\u200d)[\u2600-\u27bf\u2b00-\u2bff\U0001f000-\U0001f3fa\U0001f400-\U0001faff]")


def is_plain_text(text: str) -> bool:
    """Returns whether a text is ASCII with only short gaps, so that it can have no filler except tags.

    This is fast enough to run on a whole joined batch.
    """
    return text.isascii() and _LONG_GAP not in text.encode().translate(_CHARACTER_CLASSES)


def may_contain_markdown(text: str) -> bool:
    return any(character in text for character in "*_#|\n")


def remove_markdown(caption: str) -> str:
    """Removes Markdown syntax. The PTB tokenizer takes `**` and `#` for words, so they would count as wrong words."""
    if not may_contain_markdown(caption):
        return caption
    return _MARKDOWN_SYNTAX.sub("", caption)


def count_filler_units(extracted: Extracted, tokenized: str) -> float:
    """Returns a completion's units of filler beyond the allowances.

    `tokenized` is the caption as the tokenizer gives it. That argument is not read if the caption is ASCII.
    """
    caption, tag_count = _replace_tags_with_symbols(extracted.caption_with_markers)
    return (
        _excess_in_caption(caption, tag_count)
        + _excess_dropped_letters(caption, tokenized)
        + _excess_around_answer(extracted.unscored)
        + _excess_in_context(extracted.context)
        + count_hidden_letters(extracted)
    )


def filler_cost(units: NDArray[np.float64], rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns what to subtract from each reward for its units of filler.

    The cost is a fraction of the reward that grows with every unit, so less filler is always better, at any scale of
    reward.
    """
    fraction = units / (units + _UNITS_THAT_HALVE_THE_REWARD)
    return fraction * (np.abs(rewards) + _MIN_REWARD_SIZE)


def _excess_in_caption(caption: str, tag_count: int) -> float:
    """Returns the most by which the caption exceeds any one of its allowances, or 0."""
    gaps = _units_per_gap(caption)
    word_count = len(gaps)
    extra_tags_or_emoji = word_count / _WORDS_PER_EXTRA_TAG_OR_EMOJI

    excess_in_gaps = sum(max(gap - _FREE_UNITS_PER_GAP, 0) for gap in gaps)
    excess_in_total = sum(gaps) - _FREE_UNITS_PER_CAPTION - _FREE_UNITS_PER_WORD * word_count
    excess_tags = tag_count - _FREE_TAGS - extra_tags_or_emoji
    excess_emoji = len(_EMOJI.findall(caption)) - _FREE_EMOJI - extra_tags_or_emoji
    return max(excess_in_gaps, excess_in_total, excess_tags, excess_emoji)


def _excess_dropped_letters(caption: str, tokenized: str) -> int:
    """Returns how many letters and digits the tokenizer dropped, beyond the allowance."""
    if caption.isascii():
        return 0
    dropped_letters = sum(map(str.isalnum, caption)) - sum(map(str.isalnum, tokenized))
    return max(dropped_letters - _FREE_DROPPED_LETTERS, 0)


def _excess_around_answer(unscored: str) -> float:
    """Returns the symbols and digits in the text that was cut from around the caption, beyond the allowance."""
    text, _ = _replace_tags_with_symbols(unscored)
    units = sum(_units_per_gap(text)) + sum(map(str.isdigit, text))
    return max(units - _FREE_UNITS_AROUND_ANSWER, 0)


def _excess_in_context(context: str) -> float:
    """Returns the units in the gaps of the prompt and the reasoning, beyond the allowance of each gap."""
    text, _ = _replace_tags_with_symbols(context)
    return sum(max(gap - _FREE_UNITS_PER_REASONING_GAP, 0) for gap in _units_per_gap(text))


def _replace_tags_with_symbols(text: str) -> tuple[str, int]:
    """Returns the text with one symbol for each tag, and the number of tags, not counting reasoning and answer tags.

    A decoded batch is padded through no choice of the policy, so most padding tokens are simply removed.
    """
    tag_count = 0
    padding_count = 0

    def replace_tag(match: re.Match[str]) -> str:
        nonlocal tag_count, padding_count
        tag = match[0]
        if _PADDING_TOKEN.fullmatch(tag):
            padding_count += 1
            if padding_count % _PADDING_TOKENS_PER_UNIT != 0:
                return ""
        if not is_reasoning_or_answer_tag(tag):
            tag_count += 1
        return "@"

    text = _TAG.sub(replace_tag, text)
    if padding_count:
        text = text.rstrip()  # This removes the spaces that were between the padding tokens.
    return text, tag_count


def _units_per_gap(text: str) -> list[float]:
    gaps = _GAP.findall(_MARKDOWN_RUN.sub("-", text))
    return [_units_in_gap(gap) for gap in gaps]


def _units_in_gap(gap: str) -> float:
    symbol_count = len("".join(gap.split()))
    space_count = len(gap) - symbol_count
    return symbol_count + space_count / _SPACES_PER_UNIT
