"""JSON documents, and JSON Lines."""

import json
import re
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from capcritic.common.errors import DataError
from capcritic.common.readers.lines import numbered_lines
from capcritic.common.readers.records import row_of_record, rows_of_document, rows_of_list, rows_of_pairs
from capcritic.common.readers.rows import Purpose, Row

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
looks_like_json = re.compile(r'\s*(?:\[\s*)?\{\s*"').match
# A line that opens and closes an object, and then a line that opens another.
_starts_with_two_records = re.compile(r"\s*+\{[^\r\n]*+(?<![{\[,:])[\r\n][\s,;]*+\{").match
_is_laid_out_as_a_document = re.compile(r"\s*+(?:\[|\{\s*?[\r\n])").match


def read_json(text: str, path: Path, purpose: Purpose) -> list[Row]:
    named_as_lines = path.suffix.lower() in JSON_SUFFIXES[1:] and not _is_laid_out_as_a_document(text)
    if named_as_lines or _starts_with_two_records(text) or not text.strip():
        lines = numbered_lines(text, path)
        return [row_of_record(_parse(line, place, one_line=True), place, purpose) for place, line in lines]

    document = _parse(text, str(path), one_line=False)
    if isinstance(document, list):
        return rows_of_list(document, f"{path}, record ", purpose)
    if not isinstance(document, dict):
        raise DataError(f"{path} holds neither a JSON object nor a list.")
    rows = rows_of_document(document, str(path), purpose)
    return rows_of_pairs(_pairs_as_written(text), str(path)) if rows is None else rows


def _parse(text: str, place: str, one_line: bool) -> Any:
    try:
        return from_json(text)  # Refuses nesting deeper than 200.
    except ValueError as error:
        problem = str(error).replace("line 1 ", "") if one_line else str(error)
        problem = problem.replace("recursion limit exceeded", "nested deeper than the limit of 200 levels")
        raise DataError(f"{place}: not valid JSON ({problem}).") from error


def _pairs_as_written(text: str) -> list[tuple[str, Any]]:
    """The outermost object's members. A dict would silently keep only the last of an id that is given twice."""
    outermost: list[tuple[str, Any]] = []

    def remember(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal outermost
        outermost = pairs  # It is the last to close.
        return dict(pairs)

    json.loads(text, object_pairs_hook=remember)
    return outermost
