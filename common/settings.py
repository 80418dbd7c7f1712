"""Defines the base class of all settings, applies `--set` overrides, and explains what is wrong with a setting."""

import tomllib
from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from capcritic.common.errors import SettingError, format_indented_list, suggest

Layer = dict[str, Any]
"""Values for some settings, in nested dicts as a TOML file gives them."""
Override = str | tuple[str, Any]
"""A value for one setting: either `key=value` as it is typed, or a pair of a dotted key and a value."""
ModelT = TypeVar("ModelT", bound=BaseModel)
_MAX_KEY_DEPTH = 8


class Settings(BaseModel):
    """The base class of a group of settings. It is immutable, and rejects unknown keys, so that no typo is ignored."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class DataSettings(Settings):
    """The settings for checking and splitting the training data. docs/recipes.md says what each one does."""

    max_skipped: float = Field(default=0.01, ge=0, le=1)
    split_seed: int = 0
    separate_copies: bool = True


def validate_settings(settings_class: type[ModelT], layer: Mapping[str, Any], source: str) -> ModelT:
    """Returns the layer as an instance of the class.

    Raises `SettingError` if it is invalid, and the message calls the layer `source`.
    """
    try:
        return settings_class.model_validate(layer, extra="forbid")
    except ValidationError as error:
        lines = [_explain_error(settings_class, details) for details in error.errors()]
        # pydantic's own error repeats each value, which may be a key that was put in the wrong place.
        raise SettingError(f"Wrong settings in {source}:{format_indented_list(lines)}") from None


def with_overrides_applied(base: Layer, overrides: Iterable[Override]) -> Layer:
    """Returns a copy of `base` with each override applied in turn."""
    result = deepcopy(base)
    for override in overrides:
        path, value = _parse_override(override)

        table = result
        for name in path[:-1]:
            if not isinstance(table.get(name), dict):
                table[name] = {}
            table = table[name]
        table[path[-1]] = value
    return result


def _parse_override(override: Override) -> tuple[list[str], Any]:
    """Returns the parts of the override's dotted key, and its value."""
    if isinstance(override, str):
        key, equals, text = override.partition("=")
        key = key.strip()
        value = _parse_value(text.strip())
        has_value = bool(equals)
    else:
        key, value = override
        has_value = True

    path = _split_key(key)
    is_whole_section = isinstance(value, dict) and len(path) == 1
    if not has_value or not path[-1] or len(path) > _MAX_KEY_DEPTH or is_whole_section:
        raise SettingError(f"--set takes key=value for one setting, such as rl.gamma=0.9, not {override!r}.")
    return path, value


def _parse_value(text: str) -> Any:
    """Reads a TOML value or `none`. Any other text is a string, so that strings need no quotes."""
    if text.lower() == "none":
        return None
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return text


def _split_key(key: str) -> list[str]:
    """Splits a dotted key. In `my.module:Reward.margin`, the name of the user's reward stays in one piece."""
    module, colon, rest = key.rpartition(":")
    first_part, *later_parts = rest.split(".")
    if not later_parts:
        return key.split(".")
    return [module + colon + first_part, *later_parts]


def _explain_error(settings_class: type[BaseModel], error: ErrorDetails) -> str:
    """Returns one line that says which setting is wrong, and why."""
    key = ".".join(str(part) for part in error["loc"])
    if error["type"] == "extra_forbidden":
        is_table = isinstance(error["input"], Mapping)
        return f"{key}: no such setting. {_suggest_key(settings_class, key, is_table)}"
    if error["type"] == "value_error":
        reason = error["ctx"]["error"]
        return f"{key}: {reason}" if key else str(reason)
    if error["type"] == "missing":
        return f"{key}: it has no default, so give it."
    return f"{key}: {error['msg']}, not {error['input']!r:.80}."


def _suggest_key(settings_class: type[BaseModel], unknown_key: str, is_table: bool) -> str:
    """Returns a hint at the setting that was meant: the same name in another section, or a similar name."""
    section, _, name = unknown_key.lower().rpartition(".")
    if is_table and not section:
        return suggest(name, settings_class.model_fields)

    known_keys = _dotted_keys(settings_class)
    name_as_typed = unknown_key.rpartition(".")[2]
    in_other_sections = [f"'{key}'" for key in known_keys if key.endswith(f".{name}")]
    if in_other_sections and name_as_typed == name:
        return f"Did you mean {' or '.join(in_other_sections)}?"

    prefix = f"{section}." if section else ""
    return suggest(name, [key.removeprefix(prefix) for key in known_keys if key.startswith(prefix)])


def _dotted_keys(settings_class: type[BaseModel], prefix: str = "") -> list[str]:
    keys = []
    for name, field in settings_class.model_fields.items():
        if isinstance(field.default, BaseModel):
            keys += _dotted_keys(type(field.default), f"{prefix}{name}.")
        else:
            keys.append(prefix + name)
    return keys
