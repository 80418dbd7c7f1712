"""Line charts, laid out for SVG."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from capcritic.services.report.history import History, Points

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 340, 190, 48, 322, 10, 152
_MOST_POINTS, _MOST_DOTS = 150, 25
_TITLES = {
    ("xe", "loss"): "Loss per token",
    ("xe", "val_cider"): "Validation CIDEr",
    ("rl", "reward"): "Reward of the samples",
    ("rl", "val_cider"): "Validation CIDEr",
    ("rl", "kl"): "Divergence from the start, in nats a caption",
    ("rl", "entropy"): "Entropy per token, in nats",
    ("rl", "val_length"): "Words per validation caption",
    ("rl", "val_bad_endings"): "Bad endings in validation",
}


@dataclass(frozen=True)
class Axis:
    ticks: list[float]
    start: float
    end: float

    @classmethod
    def covering(cls, low: float, high: float, start: float, end: float, finest: float = 0) -> "Axis":
        """With about four steps of 1, 2 or 5 times a power of ten."""
        rough = max((high - low) / 4 or abs(high) / 4 or 0.25, abs(high) * 1e-4, finest)
        power = 10 ** math.floor(math.log10(rough))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
        first = math.floor(low / step)
        return cls([step * number for number in range(first, max(math.ceil(high / step), first + 1) + 1)], start, end)

    def place(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)


@dataclass(frozen=True)
class Line:
    run: int
    places: Points

    @property
    def dots(self) -> Points:
        return self.places if len(self.places) <= _MOST_DOTS else []


@dataclass(frozen=True)
class Chart:
    stage: str
    title: str
    x: Axis
    y: Axis
    lines: list[Line]


def charts_of(runs: Sequence[History]) -> Iterator[Chart]:
    titles = dict(_TITLES)
    for name in (name for run in runs for name in run.names("rl") if name.startswith("val_")):
        titles.setdefault(("rl", name), f"Validation {name.removeprefix('val_')}")
    for (stage, name), title in titles.items():
        curves = {number: _thinned(points) for number, run in enumerate(runs) if (points := run.curve(stage, name))}
        if curves:
            steps, values = zip(*(point for points in curves.values() for point in points), strict=True)
            x, y = Axis.covering(0, max(steps), LEFT, RIGHT, 1), Axis.covering(min(values), max(values), BOTTOM, TOP)
            lines = [Line(run, [(x.place(a), y.place(b)) for a, b in points]) for run, points in curves.items()]
            yield Chart(stage, title, x, y, lines)


def _thinned(points: Points) -> Points:
    """Neighbours are averaged, so that the page does not grow with the run."""
    groups = np.array_split(np.array(points, np.float64), min(len(points), _MOST_POINTS))
    return [tuple(group.mean(0).tolist()) for group in groups]
