"""Tables with commas, semicolons, tabs or bars between the cells, as programs, spreadsheets and people write them."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice

from capcritic.common.errors import DataError
from capcritic.common.matching import IMAGE_SUFFIX
from capcritic.common.readers.headers import Layout, is_an_id, is_surely_an_id, names_in
from capcritic.common.readers.lines import MAX_LINE_CHARACTERS, Lines, is_blank
from capcritic.common.readers.names import names_captions, names_images, plain
from capcritic.common.readers.options import Reading
from capcritic.common.readers.rows import is_a_file_name, mentions_an_image
from capcritic.common.readers.table import Table

_starts_with_a_photo = re.compile(rf'\s*"?[^\t|;,"]+{IMAGE_SUFFIX}[.#\d]*"? *(?P<separator>[\t|;,])').match
_in_quotes = re.compile(r'\s*"((?:[^"]|"")*+)"\s*').fullmatch
_leaves_a_quote_open = re.compile(r'"(?:[^"]|"")*+').fullmatch
_UNCLOSED = "a quotation mark opens a cell and is not closed. Put the cell in quotes, and double its own."


def read_delimited(lines: Lines, layout: Layout, reading: Reading) -> Table:
    separator, names, first_row, named = layout
    header = [*map(plain, names)]
    first_name = names[0].lower()
    width = len(names)
    numbered = islice(enumerate(lines.texts), first_row, None)
    rows: list[list[str]] = []
    starts: list[int] = []
    for at, line in numbered:
        if is_blank(line) or line.startswith("# "):
            continue
        try:
            has_quotes = '"' in line
            if has_quotes and reading.version >= 2:
                cells = _cells_of_a_quoted_row(lines.texts, at, numbered, layout)
            else:
                cells = _cells(line, numbered, separator) if has_quotes else line.split(separator)
            may_be_a_header = cells[0].strip('\ufeff" ').lower() == first_name
            if may_be_a_header and [*map(plain, names_in(line, separator))] == header:
                continue  # Files were joined, each with its header.
            cells = cells if len(cells) == width else _fitted(cells, layout)
            rows.append([*map(_unquoted if has_quotes else str.strip, cells)])
        except DataError as error:
            raise DataError(f"{lines.place(at)}: {error}") from None
        starts.append(at)

    def place(row: int) -> str:
        return lines.place(starts[row])

    given = zip(names, map(list, zip(*rows, strict=True)), strict=False)
    table = Table(lines.source, Table.of_columns(given, lines.source, place).columns, place, named, from_text=True)
    _require_file_names_throughout(table)
    return table


def _cells_of_a_quoted_row(
    texts: Sequence[str], at: int, following: Iterator[tuple[int, str]], layout: Layout
) -> list[str]:
    if layout.separator == "\t" and _has_a_stray_quote(texts, at, len(layout.names)):
        return texts[at].split("\t")
    cells = _cells(texts[at], following, layout.separator)
    _require_no_swallowed_rows(cells, layout.separator)
    return cells


def _cells(line: str, following: Iterator[tuple[int, str]], separator: str) -> list[str]:
    """A cell in quotes may go on over the following lines, but never swallows another image's row."""
    taken = 0

    def pieces() -> Iterator[str]:
        nonlocal taken
        yield line + "\n"
        for _, more in following:
            start, taken = _starts_with_a_photo(more), taken + len(more) + 1
            if taken > MAX_LINE_CHARACTERS or (start and start["separator"] == separator):
                break
            yield more + "\n"
        raise DataError(_UNCLOSED)

    try:
        cells = next(csv.reader(pieces(), delimiter=separator, strict=True))
    except csv.Error as error:
        if taken:
            raise DataError(_UNCLOSED) from error
        return line.split(separator)  # The quotes are the caption's own, as in: "Stop" is on the sign.
    # A spreadsheet that did not know the separator saves the whole line as one cell.
    return cells[0].split(separator) if len(cells) == 1 else cells


def _has_a_stray_quote(texts: Sequence[str], at: int, width: int) -> bool:
    """Whether a line of a TSV leaves a quote open, though it and the next line are whole rows.

    Most programs write TSV without quoting, so there a caption may open with a quotation mark of its own.
    """
    line = texts[at]
    if line.count("\t") < width - 1 or not any(map(_leaves_a_quote_open, line.split("\t"))):
        return False
    following = next((texts[row] for row in range(at + 1, len(texts)) if not is_blank(texts[row])), None)
    if _in_quotes(line[line.index('"') : line.rindex('"') + 1]):
        return False  # It closes further on, so the cell holds a tab.
    return following is None or (following.count("\t") >= width - 1 and _id_cells(line) == _id_cells(following))


def _id_cells(line: str) -> list[int]:
    return [column for column, cell in enumerate(line.split("\t")) if is_surely_an_id(cell)][:1]


def _require_no_swallowed_rows(cells: Sequence[str], separator: str) -> None:
    """Two stray quotation marks enclose the rows between them, each of which starts with an id."""
    for cell in (cell for cell in cells[1:] if "\n" in cell):
        later_lines = [line for line in cell.split("\n")[1:] if not is_blank(line)]
        if later_lines and all(_starts_a_row(line, separator, cells[0]) for line in later_lines):
            raise DataError(_UNCLOSED)


def _starts_a_row(line: str, separator: str, first_cell: str) -> bool:
    start, has_a_separator, rest = line.partition(separator)
    return bool(has_a_separator) and start.isdigit() == first_cell.isdigit() and is_an_id(start, rest, separator)


def _fitted(cells: list[str], layout: Layout) -> list[str]:
    """One cell per column."""
    separator, names, width = layout.separator, layout.names, len(layout.names)
    while len(cells) > width and not cells[-1].strip():
        cells.pop()
    if len(cells) == width:
        return cells
    if len(cells) > width:
        # A separator that was typed as part of the caption has a space after it, or stands inside a number.
        rest = separator.join(cells[width - 1 :])
        in_prose = not re.search(rf"{re.escape(separator)}(?! |(?<=\d,)\d{{3}}\b)", rest)
        # With two columns of text, there is no telling which of them the separator was typed in.
        only_text = [name for name in names if names_captions(name) and plain(name) != "comment_number"] == names[-1:]
        if only_text and separator != "\t" and (in_prose or _in_quotes(rest)):
            return [*cells[: width - 1], rest]
    elif [*map(plain, names[-2:])] == ["comment_number", "comment"] and (
        pair := re.match(r"\s*(\d+)\s+(.+)", cells[-1])
    ):
        if len(cells) == width - 1:  # One line of Flickr30k's own file lacks its second bar.
            return [*cells[:-1], *pair.groups()]
    elif all(map(names_captions, names[len(cells) :])) and (len(cells) > 1 or _is_a_name(cells[0].strip(' "'))):
        return cells + [""] * (width - len(cells))
    raise DataError(
        f"{len(cells)} cell(s), but the table has {width} columns ({', '.join(names):.300}). "
        f"Name every column in a header, and put a caption that holds {separator!r} or a line break in quotes."
    )


def _is_a_name(cell: str) -> bool:
    return cell.isdigit() or is_a_file_name(cell)


def _unquoted(cell: str) -> str:
    quoted = _in_quotes(cell) if cell.startswith(" ") else None  # The csv module sees no quotes after a space.
    return (quoted[1].replace('""', '"') if quoted else cell).strip()


def _require_file_names_throughout(table: Table) -> None:
    """Catches a line of totals, and the rest of a caption whose line break was not in quotes."""
    name = next(filter(names_images, table.columns), None)
    cells: Sequence[str] = table.columns[name] if name else ()
    if cells and mentions_an_image(cells[0]) and is_a_file_name(cells[0]) and "://" not in cells[0]:
        for row, cell in enumerate(cells):
            if cell and "." not in cell[-9:-1]:
                raise DataError(
                    f"{table.place(row)}: expected an image's file name, as in the first row, found {cell!r:.200}."
                )
