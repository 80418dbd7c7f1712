"""Separates a model's reasoning from its answer, using tags such as `<think>`."""

import re
from typing import NamedTuple

from capcritic.common.completions.markers import first_word_position, may_contain_markers, remove_markers

_THINK_NAMES = "(?:seed:)?think|thinking|thoughts?|reason|reasoning|scratchpad"
_OPENING = rf"<(?:{_THINK_NAMES})>|\[THINK\]|\u25c1think\u25b7|<\|begin_of_thought\|>|<\|channel\|>analysis"
_CLOSING = rf"</(?:{_THINK_NAMES})>|\[/THINK\]|\u25c1/think\u25b7|<\|end_of_thought\|>|<\|channel\|>final"

THINK_TAG = re.compile(f"(?P<opening>{_OPENING})|{_CLOSING}", re.IGNORECASE)
"""The opening and closing reasoning tags that the `tags` setting and users' patterns recognise.

Stored reference sets are read back with exactly these tags, so add new ones to `REASONING_TAG` only.
"""

GPT_OSS_FINAL_WORD = "assistantfinal"
"""The text that ends gpt-oss's reasoning when it is decoded without special tokens."""

_FURTHER_NAMES = "analysis|reflection|rethink|plan|planning"
REASONING_TAG = re.compile(
    rf"(?P<opening>{_OPENING}|<(?:{_FURTHER_NAMES})>|<\|channel>thought)"
    rf"|{_CLOSING}|</(?:{_FURTHER_NAMES})>|<channel\|>|{GPT_OSS_FINAL_WORD}",
    re.IGNORECASE,
)
"""All known opening and closing reasoning tags."""

_ANSWER_OPENING = re.compile("<(?:answer|caption)>", re.IGNORECASE)
# This is longer than any opening tag.
_PROMPT_ENDING_CHARACTERS = 32


class ReasoningSplit(NamedTuple):
    """A model's reply, divided into its reasoning and its answer."""

    answer: str | None
    """The text outside the reasoning, or None if the reasoning never closes."""
    reasoning: str = ""
    """The reasoning that comes before the answer."""
    misplaced: str = ""
    """Any reasoning inside or after the answer, and any text that is reasoning only because of an extra closing tag."""


def split_reasoning(text: str) -> ReasoningSplit:
    """Separates the reasoning from the answer, at any known reasoning tag."""
    return _split_at_tags(text, REASONING_TAG)


def split_think_tags(text: str) -> ReasoningSplit:
    """Separates the reasoning from the answer, at the tags of `THINK_TAG` only."""
    return _split_at_tags(text, THINK_TAG)


def trailing_reasoning_tag(prompt: str) -> str:
    """Returns the opening reasoning tag that a prompt ends with, or an empty string.

    With that tag put in front of a completion, reasoning that never closes can be told from an answer.
    """
    ending = prompt.rstrip()[-_PROMPT_ENDING_CHARACTERS:]
    for tag in REASONING_TAG.finditer(ending):
        if tag["opening"] and tag.end() == len(ending):
            return tag[0]
    return ""


def starts_with_reasoning(text: str) -> bool:
    """Returns whether a text starts with an opening reasoning tag, apart from markers and white space."""
    if not may_contain_markers(text):
        return False

    first_tag = REASONING_TAG.search(text)
    if first_tag is None or not first_tag["opening"]:
        return False
    return first_tag.start() <= first_word_position(text)


def _split_at_tags(text: str, tag_pattern: re.Pattern[str]) -> ReasoningSplit:
    if not may_contain_markers(text) and GPT_OSS_FINAL_WORD not in text:
        return ReasoningSplit(text)

    last_answer_tag_start = max((tag.start() for tag in _ANSWER_OPENING.finditer(text)), default=0)
    answer_parts: list[str] = []
    reasoning_parts: list[str] = []
    misplaced_parts: list[str] = []
    position = 0
    in_reasoning = False
    answer_has_begun = False

    for tag in tag_pattern.finditer(text):
        part = text[position : tag.start()]
        if in_reasoning:
            precedes_answer = not answer_has_begun or tag.end() <= last_answer_tag_start
            if precedes_answer:
                reasoning_parts.append(part)
            else:
                misplaced_parts.append(part)
        elif tag["opening"]:
            answer_parts.append(part)
            if not answer_has_begun and remove_markers(part).strip():
                answer_has_begun = True
        elif position == 0:
            # The first tag is a closing tag, so the prompt opened the reasoning.
            reasoning_parts.append(part)
        else:
            # An extra closing tag turns all that looked like the answer so far into reasoning.
            misplaced_parts.extend(answer_parts)
            misplaced_parts.append(part)
            answer_parts = []
        position = tag.end()
        in_reasoning = bool(tag["opening"])

    if in_reasoning:
        return ReasoningSplit(answer=None)

    answer_parts.append(text[position:])
    return ReasoningSplit(
        answer=" ".join(answer_parts), reasoning=" ".join(reasoning_parts), misplaced=" ".join(misplaced_parts)
    )
