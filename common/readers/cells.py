"""The captions in one cell: text, a list, a list written out as text, a record, or a conversation."""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from capcritic.common.errors import DataError

MISSING: Any = type("Missing", (), {"__repr__": lambda _: "nothing"})()
"""The cell of a record that lacks the key."""

SPELT_NULLS = frozenset(("nan", "NaN", "NA", "N/A", "#N/A", "<NA>", "None", "null", "NULL", "\\N"))
"""As pandas, R, spreadsheets and databases write a missing value."""

_TEXT_KEYS = ("raw", "caption", "text", "generated_text", "sentence", "assistant", "captions")
_SPEAKER_KEYS, _SPEECH_KEYS = ("role", "from"), ("content", "value")
_ASSISTANTS = ("assistant", "gpt", "model", "bot")
_DEEPEST_CELL = 8

_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_opens_a_list = re.compile(r"""(?:array\()?[\[(]\s*+(?:[\[{]\s*+)*+(?:['"]|np\.str_\(|None\b|nan\b|null\b|\]$)""").match
_has_two_items = re.compile(r"""['"](?:,\s*+|\s++)['"]""").search
# Python's, numpy's and JSON's ways to write a list differ only in these.
_PIECE = re.compile(
    rf"(?P<item>{_STRING}|[\]}})]|None\b|nan\b|null\b)(?P<gap>\s++(?=['\"\[{{]|None\b|nan\b))?"
    r"|(?P<wrapper>array|np\.str_)(?=\()|,\s*+dtype=[^()]{1,20}|['\"].*",
    re.DOTALL,
)


def is_null(value: object) -> bool:
    return value is None or value is MISSING or (isinstance(value, float) and value != value)


def captions_in(value: object, last_turn: bool = False, depth: int = 0) -> list[str]:
    """A null gives an empty caption, so that it can be counted. Errors say what is wrong, and the caller says where.

    With `last_turn`, a conversation in which the assistant spoke several times gives what it said last.
    """
    if isinstance(value, str):
        return [value]
    if is_null(value):
        return [""]
    if depth < _DEEPEST_CELL and isinstance(value, Mapping):
        if turns := _turns_of(value):
            return _assistants_turn(turns, last_turn)
        lowered = {str(key).strip().lower(): each for key, each in value.items()}
        if key := next((key for key in _TEXT_KEYS if key in lowered), None):
            return captions_in(lowered[key], last_turn, depth + 1)
    elif depth < _DEEPEST_CELL and isinstance(value, Iterable) and not isinstance(value, bytes):
        items = list(value)
        if items and all(isinstance(item, Mapping) and _is_a_message(item) for item in items):
            return _assistants_turn(items, last_turn)
        if depth and len(items) > 1 and all(isinstance(item, str) and " " not in item for item in items):
            return [" ".join(items)]  # A list within a list is one caption's words, as NLTK takes them.
        return [text for item in items for text in captions_in(item, last_turn, depth + 1)]
    raise DataError(f"a caption is text, or a record with 'caption' or 'raw', not {value!r:.80}.")


def references_in(value: object, separator: str | None = None) -> list[str]:
    """As `captions_in`, but text may be a list that was written out, or references joined by `separator`."""
    texts = [each for text in captions_in(value) for each in captions_in(as_list(text))]
    texts = [part for text in texts for part in text.split(separator)] if separator else texts
    return ["" if text.strip() in SPELT_NULLS else text for text in texts]


def as_list(text: str) -> object:
    """The list that `text` spells as JSON, Python or numpy writes one. Other text comes back as it is."""
    written = text.strip()
    if not _opens_a_list(written):
        return text
    with suppress(ValueError, RecursionError):
        return json.loads(written)
    with suppress(SyntaxError, ValueError, TypeError, MemoryError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of backslashes that escape nothing.
        value = ast.literal_eval(_PIECE.sub(_as_python, written))
        if isinstance(value, list | tuple) and ... not in value:
            return value
    if written[0] == "[" and (_has_two_items(written) or written.endswith(("']", '"]'))):
        raise DataError(f"{written[:80]!r} starts as a list of captions, but is cut short or is not a valid one.")
    return text


def is_one_caption(cell: Mapping[Any, Any]) -> bool:
    """Whether a record within a record is a message or a sentence, whose other keys are of no use."""
    return bool(_turns_of(cell)) or "raw" in cell


def text_of_message(message: Mapping[Any, Any]) -> str:
    content = next((message[key] for key in _SPEECH_KEYS if key in message), None)
    if is_null(content) or isinstance(content, str):
        return content if isinstance(content, str) else ""
    if isinstance(content, Iterable):
        parts = [content] if isinstance(content, Mapping) else list(content)
        texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
        if all(text is None or isinstance(text, str) for text in texts):
            return " ".join(filter(None, texts))
    raise DataError(f"a message's content is text or a list of parts, not {content!r:.80}.")


def photo_in_messages(cell: object) -> Any:
    """The first photo that a conversation names in its own parts, if it is one."""
    for message in cell if isinstance(cell, list) else ():
        content = message.get("content") if isinstance(message, Mapping) else None
        for part in content if isinstance(content, list) else ():
            if isinstance(part, Mapping) and str(part.get("type")).startswith("image"):
                photo = next(filter(None, map(part.get, ("image", "path", "url", "image_url"))), None)
                return photo.get("url") if isinstance(photo, Mapping) else photo
    return None


def _as_python(piece: re.Match[str]) -> str:
    if item := piece["item"]:
        return ("None" if item in ("nan", "null") else item) + ("," if piece["gap"] else "")
    return piece[0] if piece[0][0] in "'\"" else ""


def _is_a_message(record: Mapping[Any, Any]) -> bool:
    return any(key in record for key in _SPEAKER_KEYS) and any(key in record for key in _SPEECH_KEYS)


def _turns_of(record: Mapping[Any, Any]) -> list[Mapping[Any, Any]]:
    """Of one message, or of a conversation that is kept as a list of speakers and a list of what they said."""
    if not _is_a_message(record):
        return []
    if all(isinstance(values, list) for values in record.values()):
        return [dict(zip(record, turn, strict=False)) for turn in zip(*record.values(), strict=False)]
    return [record]


def _assistants_turn(turns: Sequence[Mapping[Any, Any]], last_turn: bool) -> list[str]:
    said = [turn for turn in turns if str(turn.get("role") or turn.get("from")).lower() in _ASSISTANTS]
    if len(said) > 1 and not last_turn:
        raise DataError(f"the assistant speaks {len(said)} times, so the caption cannot be told. Keep one turn.")
    return [text_of_message(said[-1]) if said else ""]
