"""Finding the caption inside what a model wrote: after its reasoning, within its answer tags, and without markers."""

import math
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from capcritic.common.deadline import check_deadline
from capcritic.common.errors import SettingError

if TYPE_CHECKING:
    import regex

Extract = bool | str
"""True for the usual tags, False for none, or a regular expression that finds the caption."""

MAX_COMPLETION_CHARACTERS = 500_000
MAX_PATTERN_CHARACTERS = 500
_MOST_COUNTED_REPEATS = 10_000
_SECONDS_FOR_A_PATTERN = 2
_SWITCHES = dict.fromkeys(("auto", "true", "on"), True) | dict.fromkeys(("none", "false", "off"), False)

_THOUGHT = "(?:seed:)?think|thinking|thoughts?|reason|reasoning|scratchpad"
_OPENING = rf"<(?:{_THOUGHT})>|\[THINK\]|\u25c1think\u25b7|<\|begin_of_thought\|>|<\|channel\|>analysis"
_CLOSING = rf"</(?:{_THOUGHT})>|\[/THINK\]|\u25c1/think\u25b7|<\|end_of_thought\|>|<\|channel\|>final"
_REASONING_TAG = re.compile(f"(?P<opening>{_OPENING})|{_CLOSING}", re.IGNORECASE)
# Where a completion has both, <answer> holds the answer to some question about the caption.
_ANSWER_TAGS = [re.compile(rf"<(/?){name}>", re.IGNORECASE) for name in ("caption", "answer")]
_EDGES = "start|end|stop|[bes]os|eo[dt]|pad|cls|sep|startseq|endseq"
# <unk> is not among these. It stands for a word, and a caption must not gain by losing a wrong one.
MARKER = (
    r"(?i:<[|\uff5c](?!unk)[^\s<>]{1,60}[|\uff5c]>(?:assistant(?=\n))?"
    rf"|</?(?:s|{_EDGES}|answer|caption|im(?:g|age)?(?:_\w{{1,30}})?|(?:start|end)_of_\w{{1,30}}|extra_id_\d{{1,3}})>"
    rf"|\[(?:{_EDGES}|/?inst|img(?:_break|_end)?)\]|\b(?:start|end)seq\b)"
)
_split_at_markers = re.compile(MARKER).split


class Extracted(NamedTuple):
    caption: str
    marked: str
    """The caption with its markers still in it."""
    before: str = ""
    """The reasoning, and whatever else leads up to the answer."""
    after: str = ""
    """What follows the answer."""
    unfinished: bool = False
    """The reasoning never closed, or the pattern found nothing, so the caption is empty."""


def extract_setting(given: Extract) -> Extract:
    """Checked, and with words such as "none", which is all that a flag or a query can carry, made into switches."""
    if isinstance(given, bool):
        return given
    if not isinstance(given, str) or not given.strip():
        raise SettingError(f"extract is 'auto', 'none' or a regular expression, not {given!r:.80}.")
    if given.strip().lower() in _SWITCHES:
        return _SWITCHES[given.strip().lower()]
    _compiled(given)
    return given


def may_hold_tags(text: str) -> bool:
    """Quick enough to ask of a whole corpus, joined, so that ordinary captions are never searched one by one."""
    return "<" in text or "[" in text or "\u25c1" in text or "seq" in text or "SEQ" in text or "Seq" in text


def caption_in(completion: str, extract: Extract = True) -> Extracted:
    if extract is False or (extract is True and not may_hold_tags(completion)):
        return Extracted(completion, completion)
    check_deadline()
    # A pattern that names a reasoning tag has to see it.
    sees_reasoning = isinstance(extract, str) and _REASONING_TAG.search(extract.replace("\\", ""))
    rest, reasoning = (completion, "") if sees_reasoning else _without_reasoning(completion)
    parts = None if rest is None else _tagged_answer(rest) if extract is True else _matched_answer(rest, extract)
    if parts is None:
        return Extracted("", "", completion, unfinished=True)
    before, answer, after = parts
    pieces = _split_at_markers(answer)
    caption = answer if pieces == [completion] else " ".join(filter(None, map(str.strip, pieces)))
    return Extracted(caption, answer, f"{reasoning} {before}".strip(), after)


def bare_references(references: Iterable[str], extract: Extract = True) -> list[str]:
    """References without tags or markers, less those that are blank. A pattern is for completions alone."""
    captions = (caption_in(text).caption for text in references) if extract else references
    return [text for text in captions if text.strip()]


def opened_by(prompt: str) -> str:
    """The reasoning tag that a prompt ends on, if any. Put before a completion, it shows whether that ever closes."""
    ending = prompt.rstrip()[-32:]
    return next((tag[0] for tag in _REASONING_TAG.finditer(ending) if tag["opening"] and tag.end() == len(ending)), "")


def is_structure(tag: str) -> bool:
    """Whether a tag bounds reasoning or an answer."""
    return any(pattern.fullmatch(tag) for pattern in (_REASONING_TAG, *_ANSWER_TAGS))


def _without_reasoning(text: str) -> tuple[str | None, str]:
    """The text outside the reasoning, or None if that never closes; and the reasoning."""
    kept: list[str] = []
    cut: list[str] = []
    position, is_open = 0, False
    for tag in _REASONING_TAG.finditer(text):
        if not tag["opening"] and not is_open:  # The prompt opened it, so all that came before was reasoning.
            cut += kept
            kept = []
        (kept if tag["opening"] and not is_open else cut).append(text[position : tag.start()])
        cut.append(tag[0])
        position, is_open = tag.end(), bool(tag["opening"])
    return None if is_open else " ".join([*kept, text[position:]]), "".join(cut)


def _tagged_answer(text: str) -> tuple[str, str, str]:
    """The text before the last answer, the answer, and what follows. One tag may be missing, as when it was cut off."""
    for pattern in _ANSWER_TAGS:
        if tags := list(pattern.finditer(text)):
            opening = next((tag for tag in reversed(tags) if not tag[1]), None)
            start = opening.end() if opening else 0
            closing = next((tag for tag in tags if tag[1] and tag.start() >= start), None)
            end = closing.start() if closing else len(text)
            return text[:start], text[start:end], text[end:]
    return "", text, ""


def _matched_answer(text: str, pattern: str) -> tuple[str, str, str] | None:
    try:
        matches = [*_compiled(pattern).finditer(text, concurrent=True, timeout=_SECONDS_FOR_A_PATTERN)]
    except (TimeoutError, MemoryError):
        raise SettingError(f"The extract pattern {pattern!r:.80} takes too long on {text!r:.60}.") from None
    for match in reversed(matches):
        group = next((number for number, found in enumerate(match.groups(), start=1) if found is not None), 0)
        if match[group]:
            return text[: match.start(group)], match[group], text[match.end() :]
    return None


@lru_cache(32)
def _compiled(pattern: str) -> "regex.Pattern[str]":
    import regex  # Unlike re, it can give up after a time, which a pattern from a request needs.

    # Compiling writes counted repeats out in full, so nested ones could fill the memory.
    repeats = math.prod(max(int(count[:9]), 1) for count in re.findall(r"\{\s*0*(\d+)", pattern))
    if len(pattern) > MAX_PATTERN_CHARACTERS or repeats > _MOST_COUNTED_REPEATS or re.search(r"\(\?[\w-]*x", pattern):
        raise SettingError(
            f"An extract pattern has at most {MAX_PATTERN_CHARACTERS} characters, no verbose flag, and counted repeats "
            f"that multiply to {_MOST_COUNTED_REPEATS:,} at most."
        )
    try:
        return regex.compile(pattern, regex.DOTALL, cache_pattern=False)
    except (regex.error, RecursionError, OverflowError, ValueError, KeyError) as error:
        raise SettingError(f"The extract pattern {pattern!r:.80} is not a regular expression: {error}.") from None
