"""Gives a row to each caption of a list whose items each have their own language or system.

`--where` and the check for mixed rows then treat `{"captions": [{"lang": "en", ...}, ...]}` as they do flat rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from capcritic.common.readers.names import names_a_language_or_system, names_captions
from capcritic.common.readers.options import Reading
from capcritic.common.readers.table import Table


def with_a_row_for_each_label(table: Table, reading: Reading) -> Table:
    """A path into the list says by itself which items to read, so with one the table stays as it is."""
    if reading.version < 2:
        return table
    paths = [name for name in reading.named_columns if "[" in name]
    for name in filter(names_captions, table.columns):
        if any(path.startswith(name) for path in paths) or not _are_lists(table.sample(name)):
            continue
        labels = _labels_of_items(table, name)
        if labels:
            return _expanded(table, name, labels)
    return table


def _are_lists(cells: Sequence[Any]) -> bool:
    return bool(cells) and all(isinstance(cell, list) for cell in cells)


def _labels_of_items(table: Table, name: str) -> dict[str, Sequence[Any]]:
    """Returns each label's column, with a list for each row. Labels are fields of the items, or a list beside them."""
    first_items = [cell[0] for cell in table.sample(name) if isinstance(cell[0], Mapping)]
    keys = dict.fromkeys(key for item in first_items for key in item if names_a_language_or_system(str(key)))
    others = [other for other in table.columns if other != name and names_a_language_or_system(other)]
    lists = _lists_in(table, name) if keys or others else []
    labels: dict[str, Sequence[Any]] = {f"{name}.{key}": [_field_of(items, key) for items in lists] for key in keys}
    for other in others:
        beside = _lists_in(table, other)
        if [*map(len, beside)] == [*map(len, lists)]:
            labels[other] = beside
    return {label: rows for label, rows in labels.items() if any(len({*map(str, row)}) > 1 for row in rows)}


def _lists_in(table: Table, name: str) -> list[list[Any]]:
    return [cell if isinstance(cell, list) else [] for cell in table.columns[name]]


def _field_of(items: list[Any], key: Any) -> list[Any]:
    return [item.get(key) if isinstance(item, Mapping) else None for item in items]


def _expanded(table: Table, name: str, labels: Mapping[str, Sequence[Any]]) -> Table:
    rows: list[int] = []
    columns: dict[str, list[Any]] = {column: [] for column in (name, *labels)}
    for row, cell in enumerate(table.columns[name]):
        items = cell if isinstance(cell, list) else []
        rows += [row] * max(len(items), 1)
        columns[name] += [[item] for item in items] or [cell]
        for label, by_row in labels.items():
            columns[label] += by_row[row] or [None]
    repeated = table.only(rows)
    return replace(repeated, columns={**repeated.columns, **columns})
