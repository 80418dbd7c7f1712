"""The one way in for captions, whether for training or for scoring. docs/data.md lists the formats.

Every format becomes a `Table`. `Source` gives its columns their roles, and `merge_records` makes a row for each image.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from capcritic.common.errors import DataError, SettingError, listed, suggest
from capcritic.common.readers.files import read_file
from capcritic.common.readers.folders import LAYOUTS, Part, read_folder
from capcritic.common.readers.kept_columns import attach_kept_columns
from capcritic.common.readers.merging import merge_records, name_images
from capcritic.common.readers.mixed_rows import require_one_kind_of_row
from capcritic.common.readers.objects import table_of_object
from capcritic.common.readers.options import GUESSED, Reading
from capcritic.common.readers.paths import with_paths
from capcritic.common.readers.roles import shown
from capcritic.common.readers.rows import Purpose, Row, split_named
from capcritic.common.readers.selection import selected
from capcritic.common.readers.source import Source, summary_of
from capcritic.common.readers.table import Table

Captions = str | PathLike[str] | Mapping[Any, Any] | Iterable[Any] | Table


def read_parts(path: Path, purpose: Purpose, reading: Reading) -> list[Part]:
    if not path.exists():
        raise DataError(f"{path} does not exist.")
    parts = read_folder(path, purpose, reading) if path.is_dir() else [Part(read_file(path, purpose, reading), path)]
    if not any(len(part.table) for part in parts):
        raise DataError(f"{path} holds no captions. {LAYOUTS if path.is_dir() else ''}".strip())
    parts = [part for part in parts if len(part.table)]
    tables = selected([part.table for part in parts], purpose, reading)
    return [Part(table, part.file) for table, part in zip(tables, parts, strict=True) if len(table)]


def read_table(given: Captions, name: str, purpose: Purpose, reading: Reading) -> Table:
    """`name` is what messages call something that is not a path."""
    if isinstance(given, Table):
        return given
    if isinstance(given, str | PathLike):
        return Table.joined([part.table for part in read_parts(Path(given), purpose, reading)], str(given))
    if not len(table := table_of_object(given, name, purpose, reading)):
        raise DataError(f"{name}: there are no captions.")
    return selected([table], purpose, reading)[0]


def read_references(
    given: Captions,
    reading: Reading = GUESSED,
    split: str | None = None,
    told: list[str] | None = None,
    name: str = "references",
) -> list[Row]:
    """A row for each image, with its id. `told` is given a line on what was read, and then any notes."""
    table = read_table(given, name, "references", reading)
    require_named_keys([table], reading)
    source = Source.of(table, "references", reading)
    images = merge_records(source)
    require_one_kind_of_row(source, images.owners)
    name_images(images.rows)
    attach_kept_columns([(source, images)], reading.kept_columns)
    rows = of_split(images.rows, split, source.name)
    if told is not None:
        told += [
            f"Read {source.described(images.named_by)}: {summary_of([row.captions for row in rows])}.",
            *source.notes,
        ]
    return rows


def of_split(rows: Sequence[Row], split: str | None, source: str) -> list[Row]:
    require_split((row.split for row in rows), split, source)
    return [row for row in rows if split is None or row.split == split_named(split)]


def require_split(splits: Iterable[str | None], split: str | None, source: str) -> None:
    if split is None or split_named(split) in (present := sorted(filter(None, set(splits)))):
        return
    if not present:
        raise DataError(f"{source} has no {split} split. It has no splits at all.")
    raise SettingError(f"{source} has no {split} split. It has {listed(present)}. {suggest(split, present)}")


def require_named_keys(tables: Sequence[Table], reading: Reading) -> None:
    """Each table needs only the id and photo columns that are its own, but a name that none has is a mistake."""
    conditions = [condition.field for condition in reading.where if condition.is_required]
    by_flag = {"id-column": reading.id_columns, "photo-column": [*filter(None, [reading.photo_column])]}
    for flag, names in (by_flag | {"where": conditions}).items():
        if missing := next((name for name in names if not any(table.find(name) for table in tables)), None):
            has = "".join(f"\n{table.source} has:{shown(table, list(table.columns))}" for table in tables)
            raise DataError(f"There is no column {missing!r:.80}, which --{flag} names.{has}")


def as_far_as_it_applies(reading: Reading, table: Table) -> Reading:
    """For a file beside the main ones, whose columns may have other names."""
    reached = with_paths(table, reading.reference_columns)
    return replace(reading, reference_columns=tuple(filter(reached.find, reading.reference_columns)))
