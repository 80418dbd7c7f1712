"""Reading predictions and references together, since one table may hold both, and lines must be in step."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from os import PathLike
from os.path import isfile
from pathlib import Path

from capcritic.common.errors import DataError, SettingError
from capcritic.common.readers import Captions, read_table, require_named_keys
from capcritic.common.readers.collated import require_by_image
from capcritic.common.readers.exports import with_caption_fields
from capcritic.common.readers.options import Reading
from capcritic.common.readers.roles import both_columns, other_text_columns
from capcritic.common.readers.source import Source
from capcritic.common.readers.table import Table


def read_sides(
    systems: Sequence[tuple[Captions, Reading]], references: Captions, reading: Reading
) -> tuple[list[Source], Source]:
    """Each system comes with its own reading, which may name its column. Where they share a table, so do sources."""
    files = list(references) if isinstance(references, list | tuple) and _are_paths(references) else [references]
    known = [read_table(each, "references", "references", reading) for each in files]
    tables = [read_table(given, "predictions", "predictions", own) for given, own in systems]
    if isinstance(references, list | tuple):
        require_by_image(references, len(tables[0]))
    require_named_keys([*tables, *known], reading)
    if all(table.is_lines for table in known):
        stepped = _in_step([*(table for table in tables if table.is_lines), *known])
        tables = [stepped.pop(0) if table.is_lines else table for table in tables]
        known = stepped
    truth = _as_one(known)

    are_same = [is_same_source(given, references) for given, _ in systems]
    share_the_table = [
        table.columns == truth.columns and (is_same or len(other_text_columns(truth, [])) > 1)
        for table, is_same in zip(tables, are_same, strict=True)
    ]
    readings = [own for _, own in systems]
    sharing = [at for at, shares in enumerate(share_the_table) if shares]
    for at in sharing:
        truth, readings[at] = with_caption_fields(truth, "predictions", readings[at])
        truth, readings[at] = with_caption_fields(truth, "references", readings[at])
    columns: list[list[str] | None] = [None] * len(systems)
    for at in sharing:
        tables[at] = truth
        columns[at] = both_columns(truth, readings[at])[0]
    if sharing:
        taken = [*chain.from_iterable(filter(None, columns))]
        shared_reading = readings[sharing[0]]
        known_source = Source.of(truth, "references", shared_reading, both_columns(truth, shared_reading, taken)[1])
    else:
        known_source = Source.of(truth, "references", reading)
    sources = [
        Source.of(table, "predictions", own, names) for table, own, names in zip(tables, readings, columns, strict=True)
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


def is_same_source(first: Captions, second: Captions) -> bool:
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
