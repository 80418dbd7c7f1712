"""Recipes: the built-in TOML files beside this one, and how a recipe is layered and checked."""

import copy
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from itertools import filterfalse
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError, model_validator
from pydantic_core import ErrorDetails

from capcritic.common.errors import RewardError, SettingError, bulleted, suggest
from capcritic.common.settings import DataSettings, Settings
from capcritic.embedder.backbone import EncoderSettings
from capcritic.embedder.detector import DetectorSettings
from capcritic.learner.settings import CheckpointSettings, DecodingSettings, ModelSettings, RlSettings, XeSettings
from capcritic.reward_server.hinge.settings import HingeSettings
from capcritic.reward_server.own_rewards import is_own
from capcritic.reward_server.rewards import find_reward

Layer = dict[str, Any]
Change = tuple[Sequence[str], Any]
"""A setting's path and its value."""
Override = str | Change
_MAX_RECIPE_BYTES = 100_000
_MAX_KEY_DEPTH = 8


class Recipe(Settings):
    seed: int = 0
    data: DataSettings = DataSettings()
    encoder: EncoderSettings = EncoderSettings()
    objects: DetectorSettings = DetectorSettings()
    model: ModelSettings = ModelSettings()
    decoding: DecodingSettings = DecodingSettings()
    xe: XeSettings = XeSettings()
    rl: RlSettings = RlSettings()
    hinge: HingeSettings = HingeSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()

    @model_validator(mode="after")
    def _rewards_exist(self) -> Self:
        try:
            for name in filterfalse(is_own, self.rl.rewards):
                find_reward(name)
        except RewardError as error:
            raise ValueError(f"rl.rewards: {error} A function of your own is named as my_module:function.") from error
        return self

    @model_validator(mode="after")
    def _trains_something(self) -> Self:
        if not self.xe.epochs and not self.model.pretrained:
            raise ValueError("only a pretrained model can skip XE. Give --model, or start from an earlier run's --from")
        if not self.xe.epochs and not self.rl.steps:
            raise ValueError("xe.epochs and rl.steps are both 0, so there is nothing to train")
        return self


def builtin_recipes() -> list[str]:
    return sorted(file.name.removesuffix(".toml") for file in files(__name__).iterdir() if file.name.endswith(".toml"))


def read_recipe(name_or_path: str) -> Layer:
    if name_or_path.lower() in builtin_recipes():
        return tomllib.loads((files(__name__) / f"{name_or_path.lower()}.toml").read_text("utf-8"))
    path = Path(name_or_path)
    if not path.is_file():
        hint = "" if path.suffix else f" {suggest(name_or_path, builtin_recipes())}"
        raise SettingError(f"--recipe {name_or_path} is neither a file nor a built-in recipe.{hint}")
    if path.stat().st_size > _MAX_RECIPE_BYTES:
        raise SettingError(f"{path} is larger than a recipe's limit of {_MAX_RECIPE_BYTES:,} bytes.")
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise SettingError(f"{path} cannot be read as TOML in UTF-8: {error}") from error


def build_recipe(base: Layer, source: str, overrides: Sequence[Override] = ()) -> Recipe:
    """Defaults, then `base`, then each `key=value`. `source` names `base` in messages."""
    for override in overrides:
        base = _overridden(base, _parsed(override) if isinstance(override, str) else override)
    try:
        return Recipe.model_validate(base)
    except ValidationError as error:
        where = f"{source}, with --set" if overrides else source
        raise SettingError(f"Wrong settings in {where}:{bulleted([*map(_explain, error.errors())])}") from error


def layered(under: Layer, over: Layer) -> Layer:
    """Setting by setting, where both have a section."""
    both = (name for name in under.keys() & over.keys() if isinstance(over[name], dict))
    return under | over | {name: under[name] | over[name] for name in both}


def as_released(stored: Layer) -> Layer:
    """A stored recipe from before copies of a photo were kept apart. Its model has seen the splits of that time."""
    return layered({"data": {"separate_copies": False}}, stored)


def keys_set(layer: Layer, overrides: Sequence[Override]) -> set[str]:
    """The dotted names of the settings that either gives."""
    changes = (_parsed(each) if isinstance(each, str) else each for each in overrides)
    given = {f"{name}.{key}" for name, section in layer.items() if isinstance(section, dict) for key in section}
    return given | {".".join(path) for path, _ in changes}


def with_values(recipe: Recipe, values: Mapping[str, Any]) -> Recipe:
    return build_recipe(recipe.model_dump(), "the recipe", [(key.split("."), value) for key, value in values.items()])


def differences(before: Recipe, after: Recipe) -> dict[str, str]:
    """By dotted key, a line for each setting that differs."""
    old, new = dict(_flatten(before)), dict(_flatten(after))
    return {key: f"{key}: {old[key]!r} -> {new[key]!r}" for key in old if old[key] != new[key]}


def _parsed(override: str) -> Change:
    key, equals, text = (part.strip() for part in override.partition("="))
    value: Any
    try:
        value = None if text.lower() == "none" else tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        value = text  # A string needs no quotes.
    *tables, name = key.split(".")
    if not (name and equals) or len(tables) > _MAX_KEY_DEPTH or (isinstance(value, dict) and not tables):
        raise SettingError(f"--set takes key=value for one setting, such as rl.gamma=0.9, not '{override}'.")
    return [*tables, name], value


def _overridden(base: Layer, change: Change) -> Layer:
    (*tables, name), value = change
    table = changed = copy.deepcopy(base)
    for part in tables:
        if not isinstance(table.get(part), dict):
            table[part] = {}
        table = table[part]
    table[name] = value
    return changed


def _flatten(settings: BaseModel, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings:
        if isinstance(value, BaseModel):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _explain(error: ErrorDetails) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        return f"{key}: no such setting. {_suggest_key(key, isinstance(error['input'], Mapping))}"
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}".removeprefix(": ")
    return f"{key}: {error['msg']}, not {error['input']!r:.80}."


def _suggest_key(key: str, is_table: bool) -> str:
    section, _, name = key.lower().rpartition(".")
    if is_table and not section:
        return suggest(name, Recipe.model_fields)
    keys = [each for each, _ in _flatten(Recipe())]
    if elsewhere := [f"'{each}'" for each in keys if each.endswith(f".{name}") and name == key.rpartition(".")[2]]:
        return f"Did you mean {' or '.join(elsewhere)}?"
    prefix = f"{section}." if section else ""
    return suggest(name, [each.removeprefix(prefix) for each in keys if each.startswith(prefix)])
