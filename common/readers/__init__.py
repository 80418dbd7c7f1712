"""Reads captions from files, folders and Python objects, for training and for scoring. docs/data.md lists the formats.

Reading has three steps:

1. A format's reader turns the data into a `Table` of records.
2. `CaptionSource` gives the table's columns their roles: captions, ids, photos and splits.
3. `merge_records` merges the records of each image into one `Row`.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from capcritic.common.errors import DataError, SettingError, format_name_list, suggest
from capcritic.common.readers.files import read_file
from capcritic.common.readers.folders import FOLDER_LAYOUTS_HELP, DataPart, read_folder
from capcritic.common.readers.kept_columns import attach_kept_columns
from capcritic.common.readers.merging import assign_image_ids, merge_records
from capcritic.common.readers.mixed_rows import require_no_mixed_rows
from capcritic.common.readers.objects import table_from_object
from capcritic.common.readers.options import DEFAULT_READ_OPTIONS, ReadOptions
from capcritic.common.readers.paths import add_path_columns
from capcritic.common.readers.roles import format_column_examples
from capcritic.common.readers.rows import Purpose, Row, normalize_split_name
from capcritic.common.readers.selection import select_rows
from capcritic.common.readers.source import CaptionSource, summarize_reference_counts
from capcritic.common.readers.table import Table

CaptionData = str | PathLike[str] | Mapping[Any, Any] | Iterable[Any] | Table
"""Anything that captions can be read from: a path, a dict, a list, a data frame, a data set or a `Table`."""


def read_parts(path: Path, purpose: Purpose, reading: ReadOptions) -> list[DataPart]:
    """Returns the table of a file, or of each split in a folder, with only the rows that `--where` selects."""
    if not path.exists():
        raise DataError(f"{path} does not exist.")
    if path.is_dir():
        parts = read_folder(path, purpose, reading)
    else:
        parts = [DataPart(read_file(path, purpose, reading), path)]

    parts = [part for part in parts if len(part.table)]
    if not parts:
        advice = f" {FOLDER_LAYOUTS_HELP}" if path.is_dir() else ""
        raise DataError(f"{path} holds no captions.{advice}")

    tables = select_rows([part.table for part in parts], purpose, reading)
    return [DataPart(table, part.file) for table, part in zip(tables, parts, strict=True) if len(table)]


def read_table(data: CaptionData, name: str, purpose: Purpose, reading: ReadOptions) -> Table:
    """Returns the data as one table. `name` is what messages call the data if it is not a path."""
    if isinstance(data, Table):
        return data
    if isinstance(data, str | PathLike):
        parts = read_parts(Path(data), purpose, reading)
        return Table.concatenate([part.table for part in parts], str(data))

    table = table_from_object(data, name, purpose, reading)
    if not len(table):
        raise DataError(f"{name}: there are no captions.")
    return select_rows([table], purpose, reading)[0]


def read_references(
    data: CaptionData,
    reading: ReadOptions = DEFAULT_READ_OPTIONS,
    split: str | None = None,
    messages: list[str] | None = None,
    name: str = "references",
) -> list[Row]:
    """Returns a row for each image, with its id and its reference captions.

    If `messages` is a list, a line that says what was read is appended to it, followed by any notes for the user.
    """
    table = read_table(data, name, "references", reading)
    require_named_columns([table], reading)
    source = CaptionSource.from_table(table, "references", reading)

    images = merge_records(source)
    require_no_mixed_rows(source, images.image_indices)
    assign_image_ids(images.rows)
    attach_kept_columns([(source, images)], reading.kept_columns, reading.requires_kept_columns)
    rows = filter_by_split(images.rows, split, source.name)

    if messages is not None:
        counts = summarize_reference_counts([row.captions for row in rows])
        messages.append(f"Read {source.describe(images.id_key)}: {counts}.")
        messages.extend(source.notes)
    return rows


def filter_by_split(rows: Sequence[Row], split: str | None, source: str) -> list[Row]:
    """Returns the rows of one split, or all rows if `split` is None. `source` names the data in an error."""
    if split is None:
        return list(rows)
    require_split((row.split for row in rows), split, source)
    split_name = normalize_split_name(split)
    return [row for row in rows if row.split == split_name]


def require_split(splits: Iterable[str | None], split: str | None, source: str) -> None:
    """Raises an error if a split is asked for that is not among the records' `splits`."""
    if split is None:
        return
    available = sorted(name for name in set(splits) if name)
    if not available:
        raise DataError(f"{source} has no {split} split. It has no splits at all.")
    if normalize_split_name(split) not in available:
        raise SettingError(
            f"{source} has no {split} split. It has {format_name_list(available)}. {suggest(split, available)}"
        )


def require_named_columns(tables: Sequence[Table], reading: ReadOptions) -> None:
    """Raises `DataError` if `--id-column`, `--photo-column` or `--where` names a column that no table has.

    One table is enough, because the predictions and the references may call their columns differently.
    """
    names_by_flag = {
        "id-column": reading.id_columns,
        "photo-column": reading.photo_columns,
        "where": [condition.field for condition in reading.where if condition.is_required],
    }
    for flag, names in names_by_flag.items():
        for name in names:
            if name and not any(table.find(name) for table in tables):
                columns = "".join(
                    f"\n{table.source} has:{format_column_examples(table, list(table.columns))}" for table in tables
                )
                raise DataError(f"There is no column {name!r:.80}, which --{flag} names.{columns}")


def drop_absent_reference_columns(reading: ReadOptions, table: Table) -> ReadOptions:
    """Returns the options without the reference columns that the table lacks.

    This is for a secondary file, such as an IDF corpus, whose columns may be named differently from the main files'
    columns.
    """
    table_with_paths = add_path_columns(table, reading.reference_columns)
    present = tuple(name for name in reading.reference_columns if table_with_paths.find(name))
    return replace(reading, reference_columns=present)
