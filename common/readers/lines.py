"""Reads and decodes text files, and defines the size limits that every format shares."""

import gzip
import io
import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from capcritic.common.errors import DataError
from capcritic.common.readers.options import ReadOptions, format_option

MAX_FILE_BYTES = 2 << 30
MAX_LINE_CHARACTERS = 1_000_000
MAX_CAPTION_CHARACTERS = 20_000
MAX_CAPTIONS_PER_IMAGE = 1_000
MAX_RECORDS = 20_000_000

_GZIP_SIGNATURE = b"\x1f\x8b"
_MAX_COMPRESSION_RATIO = 250  # Captions compress to a fifth, and the most repetitive logs to a fiftieth.
_UNPACKED_BYTES_ALWAYS_ALLOWED = 1 << 24
# The first bytes of files that are not text, each with the end of an error message that starts "FILE is".
_NOT_TEXT_SIGNATURES = {
    (b"\xd0\xcf\x11\xe0",): "an old or encrypted Office file. Save it as .xlsx, or as CSV UTF-8",
    (b"PK\x03\x04", b"PAR1", b"ARROW1", _GZIP_SIGNATURE): "packed twice. Unpack it",
    (b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): "compressed, and not with gzip. Unpack it",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): "a pickle, and those are never opened. Give its captions",
    (b"version https://git-lfs",): "only a Git LFS pointer. Fetch the file itself with `git lfs pull`",
}


@dataclass(frozen=True)
class Lines:
    """The lines of a text file, or the rows of a spreadsheet."""

    texts: list[str]
    source: str
    """The file's name in messages."""
    unit: str = "line"
    """What messages call one of the lines."""

    @classmethod
    def from_text(cls, text: str, path: Path) -> Self:
        """Splits text at any kind of line ending. Raises `DataError` if there are too many lines, or too long a one."""
        # str.splitlines() would also end a line at characters that captions hold, such as U+2028.
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n")
        if text.count("\n") > MAX_RECORDS:
            raise DataError(f"{path} has more than the limit of {MAX_RECORDS:,} lines.")

        lines = cls(text.split("\n"), str(path))
        if max(map(len, lines.texts)) > MAX_LINE_CHARACTERS:
            index = next(index for index, line in enumerate(lines.texts) if len(line) > MAX_LINE_CHARACTERS)
            raise DataError(f"{lines.place(index)}: longer than the limit of {MAX_LINE_CHARACTERS:,} characters.")
        return lines

    def place(self, index: int) -> str:
        """Returns where a line is, for messages, such as "captions.txt, line 7"."""
        return f"{self.source}, {self.unit} {index + 1}"

    def non_blank(self, limit: int | None = None) -> list[tuple[int, str]]:
        """Returns the index and the stripped text of each line that is not blank, among the first `limit` lines."""
        return [(index, line.strip()) for index, line in enumerate(self.texts[:limit]) if not is_blank(line)]


def is_blank(line: str) -> bool:
    """Returns whether a line has only spaces, quotes and delimiters, which is how a spreadsheet saves an empty row."""
    return not line.strip().strip(',;|"\t ')


def max_plausible_unpacked_bytes(packed_bytes: int) -> int:
    """Returns the largest size that an archive of this size may plausibly unpack to. More is a decompression bomb."""
    return _UNPACKED_BYTES_ALWAYS_ALLOWED + _MAX_COMPRESSION_RATIO * packed_bytes


def max_unpacked_text_bytes(packed_bytes: int) -> int:
    """Returns how many bytes a compressed file of this size may unpack to in memory."""
    return min(MAX_FILE_BYTES, max_plausible_unpacked_bytes(packed_bytes))


def read_text(path: Path, reading: ReadOptions) -> str:
    """Returns the text of a file, which may be compressed with gzip."""
    return decode_text(_read_bytes(path), path, reading)


def decode_text(content: bytes, path: Path, reading: ReadOptions) -> str:
    """Decodes a file's bytes in the encoding that the user named, or else as UTF-8, UTF-16 or UTF-32."""
    for signatures, description in _NOT_TEXT_SIGNATURES.items():
        if content.startswith(signatures):
            raise DataError(f"{path} is {description}.")

    encoding = reading.file_encoding(path)
    per_file_option = format_option("encoding", "FILE=NAME")
    # An 8-bit encoding decodes anything, so a UTF-8 file beside the file that the encoding was meant for would be
    # garbled.
    if encoding and not encoding.startswith("utf") and _is_non_ascii_unicode(content):
        raise DataError(f"{path} is Unicode text, not {encoding}. Name the file that is not, with {per_file_option}.")

    try:
        # json.detect_encoding recognises UTF-16 as Windows tools write it.
        return content.decode(encoding or json.detect_encoding(content)).removeprefix("\ufeff")
    except UnicodeError as error:
        line_number = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise DataError(
            f"{path}, line {line_number}: not {encoding or 'UTF-8'} text. Save the file as UTF-8, or name its "
            f"encoding, such as cp1252 or gbk: for all files with --encoding NAME, or for one with {per_file_option}."
        ) from error


def _is_non_ascii_unicode(content: bytes) -> bool:
    return not content.isascii() and "\ufffd" not in content.decode(json.detect_encoding(content), "replace")


def _read_bytes(path: Path) -> bytes:
    try:
        size = path.stat().st_size
        if size > MAX_FILE_BYTES:
            raise DataError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB.")
        content = path.read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
    return _decompress_gzip(content, path) if content.startswith(_GZIP_SIGNATURE) else content


def _decompress_gzip(compressed: bytes, path: Path) -> bytes:
    limit = max_unpacked_text_bytes(len(compressed))
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(compressed)) as file:
            content = file.read(limit + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(f"{path} is a damaged gzip file ({error}).") from error
    if len(content) > limit:
        raise DataError(f"{path} unpacks to more than the limit for its size, {limit >> 20:,} MiB. Unpack it first.")
    return content
