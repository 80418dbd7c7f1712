"""Writes a resolved recipe as TOML, with a comment beside each value."""

import re
from collections.abc import Mapping
from typing import Any

from capcritic.common.errors import SettingError
from capcritic.reward_server.rewards.registry import BUILT_IN
from capcritic.services.recipes.schema import USER_TABLES, Recipe, flatten_layer

_HEADER = "# Every setting of this run, each with where its value comes from. The file can be given as --recipe."
_BARE_KEY = re.compile(r"[A-Za-z0-9_-]+")
_ESCAPES = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t"}


def format_recipe(recipe: Recipe, comments: Mapping[str, str]) -> str:
    """Returns a recipe file that resolves to exactly these values. `comments` has one for each dotted key."""
    values = recipe.model_dump(mode="json")
    user_tables = values.pop(USER_TABLES)

    # The rewards' tables go last, since a run uses few of them.
    table_names = [name for name, value in values.items() if isinstance(value, dict)]
    table_names.sort(key=lambda name: name in BUILT_IN)
    tables = {name: values[name] for name in table_names} | user_tables

    lines = [_HEADER, ""]
    for key, value in values.items():
        if key not in tables:
            lines.append(_format_setting(key, value, comments[key]))

    lines += ["", "[recipe]", "fit_to_data = false  # The values below are fitted already."]
    unset_keys = _keys_to_unset(tables)
    if unset_keys:
        lines.append(f"unset = {_format_value(unset_keys)}  # These are none, for which TOML has no value.")

    for name, table in tables.items():
        lines += ["", f"[{_format_key(name)}]"]
        for key, value in table.items():
            lines.append(_format_setting(key, value, comments[f"{name}.{key}"]))
    return "\n".join(lines) + "\n"


def _keys_to_unset(tables: Mapping[str, Any]) -> list[str]:
    """Returns the dotted keys whose value is none although their default is not."""
    defaults = flatten_layer(Recipe().model_dump())
    none_by_default = {key for key, value in defaults.items() if value is None}
    return [key for key in _keys_with_none(tables) if key not in none_by_default]


def _keys_with_none(table: Mapping[str, Any], prefix: str = "") -> list[str]:
    keys = []
    for key, value in table.items():
        if value is None:
            keys.append(prefix + key)
        elif isinstance(value, Mapping):
            keys += _keys_with_none(value, f"{prefix}{key}.")
    return keys


def _format_setting(key: str, value: Any, comment: str) -> str:
    if value is None:
        return f"# {_format_key(key)} is not set  # {comment}"
    return f"{_format_key(key)} = {_format_value(value)}  # {comment}"


def _format_key(key: str) -> str:
    return key if _BARE_KEY.fullmatch(key) else _format_string(key)


def _format_value(value: Any) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float):
        return repr(value)
    if isinstance(value, str):
        return _format_string(value)
    if isinstance(value, list):
        return "[" + ", ".join(_format_value(item) for item in value) + "]"
    if isinstance(value, Mapping):
        pairs = [f"{_format_key(key)} = {_format_value(item)}" for key, item in value.items() if item is not None]
        return "{" + ", ".join(pairs) + "}"
    raise SettingError(f"A setting holds {value!r:.80} inside a list, which a TOML file cannot express.")


def _format_string(text: str) -> str:
    """Quotes the text. Characters that are not printable are escaped, so that none can command a terminal."""
    characters = []
    for character in text:
        if character in _ESCAPES:
            characters.append(_ESCAPES[character])
        elif character.isprintable():
            characters.append(character)
        else:
            characters.append(f"\\U{ord(character):08X}")
    return '"' + "".join(characters) + '"'
