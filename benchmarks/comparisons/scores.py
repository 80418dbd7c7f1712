"""Computes test scores from the runs' saved captions, with a bootstrap over both the images and the seeds."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from benchmarks.comparisons.study import TrainedModel
from capcritic.reward_server.evaluation.bootstrap import bootstrap_scores, percentile_interval
from capcritic.reward_server.evaluation.evaluator import Evaluator
from capcritic.reward_server.evaluation.metrics import MetricMeasurement

# Maps a metric's key in the evaluator's results to its heading in a table.
METRICS = {"Bleu_4": "BLEU-4", "METEOR": "METEOR", "ROUGE_L": "ROUGE-L", "CIDEr": "CIDEr"}
RESAMPLES = 2000


@dataclass(frozen=True)
class Estimate:
    """A score that is averaged over training seeds, with its bootstrap distribution."""

    by_seed: NDArray[np.float64]
    """The score of each seed on the whole split."""
    resampled: NDArray[np.float64]
    """The mean score in each resample. Every system gets the same resampled images, so differences are paired."""

    @classmethod
    def over_seeds(cls, scores_by_seed: Sequence[NDArray[np.float64]], generator: np.random.Generator) -> Self:
        """Combines one array from `score_with_resamples` for each seed. Every resample also redraws the seeds."""
        scores = np.array(scores_by_seed)
        whole_split = scores[:, 0]
        resamples = scores[:, 1:]

        drawn_seeds = generator.integers(len(scores), size=resamples.shape)
        return cls(whole_split, np.take_along_axis(resamples, drawn_seeds, axis=0).mean(0))

    @property
    def value(self) -> float:
        """The mean of the seeds' scores."""
        return float(self.by_seed.mean())

    @property
    def interval(self) -> list[float]:
        """The lower and upper ends of the 95% confidence interval."""
        return list(percentile_interval(self.resampled))

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.by_seed - other.value, self.resampled - other.resampled)


class HeldOutScorer:
    """Scores models on the test split as papers do, with pycocoevalcap's tokenizer and times 100."""

    def __init__(self, data: Path) -> None:
        self._data = data
        self._generator = np.random.default_rng(1)
        self._evaluator = Evaluator.from_metrics(METRICS, {}, tokenizer="ptb")

    def score(self, models: Sequence[TrainedModel]) -> dict[str, Estimate]:
        """Returns an estimate of each metric, from models that differ only in their seed."""
        scores_by_model = [self._score_model(model) for model in models]

        estimates = {}
        for metric in METRICS:
            scores_by_seed = [scores[metric] for scores in scores_by_model]
            estimates[metric] = Estimate.over_seeds(scores_by_seed, self._generator)
        return estimates

    def _score_model(self, model: TrainedModel) -> dict[str, NDArray[np.float64]]:
        predictions = json.loads(model.predictions_file("test").read_bytes())
        (pairs,) = self._evaluator.pair([predictions], self._data)
        measurements = self._evaluator.measure(pairs)
        return {metric: 100 * score_with_resamples(measured) for metric, measured in measurements.items()}


def score_with_resamples(measured: MetricMeasurement) -> NDArray[np.float64]:
    """Returns the corpus score, followed by the score of each bootstrap resample of the images.

    The seed is fixed, so that every system gets the same resamples.
    """
    return np.hstack([measured.corpus_score(), *bootstrap_scores([measured], RESAMPLES, seed=0)])
