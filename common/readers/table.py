"""Records in columns. Every file, frame and dict becomes one of these before any column is given a role."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain
from typing import Any, Self

from capcritic.common.errors import DataError
from capcritic.common.readers.cells import MISSING, is_null, is_one_caption, photo_in_messages
from capcritic.common.readers.names import plain

KEY = "(key)"
"""The column of a dict's keys, or of a frame's index."""
_SAMPLE_SIZE = 60
_MOST_NESTED_KEYS, _DEEPEST_NESTING = 50, 3
_MOST_EMPTY_CELLS_FOR_ONE_FILLED = 20


@dataclass(frozen=True)
class Table:
    source: str
    """Its name in messages."""
    columns: dict[str, Sequence[Any]]
    place: Callable[[int], str]
    """Where a record is, for messages."""
    named: bool = True
    """False where the format has no names for columns, so that the reader made them up."""
    from_text: bool = False
    """Every cell is text, so an id such as "42" may have been a number."""
    splits: Sequence[str | None] | None = None
    """Each record's, where the layout gives them and no column does."""
    spare_lines: int = 0
    """Blank lines at the end of a text file. They may be empty captions, or nothing."""
    hidden_columns: dict[str, Sequence[Any]] = field(default_factory=dict)
    """Fields that only `Reading.kept_columns` can reach, and that are never given a role.

    They are nested records as they were before flattening, and fields that a format's reader leaves out of `columns`.
    """

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    @property
    def is_lines(self) -> bool:
        """Text with a caption on each line, and nothing else."""
        return self.from_text and not self.named and len(self.columns) == 1

    @classmethod
    def of_records(cls, records: Sequence[Mapping[Any, Any]], source: str, place: Callable[[int], str]) -> Self:
        keys = dict.fromkeys(chain.from_iterable(records))
        if len(keys) * len(records) > _MOST_EMPTY_CELLS_FOR_ONE_FILLED * sum(map(len, records)) + 100_000:
            raise DataError(f"{source}: its records have {len(keys):,} different keys, and few of them in common.")
        return cls.of_columns([(key, [record.get(key, MISSING) for record in records]) for key in keys], source, place)

    @classmethod
    def of_columns(
        cls, given: Iterable[tuple[object, Sequence[Any]]], source: str, place: Callable[[int], str]
    ) -> Self:
        """A record within a record gives columns such as `doc.image_id`."""
        columns: dict[str, Sequence[Any]] = {}
        spellings: dict[str, str] = {}
        flat_columns: list[tuple[str, Sequence[Any]]] = []
        nested_columns: dict[str, Sequence[Any]] = {}
        for key, values in given:
            name = str(key).strip()
            flattened = list(_flattened(name, values))
            flat_columns += flattened
            if flattened[0][0] != name:
                nested_columns[name] = values
        for name, values in flat_columns:
            first = spellings.setdefault(plain(name), name)
            if first in columns and (joined := as_one_column([columns[first], values])):
                columns[first] = joined  # Records that spell one key in two ways.
            else:
                columns[f"{name} {len(columns) + 1}" if name in columns else name] = values
        return cls(source, columns, place, hidden_columns=nested_columns)

    @classmethod
    def joined(cls, parts: Sequence[Self], source: str) -> Self:
        """One below the other. A column that a part lacks, such as a test split's captions, is empty there."""
        if len(parts) == 1:
            return replace(parts[0], source=source)
        names = {plain(name) + str(name == KEY): name for part in parts[::-1] for name in part.columns}
        starts = [0, *accumulate(map(len, parts))]

        def place(row: int) -> str:
            number = bisect_right(starts, row) - 1
            return parts[number].place(row - starts[number])

        def stacked(name: str) -> list[Any]:
            return [value for part in parts for value in part.columns.get(part.find(name) or name, [None] * len(part))]

        splits = [split for part in parts for split in part.splits or [None] * len(part)]
        named, from_text = any(part.named for part in parts), all(part.from_text for part in parts)
        columns: dict[str, Sequence[Any]] = {name: stacked(name) for name in names.values()}
        return cls(source, columns, place, named, from_text, splits if any(splits) else None, 0, _stack_hidden(parts))

    def unflattened_columns(self) -> dict[str, Sequence[Any]]:
        """Returns every field as the data has it, with nested records whole."""
        hidden = self.hidden_columns
        return {name: cells for name, cells in self.columns.items() if name.partition(".")[0] not in hidden} | hidden

    def in_split(self, split: str | None) -> Self:
        return replace(self, splits=[split] * len(self)) if split else self

    def only(self, rows: Sequence[int]) -> Self:
        columns: dict[str, Sequence[Any]] = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        splits = self.splits and [self.splits[row] for row in rows]
        hidden: dict[str, Sequence[Any]] = {}
        for name, cells in self.hidden_columns.items():
            hidden[name] = [cells[row] for row in rows]
        return replace(
            self, columns=columns, place=lambda row: self.place(rows[row]), splits=splits, hidden_columns=hidden
        )

    def find(self, name: str) -> str | None:
        """The column that a user means, whatever its letter case and spacing."""
        return name if name in self.columns else next((own for own in self.columns if plain(own) == plain(name)), None)

    def sample(self, name: str) -> list[Any]:
        return sample_of(self.columns[name])


def _stack_hidden(parts: Sequence[Table]) -> dict[str, Sequence[Any]]:
    stacked: dict[str, Sequence[Any]] = {}
    for name in dict.fromkeys(chain.from_iterable(part.hidden_columns for part in parts)):
        cells: list[Any] = []
        for part in parts:
            # A field that is flattened in one part may be an ordinary column in another.
            cells += part.hidden_columns.get(name) or part.columns.get(name) or [None] * len(part)
        stacked[name] = cells
    return stacked


def sample_of(values: Sequence[Any]) -> list[Any]:
    """Some filled cells, from all parts of a column."""

    def filled(cells: Sequence[Any]) -> list[Any]:
        return [cell for cell in cells if not is_null(cell) and not (isinstance(cell, str | list) and not cell)]

    step = len(values) // _SAMPLE_SIZE | 1
    return filled(values[::step]) or filled(values)[:_SAMPLE_SIZE]


def as_one_column(columns: Sequence[Sequence[Any]]) -> list[Any] | None:
    """The columns as one, if no record has two of them."""
    merged = []
    for cells in zip(*columns, strict=True):
        present = [cell for cell in cells if cell is not MISSING]
        if len(present) > 1:
            return None
        merged.append(present[0] if present else MISSING)
    return merged


def _flattened(name: str, values: Sequence[Any], depth: int = 0) -> Iterable[tuple[str, Sequence[Any]]]:
    sample = sample_of(values)
    nested = sample and all(isinstance(cell, Mapping) and not is_one_caption(cell) for cell in sample)
    keys = dict.fromkeys(key for cell in sample for key in cell) if nested else {}
    if not 0 < len(keys) <= _MOST_NESTED_KEYS or depth == _DEEPEST_NESTING:
        yield name, values
        if sample and photo_in_messages(sample[0]):
            yield f"{name}.image", [*map(photo_in_messages, values)]
        return
    if len(sample) < len(values):  # A key that few records have, such as `error`, may be missing from the sample.
        every_key = dict.fromkeys(chain.from_iterable(cell for cell in values if isinstance(cell, dict)))
        keys = keys | every_key if len(every_key) <= _MOST_NESTED_KEYS else keys
    for key in keys:
        inner = [cell.get(key) if isinstance(cell, Mapping) else None for cell in values]
        yield from _flattened(f"{name}.{key}", inner, depth + 1)
