"""A line chart, laid out for SVG."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 340, 190, 48, 322, 10, 152
_MOST_DOTS = 25
Points = list[tuple[float, float]]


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
    title: str
    unit: str
    """Of the x axis."""
    x: Axis
    y: Axis
    lines: list[Line]
    stage: str = ""

    @classmethod
    def of(cls, title: str, unit: str, curves: Mapping[int, Points], stage: str = "") -> "Chart":
        """`curves` are by the number that gives each its colour. A stage's steps start from 0."""
        across, up = zip(*(point for points in curves.values() for point in points), strict=True)
        x = Axis.covering(0 if stage else min(across), max(across), LEFT, RIGHT, 1 if stage else 0)
        y = Axis.covering(min(up), max(up), BOTTOM, TOP)
        lines = [Line(run, [(x.place(a), y.place(b)) for a, b in points]) for run, points in curves.items()]
        return cls(title, unit, x, y, lines, stage)
