"""Names a field inside a record by a JMESPath expression, which may go through lists and JSON held in a cell."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from pydantic_core import from_json

from capcritic.common.errors import DataError, bulleted
from capcritic.common.readers.cells import MISSING, as_list
from capcritic.common.readers.options import option
from capcritic.common.readers.prose import is_a_sentence
from capcritic.common.readers.table import Table

MAX_PATH_CHARACTERS = 500
_DEEPEST_SEARCH = 10
_MOST_PATHS_SHOWN = 6
_FENCED_JSON = re.compile(r"\s*+(?:```(?:json)?)?\s*+(?P<json>[\[{].*[\]}])\s*+(?:```)?\s*+", re.DOTALL)
_is_an_identifier = re.compile(r"[A-Za-z_]\w*", re.ASCII).fullmatch


def with_paths(table: Table, names: Iterable[str]) -> Table:
    """The table with a column for each name that is a path, and that leads to a value in some record."""
    paths = [name for name in dict.fromkeys(names) if ("." in name or "[" in name) and not table.find(name)]
    columns = {path: _values_at(path, table) for path in paths}
    reached = {path: values for path, values in columns.items() if any(value is not None for value in values)}
    return replace(table, columns=table.columns | reached, named=True) if reached else table


def decoded(value: Any, depth: int = 0) -> Any:
    """The value with every text in it that spells a JSON object or a list replaced by that."""
    if isinstance(value, str):
        value = _parsed(value)
    if depth > _DEEPEST_SEARCH:
        return value
    if isinstance(value, Mapping):
        return {key: decoded(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [decoded(item, depth + 1) for item in value]
    return value


def path_of_column(name: str) -> str:
    """A nested column's name as a path, with any part that is no plain word in quotes."""
    return name if "[" in name else ".".join(map(path_step, name.split(".")))


def path_step(key: object) -> str:
    return str(key) if _is_an_identifier(str(key)) else json.dumps(str(key))


def advice_on_paths(cells: Mapping[str, Any], flag: str) -> str:
    """The end of an error: the paths that lead to sentences inside these cells, which are by column, if any do."""
    sentences: dict[str, str] = {}
    for name, cell in cells.items():
        inside = decoded(cell)
        if not isinstance(inside, str):
            sentences.update(islice(_sentences_in(inside, path_of_column(name)), _MOST_PATHS_SHOWN))
    if not sentences:
        return ""
    choices = [f"{path}, such as {text!r:.80}" for path, text in sentences.items()]
    example = option(flag, shlex.quote(next(iter(sentences))))
    return f"\nThese paths lead to text:{bulleted(choices, _MOST_PATHS_SHOWN)}\nName one, as with {example}."


def _sentences_in(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, str]]:
    if isinstance(value, str) and is_a_sentence(value):
        yield path, value
    elif isinstance(value, Mapping) and depth < _DEEPEST_SEARCH:
        for key, item in value.items():
            yield from _sentences_in(item, f"{path}.{path_step(key)}", depth + 1)
    elif isinstance(value, list) and depth < _DEEPEST_SEARCH:
        for item in value[:3]:
            yield from _sentences_in(item, f"{path}[]", depth + 1)


def _parsed(text: str) -> Any:
    spelt = _FENCED_JSON.fullmatch(text)
    if spelt is None:
        return text
    try:
        return from_json(spelt["json"])
    except ValueError:
        pass
    try:
        listed = as_list(f"[{spelt['json']}]")  # pandas writes a dict or a list as Python prints it.
    except DataError:
        return text
    return listed[0] if isinstance(listed, list) and listed else text


def _values_at(path: str, table: Table) -> list[Any]:
    import jmespath  # Only here, since most files need no path and a command should start quickly.

    try:
        expression = jmespath.compile(path[: MAX_PATH_CHARACTERS + 1])
    except (jmespath.exceptions.JMESPathError, RecursionError):
        return []  # It may be a column of another file. If no file has it, the error says so.
    if len(path) > MAX_PATH_CHARACTERS:
        raise DataError(f"The path {path!r:.80} is longer than the limit of {MAX_PATH_CHARACTERS} characters.")
    names = [name for name in table.columns if path_step(name.partition(".")[0]) in path and "[" not in name]
    values = []
    for row in range(len(table) if names else 0):
        record = _record_of(table, names, row)
        try:
            value = expression.search(record)
            if value is None or value == []:
                value = expression.search(decoded(record))
        except jmespath.exceptions.JMESPathError as error:
            raise DataError(f"{table.place(row)}: the path {path!r:.80} does not fit ({error!s:.200}).") from None
        values.append(None if value == [] else value)
    return values


def _record_of(table: Table, names: Iterable[str], row: int) -> dict[str, Any]:
    """Puts a row together again from columns such as `response.body.choices`."""
    record: dict[str, Any] = {}
    for name in names:
        *parents, key = name.split(".")
        inner = record
        for parent in parents:
            inner = inner.setdefault(parent, {}) if isinstance(inner.get(parent, {}), dict) else {}
        cell = table.columns[name][row]
        if cell is not MISSING:
            inner.setdefault(key, dict(cell) if isinstance(cell, dict) else cell)
    return record
