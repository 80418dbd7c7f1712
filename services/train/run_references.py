"""A run's training captions, kept in its folder for `serve --run`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import BaseModel

from capcritic.common.completions.setting import TAGS
from capcritic.common.files import read_record, write_json
from capcritic.common.readers import read_references
from capcritic.common.readers.documents import table_of_pairs
from capcritic.common.readers.options import Reading
from capcritic.common.readers.rows import Row

REFERENCES = "references.json"


class RunReferences(BaseModel):
    format_version: int = 1
    references: Mapping[str, Sequence[str]]


def keep_references(run: Path, references: Mapping[str, Sequence[str]]) -> None:
    if not (run / REFERENCES).exists():
        write_json(run / REFERENCES, RunReferences(references=references).model_dump(mode="json"))


def kept_references(run: Path) -> list[Row] | None:
    """None until the run has begun."""
    if not (run / REFERENCES).exists():
        return None
    kept = read_record(RunReferences, run / REFERENCES).references
    as_the_run_has_them = Reading(reference_separator="", extract=TAGS)
    return read_references(table_of_pairs(kept.items(), str(run / REFERENCES)), as_the_run_has_them)
