"""One caption file, whose format is told from its content."""

from pathlib import Path

from capcritic.common.errors import DataError
from capcritic.common.readers.arrow import ARROW_SIGNATURES, read_arrow
from capcritic.common.readers.delimited import read_delimited
from capcritic.common.readers.flickr8k import TOKEN_FILE, is_token_file, read_token_file
from capcritic.common.readers.headers import guessed_layout, known_header
from capcritic.common.readers.json_text import JSON_SUFFIXES, looks_like_json, read_json, suffix_of
from capcritic.common.readers.lines import Lines, read_text
from capcritic.common.readers.options import Reading
from capcritic.common.readers.plain_text import read_plain_text
from capcritic.common.readers.rows import Purpose
from capcritic.common.readers.table import Table
from capcritic.common.readers.webdataset import is_a_shard, read_shards

_ZIP = b"PK\x03\x04"
_SEPARATORS = {".csv": ",", ".tsv": "\t"}


def read_file(path: Path, purpose: Purpose, reading: Reading) -> Table:
    if is_a_shard(path):
        return read_shards([path], str(path), purpose, reading)
    start = _first_bytes(path)
    if start.startswith(ARROW_SIGNATURES):
        return read_arrow(path, reading)
    if start.startswith(_ZIP):
        from capcritic.common.readers.spreadsheet import read_workbook

        return read_workbook(path, reading)
    text = read_text(path, reading)
    if suffix_of(path) in JSON_SUFFIXES or looks_like_json(text):
        return read_json(text, path, purpose, reading)
    if "\0" in text[:4096]:
        raise DataError(f"{path} is not text, nor any other format that is read.")
    lines = Lines.of(text, path)
    is_flickr8k = path.name.lower() == TOKEN_FILE.lower()
    header = None if is_flickr8k else known_header(lines, reading)
    if header is None and (is_flickr8k or is_token_file(lines)):
        return read_token_file(lines, path, purpose, reading)
    if layout := header or guessed_layout(lines):
        return read_delimited(lines, layout, reading)
    return read_plain_text(lines, _SEPARATORS.get(suffix_of(path)), reading)


def _first_bytes(path: Path) -> bytes:
    if not path.is_file():  # A pipe can be read only once, so it is taken for text.
        return b""
    try:
        with path.open("rb") as file:
            return file.read(8)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
