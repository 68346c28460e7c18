"""The geometry of line charts. `charts.html` renders them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

# Okabe and Ito's palette, which is colorblind-safe, with its pale hues darkened.
COLORS = ('#0072b2', '#d55e00', '#009e73', '#cc79a7', '#c99400', '#56b4e9', '#5b3fa8', '#333b47')
GRAY = '#7d8794'
MAX_POINTS, MAX_MARKERS = 120, 16


def get_color(index: int) -> str:
    return COLORS[index % len(COLORS)]


def compute_ticks(maximum: float, is_integer: bool = False) -> list[float]:
    """Return round numbers from zero to the first one at or above `maximum`."""
    min_interval = max(maximum / 5, 1) if is_integer else (maximum or 1) / 5
    power = 10 ** math.floor(math.log10(min_interval))
    interval = next(
        factor * power for factor in (1, 2, 5, 10) if factor * power >= min_interval * (1 - 1e-9)
    )
    return [
        round(index * interval, 12)
        for index in range(math.ceil((maximum or 1) / interval - 1e-9) + 1)
    ]


def downsample_series(values: np.ndarray, max_length: int) -> np.ndarray:
    """Average adjacent values down to at most `max_length`."""
    if len(values) <= max_length:
        return values
    starts = np.arange(max_length) * len(values) // max_length
    return np.add.reduceat(values, starts) / np.diff(starts, append=len(values))


@dataclass
class Line:
    label: str
    x: np.ndarray
    y: np.ndarray
    color: str
    dashed: bool = False

    def __post_init__(self) -> None:
        x, y = np.asarray(self.x, float), np.asarray(self.y, float)
        self.x, self.y = (downsample_series(axis[np.isfinite(y)], MAX_POINTS) for axis in (x, y))

    @property
    def has_markers(self) -> bool:
        return len(self.x) <= MAX_MARKERS


@dataclass
class Chart:
    """Both axes start at zero."""

    title: str
    lines: Sequence[Line]
    x_label: str = 'step'
    vertical_lines: dict[str, float] = field(default_factory=dict)  # x positions by label
    x_max: float | None = None
    y_max: float | None = None

    width, height = 400, 236
    left, right, top, bottom = 42, 382, 10, 198

    def __post_init__(self) -> None:
        self.lines = [line for line in self.lines if len(line.x)]
        self._x_max = self.x_max or max((line.x.max() for line in self.lines), default=0) or 1
        x_ticks = compute_ticks(self._x_max, is_integer=self.x_label == 'step')
        self.x_ticks = [tick for tick in x_ticks if tick <= self._x_max]
        self.y_ticks = compute_ticks(self.y_max or max([0, *(line.y.max() for line in self.lines)]))
        self.vertical_lines = {
            name: x for name, x in self.vertical_lines.items() if 0 < x <= self._x_max
        }

    def scale_x(self, value: float) -> float:
        return round(float(self.left + (self.right - self.left) * value / self._x_max), 1)

    def scale_y(self, value: float) -> float:
        return round(float(self.bottom - (self.bottom - self.top) * value / self.y_ticks[-1]), 1)

    def format_points(self, line: Line) -> str:
        return ' '.join(f'{self.scale_x(x)},{self.scale_y(y)}' for x, y in zip(line.x, line.y))


def format_sparkline(values: np.ndarray) -> str:
    """Return SVG polyline points in a 100 x 20 box, scaled from zero to the maximum."""
    values = downsample_series(values.repeat(2) if len(values) == 1 else values, 30)
    heights = 19 - 18 * values / (values.max() or 1)
    return ' '.join(f'{x:.0f},{y:.1f}' for x, y in zip(np.linspace(0, 100, len(values)), heights))
