"""Separates a model's reasoning from its answer, by tags such as `<think>`."""

import re
from typing import NamedTuple

from capcritic.common.completions.markers import first_word_position, may_hold_markers, without_markers

_THINK = "(?:seed:)?think|thinking|thoughts?|reason|reasoning|scratchpad"
_OPENING = rf"<(?:{_THINK})>|\[THINK\]|\u25c1think\u25b7|<\|begin_of_thought\|>|<\|channel\|>analysis"
_CLOSING = rf"</(?:{_THINK})>|\[/THINK\]|\u25c1/think\u25b7|<\|end_of_thought\|>|<\|channel\|>final"
# Stored reference sets are read again with exactly these, so new tags go into the pattern below.
THINK_TAG = re.compile(f"(?P<opening>{_OPENING})|{_CLOSING}", re.IGNORECASE)
BARE_FINAL = "assistantfinal"
"""What ends gpt-oss's reasoning once its special tokens are dropped."""
_ALSO = "analysis|reflection|rethink|plan|planning"
REASONING_TAG = re.compile(
    rf"(?P<opening>{_OPENING}|<(?:{_ALSO})>|<\|channel>thought)|{_CLOSING}|</(?:{_ALSO})>|<channel\|>|{BARE_FINAL}",
    re.IGNORECASE,
)
_ANSWER_OPENING = re.compile("<(?:answer|caption)>", re.IGNORECASE)


class Split(NamedTuple):
    answer: str | None
    """The text outside the reasoning, or None if the reasoning never closes."""
    reasoning: str = ""
    """The reasoning that leads up to the answer."""
    misplaced: str = ""
    """Reasoning inside or after the answer, and text that only a second closing tag made into reasoning."""


def split_reasoning(text: str) -> Split:
    return _split(text, REASONING_TAG)


def split_think_tags(text: str) -> Split:
    return _split(text, THINK_TAG)


def opened_by(prompt: str) -> str:
    """The reasoning tag that a prompt ends on, if any. Put before a completion, it shows whether that ever closes."""
    ending = prompt.rstrip()[-32:]
    for tag in REASONING_TAG.finditer(ending):
        if tag["opening"] and tag.end() == len(ending):
            return tag[0]
    return ""


def starts_with_reasoning(text: str) -> bool:
    tag = REASONING_TAG.search(text) if may_hold_markers(text) else None
    return tag is not None and bool(tag["opening"]) and tag.start() <= first_word_position(text)


def _split(text: str, tags: re.Pattern[str]) -> Split:
    if not (may_hold_markers(text) or BARE_FINAL in text):
        return Split(text)
    last_answer_tag = max((tag.start() for tag in _ANSWER_OPENING.finditer(text)), default=0)
    answer: list[str] = []
    reasoning: list[str] = []
    misplaced: list[str] = []
    position = 0
    is_open = False
    answer_has_begun = False
    for tag in tags.finditer(text):
        piece = text[position : tag.start()]
        if is_open:
            leads_up = not answer_has_begun or tag.end() <= last_answer_tag
            (reasoning if leads_up else misplaced).append(piece)
        elif tag["opening"]:
            answer.append(piece)
            answer_has_begun = answer_has_begun or bool(without_markers(piece).strip())
        elif position == 0:  # The prompt opened the reasoning.
            reasoning.append(piece)
        else:
            misplaced += [*answer, piece]
            answer = []
        position = tag.end()
        is_open = bool(tag["opening"])
    if is_open:
        return Split(None)
    return Split(" ".join([*answer, text[position:]]), " ".join(reasoning), " ".join(misplaced))
