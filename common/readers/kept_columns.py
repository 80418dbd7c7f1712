"""Gives each image its values of the columns that rewards ask for (`ReadOptions.kept_columns`).

This runs after the captions are read and merged, so keeping a column never changes which roles are guessed.
"""

import datetime
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import PurePath
from typing import Any
from uuid import UUID

from capcritic.common.errors import DataError, format_name_list
from capcritic.common.readers.cells import is_null
from capcritic.common.readers.merging import MergedImages
from capcritic.common.readers.names import normalize_column_name
from capcritic.common.readers.paths import add_path_columns
from capcritic.common.readers.rows import EmbeddedPhoto, Row
from capcritic.common.readers.source import CaptionSource
from capcritic.common.readers.table import KEY_COLUMN, Table

_MAX_VALUE_DEPTH = 50
_MAX_COLUMNS_LISTED = 50

_Cells = Iterable[tuple[int, Any]]
"""A column's cells, each with the number of its record. A record that has a list of annotations may have several."""


def attach_kept_columns(
    parts: Sequence[tuple[CaptionSource, MergedImages]], names: Sequence[str], are_required: bool = True
) -> None:
    """Fills `Row.columns` for the merged images of each part of one data set.

    If a part lacks a column, as a test split may, its images get None for that column. If every part lacks the column,
    this raises `DataError`, or with `are_required=False` leaves the column out.
    """
    for name in names:
        cells_by_part = [_find_cells(source, name) for source, _ in parts]
        if all(cells is None for cells in cells_by_part):
            if not are_required:
                continue
            raise _missing_column_error(name, [source for source, _ in parts])

        for (source, images), cells in zip(parts, cells_by_part, strict=True):
            values = _value_per_image(name, cells or (), source.table, images)
            for row, value in zip(images.rows, values, strict=True):
                row.columns = {**row.columns, name: value}


def _find_cells(source: CaptionSource, name: str) -> _Cells | None:
    """Returns the cells that a column's name or a path leads to, or None if the source has no such column."""
    hidden = Table(source.name, source.table.hidden_columns, source.table.place)
    for table in (hidden, source.table):
        cells = _follow_dotted_name(table, name)
        if cells is not None:
            return enumerate(cells)

        table_with_path = add_path_columns(table, [name])
        if name in table_with_path.columns:
            return enumerate(table_with_path.columns[name])
    return _find_in_annotations(source, name)


def _follow_dotted_name(table: Table, name: str) -> Sequence[Any] | None:
    """Returns the column of that name, or the values at a name such as `meta.topic`, whatever the letter case."""
    column = table.find(name)
    if column is not None:
        return table.columns[column]

    first_key, *inner_keys = name.split(".")
    column = table.find(first_key)
    if column is None or "[" in name:
        return None
    cells = table.columns[column]
    for key in inner_keys:
        cells = [_get_field(cell, key) for cell in cells]
    if all(cell is None for cell in cells):
        return None
    return cells


def _get_field(record: object, key: str) -> Any:
    if not isinstance(record, Mapping):
        return None
    if key in record:
        return record[key]
    for record_key, value in record.items():
        if normalize_column_name(str(record_key)) == normalize_column_name(key):
            return value
    return None


def _annotations(source: CaptionSource) -> Iterator[tuple[int, Mapping[Any, Any]]]:
    """Yields the captions that are records themselves, as Karpathy's `sentences` are, each with its record's number."""
    for column in source.columns:
        for record, cell in enumerate(source.table.columns[column]):
            items = cell if isinstance(cell, list) else [cell]
            for item in items:
                if isinstance(item, Mapping):
                    yield record, item


def _find_in_annotations(source: CaptionSource, name: str) -> _Cells | None:
    cells = [(record, _get_field(annotation, name)) for record, annotation in _annotations(source)]
    if all(cell is None for _, cell in cells):
        return None
    return cells


def _value_per_image(name: str, cells: _Cells, table: Table, images: MergedImages) -> list[Any]:
    """Returns each image's value. Blank cells are ignored, and an image's other cells must agree."""
    values: list[Any] = [None] * len(images.rows)
    first_records: dict[int, int] = {}
    for record, cell in cells:
        if isinstance(cell, str) and not cell.strip():
            continue
        try:
            value = _to_json_value(cell)
        except DataError as error:
            raise DataError(f"{table.place(record)}: a reward asks for the column {name!r}, but {error}") from None
        if value is None:
            continue

        image = images.image_indices[record]
        if image not in first_records:
            first_records[image] = record
            values[image] = value
        elif value != values[image]:
            first = f"{values[image]!r:.80} at {table.place(first_records[image])}"
            second = f"{value!r:.80} at {table.place(record)}"
            raise _conflict_error(name, images.rows[image], first, second)
    return values


def _to_json_value(value: Any, depth: int = 0) -> Any:
    """Returns the value as None, a bool, a number, text, a list or a dict. Raises `DataError` for anything else."""
    if depth > _MAX_VALUE_DEPTH:
        raise DataError(f"it is nested deeper than the limit of {_MAX_VALUE_DEPTH} levels.")
    # pandas' own nulls are recognised by name, so that pandas need not be imported.
    if is_null(value) or type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, bytes | bytearray | memoryview | EmbeddedPhoto):
        raise DataError("it holds bytes. Store text, numbers, lists or records there, such as a file's path.")
    if hasattr(value, "tolist"):
        return _to_json_value(_numpy_to_python(value), depth + 1)
    if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, Mapping):
        return {str(key): _to_json_value(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item, depth + 1) for item in value]
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, Decimal):
        return _to_json_value(float(value), depth + 1)
    if isinstance(value, PurePath | UUID):
        return str(value)
    raise DataError(f"it holds {value!r:.80}, which JSON cannot hold. Store text, finite numbers, lists or records.")


def _numpy_to_python(value: Any) -> Any:
    # `tolist` would turn a date in nanoseconds into a plain number.
    if str(getattr(value, "dtype", "")) == "datetime64[ns]":
        value = value.astype("datetime64[us]")
    return value.tolist()


def _conflict_error(name: str, row: Row, first: str, second: str) -> DataError:
    return DataError(
        f"A reward asks for the column {name!r}, but the image {row.label!r:.80} has two values there: {first}, and "
        f"{second}. Give each image one value. Its other records may leave the column blank."
    )


def _missing_column_error(name: str, sources: Sequence[CaptionSource]) -> DataError:
    columns: dict[str, None] = {}
    for source in sources:
        columns |= dict.fromkeys([*source.table.columns, *source.table.hidden_columns])
        for _, annotation in _annotations(source):
            columns |= dict.fromkeys(map(str, annotation))
    columns.pop(KEY_COLUMN, None)

    source_names = " or ".join(dict.fromkeys(source.name for source in sources))
    return DataError(
        f"A reward asks for the column {name!r:.80}, which is not in {source_names}. "
        f"The columns there are {format_name_list(list(columns), _MAX_COLUMNS_LISTED)}."
    )
