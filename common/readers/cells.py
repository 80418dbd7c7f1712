"""Parses the captions in one cell: text, a list, a list written out as text, a record, or a conversation."""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from capcritic.common.errors import DataError


class _Missing:
    """The type of `MISSING`, which messages show as "nothing"."""

    def __repr__(self) -> str:
        return "nothing"


MISSING: Any = _Missing()
"""The cell of a record that lacks the column's key."""

NULL_STRINGS = frozenset(("nan", "NaN", "NA", "N/A", "#N/A", "<NA>", "None", "null", "NULL", "\\N"))
"""The ways in which pandas, R, spreadsheets and databases write a missing value."""

# A record's caption is under the first of these keys that it has.
_CAPTION_KEYS = ("raw", "caption", "text", "generated_text", "sentence", "assistant", "captions")
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value")
_ASSISTANT_ROLES = ("assistant", "gpt", "model", "bot")
_PHOTO_PART_KEYS = ("image", "path", "url", "image_url")
_MAX_CELL_DEPTH = 8

_STRING_LITERAL = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_starts_as_list = re.compile(
    r"""(?:array\()?[\[(]\s*+(?:[\[{]\s*+)*+(?:['"]|np\.str_\(|None\b|nan\b|null\b|\]$)"""
).match
_has_two_items = re.compile(r"""['"](?:,\s*+|\s++)['"]""").search
# The tokens in which Python's, numpy's and JSON's ways of writing a list differ.
_LIST_TOKEN = re.compile(
    # An item, and any whitespace that numpy writes after it in place of a comma.
    rf"(?P<item>{_STRING_LITERAL}|[\]}})]|None\b|nan\b|null\b)(?P<gap>\s++(?=['\"\[{{]|None\b|nan\b))?"
    # numpy's wrappers and its dtype, and a string that is never closed.
    r"|(?P<wrapper>array|np\.str_)(?=\()|,\s*+dtype=[^()]{1,20}|['\"].*",
    re.DOTALL,
)


def is_null(value: object) -> bool:
    """Returns whether the value is None, `MISSING` or NaN."""
    return value is None or value is MISSING or (isinstance(value, float) and value != value)


def parse_captions(value: object, last_turn: bool = False, depth: int = 0) -> list[str]:
    """Returns the captions in a cell. A null gives an empty caption, so that it can be counted.

    A conversation in which the assistant speaks several times is an error, unless `last_turn` selects its last answer.
    A `DataError` says only what is wrong, and the caller adds where.
    """
    if isinstance(value, str):
        return [value]
    if is_null(value):
        return [""]

    if depth < _MAX_CELL_DEPTH and isinstance(value, Mapping):
        messages = _record_as_messages(value)
        if messages:
            return [_assistant_text(messages, last_turn)]
        fields = {str(key).strip().lower(): item for key, item in value.items()}
        for key in _CAPTION_KEYS:
            if key in fields:
                return parse_captions(fields[key], last_turn, depth + 1)
    elif depth < _MAX_CELL_DEPTH and isinstance(value, Iterable) and not isinstance(value, bytes):
        return _parse_caption_list(list(value), last_turn, depth)
    raise DataError(f"a caption is text, or a record with 'caption' or 'raw', not {value!r:.80}.")


def _parse_caption_list(items: list[Any], last_turn: bool, depth: int) -> list[str]:
    if items and all(isinstance(item, Mapping) and _is_message(item) for item in items):
        return [_assistant_text(items, last_turn)]
    if depth > 0 and len(items) > 1 and all(isinstance(item, str) and " " not in item for item in items):
        return [" ".join(items)]  # A list within a list is one caption's words, as NLTK takes them.

    captions: list[str] = []
    for item in items:
        captions += parse_captions(item, last_turn, depth + 1)
    return captions


def parse_references(value: object, separator: str | None = None) -> list[str]:
    """Returns the references in a cell.

    A text cell may be one reference, a list that was written out, a null, or several references joined by `separator`.
    """
    texts: list[str] = []
    for text in parse_captions(value):
        texts += parse_captions(parse_list_literal(text))

    if separator:
        parts: list[str] = []
        for text in texts:
            parts += text.split(separator)
        texts = parts
    return ["" if text.strip() in NULL_STRINGS else text for text in texts]


def parse_list_literal(text: str) -> object:
    """Returns the list that the text spells, as JSON, Python or numpy writes one. Other text is returned unchanged."""
    stripped = text.strip()
    if not _starts_as_list(stripped):
        return text

    with suppress(ValueError, RecursionError):
        return json.loads(stripped)
    with suppress(SyntaxError, ValueError, TypeError, MemoryError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns of backslashes that escape nothing.
        value = ast.literal_eval(_LIST_TOKEN.sub(_token_as_python, stripped))
        if isinstance(value, list | tuple) and Ellipsis not in value:
            return value

    if stripped[0] == "[" and (_has_two_items(stripped) or stripped.endswith(("']", '"]'))):
        raise DataError(f"{stripped[:80]!r} starts as a list of captions, but is cut short or is not a valid one.")
    return text


def is_caption_record(cell: Mapping[Any, Any]) -> bool:
    """Returns whether a nested record is a message or a Karpathy sentence, whose other keys need no columns."""
    return bool(_record_as_messages(cell)) or "raw" in cell


def chat_message_text(message: Mapping[Any, Any]) -> str:
    """Returns a chat message's text. If its content is a list of parts, their texts are joined with spaces."""
    content = next((message[key] for key in _CONTENT_KEYS if key in message), None)
    if isinstance(content, str):
        return content
    if is_null(content):
        return ""

    if isinstance(content, Iterable):
        parts = [content] if isinstance(content, Mapping) else list(content)
        texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
        if all(text is None or isinstance(text, str) for text in texts):
            return " ".join(text for text in texts if text)
    raise DataError(f"a message's content is text or a list of parts, not {content!r:.80}.")


def find_photo_in_messages(cell: object) -> Any:
    """Returns the photo of a conversation's first image part, or None if the cell has no such part."""
    if not isinstance(cell, list):
        return None
    for message in cell:
        content = message.get("content") if isinstance(message, Mapping) else None
        if not isinstance(content, list):
            continue
        for part in content:
            if isinstance(part, Mapping) and str(part.get("type")).startswith("image"):
                photo = next((part[key] for key in _PHOTO_PART_KEYS if part.get(key)), None)
                return photo.get("url") if isinstance(photo, Mapping) else photo
    return None


def _token_as_python(token: re.Match[str]) -> str:
    """Rewrites one match of `_LIST_TOKEN` as Python would write it."""
    item = token["item"]
    if item:
        if item in ("nan", "null"):
            item = "None"
        return f"{item}," if token["gap"] else item

    is_unclosed_string = token[0].startswith(("'", '"'))
    return token[0] if is_unclosed_string else ""


def _is_message(record: Mapping[Any, Any]) -> bool:
    return any(key in record for key in _ROLE_KEYS) and any(key in record for key in _CONTENT_KEYS)


def _record_as_messages(record: Mapping[Any, Any]) -> list[Mapping[Any, Any]]:
    """Returns the messages in a record, which may be one message, or a list of roles and a list of contents."""
    if not _is_message(record):
        return []
    if all(isinstance(values, list) for values in record.values()):
        return [dict(zip(record, turn, strict=False)) for turn in zip(*record.values(), strict=False)]
    return [record]


def _assistant_text(messages: Sequence[Mapping[Any, Any]], last_turn: bool) -> str:
    answers = [
        message for message in messages if str(message.get("role") or message.get("from")).lower() in _ASSISTANT_ROLES
    ]
    if len(answers) > 1 and not last_turn:
        raise DataError(f"the assistant speaks {len(answers)} times, so the caption cannot be told. Keep one turn.")
    return chat_message_text(answers[-1]) if answers else ""
