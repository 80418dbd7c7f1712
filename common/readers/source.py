"""A table whose columns have their roles: each record's captions, keys and split."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from itertools import chain
from operator import countOf
from typing import Any, Self

from capcritic.common.completions import extract_for_references
from capcritic.common.errors import DataError, listed
from capcritic.common.readers.cells import MISSING, SPELT_NULLS, as_list, captions_in, is_null, references_in
from capcritic.common.readers.exports import with_caption_fields
from capcritic.common.readers.extracting import extracted, require_no_json, require_within
from capcritic.common.readers.joined_references import require_separate
from capcritic.common.readers.keys import Keys, Kind, find_keys, positions
from capcritic.common.readers.lines import MAX_CAPTION_CHARACTERS
from capcritic.common.readers.names import plain
from capcritic.common.readers.options import Reading, option
from capcritic.common.readers.paths import advice_on_paths
from capcritic.common.readers.roles import caption_columns
from capcritic.common.readers.rows import Purpose, split_named
from capcritic.common.readers.table import Table, as_one_column, sample_of

# VizWiz marks spam, and the stock sentence for a photo that is too poor to describe. Its own API leaves both out.
_UNUSABLE_FLAGS = ("is_rejected", "is_precanned")


@dataclass(frozen=True)
class Source:
    table: Table
    columns: list[str]
    """Those that the captions came from."""
    captions: list[list[str]]
    """Of each record. Predictions may be empty; references never are."""
    keys: Keys
    splits: Sequence[str | None] | None
    notes: list[str]
    """What was left out or changed, for the user to know."""
    purpose: Purpose
    reading: Reading

    @classmethod
    def of(cls, table: Table, purpose: Purpose, reading: Reading, columns: list[str] | None = None) -> Self:
        if columns is None:
            table, reading = with_caption_fields(table, purpose, reading)
            columns = caption_columns(table, purpose, reading)
        notes: list[str] = []
        if purpose == "predictions":
            captions = predictions_as_written(table, columns)
        else:
            captions = _without_flagged(table, _references(table, columns, reading.reference_separator), notes)
        extract = reading.extract if purpose == "predictions" else extract_for_references(reading.extract)
        captions = extracted(captions, extract, purpose, table, notes)
        require_within(MAX_CAPTION_CHARACTERS, captions, table)
        if extract is True:
            require_no_json(captions, columns[0], purpose, table)
        if purpose != "predictions" and (blank := countOf(chain.from_iterable(captions), "")):
            first = next(row for row, cell in enumerate(captions) if "" in cell)
            notes.append(f"{blank:,} blank or null reference(s) are left out, the first at {table.place(first)}.")
            captions = [[*filter(None, cell)] for cell in captions]
        keys = find_keys(table, columns, purpose, reading)
        return cls(table, columns, captions, keys, _splits(table, captions, purpose), notes, purpose, reading)

    @property
    def name(self) -> str:
        return self.table.source

    def only(self, rows: Sequence[int]) -> Self:
        keys = [replace(key, values=[key.values[row] for row in rows]) for key in self.keys.all]
        photos = self.keys.photos and [self.keys.photos[row] for row in rows]
        captions, splits = [self.captions[row] for row in rows], self.splits and [self.splits[row] for row in rows]
        keys = [positions(len(rows)) if key.kind is Kind.POSITION else key for key in keys]
        return replace(
            self,
            table=self.table.only(rows),
            captions=captions,
            keys=replace(self.keys, all=keys, photos=photos),
            splits=splits,
        )

    def described(self, key: object) -> str:
        """Such as "results.csv ('output', by 'image_id')"."""
        return f"{self.name} ({f'{listed(self.columns)}, ' if self.table.named else ''}by {key})"


def _cells(
    table: Table, name: str, cells: Sequence[Any], read: Callable[[Any], list[str]], flag: str
) -> list[list[str]]:
    found = []
    for row, cell in enumerate(cells):
        try:
            if cell is MISSING:
                raise DataError("this record lacks it.")
            found.append([text.strip() for text in read(cell)])
        except DataError as error:
            column = f"{name!r}: " if table.named else ""
            paths = advice_on_paths({name: cell}, flag) if isinstance(cell, list | dict) else ""
            raise DataError(f"{table.place(row)}: {column}{error}{paths}") from None
    return found


def predictions_as_written(table: Table, columns: Sequence[str]) -> list[list[str]]:
    cells = as_one_column([table.columns[name] for name in columns]) if len(columns) > 1 else table.columns[columns[0]]
    assert cells is not None, "Several columns are chosen only if no record has two of them."
    # One model's answer may happen to look like a list. Only a column of them is one.
    sample = sample_of(cells)
    are_lists = sum(isinstance(cell, str) and cell.lstrip()[:2] in ("['", '["', "[{", "[[") for cell in sample)

    def read(cell: object) -> list[str]:
        if cell is None:
            leave_out = f" To leave out such rows, give {option('where', shlex.quote(f'{columns[0]}!='))}."
            raise DataError(
                f'a prediction is text, not None. To score it as saying nothing, write "".{leave_out * table.named}'
            )
        return captions_in(as_list(cell) if isinstance(cell, str) and are_lists > len(sample) / 2 else cell, True)

    return _cells(table, columns[0], cells, read, "prediction-column")


def _references(table: Table, columns: Sequence[str], separator: str | None) -> list[list[str]]:
    def read(cell: object) -> list[str]:
        return references_in(cell, separator)

    def read_one_of_several(cell: object) -> list[str]:
        """Of numbered columns, an image with fewer captions leaves some empty."""
        return [] if is_null(cell) or (isinstance(cell, str) and not cell.strip()) else read(cell)

    def column(name: str) -> list[list[str]]:
        cells = table.columns[name]
        if len(columns) > 1:
            found = _cells(
                table,
                name,
                [None if cell is MISSING else cell for cell in cells],
                read_one_of_several,
                "reference-column",
            )
        elif separator or (found := _plain_texts(cells)) is None:  # type: ignore[assignment]
            found = _cells(table, name, cells, read, "reference-column")
        if separator is None:
            where = f"{table.source}: {name!r}" if table.named else table.source
            require_separate(sample_of(found), where, plural=table.named and plain(name).endswith("s"))
        return found

    by_column = [*map(column, columns)]
    return by_column[0] if len(columns) == 1 else [[*chain(*cells)] for cells in zip(*by_column, strict=True)]


def _plain_texts(cells: Sequence[Any]) -> list[list[str]] | None:
    """The usual case, far quicker: every cell is text or a list of it, and none spells a list or a null."""
    try:
        found = [[str.strip(cell)] if type(cell) is not list else [*map(str.strip, cell)] for cell in cells]
    except TypeError:
        return None
    if not SPELT_NULLS.isdisjoint(chain.from_iterable(found)):
        return None
    joined = "\n" + "\n".join(chain.from_iterable(found))
    return None if "\n[" in joined or "\n(" in joined or "\narray(" in joined else found


def _without_flagged(table: Table, captions: list[list[str]], notes: list[str]) -> list[list[str]]:
    flags = [table.columns[name] for name in map(table.find, _UNUSABLE_FLAGS) if name]
    flagged = {row for cells in flags for row, cell in enumerate(cells) if str(cell).lower() in ("true", "1", "1.0")}
    if flagged:
        notes.append(f"{table.source}: {len(flagged):,} rejected or precanned caption(s) are left out.")
    return [[] if row in flagged else cell for row, cell in enumerate(captions)] if flagged else captions


def _splits(table: Table, captions: list[list[str]], purpose: Purpose) -> Sequence[str | None] | None:
    if table.splits:
        return table.splits
    if (name := table.find("split")) is None:
        # Other keys are the user's own, but a mistyped split would silently mix test images into training.
        typos = get_close_matches("split", [*map(plain, table.columns)], 1, cutoff=0.8)
        if typos and purpose != "predictions":
            raise DataError(f"{table.place(0)}: '{typos[0]}' is not a key that is read. Did you mean 'split'?")
        return None
    splits = [None if is_null(cell) else split_named(str(cell)) or None for cell in table.columns[name]]
    unsplit = [row for row, split in enumerate(splits) if split is None and captions[row]]
    if purpose != "predictions" and unsplit and any(splits):
        raise DataError(
            f"{table.place(unsplit[0])}: no 'split', though other images have one. Give it for all, or none."
        )
    return splits


def summary_of(references: Sequence[Sequence[str]]) -> str:
    """Such as "4 images, 3 to 5 references each"."""
    counts = {len(texts) for texts in references}
    each = " to ".join(f"{count:,}" for count in sorted({min(counts, default=0), max(counts, default=0)}))
    return f"{len(references):,} image{'s' * (len(references) != 1)}, {each} reference{'s' * (each != '1')} each"
