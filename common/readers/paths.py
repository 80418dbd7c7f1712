"""Reads fields inside records by JMESPath expressions, which may go through lists and through JSON held in a cell."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from pydantic_core import from_json

from capcritic.common.errors import DataError, format_indented_list
from capcritic.common.readers.cells import MISSING, parse_list_literal
from capcritic.common.readers.options import format_option
from capcritic.common.readers.prose import is_sentence
from capcritic.common.readers.table import Columns, Table

MAX_PATH_CHARACTERS = 500
_MAX_SEARCH_DEPTH = 10
_MAX_PATHS_SHOWN = 6
# A JSON object or list, which may be inside a Markdown code fence.
_JSON_TEXT = re.compile(r"\s*+(?:```(?:json)?)?\s*+(?P<json>[\[{].*[\]}])\s*+(?:```)?\s*+", re.DOTALL)
_is_identifier = re.compile(r"[A-Za-z_]\w*", re.ASCII).fullmatch


def add_path_columns(table: Table, names: Iterable[str]) -> Table:
    """Returns the table with a column for each name that is a path and that leads to a value in some record."""
    new_columns: Columns = {}
    for name in dict.fromkeys(names):
        is_path = "." in name or "[" in name
        if not is_path or table.find(name):
            continue
        values = _evaluate_path(name, table)
        if any(value is not None for value in values):
            new_columns[name] = values

    if not new_columns:
        return table
    return replace(table, columns=table.columns | new_columns, has_column_names=True)


def decode_json_strings(value: Any, depth: int = 0) -> Any:
    """Returns the value with each string in it that spells a JSON object or a list replaced by that object or list."""
    if isinstance(value, str):
        value = _decode_string(value)
    if depth > _MAX_SEARCH_DEPTH:
        return value
    if isinstance(value, Mapping):
        return {key: decode_json_strings(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [decode_json_strings(item, depth + 1) for item in value]
    return value


def column_to_path(name: str) -> str:
    """Returns the path to a column, which may be nested or be a path already."""
    if "[" in name:
        return name
    return ".".join(quote_key(key) for key in name.split("."))


def quote_key(key: object) -> str:
    """Returns a key as one step of a path, in quotes unless it is an identifier."""
    text = str(key)
    return text if _is_identifier(text) else json.dumps(text)


def suggest_paths(cell_by_column: Mapping[str, Any], flag: str) -> str:
    """Returns the end of an error message, which lists the paths to sentences inside these cells, if there are any."""
    sentence_by_path: dict[str, str] = {}
    for column, cell in cell_by_column.items():
        value = decode_json_strings(cell)
        if not isinstance(value, str):
            sentence_by_path.update(islice(_find_sentences(value, column_to_path(column)), _MAX_PATHS_SHOWN))
    if not sentence_by_path:
        return ""

    choices = [f"{path}, such as {sentence!r:.80}" for path, sentence in sentence_by_path.items()]
    first_path = next(iter(sentence_by_path))
    example = format_option(flag, shlex.quote(first_path))
    return f"\nThese paths lead to text:{format_indented_list(choices, _MAX_PATHS_SHOWN)}\nName one, as with {example}."


def _find_sentences(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, str]]:
    """Yields the path and the text of each sentence inside a value."""
    if isinstance(value, str) and is_sentence(value):
        yield path, value
    elif isinstance(value, Mapping) and depth < _MAX_SEARCH_DEPTH:
        for key, item in value.items():
            yield from _find_sentences(item, f"{path}.{quote_key(key)}", depth + 1)
    elif isinstance(value, list) and depth < _MAX_SEARCH_DEPTH:
        for item in value[:3]:
            yield from _find_sentences(item, f"{path}[]", depth + 1)


def _decode_string(text: str) -> Any:
    """Returns the object or list that the text spells, or else the text itself."""
    match = _JSON_TEXT.fullmatch(text)
    if match is None:
        return text
    try:
        return from_json(match["json"])
    except ValueError:
        pass

    # pandas writes a dict or a list as Python prints it.
    try:
        wrapped = parse_list_literal(f"[{match['json']}]")
    except DataError:
        return text
    return wrapped[0] if isinstance(wrapped, list) and wrapped else text


def _evaluate_path(path: str, table: Table) -> list[Any]:
    """Returns the path's value in each record, or an empty list if the path cannot apply to this table."""
    import jmespath  # jmespath is imported here because most files need no path, and a command should start quickly.

    try:
        expression = jmespath.compile(path[: MAX_PATH_CHARACTERS + 1])
    except (jmespath.exceptions.JMESPathError, RecursionError):
        return []  # The name may be a column of another file. If no file has it, a later error says so.
    if len(path) > MAX_PATH_CHARACTERS:
        raise DataError(f"The path {path!r:.80} is longer than the limit of {MAX_PATH_CHARACTERS} characters.")

    used_columns = [name for name in table.columns if quote_key(name.partition(".")[0]) in path and "[" not in name]
    if not used_columns:
        return []

    values = []
    for row in range(len(table)):
        record = _rebuild_record(table, used_columns, row)
        try:
            value = expression.search(record)
            if value is None or value == []:
                value = expression.search(decode_json_strings(record))
        except jmespath.exceptions.JMESPathError as error:
            raise DataError(f"{table.place(row)}: the path {path!r:.80} does not fit ({error!s:.200}).") from None
        values.append(None if value == [] else value)
    return values


def _rebuild_record(table: Table, columns: Iterable[str], row: int) -> dict[str, Any]:
    """Returns a row as a nested record again, from flattened columns such as `response.body.choices`."""
    record: dict[str, Any] = {}
    for column in columns:
        *parent_keys, key = column.split(".")
        parent = record
        for parent_key in parent_keys:
            child = parent.setdefault(parent_key, {})
            # Where the key already holds something other than a record, that value stays and this cell is dropped.
            parent = child if isinstance(child, dict) else {}

        cell = table.columns[column][row]
        if cell is not MISSING:
            parent.setdefault(key, dict(cell) if isinstance(cell, dict) else cell)
    return record
