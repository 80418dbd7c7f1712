"""JSON documents, and JSON Lines."""

import json
import re
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from capcritic.common.errors import DataError
from capcritic.common.readers.documents import table_of_list, table_of_mapping
from capcritic.common.readers.lines import Lines
from capcritic.common.readers.options import Reading
from capcritic.common.readers.rows import Purpose
from capcritic.common.readers.table import Table

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
looks_like_json = re.compile(r'\s*(?:\[\s*)?\{\s*"').match
# A line that opens and closes an object, and then a line that opens another.
_starts_with_two_records = re.compile(r"\s*+\{[^\r\n]*+(?<![{\[,:])[\r\n][\s,;]*+\{").match
_is_laid_out_as_a_document = re.compile(r"\s*+(?:\[(?![^\r\n]*\]\s*[\r\n]\s*\[)|\{\s*?[\r\n])").match


def suffix_of(path: Path) -> str:
    """That of the text, also where it is compressed."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_json(text: str, path: Path, purpose: Purpose, reading: Reading) -> Table:
    named_as_lines = suffix_of(path) in JSON_SUFFIXES[1:] and not _is_laid_out_as_a_document(text)
    content = text.strip()
    has_lines = "\n" in content or "\r" in content  # Far quicker than the pattern, on a document of one line.
    if named_as_lines or not content or (has_lines and _starts_with_two_records(content)):
        lines = Lines.of(text, path)
        filled = lines.filled()
        records = [parse_json(line, lines.place(at), one_line=True) for at, line in filled]
        return table_of_list(records, str(path), lambda row: lines.place(filled[row][0]))

    document = parse_json(text, str(path))
    if isinstance(document, list):
        return table_of_list(document, str(path), lambda row: f"{path}, record [{row}]")
    if not isinstance(document, dict):
        raise DataError(f"{path} holds neither a JSON object nor a list.")
    return table_of_mapping(document, str(path), purpose, reading, lambda: _pairs_as_written(text))


def parse_json(text: str, place: str, one_line: bool = False) -> Any:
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
