"""Reads JSON documents and JSON Lines."""

import json
import re
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from capcritic.common.errors import DataError
from capcritic.common.readers.documents import table_from_list, table_from_mapping
from capcritic.common.readers.lines import Lines
from capcritic.common.readers.options import ReadOptions
from capcritic.common.readers.rows import Purpose
from capcritic.common.readers.table import Table

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
JSON_SUFFIXES = (".json", *_JSON_LINES_SUFFIXES)
looks_like_json = re.compile(r'\s*(?:\[\s*)?\{\s*"').match
# A line that opens and closes an object, and then a line that opens another.
_starts_with_two_records = re.compile(r"\s*+\{[^\r\n]*+(?<![{\[,:])[\r\n][\s,;]*+\{").match
# A list that is not followed by another on the next line, or an opening brace on a line of its own.
_starts_as_one_document = re.compile(r"\s*+(?:\[(?![^\r\n]*\]\s*[\r\n]\s*\[)|\{\s*?[\r\n])").match


def uncompressed_suffix(path: Path) -> str:
    """Returns a file's suffix in lower case, ignoring a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_json(text: str, path: Path, purpose: Purpose, reading: ReadOptions) -> Table:
    """Reads a file's text as JSON Lines or as one document. The text decides, since files are often misnamed."""
    if _is_json_lines(text, path):
        return _read_json_lines(text, path)

    document = parse_json(text, str(path))
    if isinstance(document, list):
        return table_from_list(document, str(path), lambda row: f"{path}, record [{row}]")
    if not isinstance(document, dict):
        raise DataError(f"{path} holds neither a JSON object nor a list.")
    return table_from_mapping(document, str(path), purpose, reading, lambda: _top_level_items(text))


def parse_json(text: str, place: str, one_line: bool = False) -> Any:
    """Parses JSON, or raises a `DataError` that names `place`. With `one_line`, `place` already names the line."""
    try:
        return from_json(text)  # `from_json` refuses nesting deeper than 200 levels.
    except ValueError as error:
        problem = str(error).replace("line 1 ", "") if one_line else str(error)
        problem = problem.replace("recursion limit exceeded", "nested deeper than the limit of 200 levels")
        raise DataError(f"{place}: not valid JSON ({problem}).") from error


def _is_json_lines(text: str, path: Path) -> bool:
    if uncompressed_suffix(path) in _JSON_LINES_SUFFIXES and not _starts_as_one_document(text):
        return True
    content = text.strip()
    if not content:
        return True
    has_several_lines = "\n" in content or "\r" in content  # On one long line, this is far quicker than the pattern.
    return has_several_lines and bool(_starts_with_two_records(content))


def _read_json_lines(text: str, path: Path) -> Table:
    lines = Lines.from_text(text, path)
    numbered_lines = lines.non_blank()
    records = [parse_json(line, lines.place(index), one_line=True) for index, line in numbered_lines]

    def place(row: int) -> str:
        index, _ = numbered_lines[row]
        return lines.place(index)

    return table_from_list(records, str(path), place)


def _top_level_items(text: str) -> list[tuple[str, Any]]:
    """Returns the outermost object's items. A dict would silently keep only the last of an id that is given twice."""
    last_items: list[tuple[str, Any]] = []

    def remember_items(items: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal last_items
        last_items = items  # The outermost object is the last to close.
        return dict(items)

    json.loads(text, object_pairs_hook=remember_items)
    return last_items
