"""Two systems' scores on the same images, with a paired bootstrap of their difference."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from capcritic.common.errors import DataError, SettingError, listed
from capcritic.reward_server.evaluation.metrics import Measured
from capcritic.reward_server.evaluation.pairing import Pair
from capcritic.reward_server.rewards.base import Table

CONFIDENCE = 0.95
_RESAMPLES_AT_ONCE = 50


@dataclass(frozen=True)
class Difference:
    a: float
    b: float
    difference: float
    """B less A."""
    interval: tuple[float, float]
    p_value: float
    """Two-sided: twice the share of resamples on the less common side of 0."""


@dataclass(frozen=True)
class Comparison:
    """What `capcritic.compare` returns."""

    scores: dict[str, Difference]
    """By the metrics' keys. Each has `a`, `b`, `difference`, a 95% `interval` and a `p_value`."""
    signature: str
    images: int
    read: str
    warnings: list[str]
    example: str = ""
    """One image's two predictions and one of its references, as they were read and cut."""


def shared_images(systems: Mapping[str, list[Pair]], notes: list[str]) -> dict[str, list[Pair]]:
    # Pairs of one image hold the very same row of references, however each system spells its id.
    shared = set.intersection(*({id(pair.references) for pair in pairs} for pairs in systems.values()))
    if len(shared) < 2:
        raise DataError(f"{' and '.join(systems)} share {len(shared)} image(s), and a comparison needs at least 2.")
    for name, pairs in systems.items():
        if alone := [pair.image_id for pair in pairs if id(pair.references) not in shared]:
            where = f"only in {name}" if len(systems) == 2 else f"in {name} but not in every system"
            notes.append(f"{len(alone):,} image(s) are {where}, and are left out: {listed(alone)}.")
    return {name: [pair for pair in pairs if id(pair.references) in shared] for name, pairs in systems.items()}


def require_resamples(resamples: int, seed: int) -> None:
    if not (100 <= resamples <= 1_000_000 and seed >= 0):
        raise SettingError("resamples is from 100 to 1,000,000, and seed 0 or more.")


def resampled(measured: Sequence[Measured], resamples: int, seed: int) -> list[Table]:
    """Each one's score in every resample. A resample draws images with replacement, the same ones for all."""
    images, generator = len(measured[0].statistics), np.random.default_rng(seed)
    together = np.hstack([each.statistics for each in measured])
    draws = (np.bincount(generator.integers(images, size=images), minlength=images) for _ in range(resamples))
    ends = np.cumsum([each.statistics.shape[1] for each in measured])
    # In blocks, since the statistics of many systems do not fit in a processor's cache.
    blocks = iter(lambda: list(islice(draws, _RESAMPLES_AT_ONCE)), [])
    sums = np.hsplit(np.vstack([np.array(block, np.float64) @ together for block in blocks]), ends[:-1])
    return [each.score(np.ascontiguousarray(own)) for each, own in zip(measured, sums, strict=True)]


def interval_of(scores: Table) -> tuple[float, float]:
    return tuple(np.quantile(scores, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]).tolist())


def difference(a: Measured, b: Measured, gaps: Table) -> Difference:
    """`gaps` are B's resampled scores less A's."""
    gaps = np.where(np.abs(gaps) < 1e-12, 0, gaps)  # Rounding must not tell equal systems apart.
    rarer_side = int(min((gaps <= 0).sum(), (gaps >= 0).sum()))
    of_a, of_b, p_value = a.corpus_score(), b.corpus_score(), min(2 * (rarer_side + 1) / (len(gaps) + 1), 1.0)
    return Difference(of_a, of_b, of_b - of_a, interval_of(gaps), p_value)
