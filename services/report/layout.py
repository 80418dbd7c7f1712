"""Computes the ticks and SVG coordinates of a line chart. The `line_chart` macro in parts.html draws it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

# The size of the SVG.
WIDTH = 340
HEIGHT = 190
# The edges of the plotting area inside it. In SVG, y grows downwards.
LEFT = 48
RIGHT = 322
TOP = 10
BOTTOM = 152

# A line with more points than this is drawn without markers.
MAX_MARKERS = 25

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Axis:
    """The ticks of one axis, and where the axis lies in the SVG."""

    ticks: list[float]
    start: float
    """The SVG coordinate of the first tick."""
    end: float
    """The SVG coordinate of the last tick."""

    @classmethod
    def covering(cls, low: float, high: float, start: float, end: float, min_step: float = 0) -> "Axis":
        """Returns an axis that covers the values from `low` to `high` in about four round steps."""
        # If all values are equal, their size sets the range.
        value_range = (high - low) or abs(high) or 1
        # Labels have five significant digits, so ticks must not be closer than that.
        smallest_visible_step = abs(high) * 1e-4
        step = _round_step_up(max(value_range / 4, smallest_visible_step, min_step))

        first = math.floor(low / step)
        last = max(math.ceil(high / step), first + 1)
        ticks = [step * multiple for multiple in range(first, last + 1)]
        return cls(ticks, start, end)

    def position(self, value: float) -> float:
        """Returns the SVG coordinate of a value."""
        fraction = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + fraction * (self.end - self.start), 1)


def _round_step_up(step: float) -> float:
    """Returns the smallest number that is at least `step`, and is 1, 2 or 5 times a power of ten."""
    power = 10 ** math.floor(math.log10(step))
    for factor in (1, 2, 5):
        if factor * power >= step:
            return factor * power
    return 10 * power


@dataclass(frozen=True)
class Line:
    """The curve of one run or system, in SVG coordinates."""

    series: int
    """The index of the run or system, which chooses the line's colour and dashes."""
    points: Points

    @property
    def markers(self) -> Points:
        """The points that are drawn as dots."""
        return self.points if len(self.points) <= MAX_MARKERS else []


@dataclass(frozen=True)
class Chart:
    """A line chart that is ready to draw."""

    title: str
    x_label: str
    x: Axis
    y: Axis
    lines: list[Line]
    stage: str = ""
    """The training stage whose steps are on the x axis. It is empty if the chart is not a training curve."""

    @classmethod
    def from_curves(cls, title: str, x_label: str, curves: Mapping[int, Points], stage: str = "") -> "Chart":
        """Lays out curves, which are keyed by the index of their run or system."""
        x_values: list[float] = []
        y_values: list[float] = []
        for points in curves.values():
            x_values.extend(x for x, _ in points)
            y_values.extend(y for _, y in points)

        if stage:
            # Training steps are whole numbers that start from 0.
            x_axis = Axis.covering(0, max(x_values), start=LEFT, end=RIGHT, min_step=1)
        else:
            x_axis = Axis.covering(min(x_values), max(x_values), start=LEFT, end=RIGHT)
        y_axis = Axis.covering(min(y_values), max(y_values), start=BOTTOM, end=TOP)

        lines = []
        for series, points in curves.items():
            positions = [(x_axis.position(x), y_axis.position(y)) for x, y in points]
            lines.append(Line(series, positions))
        return cls(title=title, x_label=x_label, x=x_axis, y=y_axis, lines=lines, stage=stage)
