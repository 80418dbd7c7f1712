"""Predictions and references as a caller gives them: paths, dicts or lists."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from capcritic.common.errors import DataError
from capcritic.common.readers import read_predictions, read_references, with_ids
from capcritic.common.readers.merging import merge_rows
from capcritic.common.readers.records import rows_of_document, rows_of_list, rows_of_pairs
from capcritic.common.readers.rows import Purpose
from capcritic.reward_server.evaluation.pairing import Source

Captions = str | PathLike[str] | Mapping[Any, Any] | Iterable[Any]


def load_both(predictions: Captions, references: Captions) -> tuple[Source, Source]:
    first, first_by_position = _load(predictions, "predictions", "predictions")
    second, second_by_position = _load(references, "references", "references")
    if first_by_position != second_by_position:
        raise DataError(
            "A plain list of captions has no ids. Give predictions and references as lists, or both with ids."
        )
    if first_by_position and len(first.rows) != len(second.rows):
        raise DataError(
            f"There are {len(first.rows):,} predictions and {len(second.rows):,} lists of references. "
            "Give one list of references for each prediction."
        )
    return first, second


def load(captions: Captions, name: str, purpose: Purpose) -> Source:
    return _load(captions, name, purpose)[0]


def _load(captions: Captions, name: str, purpose: Purpose) -> tuple[Source, bool]:
    """The rows, and whether their ids are only their positions."""
    if isinstance(captions, str | PathLike):
        read = read_predictions if purpose == "predictions" else read_references
        return Source(str(captions), read(Path(captions))), False

    by_position = False
    if isinstance(captions, Mapping):
        rows = rows_of_document(captions, name, purpose) or rows_of_pairs(captions.items(), name)
    elif isinstance(captions, Iterable):
        items = list(captions)
        by_position = not any(isinstance(item, Mapping) for item in items)
        rows = rows_of_pairs(enumerate(items), name) if by_position else rows_of_list(items, name, purpose)
    else:
        raise DataError(f"{name}: expected a path, a dict or a list, not {type(captions).__name__}.")
    if not rows:
        raise DataError(f"{name}: there are no captions.")
    return Source(name, rows if purpose == "predictions" else with_ids(merge_rows(rows, ""))), by_position
