"""Reads CSV and other delimited tables, forgiving the mistakes that programs, spreadsheets and people make in them."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice

from capcritic.common.errors import DataError
from capcritic.common.matching import IMAGE_SUFFIX
from capcritic.common.readers.headers import TableLayout, is_clearly_id, may_be_id, split_header
from capcritic.common.readers.lines import MAX_LINE_CHARACTERS, Lines, is_blank
from capcritic.common.readers.names import is_caption_name, is_image_name, normalize_column_name
from capcritic.common.readers.options import ReadOptions
from capcritic.common.readers.rows import has_image_suffix, is_file_name
from capcritic.common.readers.table import Table

_match_leading_photo = re.compile(rf'\s*"?[^\t|;,"]+{IMAGE_SUFFIX}[.#\d]*"? *(?P<delimiter>[\t|;,])').match
_match_quoted = re.compile(r'\s*"((?:[^"]|"")*+)"\s*').fullmatch
_has_unclosed_quote = re.compile(r'"(?:[^"]|"")*+').fullmatch
_UNCLOSED_QUOTE = "a quotation mark opens a cell and is not closed. Put the cell in quotes, and double its own."

_NumberedLines = Iterator[tuple[int, str]]
"""The lines that are still to be read, with their indices.

A quoted cell that spans several lines consumes those lines.
"""


def read_delimited(lines: Lines, layout: TableLayout, reading: ReadOptions) -> Table:
    """Reads the rows below the header. Blank lines, comments and repeated headers are skipped."""
    rows, line_indices = _split_rows(lines, layout, reading)

    def place(row: int) -> str:
        return lines.place(line_indices[row])

    cells_by_column = [list(cells) for cells in zip(*rows, strict=True)]
    named_cells = zip(layout.names, cells_by_column, strict=False)  # Without any rows, there are names and no cells.
    columns = Table.from_columns(named_cells, lines.source, place).columns
    table = Table(lines.source, columns, place, has_column_names=layout.has_header, from_text=True)
    _require_file_names_throughout(table)
    return table


def _split_rows(lines: Lines, layout: TableLayout, reading: ReadOptions) -> tuple[list[list[str]], list[int]]:
    """Returns the cells of each row, and the index of the line on which each row starts."""
    delimiter = layout.delimiter
    width = len(layout.names)
    first_name = layout.names[0].lower()
    remaining_lines = islice(enumerate(lines.texts), layout.first_data_line, None)

    rows: list[list[str]] = []
    line_indices: list[int] = []
    for index, line in remaining_lines:
        if is_blank(line) or line.startswith("# "):
            continue
        try:
            has_quotes = '"' in line
            if not has_quotes:
                cells = line.split(delimiter)
            elif reading.version >= 2:
                cells = _split_quoted_row(lines.texts, index, remaining_lines, layout)
            else:
                cells = _parse_csv_row(line, remaining_lines, delimiter)

            # Files may have been concatenated, each with its header. The first test is only there for speed.
            if cells[0].strip('\ufeff" ').lower() == first_name and _repeats_header(line, layout):
                continue
            if len(cells) != width:
                cells = _fit_to_columns(cells, layout)
            clean_cell = _unquote if has_quotes else str.strip
            rows.append(list(map(clean_cell, cells)))
        except DataError as error:
            raise DataError(f"{lines.place(index)}: {error}") from None
        line_indices.append(index)
    return rows, line_indices


def _repeats_header(line: str, layout: TableLayout) -> bool:
    names = [normalize_column_name(name) for name in split_header(line, layout.delimiter)]
    return names == [normalize_column_name(name) for name in layout.names]


def _split_quoted_row(
    texts: Sequence[str], index: int, remaining_lines: _NumberedLines, layout: TableLayout
) -> list[str]:
    if layout.delimiter == "\t" and _has_stray_quote(texts, index, len(layout.names)):
        return texts[index].split("\t")
    cells = _parse_csv_row(texts[index], remaining_lines, layout.delimiter)
    _require_no_swallowed_rows(cells, layout.delimiter)
    return cells


def _parse_csv_row(line: str, remaining_lines: _NumberedLines, delimiter: str) -> list[str]:
    """Returns a row's cells. A quoted cell may go on over further lines, but never into another image's row."""
    extra_characters = 0

    def feed_lines() -> Iterator[str]:
        nonlocal extra_characters
        yield line + "\n"
        for _, next_line in remaining_lines:
            extra_characters += len(next_line) + 1
            leading_photo = _match_leading_photo(next_line)
            if extra_characters > MAX_LINE_CHARACTERS or (leading_photo and leading_photo["delimiter"] == delimiter):
                break
            yield next_line + "\n"
        raise DataError(_UNCLOSED_QUOTE)

    try:
        cells = next(csv.reader(feed_lines(), delimiter=delimiter, strict=True))
    except csv.Error as error:
        if extra_characters:
            raise DataError(_UNCLOSED_QUOTE) from error
        return line.split(delimiter)  # The quotes are part of the caption, as in: "Stop" is on the sign.

    # A spreadsheet that did not recognise the delimiter saves the whole line as one cell.
    return cells[0].split(delimiter) if len(cells) == 1 else cells


def _has_stray_quote(texts: Sequence[str], index: int, width: int) -> bool:
    """Returns whether a line of a TSV file leaves a quote open, although that line and the next are whole rows.

    Most programs write TSV without quoting, so there a caption may start with a quotation mark of its own.
    """
    line = texts[index]
    if line.count("\t") < width - 1 or not any(_has_unclosed_quote(cell) for cell in line.split("\t")):
        return False
    if _match_quoted(line[line.index('"') : line.rindex('"') + 1]):
        return False  # The quote closes further on, so the cell holds a tab.

    later_lines = (texts[later] for later in range(index + 1, len(texts)))
    next_line = next((text for text in later_lines if not is_blank(text)), None)
    if next_line is None:
        return True
    return next_line.count("\t") >= width - 1 and _first_id_position(line) == _first_id_position(next_line)


def _first_id_position(line: str) -> int | None:
    return next((position for position, cell in enumerate(line.split("\t")) if is_clearly_id(cell)), None)


def _require_no_swallowed_rows(cells: Sequence[str], delimiter: str) -> None:
    """Raises `DataError` if two stray quotation marks have enclosed the rows between them in one cell."""
    for cell in cells[1:]:
        if "\n" not in cell:
            continue
        later_lines = [line for line in cell.split("\n")[1:] if not is_blank(line)]
        if later_lines and all(_starts_like_row(line, delimiter, cells[0]) for line in later_lines):
            raise DataError(_UNCLOSED_QUOTE)


def _starts_like_row(line: str, delimiter: str, example_id: str) -> bool:
    """Returns whether the line starts with an id of the same kind as `example_id`, followed by the delimiter."""
    if delimiter not in line:
        return False
    first_cell, _, rest = line.partition(delimiter)
    return first_cell.isdigit() == example_id.isdigit() and may_be_id(first_cell, rest, delimiter)


def _fit_to_columns(cells: list[str], layout: TableLayout) -> list[str]:
    """Returns one cell for each column, for a row that has too many or too few cells.

    Raises `DataError` if the row cannot be repaired.
    """
    width = len(layout.names)
    while len(cells) > width and not cells[-1].strip():
        cells.pop()
    if len(cells) == width:
        return cells

    fitted = _join_extra_cells(cells, layout) if len(cells) > width else _fill_missing_cells(cells, layout.names)
    if fitted is None:
        raise DataError(
            f"{len(cells)} cell(s), but the table has {width} columns ({', '.join(layout.names):.300}). Name every "
            f"column in a header, and put a caption that holds {layout.delimiter!r} or a line break in quotes."
        )
    return fitted


def _join_extra_cells(cells: list[str], layout: TableLayout) -> list[str] | None:
    """Joins the last cells again if they are one caption that holds the delimiter, or else returns None."""
    # With two columns of text, there is no telling in which of them the delimiter was typed.
    text_columns = [
        name for name in layout.names if is_caption_name(name) and normalize_column_name(name) != "comment_number"
    ]
    if text_columns != layout.names[-1:] or layout.delimiter == "\t":
        return None

    last_position = len(layout.names) - 1
    caption = layout.delimiter.join(cells[last_position:])
    # A delimiter that was typed as part of the caption has a space after it, or stands inside a number.
    has_real_delimiter = re.search(rf"{re.escape(layout.delimiter)}(?! |(?<=\d,)\d{{3}}\b)", caption)
    if has_real_delimiter and not _match_quoted(caption):
        return None
    return [*cells[:last_position], caption]


def _fill_missing_cells(cells: list[str], names: list[str]) -> list[str] | None:
    """Completes a short row if it is clear which cells are missing, or else returns None."""
    # One line of Flickr30k's own file lacks the delimiter between the caption's number and the caption.
    if [normalize_column_name(name) for name in names[-2:]] == ["comment_number", "comment"]:
        number_and_caption = re.match(r"\s*(\d+)\s+(.+)", cells[-1])
        if number_and_caption:
            return [*cells[:-1], *number_and_caption.groups()] if len(cells) == len(names) - 1 else None

    missing_names = names[len(cells) :]
    first_cell = cells[0].strip(' "')
    looks_like_row = len(cells) > 1 or first_cell.isdigit() or is_file_name(first_cell)
    if looks_like_row and all(is_caption_name(name) for name in missing_names):
        return cells + [""] * len(missing_names)
    return None


def _unquote(cell: str) -> str:
    """Strips a cell, and removes quotes that follow a space, which the csv module does not see as quotes."""
    if cell.startswith(" "):
        quoted = _match_quoted(cell)
        if quoted:
            cell = quoted[1].replace('""', '"')
    return cell.strip()


def _require_file_names_throughout(table: Table) -> None:
    """Raises `DataError` if a column that starts with a file name later holds something else.

    This catches a line of totals, and the rest of a caption whose line break was not in quotes.
    """
    column = next((name for name in table.columns if is_image_name(name)), None)
    cells: Sequence[str] = table.columns[column] if column else ()
    if not cells or not has_image_suffix(cells[0]) or not is_file_name(cells[0]) or "://" in cells[0]:
        return

    for row, cell in enumerate(cells):
        if cell and "." not in cell[-9:-1]:
            raise DataError(
                f"{table.place(row)}: expected an image's file name, as in the first row, found {cell!r:.200}."
            )
