"""Finds the caption in an answer that is a JSON object, or a dict as Python prints one.

The members are found by a scan and not by a parser, since a model's JSON is often cut off or wrongly quoted.
"""

import ast
import json
import re
import warnings
from contextlib import suppress

from capcritic.common.completions.cut import Cut

starts_as_json = re.compile(r"""\s*+(?:\[\s*+)?\{\s*+["']""").match
# A text ends at the quotation mark before a closing bracket or the next key, or where the answer was cut off.
_TEXT_MEMBER = re.compile(
    r"""["'](?P<key>[^"'\\\n]{1,60})["']\s*+:\s*+(?P<in_a_list>\[\s*+)?(?P<quote>["'])(?P<text>(?:\\.|[^\\])*?)"""
    r"""(?:(?P=quote)(?=\s*+(?:,?\s*+[}\]]|,\s*+["']|,?\s*+\Z))|\\?\Z)""",
    re.DOTALL,
)
_ENDS_A_LIST = re.compile(r"\s*+(?:\]|\Z)")
# The first of these that names a member gives the caption.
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
_LIST_KEYS = ("text", "caption", "captions", "references")


def json_answer(text: str) -> Cut | None:
    """None if the text is no JSON object, or if it does not say which member is the caption."""
    if not starts_as_json(text):
        return None
    members = [member for member in _TEXT_MEMBER.finditer(text) if _holds_one_text(member)]
    answer = _caption_member(members)
    if answer is None:
        return None
    thoughts = [member for member in members if member.start() < answer.start() and _is_reasoning(member)]
    outside = []
    position = 0
    for member in (*thoughts, answer):
        outside.append(text[position : member.start("text")])
        position = member.end("text")
    outside.append(text[position:])
    reasoning = " ".join(member["text"] for member in thoughts)
    return Cut(unescaped(answer["text"], answer["quote"]), " ".join(outside), reasoning)


def json_caption_list(text: str) -> list[str]:
    """The captions of an object such as `{"text": ["A dog.", "A puppy."]}`, or none if the text is anything else."""
    if not starts_as_json(text):
        return []
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        return []
    values = [record[key] for key in _LIST_KEYS if key in record] if isinstance(record, dict) else []
    if len(values) == 1 and isinstance(values[0], list) and all(isinstance(item, str) for item in values[0]):
        return values[0]
    return []


def unescaped(text: str, quote: str) -> str:
    """The text that stood between two quotation marks, with its escapes, such as `\\n`, resolved."""
    if "\\" not in text:
        return text
    with suppress(ValueError):
        return json.loads(f'"{text}"', strict=False)
    with suppress(SyntaxError, ValueError, MemoryError, RecursionError), warnings.catch_warnings(action="ignore"):
        value = ast.literal_eval(f"{quote}{text}{quote}")
        if isinstance(value, str):
            return value
    return text


def _holds_one_text(member: re.Match[str]) -> bool:
    return not member["in_a_list"] or bool(_ENDS_A_LIST.match(member.string, member.end()))


def _is_reasoning(member: re.Match[str]) -> bool:
    return bool(_REASONING_KEY.fullmatch(member["key"]))


def _caption_member(members: list[re.Match[str]]) -> re.Match[str] | None:
    for key in _CAPTION_KEYS:
        named = [member for member in members if key.fullmatch(member["key"])]
        if named:
            # `short_caption` beside `long_caption`, or a caption for each of several regions, leaves the choice open.
            return named[0] if len(named) == 1 else None
    answers = [member for member in members if not _is_reasoning(member)]
    return answers[0] if len(answers) == 1 else None
