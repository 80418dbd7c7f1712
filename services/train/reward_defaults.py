"""The RL settings whose defaults depend on the rewards. They are chosen once a user's own rewards are imported."""

from collections.abc import Mapping

from capcritic.common.messages import Credit
from capcritic.learner.settings import RlSettings
from capcritic.reward_server.rewards.base import Reward
from capcritic.reward_server.rewards.registry import canonical_name
from capcritic.reward_server.rewards.traits import needs_kl_penalty

DEFAULT_KL_WEIGHT = 0.02


def with_reward_defaults(settings: RlSettings, rewards: Mapping[str, Reward]) -> RlSettings:
    """Returns the settings with `credit` and `kl_weight` filled in. `rewards` has each reward by its canonical name."""
    weighted_names = [canonical_name(name) for name, weight in settings.rewards.items() if weight]
    weighted = {name: rewards[name] for name in weighted_names}

    credit = settings.credit or _default_credit(settings, weighted)
    kl_weight = settings.kl_weight
    if kl_weight is None:
        kl_weight = _default_kl_weight(settings, weighted, credit)
    return settings.model_copy(update={"credit": credit, "kl_weight": kl_weight})


def _default_credit(settings: RlSettings, rewards: Mapping[str, Reward]) -> Credit:
    """Returns "word" for CIDEr-D, the one reward on which it has been measured, if the other settings allow it."""
    allows_word_credit = settings.baseline == "leave-one-out" and settings.gamma == 1
    return "word" if allows_word_credit and "cider" in rewards else "caption"


def _default_kl_weight(settings: RlSettings, rewards: Mapping[str, Reward], credit: Credit) -> float:
    """Returns a weight above 0 if nothing else keeps the captions fluent.

    Credit by word always gets the penalty, which it computes with little noise.
    """
    if settings.xe_weight:
        return 0.0
    if credit == "word" or all(needs_kl_penalty(reward) for reward in rewards.values()):
        return DEFAULT_KL_WEIGHT
    return 0.0
