"""Excel workbooks. A sheet is read as the same table saved with tabs would be."""

import csv
import io
import warnings
import zipfile
from collections.abc import Iterable
from pathlib import Path

from capcritic.common.errors import CapcriticError, DataError, listed, needs_extra
from capcritic.common.readers.delimited import read_delimited
from capcritic.common.readers.headers import guessed_layout, known_header
from capcritic.common.readers.lines import Lines, unpacked_limit
from capcritic.common.readers.options import Reading
from capcritic.common.readers.plain_text import read_plain_text
from capcritic.common.readers.rows import kind_of_split, split_named
from capcritic.common.readers.table import Table

_MOST_ROWS, _MOST_CELLS = 1 << 20, 50_000_000


def read_workbook(path: Path, reading: Reading) -> Table:
    sheets = {name: lines for name, lines in _sheets(path).items() if lines.filled()}

    def table(lines: Lines) -> Table:
        layout = known_header(lines, reading) or guessed_layout(lines)
        return read_delimited(lines, layout, reading) if layout else read_plain_text(lines, "\t", reading)

    if len(sheets) > 1 and all(map(kind_of_split, sheets)):
        return Table.joined([table(lines).in_split(split_named(name)) for name, lines in sheets.items()], str(path))
    tables = [name for name, lines in sheets.items() if known_header(lines, reading)] or list(sheets)
    if len(tables) > 1:
        raise DataError(f"{path} has the sheets {listed(tables)}. Save the one to read as a file of its own.")
    return Table.joined([table(sheets[name]) for name in tables], str(path))


def _sheets(path: Path) -> dict[str, Lines]:
    try:
        with zipfile.ZipFile(path) as archive:
            if "xl/workbook.xml" not in archive.namelist():
                raise DataError(
                    f"{path} is an archive, or a spreadsheet that is not .xlsx. Unpack it, or save it as CSV."
                )
            if sum(entry.file_size for entry in archive.infolist()) > (limit := unpacked_limit(path.stat().st_size)):
                raise DataError(f"{path} unpacks to more than the limit for its size, {limit >> 20:,} MiB.")
        with needs_extra("tables"):
            import openpyxl

        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of styles and extensions, which hold no captions.
            sheets = {}
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False).worksheets:
                sheet.reset_dimensions()  # Some programs state a wrong size, which would cut the table short.
                source = f"{path}, sheet {sheet.title!r}"
                sheets[sheet.title] = Lines(_lines(sheet.iter_rows(values_only=True), source), source, "row")
            return sheets
    except CapcriticError:
        raise
    except Exception as error:  # openpyxl passes on whatever a damaged part makes its parsers raise.
        raise DataError(f"{path} is a damaged workbook or archive ({error}). Save it as CSV UTF-8.") from error


def _lines(rows: Iterable[tuple[object, ...]], source: str) -> list[str]:
    from openpyxl.utils.escape import unescape

    kept: list[list[str]] = []
    cells = 0
    for row in rows:
        cells += len(row)
        if len(kept) == _MOST_ROWS or cells > _MOST_CELLS:
            raise DataError(f"{source} has more than the limit of {_MOST_ROWS:,} rows or {_MOST_CELLS:,} cells.")
        texts = ["" if cell is None else unescape(str(cell)) for cell in row]
        while texts and not texts[-1]:
            texts.pop()
        kept.append(texts)
    width = max(map(len, kept), default=0)
    if width * len(kept) > _MOST_CELLS:
        raise DataError(f"{source} has more than the limit of {_MOST_CELLS:,} cells.")

    def line(texts: list[str]) -> str:
        csv.writer(text := io.StringIO(), delimiter="\t").writerow(texts + [""] * (width - len(texts)))
        return text.getvalue().removesuffix("\r\n")

    return [*map(line, kept)]
