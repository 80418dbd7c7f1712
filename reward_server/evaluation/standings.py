"""Any number of systems on the same images, each tested against the first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from capcritic.common.errors import SettingError
from capcritic.reward_server.evaluation.bootstrap import (
    CONFIDENCE,
    Comparison,
    Difference,
    difference,
    interval_of,
    require_resamples,
    resampled,
    shared_images,
)
from capcritic.reward_server.evaluation.evaluator import Evaluator
from capcritic.reward_server.evaluation.metrics import Measured
from capcritic.reward_server.evaluation.pairing import Pair
from capcritic.reward_server.rewards.base import Table

MOST_SYSTEMS = 100
_USUAL_RESAMPLES = 1000
_RESAMPLES_FOR_A_SYSTEM = 100


@dataclass(frozen=True)
class Cell:
    score: float
    interval: tuple[float, float]
    is_best: bool
    against_first: Difference | None = None
    corrected_p: float | None = None
    """By Holm's method, for all the systems that this metric tests against the first."""

    @property
    def is_significant(self) -> bool:
        return self.corrected_p is not None and self.corrected_p < 1 - CONFIDENCE


@dataclass(frozen=True)
class Standings:
    rows: dict[str, dict[str, Cell]]
    """By system, then by the metric's key."""
    signature: str
    pairs: dict[str, list[Pair]]
    measured: dict[str, dict[str, Measured]]

    @property
    def keys(self) -> list[str]:
        return [*next(iter(self.rows.values()))]

    @property
    def images(self) -> int:
        return len(next(iter(self.pairs.values())))

    def of_two(self, evaluator: Evaluator) -> Comparison:
        _, second = self.rows.values()
        scores = {key: cell.against_first for key, cell in second.items() if cell.against_first}
        return Comparison(scores, self.signature, self.images, evaluator.read, evaluator.notes, evaluator.example)


def standings_of(
    evaluator: Evaluator, systems: Mapping[str, list[Pair]], resamples: int | None, seed: int
) -> Standings:
    """Without `resamples`, there are enough of them for a result to be significant after Holm's correction."""
    if resamples is None:
        is_enough = _can_be_significant(len(systems), _USUAL_RESAMPLES)
        resamples = _USUAL_RESAMPLES if is_enough else _RESAMPLES_FOR_A_SYSTEM * len(systems)
    require_resamples(resamples, seed)
    if not _can_be_significant(len(systems), resamples):
        raise SettingError(
            f"With {len(systems)} systems, no result of {resamples:,} resamples is significant. Take more."
        )
    pairs = shared_images(systems, evaluator.notes) if len(systems) > 1 else dict(systems)
    measured = {name: evaluator.measure(own, name if len(pairs) > 1 else "") for name, own in pairs.items()}
    first = next(iter(pairs))
    rows: dict[str, dict[str, Cell]] = {name: {} for name in pairs}
    draws = resampled([each for own in measured.values() for each in own.values()], resamples, seed)
    for at, key in enumerate(measured[first]):
        column = _column([own[key] for own in measured.values()], draws[at :: len(measured[first])])
        for row, cell in zip(rows.values(), column, strict=True):
            row[key] = cell
    tests = f"|resamples:{resamples}|seed:{seed}" if len(pairs) > 1 else ""
    return Standings(rows, evaluator.signature(pairs[first]) + tests, pairs, measured)


def _can_be_significant(systems: int, resamples: int) -> bool:
    return 2 * (systems - 1) / (resamples + 1) < 1 - CONFIDENCE


def _column(systems: Sequence[Measured], draws: Sequence[Table]) -> list[Cell]:
    scores = [each.corpus_score() for each in systems]
    best = max(scores) if len(scores) > 1 else None
    first, *others = (Cell(score, interval_of(own), score == best) for score, own in zip(scores, draws, strict=True))
    gaps = [difference(systems[0], each, own - draws[0]) for each, own in zip(systems[1:], draws[1:], strict=True)]
    tested = zip(others, gaps, holm([gap.p_value for gap in gaps]), strict=True)
    return [first, *(replace(cell, against_first=gap, corrected_p=p) for cell, gap, p in tested)]


def holm(p_values: Sequence[float]) -> list[float]:
    """The least of n is multiplied by n, the next by n - 1 and so on, and none may fall below one before it."""
    order, corrected = np.argsort(p_values), np.empty(len(p_values))
    corrected[order] = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1))
    return corrected.clip(max=1).tolist()
