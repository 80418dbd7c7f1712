"""The curves of runs."""

from collections.abc import Iterator, Sequence

import numpy as np

from capcritic.services.report.history import History
from capcritic.services.report.layout import Chart, Points

_MOST_POINTS = 150
_TITLES = {
    ("xe", "loss"): "Loss per token",
    ("xe", "val_cider"): "Validation CIDEr",
    ("rl", "reward"): "Reward of the samples",
    ("rl", "val_cider"): "Validation CIDEr",
    ("rl", "kl"): "Divergence from the start, in nats a caption",
    ("rl", "entropy"): "Entropy per token, in nats",
    ("rl", "val_length"): "Words per validation caption",
    ("rl", "val_bad_endings"): "Bad endings in validation",
    ("rl", "cut_off"): "Samples cut off at the length limit",
    ("rl", "val_cut_off"): "Validation captions cut off",
}


def charts_of(runs: Sequence[History]) -> Iterator[Chart]:
    titles = dict(_TITLES)
    for name in (name for run in runs for name in run.names("rl") if name.startswith("val_")):
        titles.setdefault(("rl", name), f"Validation {name.removeprefix('val_')}")
    for (stage, name), title in titles.items():
        curves = {number: _thinned(points) for number, run in enumerate(runs) if (points := run.curve(stage, name))}
        if curves:
            yield Chart.of(title, "step", curves, stage)


def _thinned(points: Points) -> Points:
    """Neighbours are averaged, so that the page does not grow with the run."""
    groups = np.array_split(np.array(points, np.float64), min(len(points), _MOST_POINTS))
    return [tuple(group.mean(0).tolist()) for group in groups]
