"""The text of a caption file, and the limits that every format shares."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from capcritic.common.errors import DataError

MAX_FILE_BYTES = 2 << 30
MAX_LINE_CHARACTERS = 1_000_000
MAX_CAPTION_CHARACTERS = 20_000
MAX_CAPTIONS_PER_IMAGE = 1_000

_NOT_TEXT = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a spreadsheet or an archive. Save it as CSV UTF-8, or unpack it",
    (b"\x1f\x8b",): "compressed. Unpack it",
    (b"PAR1", b"ARROW1"): "a Parquet or Arrow file. Export it as JSONL or CSV",
    (b"\x80",): "a pickle, and those are never opened. Give the captions that it was made from",
}
# Not str.splitlines(), which would also end a line at characters that captions hold, such as U+2028.
_LINE = re.compile(r"([^\r\n]*)(?:\r\n?|\n|\Z)")


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise DataError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB.")
        content = path.read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
    for signatures, what in _NOT_TEXT.items():
        if content.startswith(signatures):
            raise DataError(f"{path} is {what}.")
    try:
        return content.decode(json.detect_encoding(content))  # UTF-8, or UTF-16 as Windows tools write it.
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}, line {line}: not UTF-8 text. Save the file with the UTF-8 encoding.") from error


def all_lines(text: str, path: Path) -> Iterator[tuple[str, str]]:
    """Yield ("file, line n", the line without its end)."""
    prefix = f"{path}, line "
    for number, found in enumerate(_LINE.finditer(text), start=1):
        if len(line := found[1]) > MAX_LINE_CHARACTERS:
            raise DataError(f"{prefix}{number}: longer than the limit of {MAX_LINE_CHARACTERS:,} characters.")
        yield f"{prefix}{number}", line


def is_blank(line: str) -> bool:
    """A spreadsheet saves an empty row as its separators."""
    return not line.strip().strip(',;|"\t ')


def numbered_lines(text: str, path: Path) -> Iterator[tuple[str, str]]:
    """The lines that are not blank, stripped."""
    return ((place, line.strip()) for place, line in all_lines(text, path) if not is_blank(line))
