"""Records stored by column. Every file, data frame and dict becomes a `Table` before any column is given a role."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain
from typing import Any, Self

from capcritic.common.errors import DataError
from capcritic.common.readers.cells import MISSING, find_photo_in_messages, is_caption_record, is_null
from capcritic.common.readers.names import normalize_column_name

KEY_COLUMN = "(key)"
"""The name of the column that holds a dict's keys, or a data frame's index."""

Columns = dict[str, Sequence[Any]]
"""The cells of each column, by the column's name."""

_SAMPLE_SIZE = 60
_MAX_NESTED_KEYS = 50
_MAX_FLATTEN_DEPTH = 3
# Records with few keys in common would make a huge, nearly empty table.
_MAX_CELLS_PER_FILLED_CELL = 20
_CELLS_ALWAYS_ALLOWED = 100_000


@dataclass(frozen=True)
class Table:
    """Columns of equal length, with a cell for each record of the data."""

    source: str
    """The table's name in messages, such as a file's path."""
    columns: Columns
    place: Callable[[int], str]
    """A function that says where a record is, for messages, such as "captions.csv, line 7"."""
    has_column_names: bool = True
    """Whether the data names its columns. If it does not, the reader made the names up."""
    from_text: bool = False
    """Whether the format has only text, so that an id such as "42" may have been a number."""
    splits: Sequence[str | None] | None = None
    """The split of each record, where the layout of the files gives it and no column does."""
    trailing_blank_lines: int = 0
    """The number of blank lines at the end of a text file. They may be empty captions, or mean nothing."""
    hidden_columns: Columns = field(default_factory=dict)
    """Fields that only `ReadOptions.kept_columns` can reach, and that are never given a role.

    They are nested records as they were before flattening, and fields that a format's reader leaves out of `columns`.
    """

    def __len__(self) -> int:
        first_column = next(iter(self.columns.values()), ())
        return len(first_column)

    @property
    def is_caption_per_line(self) -> bool:
        """Whether the table is a text file with a caption on each line, and nothing else."""
        return self.from_text and not self.has_column_names and len(self.columns) == 1

    @classmethod
    def from_records(cls, records: Sequence[Mapping[Any, Any]], source: str, place: Callable[[int], str]) -> Self:
        """Returns a table with a column for each key. The cell of a record that lacks the key is `MISSING`."""
        keys = dict.fromkeys(chain.from_iterable(records))
        filled_cells = sum(map(len, records))
        if len(keys) * len(records) > _MAX_CELLS_PER_FILLED_CELL * filled_cells + _CELLS_ALWAYS_ALLOWED:
            raise DataError(f"{source}: its records have {len(keys):,} different keys, and few of them in common.")

        columns = []
        for key in keys:
            columns.append((key, [record.get(key, MISSING) for record in records]))
        return cls.from_columns(columns, source, place)

    @classmethod
    def from_columns(
        cls, columns: Iterable[tuple[object, Sequence[Any]]], source: str, place: Callable[[int], str]
    ) -> Self:
        """Returns a table of (name, cells) pairs. Nested records are flattened into columns such as `doc.image_id`."""
        flat_columns: list[tuple[str, Sequence[Any]]] = []
        nested_columns: Columns = {}
        for key, cells in columns:
            name = str(key).strip()
            flattened = list(_flatten(name, cells))
            flat_columns += flattened
            if flattened[0][0] != name:
                nested_columns[name] = cells
        return cls(source, _merge_spellings(flat_columns), place, hidden_columns=nested_columns)

    @classmethod
    def concatenate(cls, parts: Sequence[Self], source: str) -> Self:
        """Concatenates tables. A column that a part lacks, such as a test split's captions, is None there."""
        if len(parts) == 1:
            return replace(parts[0], source=source)

        first_rows = [0, *accumulate(len(part) for part in parts)]

        def place(row: int) -> str:
            part_index = bisect_right(first_rows, row) - 1
            return parts[part_index].place(row - first_rows[part_index])

        splits: list[str | None] = []
        for part in parts:
            splits += part.splits or [None] * len(part)

        return cls(
            source,
            _concatenate_columns(parts),
            place,
            has_column_names=any(part.has_column_names for part in parts),
            from_text=all(part.from_text for part in parts),
            splits=splits if any(splits) else None,
            hidden_columns=_concatenate_hidden_columns(parts),
        )

    def with_split(self, split: str | None) -> Self:
        """Returns the table with all of its records in that split, or unchanged if `split` is None."""
        return replace(self, splits=[split] * len(self)) if split else self

    def take_rows(self, rows: Sequence[int]) -> Self:
        """Returns a table of the records at those positions, which may repeat."""

        def take(cells: Sequence[Any]) -> list[Any]:
            return [cells[row] for row in rows]

        return replace(
            self,
            columns={name: take(cells) for name, cells in self.columns.items()},
            place=lambda row: self.place(rows[row]),
            splits=take(self.splits) if self.splits else self.splits,
            hidden_columns={name: take(cells) for name, cells in self.hidden_columns.items()},
        )

    def find(self, name: str) -> str | None:
        """Returns the name of the column that a user means, whatever its letter case and spacing, or None."""
        if name in self.columns:
            return name
        return next(
            (column for column in self.columns if normalize_column_name(column) == normalize_column_name(name)), None
        )

    def find_first(self, names: Iterable[str]) -> str | None:
        """Returns the column for the first of these names that the table has, or None."""
        for name in names:
            column = self.find(name)
            if column:
                return column
        return None

    def sample(self, name: str) -> list[Any]:
        """Returns some non-empty cells from all parts of a column."""
        return sample_cells(self.columns[name])

    def unflattened_columns(self) -> Columns:
        """Returns every field as the data has it, with nested records whole."""
        hidden = self.hidden_columns
        return {name: cells for name, cells in self.columns.items() if name.partition(".")[0] not in hidden} | hidden


def sample_cells(cells: Sequence[Any]) -> list[Any]:
    """Returns some evenly spaced non-empty cells.

    If all the evenly spaced cells are empty, it returns the first non-empty cells.
    """
    step = (len(cells) // _SAMPLE_SIZE) | 1  # An odd step sees both kinds of row where two kinds alternate.
    return _non_empty(cells[::step]) or _non_empty(cells)[:_SAMPLE_SIZE]


def coalesce_columns(columns: Sequence[Sequence[Any]]) -> list[Any] | None:
    """Merges the columns into one column, or returns None if any record has a cell in two of them."""
    merged = []
    for cells in zip(*columns, strict=True):
        present = [cell for cell in cells if cell is not MISSING]
        if len(present) > 1:
            return None
        merged.append(present[0] if present else MISSING)
    return merged


def _non_empty(cells: Sequence[Any]) -> list[Any]:
    return [cell for cell in cells if not is_null(cell) and not (isinstance(cell, str | list) and not cell)]


def _flatten(name: str, cells: Sequence[Any], depth: int = 0) -> Iterator[tuple[str, Sequence[Any]]]:
    """Yields a column for each key if the cells are records, and otherwise the column itself."""
    sample = sample_cells(cells)
    keys: dict[Any, None] = {}
    if all(isinstance(cell, Mapping) and not is_caption_record(cell) for cell in sample):
        keys = dict.fromkeys(chain.from_iterable(sample))

    if not keys or len(keys) > _MAX_NESTED_KEYS or depth == _MAX_FLATTEN_DEPTH:
        yield name, cells
        if sample and find_photo_in_messages(sample[0]):
            yield f"{name}.image", [find_photo_in_messages(cell) for cell in cells]
        return

    if len(sample) < len(cells):  # A key that few records have, such as `error`, may be missing from the sample.
        all_keys = dict.fromkeys(chain.from_iterable(cell for cell in cells if isinstance(cell, dict)))
        if len(all_keys) <= _MAX_NESTED_KEYS:
            keys |= all_keys
    for key in keys:
        inner_cells = [cell.get(key) if isinstance(cell, Mapping) else None for cell in cells]
        yield from _flatten(f"{name}.{key}", inner_cells, depth + 1)


def _merge_spellings(named_cells: Iterable[tuple[str, Sequence[Any]]]) -> Columns:
    """Merges the columns of a key that records spell in several ways, and numbers any other name that repeats."""
    columns: Columns = {}
    first_spellings: dict[str, str] = {}
    for name, cells in named_cells:
        first_spelling = first_spellings.setdefault(normalize_column_name(name), name)
        merged = coalesce_columns([columns[first_spelling], cells]) if first_spelling in columns else None
        if merged:
            columns[first_spelling] = merged
        elif name in columns:
            columns[f"{name} {len(columns) + 1}"] = cells
        else:
            columns[name] = cells
    return columns


def _concatenate_columns(parts: Sequence[Table]) -> Columns:
    # Going backwards lets the earliest part's spelling win. `KEY_COLUMN` stays apart from a column that is named "key".
    spellings: dict[tuple[str, bool], str] = {}
    for part in reversed(parts):
        for name in part.columns:
            spellings[normalize_column_name(name), name == KEY_COLUMN] = name

    columns: Columns = {}
    for name in spellings.values():
        cells: list[Any] = []
        for part in parts:
            cells += part.columns.get(part.find(name) or name, [None] * len(part))
        columns[name] = cells
    return columns


def _concatenate_hidden_columns(parts: Sequence[Table]) -> Columns:
    columns: Columns = {}
    for name in dict.fromkeys(chain.from_iterable(part.hidden_columns for part in parts)):
        cells: list[Any] = []
        for part in parts:
            # A field that is flattened in one part may be an ordinary column in another.
            cells += part.hidden_columns.get(name) or part.columns.get(name) or [None] * len(part)
        columns[name] = cells
    return columns
