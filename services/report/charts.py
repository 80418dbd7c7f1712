"""The training curves in a run's report."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from capcritic.services.report.history import RunHistory
from capcritic.services.report.layout import Chart, Points
from capcritic.services.report.scale import scale_score

# Longer curves are downsampled, so that the page does not grow with the run.
MAX_POINTS = 150


@dataclass(frozen=True)
class LoggedMetric:
    """A metric in a run's log that gets a chart."""

    stage: str
    name: str
    title: str
    is_score: bool = False
    """Whether the metric is a validation score.

    Validation scores are scaled as in the tables, and other metrics are plotted as logged.
    """


STANDARD_METRICS = (
    LoggedMetric("xe", "loss", "Loss per token"),
    LoggedMetric("xe", "val_cider", "Validation CIDEr", is_score=True),
    LoggedMetric("rl", "reward", "Training reward, not scaled"),
    LoggedMetric("rl", "val_cider", "Validation CIDEr", is_score=True),
    LoggedMetric("rl", "kl", "KL from the starting model, in nats per caption"),
    LoggedMetric("rl", "entropy", "Entropy per token, in nats"),
    LoggedMetric("rl", "val_length", "Words per validation caption"),
    LoggedMetric("rl", "val_bad_endings", "Fraction of validation captions with a bad ending"),
    LoggedMetric("rl", "cut_off", "Fraction of samples cut off at the length limit"),
    LoggedMetric("rl", "val_cut_off", "Fraction of validation captions cut off"),
)


def build_charts(runs: Sequence[RunHistory]) -> list[Chart]:
    """Returns a chart for each metric that any run logged, with one line for each run."""
    charts = []
    for metric in _metrics_to_plot(runs):
        curves = {}
        for run_index, run in enumerate(runs):
            points = run.curve(metric.stage, metric.name)
            if metric.is_score:
                points = [(step, scale_score(score)) for step, score in points]
            if points:
                curves[run_index] = _downsample(points)

        # Most runs cut off no caption, and a flat line at 0 would only take up room.
        is_always_zero = not any(value for _, value in chain.from_iterable(curves.values()))
        if curves and not (is_always_zero and metric.name.endswith("cut_off")):
            charts.append(Chart.from_curves(metric.title, "step", curves, metric.stage))
    return charts


def _metrics_to_plot(runs: Sequence[RunHistory]) -> list[LoggedMetric]:
    """Returns the standard metrics, and then the validation score of every other reward that a run logged."""
    metrics = {(metric.stage, metric.name): metric for metric in STANDARD_METRICS}
    for run in runs:
        for name in run.metric_names("rl"):
            if name.startswith("val_") and ("rl", name) not in metrics:
                title = f"Validation {name.removeprefix('val_')}"
                metrics["rl", name] = LoggedMetric("rl", name, title, is_score=True)
    return list(metrics.values())


def _downsample(points: Points) -> Points:
    """Returns at most `MAX_POINTS` points, by averaging neighbours."""
    groups = np.array_split(np.array(points, np.float64), min(len(points), MAX_POINTS))
    return [tuple(group.mean(axis=0).tolist()) for group in groups]
