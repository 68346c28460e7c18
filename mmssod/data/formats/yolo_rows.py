"""Parsing the rows of YOLO label files: boxes, polygons and boxes with keypoints."""

import codecs
import math
import re
from array import array
from functools import partial
from typing import NamedTuple

import numpy as np

from mmssod.data.files import (
    read_head,
    read_small_file,
)
from mmssod.data.formats.geometry import get_polygon_bounds
from mmssod.data.formats.label_files import iter_parsed_files
from mmssod.errors import UserError

_LABEL_ROW = re.compile(rb'(?m)^[^\w\n]{0,3}[ \t]*\d[\d.]*([ \t]+[-+\d.,eE]+){4,}\s')
_VISIBILITY_VALUES = {0, 1, 2}

_MIN_KEYPOINT_ROW_RATIO = 0.9  # some annotated keypoints lie outside their box
_KEYPOINT_TOLERANCE = 0.02  # in normalized coordinates


class PolygonRow(NamedTuple):
    file: str
    value_count: int
    resembles_keypoints: bool


def is_label_file(path: str) -> bool:
    """Return whether `path` starts with YOLO rows, after any comments."""
    lines = [line for line in read_head(path)[:4096].splitlines() if line.strip()]
    lines = [line for line in lines if b'#' not in line[:4] and b'nan' not in line.lower()]
    return bool(lines and _LABEL_ROW.match(lines[0] + b'\n'))


def parse_label_files(paths: list[str], has_keypoints: bool) -> tuple[np.ndarray, list[int], str]:
    """Parse label files. An empty path denotes an image without one.

    Without `has_keypoints`, the values after a box are keypoints if every third one is a
    visibility flag. A row that is also a valid polygon is one if any other row is a polygon.

    Returns:
        The (boxes, 5) array of class index, center x, center y, width and height; the number of
        boxes in each file; and a file whose polygons may be keypoint rows, or ''.
    """
    row_types: set[str] = {'declared keypoints'} if has_keypoints else set()
    polygons: list[PolygonRow] = []
    table, box_counts = _parse_files(paths, row_types, polygons)
    if {'ambiguous', 'polygon'} <= row_types:
        polygons.clear()
        table, box_counts = _parse_files(paths, row_types, polygons)
    files = [row.file for row in polygons if row.resembles_keypoints]
    # The keypoint rows of a dataset have equal lengths.
    has_fixed_length = len({row.value_count for row in polygons}) == 1
    is_ambiguous = has_fixed_length and len(files) >= _MIN_KEYPOINT_ROW_RATIO * len(polygons)
    return table, box_counts, min(files) if is_ambiguous else ''


def _parse_files(
    paths: list[str], row_types: set[str], polygons: list[PolygonRow]
) -> tuple[np.ndarray, list[int]]:
    values, box_counts = array('d'), []
    for _, file_values in iter_parsed_files(partial(_parse_file, row_types, polygons), paths):
        values.extend(file_values)
        box_counts.append(len(file_values) // 5)
    return np.array(values).reshape(-1, 5), box_counts


def _parse_file(row_types: set[str], polygons: list[PolygonRow], path: str) -> list[float]:
    """Return five values per box, and record the rows in `row_types` and `polygons`."""
    values: list[float] = []
    data = read_small_file(path).removeprefix(codecs.BOM_UTF8) if path else b''
    for line_number, line in enumerate(data.replace(b',', b'.').splitlines(), 1):
        try:
            row = list(map(float, line.split()))
        except ValueError:
            row = [] if line.lstrip().startswith(b'#') else [0]
        if len(row) == 5:
            values += row
        elif len(row) == 6 or (len(row) > 6 and _is_keypoint_row(row, row_types)):
            values += row[:5]  # followed by a score or keypoints
        elif len(row) > 6 and len(row) % 2:  # a polygon, or the corners of a rotated box
            row_types.add('polygon')
            polygons.append(PolygonRow(path, len(row), _resembles_keypoints(row)))
            is_finite = all(map(math.isfinite, row))
            x1, y1, x2, y2 = get_polygon_bounds(row[1:]) if is_finite else (0, 0, 0, 0)
            values += (row[0], (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1)
        elif row:
            raise UserError(
                f"{path}, line {line_number} is not 'class x y width height', a polygon or a box "
                'with keypoints, as space-separated numbers in UTF-8; fix or remove it, or '
                'declare keypoints with kpt_shape in a data.yaml.'
            )
    return values


def _is_keypoint_row(row: list[float], row_types: set[str]) -> bool:
    if 'declared keypoints' in row_types:
        return True
    visibilities = set(row[7::3])
    if (len(row) - 5) % 3 or not visibilities <= _VISIBILITY_VALUES:
        return False
    if len(row) % 2 == 0 or 2 in visibilities:  # impossible for a normalized polygon
        return True
    row_types.add('ambiguous')
    return 'polygon' not in row_types


def _resembles_keypoints(row: list[float]) -> bool:
    """Return whether a polygon row is also a box inside the image with keypoints inside it."""
    x, y, width, height = row[1:5]
    if max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) > 0.5 + _KEYPOINT_TOLERANCE:
        return False
    if (
        len(row) == 9
        and math.dist((x + row[5], y + row[6]), (width + row[7], height + row[8])) < 1e-4
    ):
        return False  # a rotated box, whose diagonals have the same midpoint

    def is_keypoint(point_x: float, point_y: float) -> bool:
        distance = max(abs(point_x - x) - width / 2, abs(point_y - y) - height / 2)
        return distance <= _KEYPOINT_TOLERANCE or max(point_x, point_y) <= 0  # 0 0 is unlabeled

    # A keypoint is 'x y' or 'x y confidence', and a score may follow the last one.
    return any(
        len(values) % stride == 0 and all(map(is_keypoint, values[::stride], values[1::stride]))
        for values in (row[5:], row[5:-1])
        for stride in (2, 3)
    )
