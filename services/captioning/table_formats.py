"""The two formats of `--out`. Each writes rows, and reads back which photos a file has."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from capcritic.services.report.spreadsheet import format_delimited

Row = dict[str, Any]


class JsonLines:
    """One JSON object on each line."""

    row_end = re.compile(rb"\n")

    def header(self, columns: list[str]) -> bytes:
        return b""

    def format_rows(self, rows: Iterable[Row]) -> bytes:
        text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        return text.encode(errors="backslashreplace")  # A file name that is not UTF-8 gets JSON's own escapes.

    def split_records(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        yield from lines

    def image_of(self, record: str, columns: list[str]) -> str:
        """Returns a record's image. Raises `ValueError` unless the record is a whole row."""
        row = json.loads(record)
        if not isinstance(row, dict) or not isinstance(row.get("image"), str):
            raise ValueError("it has no image")
        return row["image"]


class Csv:
    """A header and then rows, in which a caption may have line breaks."""

    row_end = re.compile(rb",(?:true|false)\r?\n", re.IGNORECASE)

    def header(self, columns: list[str]) -> bytes:
        return ",".join(columns).encode() + b"\r\n"

    def format_rows(self, rows: Iterable[Row]) -> bytes:
        return format_delimited([row.values() for row in rows], ",").encode(errors="surrogateescape")

    def split_records(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """Joins the lines of each row. A row goes on for as long as one of its quotation marks is open."""
        record_lines = []
        quote_count = 0
        for line in lines:
            record_lines.append(line)
            quote_count += line.count(b'"')
            if quote_count % 2 == 0:
                yield b"".join(record_lines)
                record_lines = []
        if record_lines:
            yield b"".join(record_lines)

    def image_of(self, record: str, columns: list[str]) -> str:
        """Returns a record's image, or "" for the header. Raises `ValueError` unless the record is a whole row."""
        try:
            (cells,) = csv.reader([record], strict=True)
        except csv.Error as error:
            raise ValueError(str(error)) from error
        if cells == columns:
            return ""
        # The last column shows whether the row was written to its end.
        if len(cells) != len(columns) or cells[-1].lower() not in ("true", "false"):
            raise ValueError(f"it does not have the columns {', '.join(columns)}")
        return cells[0]


FORMAT_BY_SUFFIX: dict[str, JsonLines | Csv] = {".jsonl": JsonLines(), ".csv": Csv()}
