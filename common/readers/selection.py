"""Selects a table's rows by `--where`, and divides a table of several systems' predictions among the systems."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from capcritic.common.errors import DataError, format_name_list
from capcritic.common.readers.cells import is_null
from capcritic.common.readers.conditions import ANY_VALUE, Condition
from capcritic.common.readers.labelled_lists import explode_labelled_lists
from capcritic.common.readers.options import ReadOptions
from capcritic.common.readers.paths import add_path_columns
from capcritic.common.readers.roles import require_column
from capcritic.common.readers.rows import Purpose, parse_id
from capcritic.common.readers.table import Table


def select_rows(tables: Sequence[Table], purpose: Purpose, reading: ReadOptions) -> list[Table]:
    """Returns the tables of one source with only the rows that meet the conditions of `--where`.

    Ids, photos and conditions that the user named by a path get columns of their own.
    """
    if not reading.kept_columns:
        tables = [replace(table, hidden_columns={}) for table in tables]

    conditions_by_field: dict[str, list[Condition]] = {}
    for condition in reading.where:
        if condition.applies_to(purpose):
            conditions_by_field.setdefault(condition.field, []).append(condition)

    fields = [*reading.id_columns, *reading.photo_columns, *conditions_by_field]
    tables = [add_path_columns(explode_labelled_lists(table, reading), fields) for table in tables]

    for field, conditions in conditions_by_field.items():
        if not any(table.find(field) for table in tables):
            # A condition without a side may be meant for the other file. `require_named_columns` checks that.
            if any(condition.side and condition.is_required for condition in conditions):
                require_column(tables[0], field, "where")
            continue
        filtered_tables = [_filter_rows(table, conditions) for table in tables]
        if not any(len(table) for table in filtered_tables):
            raise _no_matching_row_error(conditions, tables, purpose)
        tables = filtered_tables
    return list(tables)


def tables_by_system(table: Table, column: str, reading: ReadOptions) -> dict[str, Table]:
    """Returns each system's rows, in the order that `--where` names the systems, or else in the file's order."""
    table = add_path_columns(table, [column])
    system_column = require_column(table, column, "system-column")

    rows_by_system: dict[str, list[int]] = {}
    for row, cell in enumerate(table.columns[system_column]):
        system = cell_to_label(cell)
        if not system:
            raise DataError(f"{table.place(row)}: {system_column!r} is empty, so this row is of no system.")
        rows_by_system.setdefault(system, []).append(row)

    conditions = [condition for condition in reading.where if table.find(condition.field) == system_column]
    named_systems = [_normalize_value(condition.value) for condition in conditions]

    def rank(system: str) -> int:
        name = _normalize_value(system)
        return named_systems.index(name) if name in named_systems else len(named_systems)

    return {
        system: replace(table.take_rows(rows_by_system[system]), source=f"{table.source}, {system}")
        for system in sorted(rows_by_system, key=rank)
    }


def cell_to_label(cell: object) -> str:
    """Returns the cell as stripped text, which is empty for a null."""
    return "" if is_null(cell) else str(cell).strip()


def _normalize_value(value: object) -> str:
    """Returns a value as conditions compare it: without letter case, and with 1.0 as 1."""
    return str(parse_id(cell_to_label(value))).casefold()


def _filter_rows(table: Table, conditions: Sequence[Condition]) -> Table:
    """Applies conditions that are all on one field. A table that lacks the field keeps all of its rows."""
    column = table.find(conditions[0].field)
    if column is None:
        return table
    is_wanted = _build_predicate(conditions)
    return table.take_rows([row for row, cell in enumerate(table.columns[column]) if is_wanted(cell)])


def _build_predicate(conditions: Sequence[Condition]) -> Callable[[object], bool]:
    """Returns a function that tests whether a cell has a wanted value, if any is named, and no excluded value."""
    wanted = {_normalize_value(condition.value) for condition in conditions if not condition.excludes}
    excluded = {_normalize_value(condition.value) for condition in conditions if condition.excludes}
    accepts_any_value = not wanted or ANY_VALUE in wanted
    normalize_label = cache(_normalize_value)

    def is_wanted(cell: object) -> bool:
        items = cell if isinstance(cell, list) else [cell]
        values = {normalize_label(cell_to_label(item)) for item in items} or {""}  # An empty list is like a null.
        return excluded.isdisjoint(values) and (accepts_any_value or not wanted.isdisjoint(values))

    return is_wanted


def _no_matching_row_error(conditions: Sequence[Condition], tables: Sequence[Table], purpose: Purpose) -> DataError:
    field = conditions[0].field
    table = next(table for table in tables if table.find(field))
    cells = table.columns[require_column(table, field, "where")]
    values = list(dict.fromkeys(cell_to_label(cell) for cell in cells))

    condition_texts = [str(condition) for condition in conditions]
    message = f"No row of {table.source} has {format_name_list(condition_texts)}."
    message += f" Its values there are {format_name_list(values)}."
    if purpose != "training" and conditions[0].side is None:
        other_side = "references" if purpose == "predictions" else "predictions"
        message += f" To choose among the {other_side} alone, write {other_side}:{conditions[0]}."
    return DataError(message)
