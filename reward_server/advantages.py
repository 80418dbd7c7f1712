"""Baselines, and the advantages that remain when they are subtracted."""

from math import fsum, sqrt

from capcritic.common.messages import CAPTION_BASELINES, Baseline

# Keeps a group of tied rewards at advantage 0, where rounding error alone would be scaled up to 1.
_GROUP_EPSILON = 1e-6


def baselines_and_advantages(kind: Baseline, rewards: list[float]) -> tuple[list[float], list[float]]:
    """For one image. With `greedy` or `sample`, the last reward is the baseline caption's, and gets no entry."""
    count, total, scale = len(rewards), fsum(rewards), 1.0
    if kind in CAPTION_BASELINES:
        *rewards, baseline = rewards
        baselines = [baseline] * len(rewards)
    elif kind == "leave-one-out":
        baselines = [(total - reward) / (count - 1) for reward in rewards]
    else:
        mean = total / count
        baselines = [mean] * count
        scale = sqrt(fsum((reward - mean) ** 2 for reward in rewards) / (count - 1)) + _GROUP_EPSILON
    return baselines, [(reward - baseline) / scale for reward, baseline in zip(rewards, baselines, strict=True)]
