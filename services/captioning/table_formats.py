"""The two formats of `--out`. Each writes rows, and reads back which photos a file has."""

import csv
import json
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from capcritic.services.report.spreadsheet import format_delimited

Row = dict[str, Any]


class JsonLines:
    """One JSON object on each line."""

    def header(self, columns: list[str]) -> bytes:
        return b""

    def format_rows(self, rows: Iterable[Row]) -> bytes:
        text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        return text.encode(errors="backslashreplace")  # A file name that is not UTF-8 gets JSON's own escapes.

    def read_images(self, file: TextIO, columns: list[str]) -> Iterator[str]:
        """Yields each row's image. Raises `ValueError`, with the line's number, for a line that is not a row."""
        for line_number, line in enumerate(file, start=1):
            if not line.strip():
                continue
            try:
                yield str(json.loads(line)["image"])
            except (ValueError, KeyError, TypeError) as error:
                raise ValueError(f"line {line_number:,} is not a JSON object with an image") from error


class Csv:
    """A header and then rows, in which a caption may have line breaks."""

    def header(self, columns: list[str]) -> bytes:
        return ",".join(columns).encode() + b"\r\n"

    def format_rows(self, rows: Iterable[Row]) -> bytes:
        return format_delimited([row.values() for row in rows], ",").encode(errors="surrogateescape")

    def read_images(self, file: TextIO, columns: list[str]) -> Iterator[str]:
        """Yields each row's image. Raises `ValueError`, with the line's number, if new rows would not fit the file."""
        reader = csv.reader(file, strict=True)
        try:
            if next(reader, [])[: len(columns)] != columns:
                raise ValueError(f"line 1 does not start with {','.join(columns)}")
            yield from (cells[0] for cells in reader if cells)
        except csv.Error as error:
            raise ValueError(f"line {reader.line_num:,} is not CSV ({error})") from error


FORMAT_BY_SUFFIX: dict[str, JsonLines | Csv] = {".jsonl": JsonLines(), ".csv": Csv()}
