"""Defines `Recipe`, the validated settings of a run, and builds one from the tables of a TOML file."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel, Field, create_model, model_validator

from capcritic.common.errors import SettingError
from capcritic.common.settings import DataSettings, Layer, Override, Settings, validate_settings, with_overrides_applied
from capcritic.embedder.images.backbone import EncoderSettings
from capcritic.embedder.images.detector import DetectorSettings
from capcritic.learner.settings import CheckpointSettings, DecodingSettings, ModelSettings, RlSettings, XeSettings
from capcritic.reward_server.rewards.registry import BUILT_IN, REQUEST_OPTION_FIELDS, get_built_in_reward
from capcritic.reward_server.rewards.user_rewards import is_user_reward

USER_TABLES = "own"
"""The key under which a recipe stores the settings of the user's own rewards."""
_MIN_DISCOUNT = 1e-4  # Below about this, Adam no longer makes up for a small gradient.

if TYPE_CHECKING:
    _RewardTables = Settings
    _RlWithOptions = RlSettings
else:
    # Each built-in reward declares its own table of settings, and may add request options to the `rl` table.
    _table_fields = {
        name: (reward.Settings, reward.settings) for name, reward in BUILT_IN.items() if reward.Settings.model_fields
    }
    _RewardTables = create_model("_RewardTables", __base__=Settings, **_table_fields)
    _option_fields = {key: (field.annotation, field.default) for key, field in REQUEST_OPTION_FIELDS.items()}
    _RlWithOptions = create_model("_RlWithOptions", __base__=RlSettings, **_option_fields)


class ReportSettings(Settings):
    """The extra measures in a run's report."""

    judge: bool = False
    rewards: list[str] = Field(default_factory=list)


class Recipe(_RewardTables):
    """Every setting of a training run. docs/recipes.md says what each one does."""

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
    """The settings of the user's own rewards, by name. They are validated only when training imports the rewards."""

    @property
    def reward_tables(self) -> dict[str, Layer]:
        """Returns each reward's settings by its name, leaving out built-in rewards that have only their defaults."""
        tables = {}
        for name, table in self:
            if name in BUILT_IN and table != BUILT_IN[name].settings:
                tables[name] = dict(table)
        return tables | self.own

    @model_validator(mode="after")
    def _check_reward_names(self) -> Self:
        _require_built_in("rl.rewards", [name for name in self.rl.rewards if not is_user_reward(name)])
        _require_built_in("report.rewards", self.report.rewards)
        return self

    @model_validator(mode="after")
    def _check_captioner_table(self) -> Self:
        if self.model.kind in self.own:
            raise ValueError(f"give the settings of the captioner {self.model.kind} as model.settings.NAME")
        return self

    @model_validator(mode="after")
    def _check_that_it_trains(self) -> Self:
        if not self.xe.epochs and not self.model.pretrained and not self.model.is_user_captioner:
            raise ValueError("only a pretrained model can skip XE. Give --model, or start from an earlier run's --from")
        if not self.xe.epochs and not self.rl.steps:
            raise ValueError("xe.epochs and rl.steps are both 0, so there is nothing to train")
        if self.rl.discount_from == "limit" and self.rl.gamma**self.decoding.max_length < _MIN_DISCOUNT:
            raise ValueError("from the limit, rl.gamma leaves a caption's first words no weight. Raise it")
        return self


def _require_built_in(setting: str, reward_names: Iterable[str]) -> None:
    for name in reward_names:
        try:
            get_built_in_reward(name)
        except SettingError as error:
            raise ValueError(f"{setting}: {error}") from error


def build_recipe(base: Layer, source: str, overrides: Sequence[Override] = ()) -> Recipe:
    """Returns the defaults, changed by `base` and then by each override. `source` names `base` in error messages."""
    return validate_settings(Recipe, apply_overrides(base, overrides), error_label(source, overrides))


def error_label(source: str, overrides: Sequence[Override]) -> str:
    """Returns what an error message calls the settings of `source` once the overrides are applied."""
    return f"{source}, with --set" if overrides else source


def apply_overrides(base: Layer, overrides: Sequence[Override] = ()) -> Layer:
    """Returns a copy of `base` with the overrides applied, and the tables of the user's rewards moved under `own`."""
    layer = with_overrides_applied(base, overrides)

    user_tables = {}
    for name in list(layer):
        if is_user_reward(name):
            user_tables[name] = layer.pop(name)
    if user_tables:
        layer[USER_TABLES] = merge_layers(layer.get(USER_TABLES, {}), user_tables)
    return layer


def merge_layers(*layers: Layer) -> Layer:
    """Merges the layers setting by setting. Where several give a setting, the last one wins."""
    merged: Layer = {}
    for layer in layers:
        for name, value in layer.items():
            if isinstance(value, dict) and isinstance(merged.get(name), dict):
                merged[name] = merged[name] | value
            else:
                merged[name] = value
    return merged


def flatten_layer(layer: Layer) -> dict[str, Any]:
    """Returns a layer's values by dotted key, such as `rl.gamma`. All the user's reward tables are one value, `own`."""
    values = {}
    for name, table in layer.items():
        if isinstance(table, dict) and name != USER_TABLES:
            for key, value in table.items():
                values[f"{name}.{key}"] = value
        else:
            values[name] = table
    return values


def setting_keys(layer: Layer) -> set[str]:
    """Returns the dotted keys of the settings that a layer gives."""
    return set(flatten_layer(layer))


def without_settings(layer: Layer, keys: Iterable[str]) -> Layer:
    """Returns a copy of the layer without the settings that have these dotted keys."""
    remaining = dict(layer)
    for key in keys:
        section, _, name = key.partition(".")
        if not name:
            remaining.pop(section, None)
        elif isinstance(remaining.get(section), dict):
            remaining[section] = dict(remaining[section])
            remaining[section].pop(name, None)
    return remaining


def recipe_differences(before: Recipe, after: Recipe) -> dict[str, str]:
    """Returns a line such as `rl.gamma: 1.0 -> 0.5` for each setting that differs, by its dotted key."""
    old = _flatten_settings(before)
    new = _flatten_settings(after)
    return {key: f"{key}: {old[key]!r} -> {new[key]!r}" for key in old if old[key] != new[key]}


def _flatten_settings(settings: BaseModel, prefix: str = "") -> dict[str, Any]:
    values = {}
    for name, value in settings:
        if isinstance(value, BaseModel):
            values.update(_flatten_settings(value, f"{prefix}{name}."))
        else:
            values[f"{prefix}{name}"] = value
    return values
