"""Splits a large image into overlapping tiles, and merges the boxes detected in them.

This module depends only on NumPy, because it is copied into each exported model.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

PYRAMID_FACTOR = 4  # the ratio of the tile sizes of consecutive levels
MATCH_IOU = 0.5
# A box edge this close to a tile border, as a fraction of the tile side, is cut by that border.
BORDER_MARGIN = 0.05
# A level above the first adds only objects at least this long, as a fraction of its tile side.
MIN_PYRAMID_BOX_SIDE = 0.75 / PYRAMID_FACTOR
# Such a box is merged with another only if it has at least this fraction of that one's score.
MIN_PYRAMID_SCORE_RATIO = 0.6
SCORE_EXPONENT = 4  # of the weights in the average of matching edges
FRAGMENT_SCORE_FACTOR = 0.6  # for a box that is still cut after merging


@dataclass(frozen=True)
class Tiling:
    """A config's `data.tiling`.

    Attributes:
        size: The width and height of a tile, in pixels of the original image.
        overlap: The minimum fraction of a tile's side that it shares with its neighbor.
        pyramid: Whether to add levels of larger tiles, up to the whole image.
        max_background: The maximum fraction of labeled training tiles without an object.
    """

    size: tuple[int, int]
    overlap: float = 0.25
    pyramid: bool = True
    max_background: float = 0.5

    def compute_windows(self, width: int, height: int) -> np.ndarray:
        """Return an image's tiles as (tiles, 4) integer x1 y1 x2 y2, the smallest level first."""
        levels, size = [], np.array(self.size)
        while True:
            size = np.minimum(size, (width, height))
            xs, ys = (
                _compute_starts(length, side, self.overlap)
                for length, side in zip((width, height), size)
            )
            corners = np.stack(np.meshgrid(xs, ys), -1).reshape(-1, 2)
            levels.append(np.hstack([corners, corners + size]))
            if len(corners) == 1 or not self.pyramid:
                return np.concatenate(levels)
            size = size * PYRAMID_FACTOR


def _compute_starts(length: int, side: int, overlap: float) -> np.ndarray:
    stride = max(side - int(side * overlap), 1)
    count = math.ceil((length - side) / stride) + 1
    return np.minimum(np.arange(count) * stride, length - side)


def merge_tile_boxes(
    windows: np.ndarray,
    tile_indices: np.ndarray,
    boxes: np.ndarray,
    scores: np.ndarray,
    labels: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Merge the detections of one image's tiles into one box per object.

    Two boxes of one class match if they coincide within the region that their tiles share, which
    also holds for the fragments of a cut object. Matches join into groups with at most one box per
    tile. Each edge of a group's box is averaged over the members in which no tile border cuts it.

    Args:
        windows: (tiles, 4), from `Tiling.compute_windows`.
        tile_indices: (N,) the index into `windows` of each detection.
        boxes: (N, 4) x1 y1 x2 y2, in pixels of the detection's tile.
        scores: (N,).
        labels: (N,).

    Returns:
        For each of the M objects, by decreasing score: the (M,) row of its best detection, its
        (M, 4) box in image pixels, and its (M,) score.
    """
    tiles = windows[tile_indices]
    tile_sizes = tiles[:, 2:] - tiles[:, :2]
    boxes = boxes + np.tile(tiles[:, :2], 2).astype(np.float64)
    is_inner_border = tiles != (0, 0, *windows[:, 2:].max(0))
    is_truncated = is_inner_border & (
        np.abs(boxes - tiles) <= BORDER_MARGIN * np.tile(tile_sizes, 2)
    )
    is_coarse = (tile_sizes > windows[0, 2:]).any(1)
    box_sizes = boxes[:, 2:] - boxes[:, :2]
    is_large = (box_sizes >= MIN_PYRAMID_BOX_SIDE * tile_sizes).any(1)
    rows = np.flatnonzero((box_sizes > 0).all(1) & (is_large | ~is_coarse))
    rows = rows[np.argsort(-scores[rows], kind='stable')]
    tile_indices, boxes, scores, labels, is_truncated, is_coarse = (
        column[rows] for column in (tile_indices, boxes, scores, labels, is_truncated, is_coarse)
    )

    pairs, ious = _find_matches(windows, tile_indices, boxes, labels)
    pairs = np.sort(pairs[np.argsort(-ious * scores[pairs].prod(1), kind='stable')], axis=1)
    high_rows, low_rows = pairs.T
    is_low_score = is_coarse[low_rows] & (
        scores[low_rows] < MIN_PYRAMID_SCORE_RATIO * scores[high_rows]
    )
    root_rows = _group_matches(pairs[~is_low_score], tile_indices)
    roots, groups = np.unique(root_rows, return_inverse=True)

    weights = np.where(is_truncated, 0, np.maximum(scores[:, None], 1e-6) ** SCORE_EXPONENT)
    weighted_sums, weight_sums = np.zeros((2, len(roots), 4))
    np.add.at(weighted_sums, groups, weights * boxes)
    np.add.at(weight_sums, groups, weights)
    signs = np.array([-1, -1, 1, 1])
    extents = np.full((len(roots), 4), -np.inf)
    np.maximum.at(extents, groups, boxes * signs)
    merged = np.divide(weighted_sums, weight_sums, out=extents * signs, where=weight_sums > 0)
    merged_scores = scores[roots] * np.where((weight_sums > 0).all(1), 1, FRAGMENT_SCORE_FACTOR)

    # Matching boxes remain in two groups if a tile has detected their object twice.
    order = np.argsort(-merged_scores, kind='stable')
    high_rows, low_rows = order[np.sort(np.argsort(order)[groups[pairs]], axis=1)].T
    is_kept = (merged[:, 2:] > merged[:, :2]).all(1)
    is_duplicate = (high_rows != low_rows) & (
        _compute_ious(merged[high_rows], merged[low_rows]) > MATCH_IOU
    )
    is_kept[low_rows[is_duplicate]] = False
    order = order[is_kept[order]]
    return rows[roots[order]], merged[order], merged_scores[order].astype(scores.dtype)


def _compute_ious(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the IoU of boxes (..., 4), with broadcasting."""
    top_left = np.maximum(first[..., :2], second[..., :2])
    intersection_sizes = np.maximum(np.minimum(first[..., 2:], second[..., 2:]) - top_left, 0)
    intersections = intersection_sizes[..., 0] * intersection_sizes[..., 1]
    areas = sum((box[..., 2:] - box[..., :2]).prod(-1) for box in (first, second))
    return intersections / np.maximum(areas - intersections, 1e-9)


def _iter_overlapping_tiles(windows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each tile's index, and those of the later tiles that intersect it, in a sweep."""
    axis = windows[:, 2:].max(0).argmax()
    order = np.argsort(windows[:, axis], kind='stable')
    ends = np.searchsorted(windows[order, axis], windows[order, axis + 2])
    for position, (index, end) in enumerate(zip(order, ends)):
        candidates = order[position + 1 : end]
        yield index, candidates[_compute_ious(windows[index], windows[candidates]) > 0]


def _find_matches(
    windows: np.ndarray, tile_indices: np.ndarray, boxes: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (P, 2) rows of matching boxes, and their (P,) IoU within the shared region."""
    counts = np.bincount(tile_indices, minlength=len(windows))
    tile_rows = np.split(np.argsort(tile_indices, kind='stable'), np.cumsum(counts)[:-1])
    pairs, ious = [np.zeros((0, 2), np.int64)], [np.zeros(0)]
    for index, neighbors in _iter_overlapping_tiles(windows):
        for neighbor in neighbors[counts[neighbors] * counts[index] > 0]:
            low = np.tile(windows[[index, neighbor], :2].max(0), 2)
            high = np.tile(windows[[index, neighbor], 2:].min(0), 2)
            first, second = tile_rows[index], tile_rows[neighbor]
            rows, columns = np.nonzero(labels[first, None] == labels[second])
            iou = _compute_ious(
                boxes[first].clip(low, high)[rows], boxes[second].clip(low, high)[columns]
            )
            pairs.append(np.column_stack([first[rows], second[columns]])[iou > MATCH_IOU])
            ious.append(iou[iou > MATCH_IOU])
    return np.concatenate(pairs), np.concatenate(ious)


def _group_matches(pairs: np.ndarray, tile_indices: np.ndarray) -> np.ndarray:
    """Join `pairs` in order, unless their groups share a tile. Return each group's lowest row."""
    roots = list(range(len(tile_indices)))
    members = [{tile: row} for row, tile in enumerate(tile_indices.tolist())]
    for first, second in pairs.tolist():
        root, child_root = sorted((roots[first], roots[second]))
        if members[root].keys().isdisjoint(members[child_root].keys()):
            members[root].update(members[child_root])
            for row in members[child_root].values():
                roots[row] = root
    return np.array(roots, np.int64)
