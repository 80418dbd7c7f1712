"""The RL settings whose defaults depend on the rewards. They are chosen once a user's own rewards are imported."""

from collections.abc import Mapping

from capcritic.common.messages import Credit
from capcritic.learner.settings import RlSettings
from capcritic.reward_server.rewards.base import Reward
from capcritic.reward_server.rewards.registry import canonical_name
from capcritic.reward_server.rewards.traits import needs_kl_penalty
from capcritic.services.recipes import Recipe

DEFAULT_KL_WEIGHT = 0.02
_REWARDS_BY_CLAUSE = ("fact_check", "chair")


def with_reward_defaults(recipe: Recipe, rewards: Mapping[str, Reward]) -> RlSettings:
    """Returns the RL settings with `credit` and `kl_weight` filled in. `rewards` are keyed by their canonical names."""
    settings = recipe.rl
    weighted_names = [canonical_name(name) for name, weight in settings.rewards.items() if weight]
    weighted = {name: rewards[name] for name in weighted_names}

    credit = settings.credit or _default_credit(recipe, weighted)
    kl_weight = settings.kl_weight
    if kl_weight is None:
        kl_weight = _default_kl_weight(settings, weighted, credit)
    return settings.model_copy(update={"credit": credit, "kl_weight": kl_weight})


def _default_credit(recipe: Recipe, rewards: Mapping[str, Reward]) -> Credit:
    """Returns a credit finer than the caption's only for the rewards and models on which it has been measured."""
    settings = recipe.rl
    if settings.gamma != 1:
        return "caption"
    if "cider" in rewards and settings.baseline == "leave-one-out" and not recipe.model.pretrained:
        return "word"
    if any(name in rewards for name in _REWARDS_BY_CLAUSE):
        return "clause"
    return "caption"


def _default_kl_weight(settings: RlSettings, rewards: Mapping[str, Reward], credit: Credit) -> float:
    """Returns a weight above 0 if nothing else keeps the captions fluent.

    Credit by word always gets the penalty, which it computes with little noise.
    """
    if settings.xe_weight:
        return 0.0
    if credit == "word" or all(needs_kl_penalty(reward) for reward in rewards.values()):
        return DEFAULT_KL_WEIGHT
    return 0.0
