"""The base of every group of settings, how `--set` changes them, and errors that say how to mend a wrong one."""

import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from capcritic.common.errors import SettingError, bulleted, suggest

Layer = dict[str, Any]
"""Some settings, in tables as TOML has them."""
Override = str | tuple[str, Any]
"""`key=value` as it is typed, or a dotted key and its value."""
Kind = TypeVar("Kind", bound=BaseModel)
_MAX_KEY_DEPTH = 8


class Settings(BaseModel):
    """Immutable, finite, and with no unknown keys, so that a typo is never ignored."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class DataSettings(Settings):
    max_skipped: float = Field(default=0.01, ge=0, le=1)
    split_seed: int = 0
    separate_copies: bool = True


def validated(kind: type[Kind], layer: Mapping[str, Any], source: str) -> Kind:
    """`source` names the layer in messages."""
    try:
        return kind.model_validate(layer, extra="forbid")
    except ValidationError as error:
        lines = [_explain(kind, each) for each in error.errors()]
        raise SettingError(f"Wrong settings in {source}:{bulleted(lines)}") from error


def overridden(base: Layer, overrides: Iterable[Override]) -> Layer:
    changed = deepcopy(base)
    for (*tables, name), value in map(_parsed, overrides):
        table = changed
        for part in tables:
            if not isinstance(table.get(part), dict):
                table[part] = {}
            table = table[part]
        table[name] = value
    return changed


def _parsed(override: Override) -> tuple[Sequence[str], Any]:
    if isinstance(override, str):
        key, equals, text = (part.strip() for part in override.partition("="))
        try:
            value = None if text.lower() == "none" else tomllib.loads(f"value = {text}")["value"]
        except (tomllib.TOMLDecodeError, RecursionError):
            value = text  # A string needs no quotes.
    else:
        (key, value), equals = override, "="
    # The table of a user's reward is named as the reward is, so its module's dots do not part tables.
    module, colon, rest = key.rpartition(":")
    first, *later = rest.split(".")
    path = [module + colon + first, *later] if later else key.split(".")
    if not (path[-1] and equals) or len(path) > _MAX_KEY_DEPTH or (isinstance(value, dict) and len(path) == 1):
        raise SettingError(f"--set takes key=value for one setting, such as rl.gamma=0.9, not {override!r}.")
    return path, value


def _explain(kind: type[BaseModel], error: ErrorDetails) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        return f"{key}: no such setting. {_suggest_key(kind, key, isinstance(error['input'], Mapping))}"
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}".removeprefix(": ")
    if error["type"] == "missing":
        return f"{key}: it has no default, so give it."
    return f"{key}: {error['msg']}, not {error['input']!r:.80}."


def _suggest_key(kind: type[BaseModel], key: str, is_table: bool) -> str:
    section, _, name = key.lower().rpartition(".")
    if is_table and not section:
        return suggest(name, kind.model_fields)
    keys = [*_keys_of(kind)]
    if elsewhere := [f"'{each}'" for each in keys if each.endswith(f".{name}") and name == key.rpartition(".")[2]]:
        return f"Did you mean {' or '.join(elsewhere)}?"
    prefix = f"{section}." if section else ""
    return suggest(name, [each.removeprefix(prefix) for each in keys if each.startswith(prefix)])


def _keys_of(kind: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in kind.model_fields.items():
        is_table = isinstance(field.default, BaseModel)
        yield from _keys_of(type(field.default), f"{prefix}{name}.") if is_table else [prefix + name]
