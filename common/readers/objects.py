"""Captions that a caller holds in Python. Frames and data sets are known by their methods, so none is imported."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from capcritic.common.errors import DataError
from capcritic.common.readers.arrow import table_of_batches, without_bytes
from capcritic.common.readers.documents import table_of_list, table_of_mapping, table_of_pairs
from capcritic.common.readers.names import names_ids
from capcritic.common.readers.options import Reading
from capcritic.common.readers.rows import Purpose, split_named
from capcritic.common.readers.table import KEY, Table

_ROWS_AT_ONCE = 1000


def table_of_object(given: Any, name: str, purpose: Purpose, reading: Reading) -> Table:
    if hasattr(given, "iloc"):
        return _of_frame(given, name) if hasattr(given, "columns") else _of_series(given, name)
    if _is_a_data_set(given):
        slices = given.with_format("arrow").iter(_ROWS_AT_ONCE)
        return table_of_batches((batch for each in slices for batch in each.to_batches()), name, reading)
    if hasattr(given, "to_batches"):
        return table_of_batches(given.to_batches(_ROWS_AT_ONCE), name, reading)
    if hasattr(given, "to_dicts"):  # polars.
        return table_of_list(given.to_dicts(), name)
    if hasattr(given, "dataset") and hasattr(given, "imgToAnns"):  # pycocotools.
        return table_of_mapping(given.dataset, name, purpose, reading)
    if isinstance(given, Mapping):
        if given and all(_is_a_data_set(part) or hasattr(part, "columns") for part in given.values()):
            parts = {
                str(split): table_of_object(part, f"{name}, {split}", purpose, reading) for split, part in given.items()
            }
            return Table.joined([part.in_split(split_named(split)) for split, part in parts.items()], name)
        return table_of_mapping(given, name, purpose, reading)
    if isinstance(given, set | frozenset):
        raise DataError(f"{name}: a set has no order and no ids. Give a list, or a dict by id.")
    if isinstance(given, Iterable) and not isinstance(given, bytes):
        listing = next((method for method in ("to_pylist", "tolist") if hasattr(given, method)), None)
        return table_of_list(getattr(given, listing)() if listing else list(given), name)
    raise DataError(f"{name}: expected a path, a dict, a list, a frame or a data set, not {type(given).__name__}.")


def _is_a_data_set(given: object) -> bool:
    return hasattr(given, "with_format") and not isinstance(given, Mapping)


def _cells(series: Any) -> list[Any]:
    def plain(cell: Any) -> Any:
        return without_bytes(cell.tolist() if hasattr(cell, "tolist") else cell, None, "")

    return [
        math.nan if null else plain(cell) for cell, null in zip(series.tolist(), series.isna().tolist(), strict=True)
    ]


def _of_series(series: Any, name: str) -> Table:
    index = series.index
    if index.nlevels > 1 or (index.name is None and type(index).__name__ == "RangeIndex"):
        return replace(_of_frame(series.to_frame("caption"), name), named=False)
    return table_of_pairs(zip(index.tolist(), _cells(series), strict=True), name)


def _of_frame(frame: Any, name: str) -> Table:
    columns = [(column, _cells(frame.iloc[:, at])) for at, column in enumerate(frame.columns)]
    levels = [frame.index.get_level_values(level) for level in range(frame.index.nlevels)]
    has_ids = any(names_ids(str(column)) for column in [*frame.columns, *filter(None, frame.index.names)])
    for number, level in enumerate(levels):
        # An index that nobody named is what is left of the rows' numbers, unless the frame has no other ids.
        is_numbering = number or type(level).__name__ == "RangeIndex" or (has_ids and level.dtype.kind in "iu")
        if level.name is None or level.name not in frame.columns:
            own = level.name if level.name is not None and (has_ids or number) else None
            columns.append((own or ("index" if is_numbering and level.name is None else KEY), _cells(level)))
    return Table.of_columns(columns, name, lambda row: f"{name}, row {row}")
