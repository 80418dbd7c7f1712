"""Finds a text table's header row, its delimiter and the names of its columns."""

import csv
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from capcritic.common.console import say
from capcritic.common.errors import DataError
from capcritic.common.readers.lines import MAX_LINE_CHARACTERS, Lines, is_blank
from capcritic.common.readers.names import (
    classify_name,
    is_caption_name,
    is_id_name,
    is_image_name,
    normalize_column_name,
)
from capcritic.common.readers.options import ReadOptions
from capcritic.common.readers.prose import fraction_passing, is_sentence
from capcritic.common.readers.rows import has_image_suffix, is_file_name

_DELIMITERS = "\t|;,"
_LINES_SEARCHED = 100
_MAX_TITLE_LINES = 10
_ROWS_SAMPLED = 30
_LINES_SAMPLED = 20 * _ROWS_SAMPLED  # A row with quoted line breaks takes several lines.
_MAX_COLUMNS = 2_000
_is_number = re.compile(r"-?\d[\d.]*").fullmatch
_has_digit = re.compile(r"\d").search

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))


class TableLayout(NamedTuple):
    """How to split the lines of a text file into columns."""

    delimiter: str
    names: list[str]
    first_data_line: int
    """The number of title and header lines before the data."""
    has_header: bool = True
    """Whether the names come from a header row. Otherwise the reader made the names up."""


def find_known_header(lines: Lines, reading: ReadOptions) -> TableLayout | None:
    """Returns the layout for the first line whose names show that it is a header row. Lines above it are titles."""
    user_columns = {normalize_column_name(name) for name in reading.named_columns}
    for index, line in lines.non_blank(_LINES_SEARCHED):
        layouts = [
            TableLayout(delimiter, split_header(lines.texts[index], delimiter), first_data_line=index + 1)
            for delimiter in _DELIMITERS
        ]
        for layout in sorted(layouts, key=lambda layout: -len(layout.names)):
            if _are_known_names(layout.names, user_columns):
                return layout
        if has_image_suffix(line) and index > _MAX_TITLE_LINES:
            break
    return None


def guess_layout(lines: Lines) -> TableLayout | None:
    """Returns the layout of a table whose header has unknown names, or that has no header, or None for other text.

    A table without a header must have two columns: an id or a file name, and a caption.
    """
    title_indices: list[int] = []
    for index, _ in lines.non_blank(_LINES_SEARCHED)[:_MAX_TITLE_LINES]:
        for delimiter in _DELIMITERS:
            rows = _sample_rows(lines, index, delimiter)
            if not rows or len(rows[0]) < 2:
                continue

            names = split_header(lines.texts[index], delimiter)
            if _is_header_row(names, rows[1:]):
                return TableLayout(delimiter, names, first_data_line=index + 1)

            made_up_names = _name_headerless_columns(rows, delimiter)
            if made_up_names:
                _report_skipped_titles(lines, title_indices)
                return TableLayout(delimiter, made_up_names, first_data_line=index, has_header=False)
        title_indices.append(index)
    return None


def split_header(line: str, delimiter: str) -> list[str]:
    """Returns the column names in a header row, without quotes, comment marks or empty names at its end."""
    cells = line.split(delimiter)
    with suppress(csv.Error):
        csv_cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True), [])
        if len(csv_cells) > 1:
            cells = csv_cells

    names = [cell.strip(' \t\xa0\ufeff"#,;') for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def is_clearly_id(cell: str) -> bool:
    """Returns whether the cell is a file name, or one word with a digit in it."""
    text = cell.strip()
    return is_file_name(text) or (" " not in text and any(map(str.isdigit, text)))


def may_be_id(cell: str, following_text: str, delimiter: str) -> bool:
    """Returns whether a line's first cell may be an id, and is not just the start of a caption.

    In a caption, a comma is followed by a space, or by the rest of a number such as 1,000.
    """
    if delimiter == "," and cell.isdigit() and len(cell) < 4 and re.match(r"\d{3}\b", following_text):
        return False
    if is_clearly_id(cell):
        return True
    is_one_word = cell.isascii() and len(cell.split()) == 1
    return is_one_word and (delimiter == "\t" or not following_text.startswith(" "))


def _are_known_names(header: Sequence[str], user_columns: set[str]) -> bool:
    """Returns whether the names include a caption column's name, and a second name for captions or for ids."""
    names = [name for name in header if name]
    if not 2 <= len(names) <= _MAX_COLUMNS or any(is_file_name(name) for name in names):
        return False
    caption_names = {name for name in names if classify_name(name).exact or normalize_column_name(name) in user_columns}
    id_names = {name for name in names if is_image_name(name) or normalize_column_name(name) in ("id", "index")}
    return bool(caption_names) and len(caption_names | id_names) >= 2


def _report_skipped_titles(lines: Lines, title_indices: Sequence[int]) -> None:
    """Tells the user how many title lines are skipped.

    Raises `DataError` if such a line names an image, since it is then a broken row.
    """
    for index in title_indices:
        line = lines.texts[index]
        if has_image_suffix(line):
            raise DataError(f"{lines.place(index)}: expected a file name and a caption, found {line[:200]!r}.")
    if title_indices:
        say(f"{lines.source}: skipped {len(title_indices)} title or header line(s).")


def _sample_rows(lines: Lines, start: int, delimiter: str) -> list[list[str]]:
    """Returns the first rows from the line at `start` on, as far as they can be parsed."""
    texts = (f"{line}\n" for line in lines.texts[start : start + _LINES_SAMPLED] if not is_blank(line))
    rows = []
    with suppress(csv.Error):
        for row in islice(csv.reader(texts, delimiter=delimiter), _ROWS_SAMPLED):
            rows.append(row)
    return rows


def _is_header_row(names: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """Returns whether `names` is the header row of `rows`, and not a title or an ordinary row of data."""
    if not 2 <= len(names) <= _MAX_COLUMNS or not rows or any(is_file_name(name) for name in names):
        return False
    if _are_pandas_column_numbers(names):
        return len(rows[0]) == len(names)
    if _is_number(names[0]) or any(len(name.split()) > 4 or name.endswith(".") for name in names):
        return False

    fitting_rows = [row for row in rows if _fits_width(row, len(names))]
    if len(fitting_rows) < 0.8 * len(rows):
        return False

    has_caption_name = any(is_caption_name(name) for name in names)
    has_id_name = any(name and is_id_name(name) for name in names)
    if any(is_sentence(name) for name in names) and not (has_id_name and has_caption_name):
        return False
    if _has_digit(names[0]) and all(_has_digit(row[0]) for row in rows):
        return False  # The first cell is an id like the cells below it.

    if has_caption_name and any(is_image_name(name) for name in names):
        return True
    if all(is_caption_name(name) for name in names):
        return True
    return any(_may_all_be_ids(cells) for cells in zip(*fitting_rows, strict=False))


def _are_pandas_column_numbers(names: Sequence[str]) -> bool:
    """Returns whether the names are 0, 1, 2 and so on, after an empty name if the index was saved too."""
    numbered_names = names if names[0] else names[1:]
    return list(numbered_names) == [str(number) for number in range(len(numbered_names))]


def _fits_width(row: Sequence[str], width: int) -> bool:
    return len(row) >= width and not any(cell.strip() for cell in row[width:])


def _may_all_be_ids(cells: Sequence[str]) -> bool:
    return all(may_be_id(cell, following_text="", delimiter=",") for cell in cells)


def _name_headerless_columns(rows: Sequence[Sequence[str]], delimiter: str) -> list[str] | None:
    """Returns names for the columns of a table without a header, or None unless it has an id and a caption column."""

    def starts_with_id(row: Sequence[str]) -> bool:
        return len(row) > 1 and may_be_id(row[0], row[1], delimiter)

    def fits_first_and_most_rows(test: Callable[[Sequence[str]], bool]) -> bool:
        return test(rows[0]) and sum(test(row) for row in rows) > 0.6 * len(rows)

    # A title such as "sep=;" would pass for a row, were it not that the real rows start with files or numbers.
    first_cell = rows[0][0]
    later_first_cells = [row[0] for row in rows[1:] if row]
    if fraction_passing(later_first_cells, is_clearly_id) > 0.8 and not is_clearly_id(first_cell):
        return None

    if fits_first_and_most_rows(_ends_with_file_name):
        return ["caption", "image"]
    if fits_first_and_most_rows(starts_with_id):
        return ["image", "caption"] if is_file_name(first_cell.strip()) else ["image_id", "caption"]
    return None


def _ends_with_file_name(row: Sequence[str]) -> bool:
    """Returns whether the row's last non-empty cell is a file name, and its first cell is not."""
    filled_cells = [cell.strip() for cell in row if cell.strip()]
    if len(row) < 2 or not filled_cells:
        return False
    return is_file_name(filled_cells[-1]) and not is_file_name(row[0].strip())
