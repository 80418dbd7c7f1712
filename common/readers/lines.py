"""The text of a caption file, and the limits that every format shares."""

import gzip
import io
import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from capcritic.common.errors import DataError
from capcritic.common.readers.options import Reading, option

MAX_FILE_BYTES = 2 << 30
MAX_LINE_CHARACTERS = 1_000_000
MAX_CAPTION_CHARACTERS = 20_000
MAX_CAPTIONS_PER_IMAGE = 1_000
MAX_RECORDS = 20_000_000

_GZIP = b"\x1f\x8b"
_MOST_COMPRESSION = 250  # Captions pack to a fifth, and the most repetitive logs to a fiftieth.
_NOT_TEXT = {
    (b"\xd0\xcf\x11\xe0",): "an old or encrypted Office file. Save it as .xlsx, or as CSV UTF-8",
    (b"PK\x03\x04", b"PAR1", b"ARROW1", _GZIP): "packed twice. Unpack it",
    (b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): "compressed, and not with gzip. Unpack it",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): "a pickle, and those are never opened. Give its captions",
    (b"version https://git-lfs",): "only a Git LFS pointer. Fetch the file itself with `git lfs pull`",
}


@dataclass(frozen=True)
class Lines:
    texts: list[str]
    source: str
    unit: str = "line"

    @classmethod
    def of(cls, text: str, path: Path) -> Self:
        # Not str.splitlines(), which would also end a line at characters that captions hold, such as U+2028.
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n")
        if text.count("\n") > MAX_RECORDS:
            raise DataError(f"{path} has more than the limit of {MAX_RECORDS:,} lines.")
        lines = cls(text.split("\n"), str(path))
        if max(map(len, lines.texts)) > MAX_LINE_CHARACTERS:
            at = next(at for at, line in enumerate(lines.texts) if len(line) > MAX_LINE_CHARACTERS)
            raise DataError(f"{lines.place(at)}: longer than the limit of {MAX_LINE_CHARACTERS:,} characters.")
        return lines

    def place(self, at: int) -> str:
        return f"{self.source}, {self.unit} {at + 1}"

    def filled(self, most: int | None = None) -> list[tuple[int, str]]:
        """Of the first `most` lines, those that are not blank, stripped, and each with its position."""
        return [(at, line.strip()) for at, line in enumerate(self.texts[:most]) if not is_blank(line)]


def is_blank(line: str) -> bool:
    """A spreadsheet saves an empty row as its separators."""
    return not line.strip().strip(',;|"\t ')


def unpacked_limit(packed_bytes: int) -> int:
    return min(MAX_FILE_BYTES, most_that_packs_into(packed_bytes))


def most_that_packs_into(packed_bytes: int) -> int:
    """Returns the bytes past which an archive of that size holds no real data."""
    return (1 << 24) + _MOST_COMPRESSION * packed_bytes


def read_text(path: Path, reading: Reading) -> str:
    return decode_text(_read_bytes(path), path, reading)


def decode_text(content: bytes, path: Path, reading: Reading) -> str:
    for signatures, what in _NOT_TEXT.items():
        if content.startswith(signatures):
            raise DataError(f"{path} is {what}.")
    encoding = reading.encoding_of(path)
    for_one_file = option("encoding", "FILE=NAME")
    # An 8-bit encoding decodes anything, so a UTF-8 file beside the one that it was meant for would be garbled.
    if encoding and not encoding.startswith("utf") and _is_unicode_beyond_ascii(content):
        raise DataError(f"{path} is Unicode text, not {encoding}. Name the file that is not, with {for_one_file}.")
    try:
        # Unless named: UTF-8, or UTF-16 as Windows tools write it.
        return content.decode(encoding or json.detect_encoding(content)).removeprefix("\ufeff")
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise DataError(
            f"{path}, line {line}: not {encoding or 'UTF-8'} text. Save the file as UTF-8, or name its encoding, such "
            f"as cp1252 or gbk: for all files with --encoding NAME, or for one with {for_one_file}."
        ) from error


def _is_unicode_beyond_ascii(content: bytes) -> bool:
    return not content.isascii() and "\ufffd" not in content.decode(json.detect_encoding(content), "replace")


def _read_bytes(path: Path) -> bytes:
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise DataError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB.")
        if not (content := path.read_bytes()).startswith(_GZIP):
            return content
        with gzip.GzipFile(fileobj=io.BytesIO(content)) as file:
            content = file.read((limit := unpacked_limit(size or len(content))) + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(f"{path} is a damaged gzip file ({error}).") from error
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > limit:
        raise DataError(f"{path} unpacks to more than the limit for its size, {limit >> 20:,} MiB. Unpack it first.")
    return content
