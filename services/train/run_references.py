"""Stores a run's training captions in its folder, where `capcritic serve --run` reads them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import BaseModel

from capcritic.common.completions.setting import TAGS
from capcritic.common.files import read_record, write_json
from capcritic.common.readers import read_references
from capcritic.common.readers.documents import table_from_pairs
from capcritic.common.readers.options import ReadOptions
from capcritic.common.readers.rows import Row

_FILE_NAME = "references.json"


class RunReferences(BaseModel):
    """The content of `references.json`."""

    format_version: int = 1
    references: Mapping[str, Sequence[str]]
    """The training captions, by image id."""


def write_run_references(run: Path, references: Mapping[str, Sequence[str]]) -> None:
    """Writes the training captions to the run's folder, unless they are there already."""
    path = run / _FILE_NAME
    if not path.exists():
        write_json(path, RunReferences(references=references).model_dump(mode="json"))


def read_run_references(run: Path) -> list[Row] | None:
    """Returns the training captions of the run in this folder, or None if the run has not begun."""
    path = run / _FILE_NAME
    if not path.exists():
        return None

    references = read_record(RunReferences, path).references
    # The run has read and cleaned these captions already, so they must not be split or trimmed again.
    reading = ReadOptions(reference_separator="", extract=TAGS)
    return read_references(table_from_pairs(references.items(), str(path)), reading)
