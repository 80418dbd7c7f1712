"""Reads Excel workbooks. Each sheet is converted to tab-separated lines, and then read as a TSV file would be."""

import csv
import io
import warnings
import zipfile
from collections.abc import Iterable
from pathlib import Path

from capcritic.common.errors import CapcriticError, DataError, format_name_list, needs_extra
from capcritic.common.readers.delimited import read_delimited
from capcritic.common.readers.headers import find_known_header, guess_layout
from capcritic.common.readers.lines import Lines, max_unpacked_text_bytes
from capcritic.common.readers.options import ReadOptions
from capcritic.common.readers.plain_text import read_plain_text
from capcritic.common.readers.rows import normalize_split_name, standard_split
from capcritic.common.readers.table import Table

_MAX_ROWS = 1 << 20  # This is Excel's own limit.
_MAX_CELLS = 50_000_000


def read_workbook(path: Path, reading: ReadOptions) -> Table:
    """Reads the one sheet that holds captions, or all sheets if they are named after splits."""
    sheets = {name: lines for name, lines in _load_sheets(path).items() if lines.non_blank()}
    if len(sheets) > 1 and all(standard_split(name) for name in sheets):
        tables = [_read_sheet(lines, reading).with_split(normalize_split_name(name)) for name, lines in sheets.items()]
        return Table.concatenate(tables, str(path))

    sheet_names = [name for name, lines in sheets.items() if find_known_header(lines, reading)] or list(sheets)
    if len(sheet_names) > 1:
        raise DataError(
            f"{path} has the sheets {format_name_list(sheet_names)}. Save the one to read as a file of its own."
        )
    return Table.concatenate([_read_sheet(sheets[name], reading) for name in sheet_names], str(path))


def _read_sheet(lines: Lines, reading: ReadOptions) -> Table:
    layout = find_known_header(lines, reading) or guess_layout(lines)
    if layout:
        return read_delimited(lines, layout, reading)
    return read_plain_text(lines, "\t", reading)


def _load_sheets(path: Path) -> dict[str, Lines]:
    """Returns each sheet's rows as tab-separated lines, by the sheet's title."""
    try:
        _require_safe_workbook(path)
        with needs_extra("tables"):
            import openpyxl

        sheets = {}
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # openpyxl warns of styles and extensions, which hold no captions.
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            for sheet in workbook.worksheets:
                sheet.reset_dimensions()  # Some programs state a wrong size, which would cut the table short.
                source = f"{path}, sheet {sheet.title!r}"
                texts = _rows_to_lines(sheet.iter_rows(values_only=True), source)
                sheets[sheet.title] = Lines(texts, source, unit="row")
        return sheets
    except CapcriticError:
        raise
    except Exception as error:  # openpyxl passes on whatever a damaged part makes its parsers raise.
        raise DataError(f"{path} is a damaged workbook or archive ({error}). Save it as CSV UTF-8.") from error


def _require_safe_workbook(path: Path) -> None:
    """Raises `DataError` if a zip file is not a workbook, or would unpack to too much."""
    with zipfile.ZipFile(path) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise DataError(f"{path} is an archive, or a spreadsheet that is not .xlsx. Unpack it, or save it as CSV.")
        unpacked_bytes = sum(entry.file_size for entry in archive.infolist())

    limit = max_unpacked_text_bytes(path.stat().st_size)
    if unpacked_bytes > limit:
        raise DataError(f"{path} unpacks to more than the limit for its size, {limit >> 20:,} MiB.")


def _rows_to_lines(rows: Iterable[tuple[object, ...]], source: str) -> list[str]:
    from openpyxl.utils.escape import unescape

    text_rows: list[list[str]] = []
    cell_count = 0
    for row in rows:
        cell_count += len(row)
        if len(text_rows) == _MAX_ROWS or cell_count > _MAX_CELLS:
            raise DataError(f"{source} has more than the limit of {_MAX_ROWS:,} rows or {_MAX_CELLS:,} cells.")
        texts = ["" if cell is None else unescape(str(cell)) for cell in row]
        while texts and not texts[-1]:
            texts.pop()
        text_rows.append(texts)

    width = max(map(len, text_rows), default=0)
    if width * len(text_rows) > _MAX_CELLS:
        raise DataError(f"{source} has more than the limit of {_MAX_CELLS:,} cells.")
    return [_format_tsv_line(texts, width) for texts in text_rows]


def _format_tsv_line(texts: list[str], width: int) -> str:
    padding = [""] * (width - len(texts))
    buffer = io.StringIO()
    csv.writer(buffer, delimiter="\t").writerow(texts + padding)
    return buffer.getvalue().removesuffix("\r\n")
