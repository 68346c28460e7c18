"""Axis-aligned bounding boxes of polygons and rotated shapes."""

import math
from collections.abc import Sequence

Box = tuple[float, float, float, float]  # x1 y1 x2 y2


def get_polygon_bounds(coordinates: Sequence[float]) -> Box:
    """Return the bounding box of the points x, y, x, y, ..."""
    xs, ys = coordinates[0::2], coordinates[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def get_rotated_bounds(box: Sequence[float], degrees: float, ellipse: bool = False) -> Box:
    """Return the bounding box of `box`, or of its inscribed ellipse, rotated about its center.

    A non-finite `degrees` means no rotation.
    """
    x1, y1, x2, y2 = box
    if not degrees or not math.isfinite(degrees):
        return x1, y1, x2, y2
    x, y, rx, ry = (x1 + x2) / 2, (y1 + y2) / 2, abs(x2 - x1) / 2, abs(y2 - y1) / 2
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    if ellipse:
        rx, ry = math.hypot(rx * cos, ry * sin), math.hypot(rx * sin, ry * cos)
    else:
        rx, ry = rx * cos + ry * sin, rx * sin + ry * cos
    return x - rx, y - ry, x + rx, y + ry
