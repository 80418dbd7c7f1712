"""Where a table of text starts, what stands between its cells, and what its columns are called."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from capcritic.common.console import say
from capcritic.common.errors import DataError
from capcritic.common.readers.lines import MAX_LINE_CHARACTERS, Lines, is_blank
from capcritic.common.readers.names import names_captions, names_ids, names_images, plain, text_name
from capcritic.common.readers.options import Reading
from capcritic.common.readers.prose import is_a_sentence, share
from capcritic.common.readers.rows import is_a_file_name, mentions_an_image

_SEPARATORS = "\t|;,"
_LINES_SEARCHED, _MOST_TITLES, _ROWS_SAMPLED = 100, 10, 30
_MOST_COLUMNS = 2_000
_is_a_number = re.compile(r"-?\d[\d.]*").fullmatch

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))


class Layout(NamedTuple):
    separator: str
    names: list[str]
    first_row: int
    """How many lines come before the data."""
    named: bool = True


def known_header(lines: Lines, reading: Reading) -> Layout | None:
    """The first line whose names leave no doubt that it is a header. Those above it are titles."""
    asked = {*map(plain, reading.named_columns)}
    for at, line in lines.filled(_LINES_SEARCHED):
        layouts = [Layout(separator, names_in(lines.texts[at], separator), at + 1) for separator in _SEPARATORS]
        for layout in sorted(layouts, key=lambda layout: -len(layout.names)):
            names = [name for name in layout.names if name]
            if 2 <= len(names) <= _MOST_COLUMNS and not any(map(is_a_file_name, names)):
                captions = [name for name in names if text_name(name).exact or plain(name) in asked]
                ids = [name for name in names if names_images(name) or plain(name) in ("id", "index")]
                if captions and len({*captions, *ids}) >= 2:
                    return layout
        if mentions_an_image(line) and at > _MOST_TITLES:
            break
    return None


def guessed_layout(lines: Lines) -> Layout | None:
    """A header of other names, or none. Without one, a table is an id or a file name, and a caption."""
    titles: list[int] = []
    for at, _ in lines.filled(_LINES_SEARCHED)[:_MOST_TITLES]:
        for separator in _SEPARATORS:
            rows = _sampled_rows(lines, at, separator)
            if not rows or len(rows[0]) < 2:
                continue
            if _heads(names := names_in(lines.texts[at], separator), rows[1:]):
                return Layout(separator, names, at + 1)
            if made_up := _names_for(rows, separator):
                if misfit := [title for title in titles if mentions_an_image(lines.texts[title])]:
                    found = lines.texts[misfit[0]][:200]
                    raise DataError(f"{lines.place(misfit[0])}: expected a file name and a caption, found {found!r}.")
                if titles:
                    say(f"{lines.source}: skipped {len(titles)} title or header line(s).")
                return Layout(separator, made_up, at, named=False)
        titles.append(at)
    return None


def names_in(line: str, separator: str) -> list[str]:
    cells = line.split(separator)
    with suppress(csv.Error):
        quoted = next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True), [])
        cells = quoted if len(quoted) > 1 else cells
    names = [cell.strip(' \t\xa0\ufeff"#,;') for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _sampled_rows(lines: Lines, start: int, separator: str) -> list[list[str]]:
    def parsed() -> Iterator[list[str]]:
        texts = (f"{line}\n" for line in lines.texts[start : start + 20 * _ROWS_SAMPLED] if not is_blank(line))
        with suppress(csv.Error):
            yield from csv.reader(texts, delimiter=separator)

    return list(islice(parsed(), _ROWS_SAMPLED))


def _heads(names: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """Whether these are the names of the rows' columns, and neither a title nor a row like them."""
    if not 2 <= len(names) <= _MOST_COLUMNS or not rows or any(map(is_a_file_name, names)):
        return False
    if [*filter(None, names)] == [*map(str, range(len(names) - (not names[0])))]:
        return len(rows[0]) == len(names)  # pandas numbers the columns that have no names.
    if _is_a_number(names[0]) or any(len(name.split()) > 4 or name.endswith(".") for name in names):
        return False
    fitting = [row for row in rows if len(row) >= len(names) and not any(map(str.strip, row[len(names) :]))]
    is_known = any(names_ids(name) and name for name in names) and any(map(names_captions, names))
    if len(fitting) < 0.8 * len(rows) or (any(map(is_a_sentence, names)) and not is_known):
        return False
    has_digits = [share((row[0] for row in rows), re.compile(r"\d").search) == 1, bool(re.search(r"\d", names[0]))]
    holds_ids = any(share(cells, lambda cell: is_an_id(cell, "", ",")) == 1 for cells in zip(*fitting, strict=False))
    names_both = any(map(names_images, names)) and any(map(names_captions, names))
    return not all(has_digits) and (holds_ids or names_both or all(map(names_captions, names)))


def _names_for(rows: Sequence[Sequence[str]], separator: str) -> list[str] | None:
    def starts_with_an_id(row: Sequence[str]) -> bool:
        return len(row) > 1 and is_an_id(row[0], row[1], separator)

    def ends_with_a_file(row: Sequence[str]) -> bool:
        filled = [*filter(None, map(str.strip, row))]
        return len(row) > 1 and bool(filled) and is_a_file_name(filled[-1]) and not is_a_file_name(row[0].strip())

    for test, names in ((ends_with_a_file, ["caption", "image"]), (starts_with_an_id, ["image_id", "caption"])):
        # A title such as "sep=;" passes for a row, unless the rows start with files or numbers and it does not.
        is_odd = share((row[0] for row in rows[1:] if row), is_surely_an_id) > 0.8 and not is_surely_an_id(rows[0][0])
        if test(rows[0]) and sum(map(test, rows)) > 0.6 * len(rows) and not is_odd:
            return ["image", "caption"] if is_a_file_name(rows[0][0].strip()) else names
    return None


def is_surely_an_id(cell: str) -> bool:
    return is_a_file_name(cell.strip()) or (" " not in cell.strip() and any(map(str.isdigit, cell)))


def is_an_id(cell: str, following: str, separator: str) -> bool:
    """A first word before a comma is none: prose has a space after the comma, or the rest of a number."""
    if separator == "," and cell.isdigit() and len(cell) < 4 and re.match(r"\d{3}\b", following):
        return False
    is_a_word = cell.isascii() and len(cell.split()) == 1
    return is_surely_an_id(cell) or (is_a_word and (separator == "\t" or not following.startswith(" ")))
