"""The `extract` setting, and the user's own pattern for finding a caption."""

import math
import re
from functools import lru_cache
from typing import TYPE_CHECKING, TypeGuard

from capcritic.common.completions.cut import Cut
from capcritic.common.completions.reasoning import THINK_TAG
from capcritic.common.errors import SettingError

if TYPE_CHECKING:
    import regex

Extract = bool | str
"""True cuts all that is known, `TAGS` less, and False nothing. Other text is a pattern that finds the caption."""
TAGS = "tags"
"""Cuts only reasoning, `<caption>` and `<answer>` tags, and markers."""

MAX_PATTERN_CHARACTERS = 500
_MOST_COUNTED_REPEATS = 10_000
_SECONDS_FOR_A_PATTERN = 2
_WORDS: dict[str, Extract] = {
    **dict.fromkeys(("auto", "true", "on"), True),
    **dict.fromkeys(("none", "false", "off"), False),
    TAGS: TAGS,
}


def extract_setting(given: Extract) -> Extract:
    """Checks the setting. A flag or a query can carry only text, so words such as "none" become switches."""
    if isinstance(given, bool):
        return given
    if not isinstance(given, str) or not given.strip():
        raise SettingError(f"extract is 'auto', 'tags', 'none' or a regular expression, not {given!r:.80}.")
    if given.strip().lower() in _WORDS:
        return _WORDS[given.strip().lower()]
    _compiled(given)
    return given


def is_pattern(extract: Extract) -> TypeGuard[str]:
    return isinstance(extract, str) and extract != TAGS


def pattern_sees_reasoning(pattern: str) -> bool:
    """A pattern that names a reasoning tag has to see it, so the reasoning is not cut first."""
    return bool(THINK_TAG.search(pattern.replace("\\", "")))


def matched_answer(text: str, pattern: str) -> Cut | None:
    """The first group of the pattern's last match."""
    try:
        matches = [*_compiled(pattern).finditer(text, concurrent=True, timeout=_SECONDS_FOR_A_PATTERN)]
    except (TimeoutError, MemoryError):
        raise SettingError(f"The extract pattern {pattern!r:.80} takes too long on {text!r:.60}.") from None
    for match in reversed(matches):
        group = next((number for number, part in enumerate(match.groups(), start=1) if part is not None), 0)
        if match[group]:
            return Cut.at(text, *match.span(group))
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
