"""Baselines, which turn one image's rewards into advantages."""

from math import fsum, sqrt

from capcritic.common.messages import CAPTION_BASELINES, Baseline

# This keeps a group of tied rewards at advantage 0, where rounding error alone would be scaled up to 1.
_GROUP_EPSILON = 1e-6


def baselines_and_advantages(kind: Baseline, rewards: list[float]) -> tuple[list[float], list[float]]:
    """Returns the baseline and the advantage of each of one image's captions.

    With `greedy` or `sample`, the last reward is that of the baseline caption, which gets no entry itself.
    """
    count = len(rewards)
    total = fsum(rewards)
    scale = 1.0
    if kind in CAPTION_BASELINES:
        baselines = [rewards[-1]] * (count - 1)
        rewards = rewards[:-1]
    elif kind == "leave-one-out":
        baselines = [(total - reward) / (count - 1) for reward in rewards]
    else:
        mean = total / count
        baselines = [mean] * count
        variance = fsum((reward - mean) ** 2 for reward in rewards) / (count - 1)
        scale = sqrt(variance) + _GROUP_EPSILON
    advantages = [(reward - baseline) / scale for reward, baseline in zip(rewards, baselines, strict=True)]
    return baselines, advantages
