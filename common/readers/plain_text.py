"""Text with a caption on each line, with or without an id before it."""

import csv
import re

from capcritic.common.errors import DataError
from capcritic.common.readers.lines import Lines, is_blank
from capcritic.common.readers.names import text_name
from capcritic.common.readers.numbered_lines import numbers_are_ids
from capcritic.common.readers.options import Reading
from capcritic.common.readers.rows import is_a_file_name
from capcritic.common.readers.table import Table

_id_and_caption = re.compile(r"(?P<id>[!-~]{1,300}?)[.:)]?(?:\s+(?:[-:]\s+)?(?P<caption>.*))?", re.DOTALL).fullmatch


def read_plain_text(lines: Lines, separator: str | None, reading: Reading) -> Table:
    """`separator` is for a table of one column, in which quotes are not the caption's."""
    filled = lines.filled()
    if not filled:
        return Table(lines.source, {}, lines.place)
    if reading.line_ids is not False and (table := _with_ids(lines, filled, reading)):
        return table
    first, header = filled[0][0], filled[0][1].strip('",;')
    has_header = text_name(header).exact or (separator and header == "0")  # pandas calls a lone column 0.
    start = first + 1 if has_header else 0
    starts, captions = (
        _cells(lines, start, separator) if separator else (range(start, len(lines.texts)), lines.texts[start:])
    )
    captions = ["" if is_blank(line) else line for line in captions]
    count = max((at + 1 for at, line in enumerate(captions) if line), default=0)

    def place(row: int) -> str:
        return lines.place(starts[row] if row < len(starts) else len(lines.texts))

    return Table(lines.source, {"caption": captions[:count]}, place, False, True, spare_lines=len(captions) - count)


def _with_ids(lines: Lines, filled: list[tuple[int, str]], reading: Reading) -> Table | None:
    def parts(line: str) -> tuple[str, str] | None:
        found = _id_and_caption(line)
        is_an_id = found and (is_a_file_name(found["id"]) or any(map(str.isdigit, found["id"])))
        return (found["id"], found["caption"] or "") if found and is_an_id else None

    sample = [pair for _, line in filled[:100] if (pair := parts(line))]
    # A few captions may well start with a number, as in "2 dogs play".
    is_enough = len(sample) > 2 or any(not key.isdigit() and len(key) > 4 for key, _ in sample)
    if len(sample) < 0.75 * len(filled[:100]) or not is_enough or not any(caption for _, caption in sample):
        return None
    are_ids = reading.line_ids or numbers_are_ids([line for _, line in filled[:100] if parts(line)])
    if are_ids is None:
        raise _two_readings(lines.source, *sample[0])
    if not are_ids:
        return None
    rows = [(at, parts(line)) for at, line in filled]
    rows = rows[next(number for number, (_, pair) in enumerate(rows) if pair) :]  # Titles may come first.
    if misfit := [at for at, pair in rows if pair is None]:
        found = lines.texts[misfit[0]][:200]
        raise DataError(f"{lines.place(misfit[0])}: expected an id and a caption, as on other lines, found {found!r}.")
    ids, captions = map(list, zip(*(pair for _, pair in rows if pair), strict=True))
    id_name = "image" if is_a_file_name(ids[0]) else "image_id"
    return Table(
        lines.source,
        {id_name: ids, "caption": captions},
        lambda row: lines.place(rows[row][0]),
        named=False,
        from_text=True,
    )


def _two_readings(source: str, number: str, rest: str) -> DataError:
    return DataError(
        f"The lines of {source} start with numbers, and can be read in two ways:\n"
        f"  the image {number} with the caption {rest!r:.80}, with --line-ids (line_ids=True in Python)\n"
        f"  the caption {f'{number} {rest}'!r:.80}, with --no-line-ids (line_ids=False in Python)"
    )


def _cells(lines: Lines, start: int, separator: str) -> tuple[list[int], list[str]]:
    reader = csv.reader((f"{line}\n" for line in lines.texts[start:]), delimiter=separator, strict=True)
    starts, cells = [start], []
    try:
        for row in reader:
            if any(map(str.strip, row[1:])):
                raise csv.Error
            starts.append(start + reader.line_num)
            cells.append(row[0] if row else "")
    except csv.Error:
        raise DataError(
            f"{lines.place(starts[-1])}: several cells or a stray quote, and no header that names a column 'image' or "
            "'image_id' and a column 'caption'. If each whole line is a caption, name the file .txt."
        ) from None
    return starts, cells
