"""Gives a row of its own to each caption in a list whose items are labelled with a language or a system.

`--where` and the check for mixed rows then treat `{"captions": [{"lang": "en", ...}, ...]}` like a table with one
caption in each row.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from capcritic.common.readers.names import is_caption_name, is_language_or_system_name
from capcritic.common.readers.options import ReadOptions
from capcritic.common.readers.table import Table

_LabelColumns = dict[str, list[list[Any]]]
"""The labels of each row's captions, by the name of the column that they will get."""


def explode_labelled_lists(table: Table, reading: ReadOptions) -> Table:
    """Returns the table with a row for each item of its first column of labelled captions, if it has one.

    A column that the user gave a path into is left alone, since the path says by itself which items to read.
    """
    if reading.version < 2:
        return table
    user_paths = [name for name in reading.named_columns if "[" in name]
    for column in table.columns:
        if not is_caption_name(column) or any(path.startswith(column) for path in user_paths):
            continue
        sample = table.sample(column)
        if sample and all(isinstance(cell, list) for cell in sample):
            labels = _find_labels(table, column)
            if labels:
                return _explode(table, column, labels)
    return table


def _find_labels(table: Table, column: str) -> _LabelColumns:
    """Returns the labels that vary within a row. A label is a field of the items, or a list in another column."""
    first_items = [cell[0] for cell in table.sample(column) if isinstance(cell[0], Mapping)]
    item_keys = dict.fromkeys(chain.from_iterable(first_items))
    label_keys = [key for key in item_keys if is_language_or_system_name(str(key))]
    label_columns = [name for name in table.columns if name != column and is_language_or_system_name(name)]
    if not label_keys and not label_columns:
        return {}

    caption_lists = _cells_as_lists(table, column)
    labels: _LabelColumns = {}
    for key in label_keys:
        labels[f"{column}.{key}"] = [_pluck(items, key) for items in caption_lists]
    for name in label_columns:
        label_lists = _cells_as_lists(table, name)
        if list(map(len, label_lists)) == list(map(len, caption_lists)):
            labels[name] = label_lists
    return {name: label_lists for name, label_lists in labels.items() if _varies_within_a_row(label_lists)}


def _varies_within_a_row(label_lists: list[list[Any]]) -> bool:
    return any(len(set(map(str, row_labels))) > 1 for row_labels in label_lists)


def _cells_as_lists(table: Table, column: str) -> list[list[Any]]:
    return [cell if isinstance(cell, list) else [] for cell in table.columns[column]]


def _pluck(items: list[Any], key: Any) -> list[Any]:
    return [item.get(key) if isinstance(item, Mapping) else None for item in items]


def _explode(table: Table, column: str, labels: _LabelColumns) -> Table:
    """Returns the table with each row repeated for each item of its list. A row without items stays as one row."""
    original_rows: list[int] = []
    new_columns: dict[str, list[Any]] = {name: [] for name in (column, *labels)}
    for row, cell in enumerate(table.columns[column]):
        if isinstance(cell, list) and cell:
            original_rows += [row] * len(cell)
            new_columns[column] += [[item] for item in cell]
        else:
            original_rows.append(row)
            new_columns[column].append(cell)
        for name, label_lists in labels.items():
            new_columns[name] += label_lists[row] or [None]

    repeated = table.take_rows(original_rows)
    return replace(repeated, columns={**repeated.columns, **new_columns})
