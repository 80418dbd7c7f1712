"""Writes CSV and TSV in which text stays text when a spreadsheet opens the file."""

import csv
import io
import os
import re
from collections.abc import Iterable
from pathlib import Path

# Text that a spreadsheet would evaluate or convert.
CONVERTED_TEXT = re.compile(
    r"[\s\x00-\x1f]*[=+\-@\uff1d\uff0b\uff0d\uff20].*"  # A formula, also with a full-width sign.
    r"|[\t\r].*"  # A leading tab or carriage return, which can start a formula too.
    r"|[\W\d]+(?:e[-+]?\d+|[ap]m)?"  # A number, a numeric date or a time.
    r"|true|false"
    r"|[\W\d]*(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*(?<![a-z]{10})[\W\d]*\d",  # A date in words.
    re.IGNORECASE | re.DOTALL,
)
# A spreadsheet shows an integer as it is written, if it has no leading zero and at most 11 digits.
SHORT_INTEGER = re.compile("0|[1-9][0-9]{0,10}")


def format_delimited(rows: Iterable[Iterable[object]], delimiter: str, line_end: str = "\r\n") -> str:
    """Returns the rows as delimited text, with every string quoted."""
    output = io.StringIO()
    writer = csv.writer(output, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC, lineterminator=line_end)
    for row in rows:
        writer.writerow([_escape_cell(value) for value in row])
    return output.getvalue()


def _escape_cell(value: object) -> object:
    """Puts an apostrophe before text that a spreadsheet would take for a formula, number, date or boolean."""
    if isinstance(value, str) and not SHORT_INTEGER.fullmatch(value) and CONVERTED_TEXT.fullmatch(value):
        return f"'{value}"
    return value


def photo_cell(photo: str | Path, table_folder: Path) -> str:
    """Returns a photo's path from a table's folder, as readers expect it, in a form that a spreadsheet leaves alone."""
    # The system resolves a link before it follows "..", so the folders are resolved too.
    path = Path(photo)
    relative = os.path.relpath(path.parent.resolve() / path.name, table_folder.resolve())
    return f"./{relative}" if CONVERTED_TEXT.fullmatch(relative) else relative
