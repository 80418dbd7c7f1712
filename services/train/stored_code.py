"""Keeps a stored recipe from running code. A run or a model folder may have been downloaded from anywhere."""

import json
import shlex
from collections.abc import Collection

from capcritic.common.errors import SettingError
from capcritic.reward_server.rewards.registry import reward_name
from capcritic.reward_server.rewards.user_rewards import is_user_reward
from capcritic.services.recipes import Recipe


def require_named_by_user(recipe: Recipe, named_rewards: Collection[str], is_resumed: bool) -> None:
    """Raises `SettingError` if the recipe has a `module:name` reward that the command and its recipe file do not name.

    Such a reward can only have come from a `--from` model's `model.json`, or from the `run.json` of a resumed run.
    """
    rewards = recipe.rl.rewards
    unnamed = [name for name in rewards if is_user_reward(name) and reward_name(name) not in named_rewards]
    if not unnamed:
        return

    naming_flags = " ".join(f"--reward {name}={rewards[name]}" for name in unnamed)
    if is_resumed:
        owner = "The run in --out"
        alternative = "To train without it, start a new run in another --out."
    else:
        owner = "The --from model"
        remaining = {name: weight for name, weight in rewards.items() if name not in unnamed}
        alternative = f"To train without it, use {_rewards_flag(remaining or {'cider': 1.0})}."

    raise SettingError(
        f"{owner} was trained with {', '.join(unnamed)}, which is Python code that this command does not name, so it "
        f"was not imported. If you trust that code, add {naming_flags}. {alternative}"
    )


def _rewards_flag(rewards: dict[str, float]) -> str:
    pairs = [f"{json.dumps(name)}={weight}" for name, weight in rewards.items()]
    return "--set " + shlex.quote("rl.rewards={" + ", ".join(pairs) + "}")
