"""Holds the five layers of settings, and merges them in the one order that is ever used."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from capcritic.common.settings import Layer, Override
from capcritic.reward_server.rewards.base import needs_references
from capcritic.reward_server.rewards.default import DEFAULT_WITHOUT_REFERENCES
from capcritic.reward_server.rewards.registry import canonical_name, get_built_in_reward, training_options
from capcritic.reward_server.rewards.user_rewards import is_user_reward
from capcritic.services.recipes.facts import Flags
from capcritic.services.recipes.schema import (
    USER_TABLES,
    Recipe,
    apply_overrides,
    build_recipe,
    flatten_layer,
    merge_layers,
    setting_keys,
)

REWARDS = "rl.rewards"
CAPTIONER_KIND = "model.kind"
CAPTIONER_SETTINGS = "model.settings"


class Source(StrEnum):
    """Where a setting's value comes from, from the lowest precedence to the highest."""

    DEFAULT = "default"
    RECIPE_DEFAULT = "the recipe's default"
    MODEL = "the model"
    DATA = "fitted to the data"
    RECIPE = "the recipe"
    FLAG = "a flag"
    RESUMED_RUN = "the run being resumed"


@dataclass
class Layers:
    """The layers of settings, from the lowest precedence to the highest. Only the data's layer is added to."""

    defaults: Layer
    model: Layer
    data: dict[str, Any] = field(default_factory=dict, init=False)
    """The values that were fitted to the data, by dotted key."""
    recipe: Layer
    flags: Flags
    label: str
    """What error messages call the settings."""
    is_photos_alone: bool = False
    captioner_settings: Layer = field(default_factory=dict)
    """The values for those settings of a user's own captioner that no layer gives."""

    @property
    def fixed_keys(self) -> set[str]:
        """Returns the keys that the recipe or a flag sets outright. `--reward` only adds, so it does not count."""
        return setting_keys(apply_overrides(self.recipe, self.flags.overrides))

    def fit(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Adds values to the data's layer, except those that a higher layer would override. Returns those added."""
        fixed_keys = self.fixed_keys
        accepted = {key: value for key, value in values.items() if key not in fixed_keys}
        self.data.update(accepted)
        return accepted

    def build(self) -> Recipe:
        """Merges the layers, and returns the validated result."""
        recipe = self._merge()

        rewards = recipe.rl.rewards | self._spell_added_rewards(recipe)
        if self.is_photos_alone:
            rewards = _drop_unusable_logged_rewards(rewards)

        completions: list[Override] = [(REWARDS, rewards)]
        completions.extend(_missing_reward_options(recipe, rewards).items())
        if self.captioner_settings:
            completions.append((CAPTIONER_SETTINGS, self.captioner_settings | recipe.model.settings))
        return build_recipe(apply_overrides(recipe.model_dump(), completions), "--reward")

    def requested_rewards(self) -> dict[str, float]:
        """Returns the weights that the layers ask for, including any that photos with no captions cannot have."""
        recipe = self._merge()
        return recipe.rl.rewards | self._spell_added_rewards(recipe)

    def added_reward_names(self) -> set[str]:
        """Returns the names that `--reward` gives, spelt as they are in `rl.rewards`."""
        return set(self._spell_added_rewards(self._merge()))

    def sources(self) -> dict[str, Source]:
        """Returns the source of every setting's value, by dotted key."""
        recipe = self.build()
        layers = {
            Source.RECIPE_DEFAULT: self.defaults,
            Source.MODEL: self.model,
            Source.DATA: apply_overrides({}, list(self.data.items())),
            Source.RECIPE: self.recipe,
            Source.FLAG: apply_overrides({}, self.flags.overrides),
        }

        sources = dict.fromkeys(source_keys(recipe.model_dump()), Source.DEFAULT)
        for source, layer in layers.items():
            for key in source_keys(layer):
                if key in sources:
                    sources[key] = source

        if self.flags.added_rewards:
            sources[REWARDS] = Source.FLAG
        for key in _missing_reward_options(self._merge(), recipe.rl.rewards):
            sources[key] = Source.DEFAULT
        return sources

    def _merge(self) -> Recipe:
        data_layer = apply_overrides({}, list(self.data.items()))
        below_flags = merge_layers(self.defaults, self.model, data_layer, self.recipe)
        return build_recipe(below_flags, self.label, self.flags.overrides)

    def _spell_added_rewards(self, recipe: Recipe) -> dict[str, float]:
        """Returns the weights of `--reward`, under the recipe's spelling of each reward that it has already."""
        spellings = {canonical_name(name): name for name in recipe.rl.rewards}
        return {spellings.get(canonical_name(name), name): weight for name, weight in self.flags.added_rewards}


def is_built_in_with_references(reward_name: str) -> bool:
    """Returns whether this is a built-in reward that compares a caption with reference captions."""
    return not is_user_reward(reward_name) and needs_references(get_built_in_reward(reward_name))


def _drop_unusable_logged_rewards(rewards: Mapping[str, float]) -> dict[str, float]:
    """Removes rewards of weight 0 that need references. Such a reward is only logged, and here there is no value."""
    usable = {name: weight for name, weight in rewards.items() if weight or not is_built_in_with_references(name)}
    return usable or {DEFAULT_WITHOUT_REFERENCES: 1.0}


def _missing_reward_options(recipe: Recipe, rewards: Mapping[str, float]) -> dict[str, Any]:
    """Returns the rewards' own defaults for the `rl` options that no layer has given a value."""
    options = training_options(rewards)
    return {f"rl.{key}": value for key, value in options.items() if key not in recipe.rl.reward_options}


def source_keys(layer: Layer) -> list[str]:
    """Returns a layer's dotted keys. A setting of a user's reward has a key such as `my_module:Class.margin`."""
    layer = apply_overrides(layer)
    user_tables = layer.pop(USER_TABLES, {})
    return list(flatten_layer(layer | user_tables))
