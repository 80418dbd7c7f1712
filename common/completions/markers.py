"""Special tokens that decoding leaves in a text, such as `<start>`, `</s>` and `<|im_end|>`."""

import re

_EDGES = "start|end|stop|[bes]os|eo[dt]|pad|cls|sep|startseq|endseq"
# <unk> is not among these. It stands for a word, and a caption must not gain by losing a wrong one.
MARKER = (
    r"(?i:<[|\uff5c](?!unk)[^\s<>]{1,60}[|\uff5c]>(?:assistant(?=\n))?"
    rf"|</?(?:s|{_EDGES}|answer|caption|im(?:g|age)?(?:_\w{{1,30}})?|(?:start|end)_of_\w{{1,30}}|extra_id_\d{{1,3}})>"
    rf"|\[(?:{_EDGES}|/?inst|img(?:_break|_end)?)\]|\b(?:start|end)seq\b)"
)
_MARKER = re.compile(MARKER)
_LEADING_MARKERS = re.compile(rf"(?:\s++|{MARKER})*+")


def may_hold_markers(text: str) -> bool:
    """A quick test, which spares most texts the search for a marker or a tag."""
    return "<" in text or "[" in text or "\u25c1" in text or "seq" in text or "SEQ" in text or "Seq" in text


def markers_in(text: str) -> list[str]:
    return _MARKER.findall(text) if may_hold_markers(text) else []


def without_markers(text: str) -> str:
    pieces = _MARKER.split(text) if may_hold_markers(text) else [text]
    if len(pieces) == 1:
        return text
    return " ".join(filter(None, map(str.strip, pieces)))


def first_word_position(text: str) -> int:
    """Where the text goes on after any markers and white space at its start."""
    leading = _LEADING_MARKERS.match(text)
    return leading.end() if leading else 0
