"""Builds the results table of any number of systems on the same images, with each system tested against the first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from capcritic.common.errors import DataError, SettingError, format_name_list
from capcritic.reward_server.evaluation.bootstrap import (
    CONFIDENCE,
    Comparison,
    Difference,
    bootstrap_scores,
    paired_bootstrap_test,
    percentile_interval,
)
from capcritic.reward_server.evaluation.evaluator import Evaluator
from capcritic.reward_server.evaluation.metrics import MetricMeasurement
from capcritic.reward_server.evaluation.pairing import Pair
from capcritic.reward_server.rewards.base import FloatArray

MAX_SYSTEMS = 100
_MIN_RESAMPLES = 100
_MAX_RESAMPLES = 1_000_000
_DEFAULT_RESAMPLES = 1000
# This many for each system replace the default, when that is too few for any result to be significant.
_RESAMPLES_PER_SYSTEM = 100


@dataclass(frozen=True)
class Cell:
    """One system's result on one metric."""

    score: float
    interval: tuple[float, float]
    """The 95% confidence interval of the score."""
    is_best: bool
    """Whether no other system scores better. It is False if there is only one system."""
    against_first: Difference | None = None
    """The test of this system against the first, or None for the first system itself."""
    corrected_p: float | None = None
    """That test's p-value after Holm's correction for all the systems that are tested on this metric."""

    @property
    def is_significant(self) -> bool:
        return self.corrected_p is not None and self.corrected_p < 1 - CONFIDENCE


@dataclass(frozen=True)
class Standings:
    """A results table, with a row for each system and a column for each metric."""

    rows: dict[str, dict[str, Cell]]
    """The cells, by the system's name and then by the metric's key."""
    signature: str
    pairs: dict[str, list[Pair]]
    """The predictions paired with their references, by the system's name, for the images that all systems cover."""
    measured: dict[str, dict[str, MetricMeasurement]]
    """The measurements behind the cells, by the system's name and then by the metric's key."""

    @property
    def keys(self) -> list[str]:
        """The metrics' keys, in the order of the columns."""
        first_row = next(iter(self.rows.values()))
        return list(first_row)

    @property
    def fault_keys(self) -> list[str]:
        """The keys of the metrics that count faults, on which a lower score is better."""
        first_system = next(iter(self.measured.values()))
        return [key for key, measurement in first_system.items() if measurement.lower_is_better]

    @property
    def images(self) -> int:
        """The number of images that were scored."""
        first_pairs = next(iter(self.pairs.values()))
        return len(first_pairs)

    def to_comparison(self, evaluator: Evaluator) -> Comparison:
        """Returns a table of exactly two systems as the `Comparison` of the second against the first."""
        _, second_row = self.rows.values()
        return Comparison(
            scores={key: cell.against_first for key, cell in second_row.items() if cell.against_first},
            signature=self.signature,
            images=self.images,
            read=evaluator.read,
            warnings=evaluator.notes,
            example=evaluator.example,
        )


def compute_standings(
    evaluator: Evaluator, systems: Mapping[str, list[Pair]], resamples: int | None, seed: int
) -> Standings:
    """Scores the systems on the images that they all cover, and tests each against the first.

    If `resamples` is None, enough are drawn for a result to be significant after Holm's correction.
    """
    if resamples is None:
        resamples = _default_resamples(len(systems))
    _check_bootstrap_settings(resamples, seed, len(systems))

    is_comparison = len(systems) > 1
    pairs = _keep_shared_images(systems, evaluator.notes) if is_comparison else dict(systems)
    measured = {}
    for name, system_pairs in pairs.items():
        measured[name] = evaluator.measure(system_pairs, system=name if is_comparison else "")
    rows = _build_rows(measured, resamples, seed)

    signature = evaluator.signature(next(iter(pairs.values())))
    if is_comparison:
        signature += f"|resamples:{resamples}|seed:{seed}"
    return Standings(rows, signature, pairs, measured)


def _default_resamples(system_count: int) -> int:
    if _can_be_significant(system_count, _DEFAULT_RESAMPLES):
        return _DEFAULT_RESAMPLES
    return _RESAMPLES_PER_SYSTEM * system_count


def _check_bootstrap_settings(resamples: int, seed: int, system_count: int) -> None:
    if not (_MIN_RESAMPLES <= resamples <= _MAX_RESAMPLES and seed >= 0):
        raise SettingError(f"resamples is from {_MIN_RESAMPLES} to {_MAX_RESAMPLES:,}, and seed 0 or more.")
    if not _can_be_significant(system_count, resamples):
        raise SettingError(
            f"With {system_count} systems, no result of {resamples:,} resamples is significant. Take more."
        )


def _can_be_significant(system_count: int, resamples: int) -> bool:
    """Returns whether the smallest p-value that this many resamples can give stays significant after correction."""
    test_count = system_count - 1
    min_corrected_p = 2 * test_count / (resamples + 1)
    return min_corrected_p < 1 - CONFIDENCE


def _keep_shared_images(systems: Mapping[str, list[Pair]], notes: list[str]) -> dict[str, list[Pair]]:
    """Returns each system's pairs for the images that all systems cover, and notes which images are left out."""
    # Pairs of one image hold the very same row of references, however each system spells its id.
    rows_by_system = []
    for pairs in systems.values():
        rows_by_system.append({id(pair.references) for pair in pairs})
    shared_rows = set.intersection(*rows_by_system)
    if len(shared_rows) < 2:
        names = " and ".join(systems)
        raise DataError(f"{names} share {len(shared_rows)} image(s), and a comparison needs at least 2.")

    shared_pairs = {}
    for name, pairs in systems.items():
        shared_pairs[name] = [pair for pair in pairs if id(pair.references) in shared_rows]
        left_out = [pair.image_id for pair in pairs if id(pair.references) not in shared_rows]
        if left_out:
            where = f"only in {name}" if len(systems) == 2 else f"in {name} but not in every system"
            notes.append(f"{len(left_out):,} image(s) are {where}, and are left out: {format_name_list(left_out)}.")
    return shared_pairs


def _build_rows(
    measured: Mapping[str, Mapping[str, MetricMeasurement]], resamples: int, seed: int
) -> dict[str, dict[str, Cell]]:
    # One bootstrap covers every system and metric, so that they all get the same resamples.
    all_measurements: list[MetricMeasurement] = []
    for system_measurements in measured.values():
        all_measurements.extend(system_measurements.values())
    all_resampled_scores = bootstrap_scores(all_measurements, resamples, seed)

    keys = list(next(iter(measured.values())))
    rows: dict[str, dict[str, Cell]] = {name: {} for name in measured}
    for key_index, key in enumerate(keys):
        measurements = [system_measurements[key] for system_measurements in measured.values()]
        # The list runs system by system, so one metric's entries are `len(keys)` apart.
        resampled_scores = all_resampled_scores[key_index :: len(keys)]
        for name, cell in zip(measured, _build_column(measurements, resampled_scores), strict=True):
            rows[name][key] = cell
    return rows


def _build_column(measurements: Sequence[MetricMeasurement], resampled_scores: Sequence[FloatArray]) -> list[Cell]:
    """Returns one metric's cell for each system."""
    scores = [measurement.corpus_score() for measurement in measurements]
    choose_best = min if measurements[0].lower_is_better else max
    best_score = choose_best(scores) if len(scores) > 1 else None

    tests = []
    for system in range(1, len(measurements)):
        gaps = resampled_scores[system] - resampled_scores[0]
        tests.append(paired_bootstrap_test(measurements[0], measurements[system], gaps))
    corrected_p_values = holm_correction([test.p_value for test in tests])

    cells = []
    for system, score in enumerate(scores):
        is_first = system == 0
        cell = Cell(
            score=score,
            interval=percentile_interval(resampled_scores[system]),
            is_best=score == best_score,
            against_first=None if is_first else tests[system - 1],
            corrected_p=None if is_first else corrected_p_values[system - 1],
        )
        cells.append(cell)
    return cells


def holm_correction(p_values: Sequence[float]) -> list[float]:
    """Returns the p-values after the Holm-Bonferroni correction, in the same order.

    The smallest of n is multiplied by n, the next by n - 1 and so on, and none may fall below one before it.
    """
    ascending = np.argsort(p_values)
    multipliers = np.arange(len(p_values), 0, -1)
    scaled = np.array(p_values)[ascending] * multipliers

    corrected = np.empty(len(p_values))
    corrected[ascending] = np.maximum.accumulate(scaled)
    return corrected.clip(max=1).tolist()
