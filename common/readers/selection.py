"""Chooses a table's rows by `--where`, and divides the rows of several systems among them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from capcritic.common.errors import DataError, listed
from capcritic.common.readers.cells import is_null
from capcritic.common.readers.conditions import ANY_VALUE, Condition
from capcritic.common.readers.labelled_lists import with_a_row_for_each_label
from capcritic.common.readers.options import Reading
from capcritic.common.readers.paths import with_paths
from capcritic.common.readers.roles import require_column
from capcritic.common.readers.rows import Purpose, id_from_text
from capcritic.common.readers.table import Table


def selected(tables: Sequence[Table], purpose: Purpose, reading: Reading) -> list[Table]:
    """The tables of one source, with the columns of any paths to ids and photos, and only the rows that are wanted."""
    if not reading.kept_columns:
        tables = [replace(table, hidden_columns={}) for table in tables]
    conditions = [condition for condition in reading.where if condition.applies_to(purpose)]
    fields = [*reading.id_columns, *filter(None, [reading.photo_column]), *(one.field for one in conditions)]
    tables = [with_paths(with_a_row_for_each_label(table, reading), fields) for table in tables]
    by_field: dict[str, list[Condition]] = {}
    for condition in conditions:
        by_field.setdefault(condition.field, []).append(condition)
    for field, on_field in by_field.items():
        if not any(table.find(field) for table in tables):
            if any(condition.side and condition.is_required for condition in on_field):
                require_column(tables[0], field, "where")
            continue
        chosen = [_rows_that_meet(on_field, table) for table in tables]
        if not any(map(len, chosen)):
            raise _no_row_meets(on_field, tables, purpose)
        tables = chosen
    return list(tables)


def tables_by_system(table: Table, column: str, reading: Reading) -> dict[str, Table]:
    """Returns each system's rows, in the order that `--where` names the systems, or else that of the file."""
    table = with_paths(table, [column])
    name = require_column(table, column, "system-column")
    rows: dict[str, list[int]] = {}
    for row, cell in enumerate(table.columns[name]):
        if not label_of(cell):
            raise DataError(f"{table.place(row)}: {name!r} is empty, so this row is of no system.")
        rows.setdefault(label_of(cell), []).append(row)
    named = [comparable(condition.value) for condition in reading.where if table.find(condition.field) == name]
    systems = sorted(rows, key=lambda system: [*named, comparable(system)].index(comparable(system)))
    return {system: replace(table.only(rows[system]), source=f"{table.source}, {system}") for system in systems}


def label_of(cell: object) -> str:
    return "" if is_null(cell) else str(cell).strip()


def comparable(value: object) -> str:
    """A value as a condition sees it: without letter case, and with 1.0 as 1."""
    return str(id_from_text(label_of(value))).casefold()


def _rows_that_meet(conditions: Sequence[Condition], table: Table) -> Table:
    name = table.find(conditions[0].field)
    if name is None:
        return table
    is_wanted = _test_of(conditions)
    return table.only([row for row, cell in enumerate(table.columns[name]) if is_wanted(cell)])


def _test_of(conditions: Sequence[Condition]) -> Callable[[object], bool]:
    """A cell must have one of the wanted values, if any is named, and none of the excluded ones."""
    wanted = {comparable(condition.value) for condition in conditions if not condition.excludes}
    excluded = {comparable(condition.value) for condition in conditions if condition.excludes}
    takes_any = not wanted or ANY_VALUE in wanted
    comparable_text = cache(comparable)

    def is_wanted(cell: object) -> bool:
        items = (cell or [None]) if isinstance(cell, list) else [cell]
        values = {comparable_text(label_of(item)) for item in items}
        return excluded.isdisjoint(values) and (takes_any or not wanted.isdisjoint(values))

    return is_wanted


def _no_row_meets(conditions: Sequence[Condition], tables: Sequence[Table], purpose: Purpose) -> DataError:
    field = conditions[0].field
    table = next(table for table in tables if table.find(field))
    values = list(dict.fromkeys(map(label_of, table.columns[require_column(table, field, "where")])))
    message = f"No row of {table.source} has {listed([*map(str, conditions)])}. Its values there are {listed(values)}."
    if purpose != "training" and conditions[0].side is None:
        other_side = "references" if purpose == "predictions" else "predictions"
        message += f" To choose among the {other_side} alone, write {other_side}:{conditions[0]}."
    return DataError(message)
