"""A table whose columns have been given roles, so that each record's captions, keys and split are known."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from itertools import chain
from operator import countOf
from typing import Any, Self

from capcritic.common.completions import extract_for_references
from capcritic.common.errors import DataError, format_name_list
from capcritic.common.readers.cells import (
    MISSING,
    NULL_STRINGS,
    is_null,
    parse_captions,
    parse_list_literal,
    parse_references,
)
from capcritic.common.readers.exports import add_caption_path_columns
from capcritic.common.readers.extracting import extract_captions, require_max_length, require_no_json
from capcritic.common.readers.joined_references import require_separate_references
from capcritic.common.readers.keys import KeyKind, Keys, find_keys, position_key
from capcritic.common.readers.lines import MAX_CAPTION_CHARACTERS
from capcritic.common.readers.names import normalize_column_name
from capcritic.common.readers.options import ReadOptions, format_option
from capcritic.common.readers.paths import suggest_paths
from capcritic.common.readers.roles import choose_caption_columns
from capcritic.common.readers.rows import Purpose, normalize_split_name
from capcritic.common.readers.table import Table, coalesce_columns, sample_cells

# VizWiz marks spam, and the stock sentence for a photo that is too poor to describe. Its own API leaves both out.
_UNUSABLE_FLAGS = ("is_rejected", "is_precanned")
_LIST_OPENINGS = ("['", '["', "[{", "[[")


@dataclass(frozen=True)
class CaptionSource:
    """A table of predictions or references, with the captions, keys and split of each record."""

    table: Table
    columns: list[str]
    """The names of the columns that the captions came from."""
    captions: list[list[str]]
    """The captions of each record. A prediction may be an empty string, but a reference never is."""
    keys: Keys
    splits: Sequence[str | None] | None
    notes: list[str]
    """Messages that tell the user what was left out or changed."""
    purpose: Purpose
    reading: ReadOptions

    @classmethod
    def from_table(cls, table: Table, purpose: Purpose, reading: ReadOptions, columns: list[str] | None = None) -> Self:
        """Gives the table's columns their roles. `columns` names the caption columns, if they are already known."""
        if columns is None:
            table, reading = add_caption_path_columns(table, purpose, reading)
            columns = choose_caption_columns(table, purpose, reading)

        notes: list[str] = []
        if columns:
            captions = _read_captions(table, columns, purpose, reading, notes)
        else:
            captions = [[] for _ in range(len(table))]
        return cls(
            table=table,
            columns=columns,
            captions=captions,
            keys=find_keys(table, columns, purpose, reading),
            splits=_read_splits(table, captions, purpose),
            notes=notes,
            purpose=purpose,
            reading=reading,
        )

    @property
    def name(self) -> str:
        """The source's name in messages."""
        return self.table.source

    def take_rows(self, rows: Sequence[int]) -> Self:
        """Returns a source of the records at those positions."""

        def take(values: Sequence[Any]) -> list[Any]:
            return [values[row] for row in rows]

        keys = [
            position_key(len(rows)) if key.kind is KeyKind.POSITION else replace(key, values=take(key.values))
            for key in self.keys.candidates
        ]
        photos = take(self.keys.photos) if self.keys.photos else self.keys.photos
        return replace(
            self,
            table=self.table.take_rows(rows),
            captions=take(self.captions),
            keys=replace(self.keys, candidates=keys, photos=photos),
            splits=take(self.splits) if self.splits else self.splits,
        )

    def describe(self, key: object) -> str:
        """Returns what was read and by which key, such as "results.csv ('output', by 'image_id')"."""
        if self.table.has_column_names:
            return f"{self.name} ({format_name_list(self.columns)}, by {key})"
        return f"{self.name} (by {key})"


def summarize_reference_counts(references: Sequence[Sequence[str]]) -> str:
    """Returns a count of the images and their references, such as "4 images, 3 to 5 references each"."""
    counts = {len(texts) for texts in references}
    fewest = min(counts, default=0)
    most = max(counts, default=0)
    count_range = f"{fewest:,}" if fewest == most else f"{fewest:,} to {most:,}"

    image_noun = "image" if len(references) == 1 else "images"
    reference_noun = "reference" if count_range == "1" else "references"
    return f"{len(references):,} {image_noun}, {count_range} {reference_noun} each"


def read_raw_predictions(table: Table, columns: Sequence[str]) -> list[list[str]]:
    """Returns each record's predictions, before any caption is extracted from them."""
    if len(columns) == 1:
        cells = table.columns[columns[0]]
    else:
        coalesced = coalesce_columns([table.columns[name] for name in columns])
        assert coalesced is not None, "Several columns are chosen only if no record has two of them."
        cells = coalesced

    # One answer may happen to look like a list, so cells are parsed as lists only if most of the column does.
    sample = sample_cells(cells)
    list_count = sum(isinstance(cell, str) and cell.lstrip().startswith(_LIST_OPENINGS) for cell in sample)
    holds_lists = list_count > len(sample) / 2

    def parse(cell: object) -> list[str]:
        if cell is None:
            raise _null_prediction_error(table, columns[0])
        if holds_lists and isinstance(cell, str):
            cell = parse_list_literal(cell)
        return parse_captions(cell, last_turn=True)

    return _parse_cells(table, columns[0], cells, parse, "prediction-column")


def _null_prediction_error(table: Table, column: str) -> DataError:
    message = 'a prediction is text, not None. To score it as saying nothing, write "".'
    if table.has_column_names:
        message += f" To leave out such rows, give {format_option('where', shlex.quote(f'{column}!='))}."
    return DataError(message)


def _read_captions(
    table: Table, columns: Sequence[str], purpose: Purpose, reading: ReadOptions, notes: list[str]
) -> list[list[str]]:
    """Returns each record's captions, extracted and checked. Appends to `notes` what was changed or left out."""
    if purpose == "predictions":
        captions = read_raw_predictions(table, columns)
        extract = reading.extract
    else:
        captions = _read_references(table, columns, reading.reference_separator)
        captions = _drop_flagged_references(table, captions, notes)
        extract = extract_for_references(reading.extract)

    captions = extract_captions(captions, extract, purpose, table, notes)
    require_max_length(MAX_CAPTION_CHARACTERS, captions, table)
    if extract is True:
        require_no_json(captions, columns[0], purpose, table)

    if purpose == "predictions":
        return captions
    return _drop_blank_references(table, captions, notes)


def _parse_cells(
    table: Table, column: str, cells: Sequence[Any], parse: Callable[[Any], list[str]], flag: str
) -> list[list[str]]:
    """Returns the stripped captions of each cell. An error from `parse` is given the cell's place and column."""
    captions = []
    for row, cell in enumerate(cells):
        try:
            if cell is MISSING:
                raise DataError("this record lacks it.")
            captions.append([text.strip() for text in parse(cell)])
        except DataError as error:
            column_prefix = f"{column!r}: " if table.has_column_names else ""
            advice = suggest_paths({column: cell}, flag) if isinstance(cell, list | dict) else ""
            raise DataError(f"{table.place(row)}: {column_prefix}{error}{advice}") from None
    return captions


def _read_references(table: Table, columns: Sequence[str], separator: str | None) -> list[list[str]]:
    """Returns each record's references, from one column or from several numbered columns."""
    read_column = _read_only_reference_column if len(columns) == 1 else _read_numbered_reference_column
    references_by_column = []
    for column in columns:
        references = read_column(table, column, separator)
        if separator is None:
            where = f"{table.source}: {column!r}" if table.has_column_names else table.source
            require_separate_references(
                sample_cells(references),
                where,
                plural=table.has_column_names and normalize_column_name(column).endswith("s"),
            )
        references_by_column.append(references)

    if len(columns) == 1:
        return references_by_column[0]
    return [list(chain(*cells)) for cells in zip(*references_by_column, strict=True)]


def _read_only_reference_column(table: Table, column: str, separator: str | None) -> list[list[str]]:
    cells = table.columns[column]
    if not separator:
        references = _read_plain_strings(cells)
        if references is not None:
            return references
    return _parse_cells(table, column, cells, lambda cell: parse_references(cell, separator), "reference-column")


def _read_numbered_reference_column(table: Table, column: str, separator: str | None) -> list[list[str]]:
    """Reads a column such as `caption_5`, which an image with fewer captions leaves empty."""

    def parse(cell: object) -> list[str]:
        if is_null(cell) or (isinstance(cell, str) and not cell.strip()):
            return []
        return parse_references(cell, separator)

    cells = [None if cell is MISSING else cell for cell in table.columns[column]]
    return _parse_cells(table, column, cells, parse, "reference-column")


def _read_plain_strings(cells: Sequence[Any]) -> list[list[str]] | None:
    """Returns each cell's references if the column has only plain strings, or else None.

    This is a fast path for `parse_references`. Every cell must be a string or a list of strings, and no string may
    spell a list or a null.
    """
    try:
        references = [list(map(str.strip, cell)) if type(cell) is list else [str.strip(cell)] for cell in cells]
    except TypeError:
        return None
    if not NULL_STRINGS.isdisjoint(chain.from_iterable(references)):
        return None

    all_lines = "\n" + "\n".join(chain.from_iterable(references))
    if "\n[" in all_lines or "\n(" in all_lines or "\narray(" in all_lines:
        return None
    return references


def _drop_flagged_references(table: Table, captions: list[list[str]], notes: list[str]) -> list[list[str]]:
    flagged_rows: set[int] = set()
    for flag in _UNUSABLE_FLAGS:
        column = table.find(flag)
        if column:
            cells = table.columns[column]
            flagged_rows.update(row for row, cell in enumerate(cells) if str(cell).lower() in ("true", "1", "1.0"))
    if not flagged_rows:
        return captions

    notes.append(f"{table.source}: {len(flagged_rows):,} rejected or precanned caption(s) are left out.")
    return [[] if row in flagged_rows else texts for row, texts in enumerate(captions)]


def _drop_blank_references(table: Table, captions: list[list[str]], notes: list[str]) -> list[list[str]]:
    blank_count = countOf(chain.from_iterable(captions), "")
    if not blank_count:
        return captions

    first_row = next(row for row, texts in enumerate(captions) if "" in texts)
    notes.append(f"{blank_count:,} blank or null reference(s) are left out, the first at {table.place(first_row)}.")
    return [list(filter(None, texts)) for texts in captions]


def _read_splits(table: Table, captions: list[list[str]], purpose: Purpose) -> Sequence[str | None] | None:
    """Returns each record's split, from the files' layout or from a `split` column, or None if neither gives it."""
    if table.splits:
        return table.splits
    column = table.find("split")
    if column is None:
        if purpose != "predictions":
            _require_no_misspelt_split(table)
        return None

    splits = [None if is_null(cell) else normalize_split_name(str(cell)) or None for cell in table.columns[column]]
    rows_without_split = [row for row, split in enumerate(splits) if split is None and captions[row]]
    if purpose != "predictions" and rows_without_split and any(splits):
        place = table.place(rows_without_split[0])
        raise DataError(f"{place}: no 'split', though other images have one. Give it for all, or none.")
    return splits


def _require_no_misspelt_split(table: Table) -> None:
    """Raises `DataError` for a column such as `splt`. Ignoring it would silently mix test images into training."""
    typos = get_close_matches("split", [normalize_column_name(name) for name in table.columns], n=1, cutoff=0.8)
    if typos:
        raise DataError(f"{table.place(0)}: '{typos[0]}' is not a key that is read. Did you mean 'split'?")
