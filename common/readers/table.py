"""Tables with commas, semicolons, tabs or bars between the cells, as programs, spreadsheets and people write them."""

import ast
import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from capcritic.common.console import say
from capcritic.common.errors import DataError
from capcritic.common.readers.fields import Fields, find_fields
from capcritic.common.readers.lines import MAX_LINE_CHARACTERS, all_lines, is_blank
from capcritic.common.readers.rows import IMAGE_SUFFIX, Purpose, Row, id_from_text, mentions_an_image

_SEPARATORS = "\t|;,"
_LINES_SEARCHED_FOR_A_HEADER = 100
_starts_a_row = re.compile(rf'\s*"?(?:(?P<number>\d+)|[^\t|;,"]+{IMAGE_SUFFIX}[.#\d]*)"? *(?P<separator>[\t|;,])').match
_is_a_list = re.compile(r"""\[\s*['"].*['"]\s*\]""", re.DOTALL).fullmatch
_in_quotes = re.compile(r'\s*"((?:[^"]|"")*+)"\s*').fullmatch


class Layout(NamedTuple):
    separator: str
    fields: Fields
    first_row: int
    """How many lines come before the data."""


def find_header(text: str, path: Path, purpose: Purpose) -> Layout | None:
    """The first line that names both a column of images and one of captions. Those above it are titles."""
    for number, (_, line) in enumerate(islice(all_lines(text, path), _LINES_SEARCHED_FOR_A_HEADER), start=1):
        for separator in _SEPARATORS:
            fields = find_fields(_column_names(line.split(separator)), purpose)
            if fields.captions and fields.identifying is not None:
                return Layout(separator, fields, number)
    return None


def guess_layout(text: str, path: Path, purpose: Purpose) -> Layout:
    """Without a header, a table is a file name or a number, and then a caption."""
    titles: list[str] = []
    for number, (place, line) in enumerate(islice(all_lines(text, path), _LINES_SEARCHED_FOR_A_HEADER)):
        if start := _starts_a_row(line):
            separator = start["separator"]
            columns = max((len(title.strip(separator).split(separator)) for title in titles), default=0)
            holds_a_number = re.fullmatch(r'[\s"]*-?\d[\d.]*[\s"]*', line.partition(separator)[2])
            if columns > 2 or (columns == 2 and holds_a_number):
                break  # A header after all, whose names are not known, or whose second column holds no captions.
            if titles:
                say(f"{path}: skipped {len(titles)} title or header line(s).")
            names = ("image_id" if start["number"] else "image", "caption")
            return Layout(separator, find_fields(names, purpose), number)
        if mentions_an_image(line):
            raise DataError(f"{place}: expected a file name and then a caption, found {line[:200]!r}.")
        titles += [] if is_blank(line) else [line]
    raise DataError(
        f"{path} has no header that names a column 'image' or 'image_id' and a column 'caption'"
        + (f"; it starts with {titles[0][:200]!r}." if titles else ", and holds no captions.")
    )


def read_table(text: str, path: Path, layout: Layout) -> list[Row]:
    separator, fields, first_row = layout
    lines = islice(all_lines(text, path), first_row, None)
    rows: list[Row] = []
    for place, line in lines:
        if is_blank(line) or line.startswith("# "):
            continue
        cells = _cells(line, lines, separator, place)
        if _column_names(cells[:1]) == fields.names[:1] and _column_names(cells) == fields.names:
            continue  # Files were joined, each with its header.
        row = fields.row(_values(_fitted(cells, layout, place), fields), place)
        # Catches a line of totals, and the rest of a caption whose line break was not in quotes.
        if rows and mentions_an_image(str(rows[0].label)) and "." not in str(row.label)[-7:-1]:
            raise DataError(f"{place}: expected an image's file name, as in the first row, found {row.label!r:.200}.")
        rows.append(row)
    return rows


def _column_names(cells: list[str]) -> tuple[str, ...]:
    names = [re.sub(r"[\s-]+", "_", cell.strip(' \t\xa0\ufeff"#,;').lower()) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def _cells(line: str, following: Iterator[tuple[str, str]], separator: str, place: str) -> list[str]:
    """A cell in quotes may go on over the following lines, but never swallows another image's row."""
    if '"' not in line:
        return line.split(separator)
    unclosed = f"{place}: a quotation mark opens a cell and is not closed. Put the cell in quotes, and double its own."
    taken = 0

    def pieces() -> Iterator[str]:
        nonlocal taken
        yield line + "\n"
        for _, more in following:
            start, taken = _starts_a_row(more), taken + len(more) + 1
            if taken > MAX_LINE_CHARACTERS or (start and not start["number"] and start["separator"] == separator):
                break
            yield more + "\n"
        raise DataError(unclosed)

    try:
        cells = next(csv.reader(pieces(), delimiter=separator, strict=True))
    except csv.Error as error:
        if taken:
            raise DataError(unclosed) from error
        return line.split(separator)  # The quotes are the caption's own, as in: "Stop" is on the sign.
    # A spreadsheet that did not know the separator saves the whole line as one cell.
    return cells[0].split(separator) if len(cells) == 1 else cells


def _fitted(cells: list[str], layout: Layout, place: str) -> list[str]:
    """One cell per column."""
    separator, fields, _ = layout
    width = len(fields.names)
    while len(cells) > width and not cells[-1].strip():
        cells.pop()
    if len(cells) == width:
        return cells
    ends_with_captions = fields.captions[-1] == width - 1
    if len(cells) > width:
        # A separator that was typed as part of the caption has a space after it, or stands inside a number.
        rest = separator.join(cells[width - 1 :])
        in_prose = not re.search(rf"{re.escape(separator)}(?! |(?<=\d,)\d{{3}}\b)", rest)
        if ends_with_captions and separator != "\t" and (in_prose or _in_quotes(rest)):
            return [*cells[: width - 1], rest]
    elif fields.names[-2:] == ("comment_number", "comment") and (joined := re.match(r"\s*(\d+)\s+(.+)", cells[-1])):
        if len(cells) == width - 1:  # One line of Flickr30k's own file lacks its second bar.
            return [*cells[:-1], *joined.groups()]
    elif set(range(len(cells), width)) <= set(fields.captions) and (len(cells) > 1 or _starts_a_row(cells[0] + "\t")):
        return cells + [""] * (width - len(cells))
    raise DataError(
        f"{place}: {len(cells)} cell(s), but the table has {width} columns ({', '.join(fields.names)}). "
        f"Name every column in a header, and put a caption that holds {separator!r} or a line break in quotes."
    )


def _values(cells: list[str], fields: Fields) -> list[Any]:
    values: list[Any] = []
    for at, cell in enumerate(cells):
        quoted = _in_quotes(cell) if cell.startswith(" ") else None  # The csv module sees no quotes after a space.
        value: Any = (quoted[1].replace('""', '"') if quoted else cell).strip()
        if at in (fields.image, fields.image_id):
            value = re.sub(rf"({IMAGE_SUFFIX}[.\d]*)#\d+$", r"\1", value) if "#" in value else value
            value = id_from_text(value) if at == fields.image_id else value
        elif at in fields.captions and _is_a_list(value):  # As pandas saves a column of lists.
            with suppress(SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
                value = ast.literal_eval(value)
        values.append(None if value == "" and at == fields.image_id else value)
    return values
