"""Test scores from the runs' saved captions, with a bootstrap over both the images and the seeds."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from benchmarks.comparisons.study import Model
from capcritic.reward_server.evaluation.bootstrap import interval_of, resampled
from capcritic.reward_server.evaluation.evaluator import Evaluator
from capcritic.reward_server.evaluation.metrics import Measured

METRICS = {"Bleu_4": "BLEU-4", "METEOR": "METEOR", "ROUGE_L": "ROUGE-L", "CIDEr": "CIDEr"}
RESAMPLES = 2000


@dataclass(frozen=True)
class Estimate:
    by_seed: NDArray[np.float64]
    resampled: NDArray[np.float64]
    """Every system has the same draws of images, so differences are paired."""

    @classmethod
    def over_seeds(cls, columns: Sequence[NDArray[np.float64]], generator: np.random.Generator) -> Self:
        """Each seed's column has its score, and then that of each resample."""
        table = np.array(columns)
        seeds = generator.integers(len(table), size=table[:, 1:].shape)
        return cls(table[:, 0], np.take_along_axis(table[:, 1:], seeds, axis=0).mean(0))

    @property
    def value(self) -> float:
        return float(self.by_seed.mean())

    @property
    def interval(self) -> list[float]:
        return list(interval_of(self.resampled))

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.by_seed - other.value, self.resampled - other.resampled)


class HeldOutScores:
    """With pycocoevalcap's tokenizer, and times 100, as papers give them."""

    def __init__(self, data: Path) -> None:
        self._data, self._generator = data, np.random.default_rng(1)
        self._evaluator = Evaluator.of(METRICS, {}, tokenizer="ptb")

    def of(self, seeds: Sequence[Model]) -> dict[str, Estimate]:
        columns = [self._columns(model) for model in seeds]
        return {key: Estimate.over_seeds([each[key] for each in columns], self._generator) for key in METRICS}

    def _columns(self, model: Model) -> dict[str, NDArray[np.float64]]:
        predictions = json.loads(model.predictions("test").read_bytes())
        (pairs,) = self._evaluator.pair([predictions], self._data)
        return {key: 100 * with_resamples(each) for key, each in self._evaluator.measure(pairs).items()}


def with_resamples(measured: Measured) -> NDArray[np.float64]:
    """Its score, then one for each resample. The fixed seed gives every system the same draws."""
    return np.hstack([measured.corpus_score(), *resampled([measured], RESAMPLES, seed=0)])
