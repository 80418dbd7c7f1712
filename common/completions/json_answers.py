"""Extracts the caption from an answer that is a JSON object or a printed Python dict.

The members are found with a regular expression and not a parser, since a model's JSON is often truncated or misquoted.
"""

import ast
import json
import re
import warnings
from contextlib import suppress

from capcritic.common.completions.cut import Cut

starts_as_json = re.compile(r"""\s*+(?:\[\s*+)?\{\s*+["']""").match
"""Returns a match if a text begins like a JSON object, or like a list of objects."""

# A key, and a value that is a string or a list that starts with a string. The string ends at a quotation mark that is
# followed by a closing bracket or the next key, or where the answer was truncated.
_STRING_MEMBER = re.compile(
    r"""["'](?P<key>[^"'\\\n]{1,60})["']\s*+:\s*+(?P<list_start>\[\s*+)?(?P<quote>["'])(?P<text>(?:\\.|[^\\])*?)"""
    r"""(?:(?P=quote)(?=\s*+(?:,?\s*+[}\]]|,\s*+["']|,?\s*+\Z))|\\?\Z)""",
    re.DOTALL,
)
_LIST_END = re.compile(r"\s*+(?:\]|\Z)")
# The keys that may hold the caption, in order of preference.
_CAPTION_KEYS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"caption",
        r".*captions?>?",
        r".*description",
        r"(?:final.?)?answer",
        r"text|generated.?text|response|output|alt.?text",
    )
]
_REASONING_KEY = re.compile(r"think\w*|thoughts?|reason\w*|rationale|analysis|scratchpad", re.IGNORECASE)
_CAPTION_LIST_KEYS = ("text", "caption", "captions", "references")


def cut_json_caption(text: str) -> Cut | None:
    """Keeps the caption of a JSON object. Returns None for other text, or if it is unclear which member to keep."""
    if not starts_as_json(text):
        return None

    members = [member for member in _STRING_MEMBER.finditer(text) if _has_single_string(member)]
    caption_member = _choose_caption_member(members)
    if caption_member is None:
        return None
    reasoning_members = [
        member for member in members if member.start() < caption_member.start() and _is_reasoning(member)
    ]

    outside_parts = []
    position = 0
    for member in (*reasoning_members, caption_member):
        outside_parts.append(text[position : member.start("text")])
        position = member.end("text")
    outside_parts.append(text[position:])

    return Cut(
        inside=unescape(caption_member["text"], caption_member["quote"]),
        outside=" ".join(outside_parts),
        reasoning=" ".join(member["text"] for member in reasoning_members),
    )


def parse_json_caption_list(text: str) -> list[str]:
    """Returns the captions of an object such as `{"text": ["A dog.", "A puppy."]}`, or an empty list for other text."""
    if not starts_as_json(text):
        return []
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        return []
    if not isinstance(record, dict):
        return []

    caption_keys = [key for key in _CAPTION_LIST_KEYS if key in record]
    if len(caption_keys) != 1:
        return []

    captions = record[caption_keys[0]]
    if isinstance(captions, list) and all(isinstance(caption, str) for caption in captions):
        return captions
    return []


def unescape(text: str, quote: str) -> str:
    """Resolves the escapes, such as `\\n`, in the body of a JSON or Python string that was delimited by `quote`.

    A text that is valid in neither language is returned unchanged.
    """
    if "\\" not in text:
        return text

    with suppress(ValueError):
        return json.loads(f'"{text}"', strict=False)

    with suppress(SyntaxError, ValueError, MemoryError, RecursionError), warnings.catch_warnings(action="ignore"):
        value = ast.literal_eval(f"{quote}{text}{quote}")
        if isinstance(value, str):
            return value
    return text


def _has_single_string(member: re.Match[str]) -> bool:
    """Returns whether a member's value is a string, or a list of only one string."""
    if not member["list_start"]:
        return True
    return bool(_LIST_END.match(member.string, member.end()))


def _is_reasoning(member: re.Match[str]) -> bool:
    return bool(_REASONING_KEY.fullmatch(member["key"]))


def _choose_caption_member(members: list[re.Match[str]]) -> re.Match[str] | None:
    """Returns the member with the best caption key, or else the only member that is not reasoning, or else None."""
    for key_pattern in _CAPTION_KEYS:
        candidates = [member for member in members if key_pattern.fullmatch(member["key"])]
        if len(candidates) == 1:
            return candidates[0]
        if candidates:
            # The choice is ambiguous, as with `short_caption` and `long_caption`, or a caption for each image region.
            return None

    candidates = [member for member in members if not _is_reasoning(member)]
    return candidates[0] if len(candidates) == 1 else None
