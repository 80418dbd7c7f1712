"""Two systems' scores on the same images, with a paired bootstrap of their difference."""

from dataclasses import dataclass

import numpy as np

from capcritic.common.errors import DataError, listed
from capcritic.reward_server.evaluation.evaluator import Evaluator
from capcritic.reward_server.evaluation.metrics import Measured
from capcritic.reward_server.evaluation.pairing import Pair

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Difference:
    a: float
    b: float
    difference: float
    """B less A."""
    interval: tuple[float, float]
    p_value: float
    """Two-sided: twice the share of resamples on the less common side of 0."""


def shared_images(first: list[Pair], second: list[Pair], notes: list[str]) -> tuple[list[Pair], list[Pair]]:
    # Pairs of one image hold the very same row of references, however each system spells its id.
    shared = {id(pair.references) for pair in first} & {id(pair.references) for pair in second}
    if len(shared) < 2:
        raise DataError(f"A and B share {len(shared)} image(s), and a comparison needs at least 2.")
    for name, pairs in (("A", first), ("B", second)):
        if alone := [pair.image_id for pair in pairs if id(pair.references) not in shared]:
            notes.append(f"{len(alone):,} image(s) are only in {name}, and are left out: {listed(alone)}.")
    first, second = ([pair for pair in pairs if id(pair.references) in shared] for pairs in (first, second))
    return first, second


def compare(
    evaluator: Evaluator, first: list[Pair], second: list[Pair], resamples: int, seed: int
) -> dict[str, Difference]:
    both = zip(evaluator.measure(first), evaluator.measure(second), strict=True)
    return evaluator.by_key([differences(a, b, resamples, seed) for a, b in both])


def differences(a: Measured, b: Measured, resamples: int, seed: int) -> list[Difference]:
    """One for each of the metric's keys. A resample draws images with replacement, the same ones for both systems."""
    images, generator = len(a.statistics), np.random.default_rng(seed)
    together = np.hstack([a.statistics, b.statistics])
    draws = (np.bincount(generator.integers(images, size=images), minlength=images) for _ in range(resamples))
    sums_a, sums_b = map(np.ascontiguousarray, np.hsplit(np.array([counts @ together for counts in draws]), 2))
    gaps = b.score(sums_b) - a.score(sums_a)
    gaps[np.abs(gaps) < 1e-12] = 0  # Rounding must not tell equal systems apart.

    low, high = np.quantile(gaps, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2], axis=0).tolist()
    rarer_side = np.minimum((gaps <= 0).sum(axis=0), (gaps >= 0).sum(axis=0))
    p_values = np.minimum(2 * (rarer_side + 1) / (resamples + 1), 1).tolist()
    return [
        Difference(of_a, of_b, of_b - of_a, (low[key], high[key]), p_values[key])
        for key, (of_a, of_b) in enumerate(zip(a.corpus_scores(), b.corpus_scores(), strict=True))
    ]
