"""Reads the predictions and the references of an evaluation.

They are read together because one table may hold both, and because files of plain lines must be aligned line by line.
"""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from os.path import isfile
from pathlib import Path

from capcritic.common.errors import DataError, SettingError
from capcritic.common.readers import CaptionData, read_table, require_named_columns
from capcritic.common.readers.collated import require_not_transposed
from capcritic.common.readers.exports import add_caption_path_columns
from capcritic.common.readers.options import ReadOptions, format_option
from capcritic.common.readers.roles import choose_prediction_and_reference_columns, possible_prediction_columns
from capcritic.common.readers.source import CaptionSource
from capcritic.common.readers.table import Table

_MAX_FILES_NAMED = 3


def read_sources(
    systems: Sequence[CaptionData],
    system_readings: Sequence[ReadOptions],
    references: CaptionData,
    reference_reading: ReadOptions,
) -> tuple[list[CaptionSource], CaptionSource]:
    """Returns a source for each system, and one for the references.

    Each system has its own read options, which may name its column. If a system's predictions are in the references'
    table, both sources hold the very same `Table`.
    """
    system_tables, reference_table = _read_tables(systems, system_readings, references, reference_reading)
    is_references_input = [is_same_source(system, references) for system in systems]

    # Systems whose predictions are in the references' table, by their position, with their read options.
    shared_readings: dict[int, ReadOptions] = {}
    for index, table in enumerate(system_tables):
        if _holds_both_sides(table, reference_table, is_references_input[index]):
            shared_readings[index] = system_readings[index]
    reference_table, shared_readings = _add_nested_caption_columns(reference_table, shared_readings)
    shared_columns = {
        index: choose_prediction_and_reference_columns(reference_table, reading)[0]
        for index, reading in shared_readings.items()
    }

    if shared_readings:
        first_reading = next(iter(shared_readings.values()))
        prediction_columns = []
        for columns in shared_columns.values():
            prediction_columns.extend(columns)
        _, reference_columns = choose_prediction_and_reference_columns(
            reference_table, first_reading, prediction_columns
        )
        reference_source = CaptionSource.from_table(reference_table, "references", first_reading, reference_columns)
    else:
        reference_source = CaptionSource.from_table(reference_table, "references", reference_reading)

    sources = []
    for index, table in enumerate(system_tables):
        if index in shared_readings:
            sources.append(
                CaptionSource.from_table(reference_table, "predictions", shared_readings[index], shared_columns[index])
            )
        else:
            sources.append(CaptionSource.from_table(table, "predictions", system_readings[index]))

    for source, is_same_input in zip(sources, is_references_input, strict=True):
        if is_same_input:
            _require_both_sides(source, reference_source)
    return sources, reference_source


def read_sources_without_references(
    systems: Sequence[CaptionData], system_readings: Sequence[ReadOptions]
) -> tuple[list[CaptionSource], CaptionSource]:
    """Returns a source for each system, and a source without captions that stands in for the references.

    That stand-in has the first system's images, with their photos and other columns.
    """
    tables = []
    for system, reading in zip(systems, system_readings, strict=True):
        tables.append(read_table(system, "predictions", "predictions", reading))
    require_named_columns(tables, system_readings[0])

    sources = []
    for table, reading in zip(tables, system_readings, strict=True):
        source = CaptionSource.from_table(table, "predictions", reading)
        _require_captions_apart_from_kept_columns(source)
        sources.append(source)
    no_captions: list[list[str]] = [[] for _ in sources[0].captions]
    return sources, replace(sources[0], captions=no_captions, notes=[])


def _require_captions_apart_from_kept_columns(source: CaptionSource) -> None:
    """Raises `DataError` if the predictions were guessed to be a column that a metric reads, such as `objects`."""
    kept_columns = {source.table.find(name) for name in source.reading.kept_columns}
    if not source.reading.prediction_column and kept_columns.intersection(source.columns):
        raise DataError(
            f"{source.name} has no column of captions besides {source.columns[0]!r}, which a metric reads. "
            f"Name the captions' column with {format_option('prediction-column')}."
        )


def is_same_source(first: CaptionData, second: CaptionData) -> bool:
    """Returns whether two inputs are the same file or the same object."""
    if isinstance(first, str | PathLike) and isinstance(second, str | PathLike):
        return Path(first).samefile(second)
    return first is second


def _read_tables(
    systems: Sequence[CaptionData],
    system_readings: Sequence[ReadOptions],
    references: CaptionData,
    reference_reading: ReadOptions,
) -> tuple[list[Table], Table]:
    """Returns a table for each system, and one table of all the references."""
    reference_tables = []
    for part in _split_into_files(references):
        reference_tables.append(read_table(part, "references", "references", reference_reading))
    system_tables = []
    for system, reading in zip(systems, system_readings, strict=True):
        system_tables.append(read_table(system, "predictions", "predictions", reading))

    if isinstance(references, list | tuple):
        require_not_transposed(references, len(system_tables[0]))
    require_named_columns([*system_tables, *reference_tables], reference_reading)

    if all(table.is_caption_per_line for table in reference_tables):
        line_systems = [index for index, table in enumerate(system_tables) if table.is_caption_per_line]
        line_tables = [system_tables[index] for index in line_systems]
        aligned_tables = _align_lines(line_tables + reference_tables)
        for position, index in enumerate(line_systems):
            system_tables[index] = aligned_tables[position]
        reference_tables = aligned_tables[len(line_systems) :]
    return system_tables, _combine_reference_tables(reference_tables)


def _split_into_files(references: CaptionData) -> list[CaptionData]:
    """Returns the items of a list of files. Any other input, such as a list of captions, is the only item."""
    if isinstance(references, list | tuple) and references and all(_is_path(item) for item in references):
        return list(references)
    return [references]


def _is_path(item: object) -> bool:
    """Returns whether the item is a path object, or text that names an existing file."""
    # Path.is_file raises for a caption that is too long to be a file's name.
    return isinstance(item, PathLike) or (isinstance(item, str) and isfile(item))  # noqa: PTH113


def _holds_both_sides(system_table: Table, reference_table: Table, is_same_input: bool) -> bool:
    """Returns whether the two tables are one, with the predictions and the references in different columns."""
    if system_table.columns != reference_table.columns:
        return False
    # Equal tables from two inputs count as one only if they have enough columns of text for both sides.
    return is_same_input or len(possible_prediction_columns(reference_table, [])) > 1


def _add_nested_caption_columns(table: Table, readings: dict[int, ReadOptions]) -> tuple[Table, dict[int, ReadOptions]]:
    """Adds columns for both sides' captions where they are nested in the records, and updates the read options."""
    updated_readings = {}
    for index, reading in readings.items():
        table, reading = add_caption_path_columns(table, "predictions", reading)
        table, reading = add_caption_path_columns(table, "references", reading)
        updated_readings[index] = reading
    return table, updated_readings


def _require_both_sides(predictions: CaptionSource, references: CaptionSource) -> None:
    """Raises `DataError` if an input that was given as both sides yields the same captions for both."""
    if predictions.table is not references.table and _caption_texts(predictions) == _caption_texts(references):
        raise DataError(
            f"{predictions.name} is given as both the predictions and the references, and holds only one of them."
        )


def _caption_texts(source: CaptionSource) -> list[str]:
    return [" ".join(captions) for captions in source.captions if any(captions)]


def _combine_reference_tables(tables: Sequence[Table]) -> Table:
    """Returns one table for several files of references.

    Files of plain lines become columns, since each has one more reference for every image. Other files are shards, and
    are concatenated.
    """
    name = " + ".join(table.source for table in tables[:_MAX_FILES_NAMED])
    if len(tables) > _MAX_FILES_NAMED:
        name += " + ..."

    if len(tables) > 1 and all(table.is_caption_per_line for table in tables):
        columns = {f"caption_{number}": table.columns["caption"] for number, table in enumerate(tables, start=1)}
        return replace(tables[0], source=name, columns=columns)

    column_sets = {frozenset(table.columns) for table in tables}
    if any(table.is_caption_per_line for table in tables[1:]) or len(column_sets) > 1:
        raise SettingError(f"{name}: several files of references must all be plain lines, or have the same columns.")
    return Table.concatenate(tables, name)


def _align_lines(tables: Sequence[Table]) -> list[Table]:
    """Returns files of plain lines with the same number of rows. Raises `DataError` if they cannot be aligned.

    A blank line is an empty caption if that keeps the files aligned. Otherwise it is dropped.
    """
    filled_rows = [_non_blank_rows(table) for table in tables]
    max_length = max(len(table) for table in tables)

    if any(len(table) < max_length for table in tables):
        caption_counts = {len(rows) for rows in filled_rows}
        if len(caption_counts) == 1:
            return [table.take_rows(rows) for table, rows in zip(tables, filled_rows, strict=True)]
        if any(len(table) + table.trailing_blank_lines < max_length for table in tables):
            counts = ", ".join(f"{table.source} has {len(table):,}" for table in tables)
            raise DataError(f"Files without ids are paired line by line, so they need as many lines: {counts}.")

    # Lines that are blank in every file are dropped.
    kept_rows = sorted(set().union(*filled_rows))
    return [_pad_with_blank_lines(table, max_length).take_rows(kept_rows) for table in tables]


def _non_blank_rows(table: Table) -> list[int]:
    return [row for row, line in enumerate(table.columns["caption"]) if line]


def _pad_with_blank_lines(table: Table, length: int) -> Table:
    padding = [""] * (length - len(table))
    return replace(table, columns={"caption": [*table.columns["caption"], *padding]})
