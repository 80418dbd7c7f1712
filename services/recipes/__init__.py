"""Recipes: the built-in TOML files beside this one, and how a recipe is layered and checked."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from itertools import filterfalse
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel, Field, create_model, model_validator

from capcritic.common.errors import SettingError, suggest
from capcritic.common.settings import DataSettings, Layer, Override, Settings, overridden, validated
from capcritic.embedder.images.backbone import EncoderSettings
from capcritic.embedder.images.detector import DetectorSettings
from capcritic.learner.settings import CheckpointSettings, DecodingSettings, ModelSettings, RlSettings, XeSettings
from capcritic.reward_server.rewards.own import is_own
from capcritic.reward_server.rewards.registry import BUILT_IN, OPTIONS, built_in, canonical

_MAX_RECIPE_BYTES = 100_000
_LEAST_DISCOUNT = 1e-4  # Below about this, Adam no longer makes up for the smallness of a gradient.
_EARLIER_HINGE = {"margin": 0.2, "unpaired": "mean", "bank": 128}
_EARLIER_WITHOUT_KL = frozenset(["chrf", "hinge"])
_WITH_A_SENTENCE_ENCODER = [name for name, reward in BUILT_IN.items() if "own_pooling" in reward.Settings.model_fields]

if TYPE_CHECKING:
    _RewardTables = Settings
    _RlWithOptions = RlSettings
else:  # What the rewards declare.
    _tables = {name: (each.Settings, each.settings) for name, each in BUILT_IN.items() if each.Settings.model_fields}
    _RewardTables = create_model("_RewardTables", __base__=Settings, **_tables)
    _options = {key: (field.annotation, field.default) for key, field in OPTIONS.items()}
    _RlWithOptions = create_model("_RlWithOptions", __base__=RlSettings, **_options)


class ReportSettings(Settings):
    judge: bool = False
    rewards: list[str] = Field(default_factory=list)


class Recipe(_RewardTables):
    seed: int = 0
    data: DataSettings = DataSettings()
    encoder: EncoderSettings = EncoderSettings()
    objects: DetectorSettings = DetectorSettings()
    model: ModelSettings = ModelSettings()
    decoding: DecodingSettings = DecodingSettings()
    xe: XeSettings = XeSettings()
    rl: _RlWithOptions = _RlWithOptions()
    checkpoint: CheckpointSettings = CheckpointSettings()
    report: ReportSettings = ReportSettings()
    own: dict[str, Layer] = Field(default_factory=dict)
    """The tables of the user's rewards. Only training imports those, and so checks these."""

    @property
    def reward_tables(self) -> dict[str, Layer]:
        """Each reward's settings, where they are not its defaults."""
        tables = {name: table for name, table in self if name in BUILT_IN}
        return {name: dict(table) for name, table in tables.items() if table != BUILT_IN[name].settings} | self.own

    @model_validator(mode="after")
    def _rewards_exist(self) -> Self:
        named = {"rl.rewards": filterfalse(is_own, self.rl.rewards), "report.rewards": self.report.rewards}
        for setting, names in named.items():
            try:
                for name in names:
                    built_in(name)
            except SettingError as error:
                raise ValueError(f"{setting}: {error}") from error
        return self

    @model_validator(mode="after")
    def _trains_something(self) -> Self:
        if not self.xe.epochs and not self.model.pretrained:
            raise ValueError("only a pretrained model can skip XE. Give --model, or start from an earlier run's --from")
        if not self.xe.epochs and not self.rl.steps:
            raise ValueError("xe.epochs and rl.steps are both 0, so there is nothing to train")
        if self.rl.discount_from == "limit" and self.rl.gamma**self.decoding.max_length < _LEAST_DISCOUNT:
            raise ValueError("from the limit, rl.gamma leaves a caption's first words no weight. Raise it")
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
    return validated(Recipe, with_overrides(base, overrides), f"{source}, with --set" if overrides else source)


def with_overrides(base: Layer, overrides: Sequence[Override]) -> Layer:
    """The tables of the user's rewards are gathered in `own`."""
    layer = overridden(base, overrides)
    if own := {name: layer.pop(name) for name in list(layer) if is_own(name)}:
        layer["own"] = layered(layer.get("own", {}), own)
    return layer


def layered(under: Layer, over: Layer) -> Layer:
    """Setting by setting, where both have a section."""
    both = (name for name in under.keys() & over.keys() if isinstance(over[name], dict))
    return under | over | {name: under[name] | over[name] for name in both}


def upgraded(stored: Layer, resumed: bool) -> Layer:
    """A stored recipe has every setting of its release. One that came later takes the value that was then in force."""
    # A model has seen the splits of its time. A new run from it is still judged by its own reward.
    rl = {"best_by": "cider", "kl_weight": 0.0} if resumed else {}
    uses_hinge = "hinge" in map(canonical, stored["rl"].get("rewards", ()))
    if not uses_hinge and stored.get("hinge", {}).items() >= _EARLIER_HINGE.items():
        # They were its release's defaults, and nobody chose them.
        stored = stored | {"hinge": {key: each for key, each in stored["hinge"].items() if key not in _EARLIER_HINGE}}
    if resumed and _began_without_a_kl_term(stored):
        stored = layered(stored, {"rl": {"kl_weight": 0.0}})
    earlier: Layer = {"data": {"separate_copies": False}, "rl": rl}
    for name in _WITH_A_SENTENCE_ENCODER if resumed else ():
        table = stored.get(name, {})
        # Every encoder was mean-pooled, which is also the default one's own way.
        if table.get("encoder", BUILT_IN[name].settings.encoder) != BUILT_IN[name].settings.encoder:
            earlier[name] = {"own_pooling": False}
    return layered(earlier, stored)


def _began_without_a_kl_term(stored: Layer) -> bool:
    """Whether it left the term to its release, which gave none for rewards that now get one."""
    rl = stored["rl"]
    is_from_such_a_release = "own_pooling" not in stored.get("hinge", {})
    trained = {canonical(name) for name, weight in rl.get("rewards", {}).items() if weight}
    would_get_one = bool(trained & _EARLIER_WITHOUT_KL) and "cider" not in trained and not rl.get("xe_weight")
    return is_from_such_a_release and would_get_one and rl.get("kl_weight") is None


def keys_of(layer: Layer) -> set[str]:
    """The dotted names of the settings that it gives."""
    tables = {name for name, table in layer.items() if isinstance(table, dict) and name != "own"}
    return {f"{name}.{key}" for name in tables for key in layer[name]} | (layer.keys() - tables)


def with_values(recipe: Recipe, values: Mapping[str, Any]) -> Recipe:
    return build_recipe(recipe.model_dump(), "the recipe", [*values.items()])


def differences(before: Recipe, after: Recipe) -> dict[str, str]:
    """By dotted key, a line for each setting that differs."""
    old, new = dict(_flatten(before)), dict(_flatten(after))
    return {key: f"{key}: {old[key]!r} -> {new[key]!r}" for key in old if old[key] != new[key]}


def _flatten(settings: BaseModel, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings:
        if isinstance(value, BaseModel):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
