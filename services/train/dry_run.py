"""The result of `capcritic train --dry-run`."""

from collections.abc import Mapping

from capcritic.learner.settings import RlSettings
from capcritic.reward_server.rewards.base import Reward
from capcritic.services.recipes import Recipe
from capcritic.services.recipes.layers import Source
from capcritic.services.recipes.toml_text import format_recipe
from capcritic.services.train.reward_defaults import with_reward_defaults


class DryRun:
    """The settings that a `train` command would use. Printed, it is a TOML file that can be given as `--recipe`."""

    def __init__(self, recipe: Recipe, sources: Mapping[str, Source], rewards: Mapping[str, Reward]) -> None:
        self.recipe = recipe
        """The settings, as in `recipe.rl.steps`."""
        self.sources: dict[str, str] = {key: source.value for key, source in sources.items()}
        """Where each setting's value comes from, by dotted key, as in `sources["rl.steps"]`."""
        settings = with_reward_defaults(recipe, rewards) if recipe.rl.steps else RlSettings()
        self.kl_weight = settings.kl_weight or 0.0
        """The weight of the KL penalty that RL would use, even where the recipe leaves it to the rewards."""
        self.credit = settings.credit or "caption"
        """The credit that RL would use, even where the recipe leaves it to the rewards."""

    def __repr__(self) -> str:
        comments = dict(self.sources)
        for name, value in {"credit": self.credit, "kl_weight": self.kl_weight}.items():
            if getattr(self.recipe.rl, name) is None and self.recipe.rl.steps:
                comments[f"rl.{name}"] += f"; with these rewards, RL uses {value}"
        return format_recipe(self.recipe, comments)
