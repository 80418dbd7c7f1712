"""Defines the `extract` setting, and extracts a caption with the user's own regular expression."""

import re
from functools import lru_cache
from typing import TYPE_CHECKING, TypeGuard

from capcritic.common.completions.cut import Cut
from capcritic.common.completions.reasoning import THINK_TAG
from capcritic.common.errors import SettingError

if TYPE_CHECKING:
    import regex

Extract = bool | str
"""The `extract` setting, which says how the caption is found in a completion.

True applies every rule, `TAGS` only a few, and False none. Any other string is a regular expression for the caption.
"""

TAGS = "tags"
"""The `extract` setting that removes only reasoning, `<caption>` and `<answer>` tags, and markers."""

MAX_PATTERN_CHARACTERS = 500
_MAX_REPETITION_PRODUCT = 10_000
_MATCH_TIMEOUT_SECONDS = 2
_KEYWORDS: dict[str, Extract] = {
    "auto": True,
    "true": True,
    "on": True,
    "none": False,
    "false": False,
    "off": False,
    TAGS: TAGS,
}


def parse_extract_setting(value: Extract) -> Extract:
    """Validates an `extract` setting, and returns its canonical form. Raises `SettingError` if it is invalid.

    A flag or a URL query can carry only text, so keywords such as "none" become booleans.
    """
    if isinstance(value, bool):
        return value
    if not isinstance(value, str) or not value.strip():
        raise SettingError(f"extract is 'auto', 'tags', 'none' or a regular expression, not {value!r:.80}.")

    keyword = value.strip().lower()
    if keyword in _KEYWORDS:
        return _KEYWORDS[keyword]

    _compile_pattern(value)
    return value


def is_pattern(extract: Extract) -> TypeGuard[str]:
    """Returns whether an `extract` setting is a regular expression."""
    return isinstance(extract, str) and extract != TAGS


def pattern_has_think_tag(pattern: str) -> bool:
    """Returns whether a user's pattern mentions a reasoning tag, such as `</think>`."""
    return bool(THINK_TAG.search(pattern.replace("\\", "")))


def cut_by_pattern(text: str, pattern: str) -> Cut | None:
    """Keeps the first group of the pattern's last match, skipping matches in which that group is empty.

    The whole match is kept if no group took part in it. Returns None if there is nothing to keep.
    """
    try:
        matches = list(_compile_pattern(pattern).finditer(text, concurrent=True, timeout=_MATCH_TIMEOUT_SECONDS))
    except (TimeoutError, MemoryError):
        raise SettingError(f"The extract pattern {pattern!r:.80} takes too long on {text!r:.60}.") from None

    for match in reversed(matches):
        group = _first_matched_group(match)
        if match[group]:
            return Cut.from_span(text, match.start(group), match.end(group))
    return None


def _first_matched_group(match: "regex.Match[str]") -> int:
    """Returns the number of the first group that took part in a match, or 0 for the whole match if none did."""
    for number, group_text in enumerate(match.groups(), start=1):
        if group_text is not None:
            return number
    return 0


@lru_cache(32)
def _compile_pattern(pattern: str) -> "regex.Pattern[str]":
    # Unlike `re`, `regex` supports a timeout, which is needed for patterns that arrive in requests.
    import regex

    _require_safe_to_compile(pattern)
    try:
        return regex.compile(pattern, regex.DOTALL, cache_pattern=False)
    except (regex.error, RecursionError, OverflowError, ValueError, KeyError) as error:
        raise SettingError(f"The extract pattern {pattern!r:.80} is not a regular expression: {error}.") from None


def _require_safe_to_compile(pattern: str) -> None:
    """Raises `SettingError` if compiling a pattern could exhaust the memory."""
    # The compiler unrolls counted repetitions such as `{100}`, so nested repetitions multiply the pattern's size.
    repetition_product = 1
    for digits in re.findall(r"\{\s*0*(\d+)", pattern):
        count = int(digits[:9])  # Nine digits are already far over the limit.
        repetition_product *= max(count, 1)

    has_verbose_flag = re.search(r"\(\?[\w-]*x", pattern)
    if len(pattern) > MAX_PATTERN_CHARACTERS or repetition_product > _MAX_REPETITION_PRODUCT or has_verbose_flag:
        raise SettingError(
            f"An extract pattern has at most {MAX_PATTERN_CHARACTERS} characters, no verbose flag, and counted repeats "
            f"that multiply to {_MAX_REPETITION_PRODUCT:,} at most."
        )
