"""Reading predictions and references together, since one table may hold both, and lines must be in step."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from os.path import isfile
from pathlib import Path

from capcritic.common.errors import DataError, SettingError
from capcritic.common.readers import Captions, read_table, require_named_keys
from capcritic.common.readers.options import Reading
from capcritic.common.readers.roles import both_columns, caption_columns, other_text_columns
from capcritic.common.readers.source import Source
from capcritic.common.readers.table import Table


def read_sides(
    systems: Sequence[tuple[Captions, Reading]], references: Captions, reading: Reading
) -> tuple[list[Source], Source]:
    """Each system comes with its own reading, which may name its column. Where they share a table, so do sources."""
    files = list(references) if isinstance(references, list | tuple) and _are_paths(references) else [references]
    known = [read_table(each, "references", "references", reading) for each in files]
    tables = [read_table(given, "predictions", "predictions", own) for given, own in systems]
    require_named_keys([*tables, *known], reading)
    if all(table.is_lines for table in known):
        stepped = _in_step([*(table for table in tables if table.is_lines), *known])
        tables = [stepped.pop(0) if table.is_lines else table for table in tables]
        known = stepped
    truth = _as_one(known)

    columns: list[list[str] | None] = [None] * len(systems)
    reference_columns = None
    are_same = [_is_same(given, references) for given, _ in systems]
    for at, (_, own) in enumerate(systems):
        if tables[at].columns == truth.columns and (are_same[at] or len(other_text_columns(truth, [])) > 1):
            tables[at] = truth
            columns[at] = both_columns(truth, own)[0]
    if taken := [name for names in columns for name in names or ()]:
        reference_columns = both_columns(truth, systems[columns.index(next(filter(None, columns)))][1], taken)[1]
    known_source = Source.of(
        truth, "references", reading, reference_columns or caption_columns(truth, "references", reading)
    )
    sources = [
        Source.of(table, "predictions", own, names)
        for table, (_, own), names in zip(tables, systems, columns, strict=True)
    ]
    for source, is_same in zip(sources, are_same, strict=True):
        if is_same and source.table is not truth and _texts(source) == _texts(known_source):
            raise DataError(
                f"{source.name} is given as both the predictions and the references, and holds only one of them."
            )
    return sources, known_source


def _are_paths(items: Sequence[object]) -> bool:
    """Text is a caption, unless every item names a file that is there."""
    return bool(items) and all(map(_is_a_path, items))


def _is_a_path(item: object) -> bool:
    # Path.is_file raises for a caption that is too long to be a file's name.
    return isinstance(item, PathLike) or (isinstance(item, str) and isfile(item))  # noqa: PTH113


def _is_same(first: Captions, second: Captions) -> bool:
    if isinstance(first, str | PathLike) and isinstance(second, str | PathLike):
        return Path(first).samefile(second)
    return first is second


def _texts(source: Source) -> list[str]:
    return [" ".join(cell) for cell in source.captions if any(cell)]


def _as_one(tables: Sequence[Table]) -> Table:
    """Files of lines stand side by side, each with another reference for every image. Shards go one below the other."""
    name = " + ".join(table.source for table in tables[:3]) + (" + ..." if len(tables) > 3 else "")
    if len(tables) > 1 and all(table.is_lines for table in tables):
        columns = {f"caption_{number}": table.columns["caption"] for number, table in enumerate(tables, start=1)}
        return replace(tables[0], source=name, columns=columns)
    if any(table.is_lines for table in tables[1:]) or len({frozenset(table.columns) for table in tables}) > 1:
        raise SettingError(f"{name}: several files of references must all be plain lines, or have the same columns.")
    return Table.joined(tables, name)


def _in_step(tables: Sequence[Table]) -> list[Table]:
    """A blank line is an empty caption if that keeps the files in step, and otherwise nothing."""

    def filled(table: Table) -> list[int]:
        return [row for row, line in enumerate(table.columns["caption"]) if line]

    longest = max(map(len, tables))
    if any(len(table) < longest for table in tables):
        if len({len(filled(table)) for table in tables}) == 1:
            return [table.only(filled(table)) for table in tables]
        if any(len(table) + table.spare_lines < longest for table in tables):
            counts = ", ".join(f"{table.source} has {len(table):,}" for table in tables)
            raise DataError(f"Files without ids are paired line by line, so they need as many lines: {counts}.")
    padded = [
        replace(table, columns={"caption": [*table.columns["caption"], *[""] * (longest - len(table))]})
        for table in tables
    ]
    rows = sorted({row for table in tables for row in filled(table)})
    return [table.only(rows) for table in padded]
