"""The result of `capcritic train --dry-run`."""

from collections.abc import Mapping

from capcritic.reward_server.rewards.base import Reward
from capcritic.reward_server.rewards.registry import canonical_name
from capcritic.reward_server.rewards.traits import needs_kl_penalty
from capcritic.services.recipes import Recipe
from capcritic.services.recipes.layers import Source
from capcritic.services.recipes.toml_text import format_recipe

_KL_WEIGHT = "rl.kl_weight"


class DryRun:
    """The settings that a `train` command would use. Printed, it is a TOML file that can be given as `--recipe`."""

    def __init__(self, recipe: Recipe, sources: Mapping[str, Source], rewards: Mapping[str, Reward]) -> None:
        self.recipe = recipe
        """The settings, as in `recipe.rl.steps`."""
        self.sources: dict[str, str] = {key: source.value for key, source in sources.items()}
        """Where each setting's value comes from, by dotted key, as in `sources["rl.steps"]`."""
        self.kl_weight = _effective_kl_weight(recipe, rewards)
        """The weight of the KL penalty that RL would use, even where the recipe leaves it to the rewards."""

    def __repr__(self) -> str:
        comments = dict(self.sources)
        if self.recipe.rl.kl_weight is None and self.recipe.rl.steps:
            comments[_KL_WEIGHT] += f"; with these rewards, RL uses {self.kl_weight}"
        return format_recipe(self.recipe, comments)


def _effective_kl_weight(recipe: Recipe, rewards: Mapping[str, Reward]) -> float:
    if not recipe.rl.steps:
        return 0.0

    trained_rewards = [rewards[canonical_name(name)] for name, weight in recipe.rl.rewards.items() if weight]
    all_need_kl_penalty = all(needs_kl_penalty(reward) for reward in trained_rewards)
    return recipe.rl.with_default_kl_weight(reward_checks_fluency=not all_need_kl_penalty).kl_weight or 0.0
