"""Reads text with a caption on each line, with or without an id before it."""

import csv
import re
from collections.abc import Sequence

from capcritic.common.errors import DataError
from capcritic.common.readers.lines import Lines, is_blank
from capcritic.common.readers.names import classify_name
from capcritic.common.readers.numbered_lines import numbers_are_ids
from capcritic.common.readers.options import ReadOptions
from capcritic.common.readers.rows import is_file_name
from capcritic.common.readers.table import Columns, Table

_LINES_SAMPLED = 100
_ID_AND_CAPTION = re.compile(r"(?P<id>[!-~]{1,300}?)[.:)]?(?:\s+(?:[-:]\s+)?(?P<caption>.*))?", re.DOTALL)


def read_plain_text(lines: Lines, delimiter: str | None, reading: ReadOptions) -> Table:
    """Returns a table with a record for each line.

    `delimiter` is given for a CSV or TSV file of one column, in which the quotes around a line are not part of the
    caption.
    """
    numbered_lines = lines.non_blank()
    if not numbered_lines:
        return Table(lines.source, {}, lines.place)

    sample = [line for _, line in numbered_lines[:_LINES_SAMPLED]]
    if reading.line_ids is not False and _lines_start_with_ids(sample, lines.source, reading):
        return _read_lines_with_ids(lines, numbered_lines)

    first_index, first_line = numbered_lines[0]
    header = first_line.strip('",;')
    has_header = classify_name(header).exact or (bool(delimiter) and header == "0")  # pandas calls a lone column 0.
    return _read_lines_without_ids(lines, first_index + 1 if has_header else 0, delimiter)


def _split_id(line: str) -> tuple[str, str] | None:
    """Returns a line's id and caption, or None unless its first word is a file name or has a digit."""
    match = _ID_AND_CAPTION.fullmatch(line)
    if match is None:
        return None
    image_id = match["id"]
    if is_file_name(image_id) or any(map(str.isdigit, image_id)):
        return image_id, match["caption"] or ""
    return None


def _lines_start_with_ids(sample: Sequence[str], source: str, reading: ReadOptions) -> bool:
    """Returns whether the lines start with ids. Raises `DataError` if their numbers could be read either way."""
    lines_with_ids = []
    pairs = []
    for line in sample:
        pair = _split_id(line)
        if pair:
            lines_with_ids.append(line)
            pairs.append(pair)
    if len(pairs) < 0.75 * len(sample) or not any(caption for _, caption in pairs):
        return False

    # One or two captions may well start with a number, as in "2 dogs play".
    has_clear_id = any(not image_id.isdigit() and len(image_id) > 4 for image_id, _ in pairs)
    if len(pairs) <= 2 and not has_clear_id:
        return False

    are_ids = reading.line_ids or numbers_are_ids(lines_with_ids)
    if are_ids is None:
        number, text = pairs[0]
        raise _ambiguous_numbers_error(source, number, text)
    return are_ids


def _read_lines_with_ids(lines: Lines, numbered_lines: Sequence[tuple[int, str]]) -> Table:
    line_indices: list[int] = []
    ids: list[str] = []
    captions: list[str] = []
    for index, line in numbered_lines:
        pair = _split_id(line)
        if pair:
            image_id, caption = pair
            line_indices.append(index)
            ids.append(image_id)
            captions.append(caption)
        elif ids:  # Lines without an id are allowed only as titles, before the first caption.
            text = lines.texts[index][:200]
            raise DataError(f"{lines.place(index)}: expected an id and a caption, as on other lines, found {text!r}.")

    id_column = "image" if is_file_name(ids[0]) else "image_id"
    columns: Columns = {id_column: ids, "caption": captions}
    return Table(
        lines.source, columns, lambda row: lines.place(line_indices[row]), has_column_names=False, from_text=True
    )


def _read_lines_without_ids(lines: Lines, start: int, delimiter: str | None) -> Table:
    """Reads the lines from `start` on. A blank line is an empty caption, unless only blank lines follow it."""
    line_indices: Sequence[int]
    if delimiter:
        line_indices, texts = _parse_single_column(lines, start, delimiter)
    else:
        line_indices = range(start, len(lines.texts))
        texts = lines.texts[start:]

    captions = ["" if is_blank(text) else text for text in texts]
    while captions and not captions[-1]:
        captions.pop()

    def place(row: int) -> str:
        return lines.place(line_indices[row] if row < len(line_indices) else len(lines.texts))

    spare_lines = len(texts) - len(captions)
    return Table(
        lines.source,
        {"caption": captions},
        place,
        has_column_names=False,
        from_text=True,
        trailing_blank_lines=spare_lines,
    )


def _parse_single_column(lines: Lines, start: int, delimiter: str) -> tuple[list[int], list[str]]:
    """Parses a file of one column, and returns the index of the line on which each row starts, and each row's cell.

    The list of indices has one more entry, for the end of the last row.
    """
    reader = csv.reader((f"{line}\n" for line in lines.texts[start:]), delimiter=delimiter, strict=True)
    line_indices = [start]
    cells = []
    try:
        for row in reader:
            if any(map(str.strip, row[1:])):
                raise csv.Error
            line_indices.append(start + reader.line_num)
            cells.append(row[0] if row else "")
    except csv.Error:
        raise DataError(
            f"{lines.place(line_indices[-1])}: several cells or a stray quote, and no header that names a column "
            "'image' or 'image_id' and a column 'caption'. If each whole line is a caption, name the file .txt."
        ) from None
    return line_indices, cells


def _ambiguous_numbers_error(source: str, number: str, text: str) -> DataError:
    whole_line = f"{number} {text}"
    return DataError(
        f"The lines of {source} start with numbers, and can be read in two ways:\n"
        f"  the image {number} with the caption {text!r:.80}, with --line-ids (line_ids=True in Python)\n"
        f"  the caption {whole_line!r:.80}, with --no-line-ids (line_ids=False in Python)"
    )
