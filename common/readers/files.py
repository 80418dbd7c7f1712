"""Reads one caption file, whose format is detected from its content."""

from pathlib import Path

from capcritic.common.errors import DataError
from capcritic.common.readers.arrow import ARROW_SIGNATURES, read_arrow
from capcritic.common.readers.delimited import read_delimited
from capcritic.common.readers.flickr8k import TOKEN_FILE, is_token_file, read_token_file
from capcritic.common.readers.headers import find_known_header, guess_layout
from capcritic.common.readers.json_text import JSON_SUFFIXES, looks_like_json, read_json, uncompressed_suffix
from capcritic.common.readers.lines import Lines, read_text
from capcritic.common.readers.options import ReadOptions
from capcritic.common.readers.plain_text import read_plain_text
from capcritic.common.readers.rows import Purpose
from capcritic.common.readers.table import Table
from capcritic.common.readers.webdataset import is_tar_shard, read_tar_shards

_ZIP_SIGNATURE = b"PK\x03\x04"
_DELIMITER_BY_SUFFIX = {".csv": ",", ".tsv": "\t"}


def read_file(path: Path, purpose: Purpose, reading: ReadOptions) -> Table:
    """Returns the table in a file of any supported format."""
    if is_tar_shard(path):
        return read_tar_shards([path], str(path), purpose, reading)

    signature = _read_signature(path)
    if signature.startswith(ARROW_SIGNATURES):
        return read_arrow(path, reading)
    if signature.startswith(_ZIP_SIGNATURE):
        from capcritic.common.readers.spreadsheet import read_workbook

        return read_workbook(path, reading)

    text = read_text(path, reading)
    if uncompressed_suffix(path) in JSON_SUFFIXES or looks_like_json(text):
        return read_json(text, path, purpose, reading)
    if "\0" in text[:4096]:
        raise DataError(f"{path} is not text, nor any other format that is read.")
    return _read_lines(Lines.from_text(text, path), path, purpose, reading)


def _read_lines(lines: Lines, path: Path, purpose: Purpose, reading: ReadOptions) -> Table:
    """Reads text that is not JSON: a Flickr token file, a delimited table, or a caption on each line."""
    if path.name.lower() == TOKEN_FILE.lower():
        return read_token_file(lines, path, purpose, reading)

    layout = find_known_header(lines, reading)
    if layout is None and is_token_file(lines):
        return read_token_file(lines, path, purpose, reading)

    layout = layout or guess_layout(lines)
    if layout:
        return read_delimited(lines, layout, reading)
    return read_plain_text(lines, _DELIMITER_BY_SUFFIX.get(uncompressed_suffix(path)), reading)


def _read_signature(path: Path) -> bytes:
    """Returns the first bytes of a file, which identify binary formats."""
    if not path.is_file():  # A pipe can be read only once, so it is taken for text.
        return b""
    try:
        with path.open("rb") as file:
            return file.read(8)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
