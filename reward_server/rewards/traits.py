"""Facts about a reward that change how it is trained on, served or shown."""

from capcritic.reward_server.rewards.base import Reward


def title_of(reward: Reward, name: str) -> str:
    return reward.title or name


def shares_state(reward: Reward) -> bool:
    return reward.shares_state


def needs_kl_penalty(reward: Reward) -> bool:
    return not reward.holds_the_text
