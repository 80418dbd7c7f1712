"""Finds markers, which are special tokens that decoding leaves in a text: `<start>`, `</s>` or `<|im_end|>`."""

import re

_BOUNDARY_TOKEN_NAMES = "start|end|stop|[bes]os|eo[dt]|pad|cls|sep|startseq|endseq"
MARKER = (
    # Any token between bars, such as `<|im_end|>`.
    r"(?i:<[|\uff5c](?!unk)[^\s<>]{1,60}[|\uff5c]>(?:assistant(?=\n))?"
    # Known names in angle brackets, such as `</s>`.
    rf"|</?(?:s|{_BOUNDARY_TOKEN_NAMES}|answer|caption|im(?:g|age)?(?:_\w{{1,30}})?"
    r"|(?:start|end)_of_\w{1,30}|extra_id_\d{1,3})>"
    # Known names in square brackets, such as `[SEP]`, and the bare words "startseq" and "endseq".
    rf"|\[(?:{_BOUNDARY_TOKEN_NAMES}|/?inst|img(?:_break|_end)?)\]|\b(?:start|end)seq\b)"
)
"""A regular expression for one marker.

The pattern does not match `<unk>`, because that token stands for a word, and a caption must not gain from having a
wrong word removed.
"""

_MARKER = re.compile(MARKER)
_LEADING_MARKERS = re.compile(rf"(?:\s++|{MARKER})*+")


def may_contain_markers(text: str) -> bool:
    """Returns whether a text might have a marker or a tag. This fast test saves most texts a regex search."""
    return "<" in text or "[" in text or "\u25c1" in text or "seq" in text or "SEQ" in text or "Seq" in text


def find_markers(text: str) -> list[str]:
    """Returns the markers of a text, in order."""
    if not may_contain_markers(text):
        return []
    return _MARKER.findall(text)


def remove_markers(text: str) -> str:
    """Removes the markers from a text, and joins what is left with single spaces. Other texts are unchanged."""
    if not may_contain_markers(text):
        return text

    parts = _MARKER.split(text)
    if len(parts) == 1:
        return text
    stripped_parts = [part.strip() for part in parts]
    return " ".join([part for part in stripped_parts if part])


def first_word_position(text: str) -> int:
    """Returns the offset after any markers and white space at the start of a text."""
    leading_markers = _LEADING_MARKERS.match(text)
    return leading_markers.end() if leading_markers else 0
