"""Two systems' scores on the same images, with a paired bootstrap of their difference."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from capcritic.common.errors import DataError, listed
from capcritic.reward_server.evaluation.evaluator import Evaluator
from capcritic.reward_server.evaluation.metrics import Measured, Table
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


def resampled(systems: Sequence[Measured], resamples: int, seed: int) -> list[Table]:
    """Each one's scores, with a row per resample. A resample draws images with replacement, the same ones for all."""
    images, generator = len(systems[0].statistics), np.random.default_rng(seed)
    together = np.hstack([each.statistics for each in systems])
    draws = (np.bincount(generator.integers(images, size=images), minlength=images) for _ in range(resamples))
    sums = np.hsplit(np.array([counts @ together for counts in draws]), len(systems))
    return [each.score(np.ascontiguousarray(own)) for each, own in zip(systems, sums, strict=True)]


def interval_ends(scores: Table) -> list[list[float]]:
    """The lower ends of the columns' intervals, and the upper."""
    return np.quantile(scores, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2], axis=0).tolist()


def differences(a: Measured, b: Measured, resamples: int, seed: int) -> list[Difference]:
    """One for each of the metric's keys."""
    of_a_resampled, of_b_resampled = resampled([a, b], resamples, seed)
    gaps = of_b_resampled - of_a_resampled
    gaps[np.abs(gaps) < 1e-12] = 0  # Rounding must not tell equal systems apart.

    low, high = interval_ends(gaps)
    rarer_side = np.minimum((gaps <= 0).sum(axis=0), (gaps >= 0).sum(axis=0))
    p_values = np.minimum(2 * (rarer_side + 1) / (resamples + 1), 1).tolist()
    return [
        Difference(of_a, of_b, of_b - of_a, (low[key], high[key]), p_values[key])
        for key, (of_a, of_b) in enumerate(zip(a.corpus_scores(), b.corpus_scores(), strict=True))
    ]
