"""Turns Python objects into tables.

Data frames and data sets are recognised by their attributes, so that none of their libraries has to be imported.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from capcritic.common.errors import DataError
from capcritic.common.readers.arrow import replace_photo_bytes, table_from_batches
from capcritic.common.readers.documents import table_from_list, table_from_mapping, table_from_pairs
from capcritic.common.readers.names import is_id_name
from capcritic.common.readers.options import ReadOptions
from capcritic.common.readers.rows import Purpose, normalize_split_name
from capcritic.common.readers.table import KEY_COLUMN, Table

_ROWS_PER_BATCH = 1000


def table_from_object(data: Any, name: str, purpose: Purpose, reading: ReadOptions) -> Table:
    """Returns the table for a dict, a list, or an object of pandas, polars, pyarrow, `datasets` or pycocotools."""
    if hasattr(data, "iloc"):  # pandas
        return _table_from_frame(data, name) if hasattr(data, "columns") else _table_from_series(data, name)
    if _is_hugging_face_dataset(data):
        arrow_tables = data.with_format("arrow").iter(_ROWS_PER_BATCH)
        batches = chain.from_iterable(arrow_table.to_batches() for arrow_table in arrow_tables)
        return table_from_batches(batches, name, reading)
    if hasattr(data, "to_batches"):  # pyarrow
        return table_from_batches(data.to_batches(_ROWS_PER_BATCH), name, reading)
    if hasattr(data, "to_dicts"):  # polars
        return table_from_list(data.to_dicts(), name)
    if hasattr(data, "dataset") and hasattr(data, "imgToAnns"):  # pycocotools
        return table_from_mapping(data.dataset, name, purpose, reading)

    if isinstance(data, Mapping):
        if data and all(_is_hugging_face_dataset(part) or hasattr(part, "columns") for part in data.values()):
            return _table_from_splits(data, name, purpose, reading)
        return table_from_mapping(data, name, purpose, reading)

    if isinstance(data, set | frozenset):
        raise DataError(f"{name}: a set has no order and no ids. Give a list, or a dict by id.")
    if isinstance(data, Iterable) and not isinstance(data, bytes):
        return table_from_list(_to_list(data), name)
    raise DataError(f"{name}: expected a path, a dict, a list, a frame or a data set, not {type(data).__name__}.")


def _is_hugging_face_dataset(data: object) -> bool:
    return hasattr(data, "with_format") and not isinstance(data, Mapping)


def _to_list(items: Any) -> list[Any]:
    """Returns an iterable's items, as plain Python values if it is an array of pyarrow or numpy."""
    if hasattr(items, "to_pylist"):
        return items.to_pylist()
    if hasattr(items, "tolist"):
        return items.tolist()
    return list(items)


def _table_from_splits(splits: Mapping[Any, Any], name: str, purpose: Purpose, reading: ReadOptions) -> Table:
    """Returns one table for a dict of data sets or data frames, whose keys name the splits."""
    tables = []
    for split, data in splits.items():
        table = table_from_object(data, f"{name}, {split}", purpose, reading)
        tables.append(table.with_split(normalize_split_name(str(split))))
    return Table.concatenate(tables, name)


def _series_to_cells(series: Any) -> list[Any]:
    """Returns a pandas series or index as Python values, with NaN for every kind of null."""

    def convert(cell: Any) -> Any:
        if hasattr(cell, "tolist"):
            cell = cell.tolist()
        return replace_photo_bytes(cell, file=None, column="")

    nulls = series.isna().tolist()
    return [math.nan if is_null else convert(cell) for cell, is_null in zip(series.tolist(), nulls, strict=True)]


def _is_range_index(index: Any) -> bool:
    return type(index).__name__ == "RangeIndex"


def _table_from_series(series: Any, name: str) -> Table:
    index = series.index
    if index.nlevels > 1 or (index.name is None and _is_range_index(index)):
        return replace(_table_from_frame(series.to_frame("caption"), name), has_column_names=False)
    return table_from_pairs(zip(index.tolist(), _series_to_cells(series), strict=True), name)


def _table_from_frame(frame: Any, name: str) -> Table:
    columns = [(column, _series_to_cells(frame.iloc[:, position])) for position, column in enumerate(frame.columns)]

    index_names = [index_name for index_name in frame.index.names if index_name]
    has_id_column = any(is_id_name(str(column)) for column in [*frame.columns, *index_names])
    for depth in range(frame.index.nlevels):
        level = frame.index.get_level_values(depth)
        if level.name is None or level.name not in frame.columns:
            columns.append((_name_index_column(level, depth, has_id_column), _series_to_cells(level)))
    return Table.from_columns(columns, name, lambda row: f"{name}, row {row}")


def _name_index_column(level: Any, depth: int, has_id_column: bool) -> object:
    """Returns the column name for one level of a data frame's index. A level of ids gets `KEY_COLUMN`."""
    is_inner_level = depth > 0
    if level.name is not None:
        return level.name if level.name and (has_id_column or is_inner_level) else KEY_COLUMN

    # An unnamed index of integers is what is left of the row numbers, unless the frame has no other ids.
    is_row_numbers = is_inner_level or _is_range_index(level) or (has_id_column and level.dtype.kind in "iu")
    return "index" if is_row_numbers else KEY_COLUMN
