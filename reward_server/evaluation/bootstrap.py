"""The paired bootstrap over images: confidence intervals for scores, and tests of two systems' difference."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from capcritic.reward_server.evaluation.metrics import MetricMeasurement
from capcritic.reward_server.rewards.base import FloatArray

CONFIDENCE = 0.95
# The statistics of many systems do not fit in a processor's cache, so each pass over them serves this many resamples.
_RESAMPLES_PER_BLOCK = 50
# A smaller difference is rounding error, which must not tell equal systems apart.
_ROUNDING_TOLERANCE = 1e-12


@dataclass(frozen=True)
class Difference:
    """The scores of two systems, A and B, on one metric, with a test of their difference."""

    a: float
    b: float
    difference: float
    """B's score minus A's."""
    interval: tuple[float, float]
    """The 95% confidence interval of the difference."""
    p_value: float
    """The two-sided p-value: twice the fraction of resamples whose difference is on the less common side of 0."""


@dataclass(frozen=True)
class Comparison:
    """The result of `capcritic.compare`."""

    scores: dict[str, Difference]
    """The result for each metric's key. It has `a`, `b`, `difference`, a 95% `interval` and a `p_value`."""
    signature: str
    """One line that identifies the settings and references that the results depend on."""
    images: int
    """The number of images that both systems cover."""
    read: str
    """One line that says what was read: the columns, the number of images and the references per image."""
    warnings: list[str]
    example: str = ""
    """One image's two predictions and one of its references, as they were scored."""


def bootstrap_scores(measured: Sequence[MetricMeasurement], resamples: int, seed: int) -> list[FloatArray]:
    """Returns, for each measurement, its corpus score in every bootstrap resample.

    A resample draws images with replacement. All the measurements get the same draws, which makes the bootstrap paired.
    """
    image_count = len(measured[0].statistics)
    all_statistics = np.hstack([measurement.statistics for measurement in measured])
    generator = np.random.default_rng(seed)

    block_sums = []
    for start in range(0, resamples, _RESAMPLES_PER_BLOCK):
        block_size = min(_RESAMPLES_PER_BLOCK, resamples - start)
        times_drawn = np.empty((block_size, image_count), np.float64)
        for resample in range(block_size):
            drawn_images = generator.integers(image_count, size=image_count)
            times_drawn[resample] = np.bincount(drawn_images, minlength=image_count)
        block_sums.append(times_drawn @ all_statistics)

    column_ends = np.cumsum([measurement.statistics.shape[1] for measurement in measured])
    sums_by_measurement = np.hsplit(np.vstack(block_sums), column_ends[:-1])
    scores = []
    for measurement, sums in zip(measured, sums_by_measurement, strict=True):
        scores.append(measurement.score(np.ascontiguousarray(sums)))
    return scores


def percentile_interval(scores: FloatArray) -> tuple[float, float]:
    """Returns the percentile confidence interval of a score, from its value in each resample."""
    low, high = np.quantile(scores, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]).tolist()
    return low, high


def paired_bootstrap_test(a: MetricMeasurement, b: MetricMeasurement, gaps: FloatArray) -> Difference:
    """Tests the difference between two systems. `gaps` holds B's score minus A's in each resample."""
    gaps = np.where(np.abs(gaps) < _ROUNDING_TOLERANCE, 0, gaps)
    rarer_side_count = int(min((gaps <= 0).sum(), (gaps >= 0).sum()))
    p_value = min(2 * (rarer_side_count + 1) / (len(gaps) + 1), 1.0)

    score_a = a.corpus_score()
    score_b = b.corpus_score()
    return Difference(
        a=score_a, b=score_b, difference=score_b - score_a, interval=percentile_interval(gaps), p_value=p_value
    )
