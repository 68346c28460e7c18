"""Annotation errors that can be found without a model."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from PIL import Image
from scipy.spatial import KDTree

from mmssod.data.duplicates import NearDuplicateIndex
from mmssod.data.fingerprints import compute_fingerprints
from mmssod.data.image_set import ImageSet
from mmssod.data.images import UnreadableImageError, read_image
from mmssod.data.problems import DataIssue

MIN_DUPLICATE_IOU = 0.9
MIN_AGREEMENT_IOU = 0.7  # between two annotations of one object in copies of an image
MAX_DEGENERATE_SIDE = 1.01  # pixels; normalized coordinates are rounded
# A fingerprint's thumbnail is too coarse to show a small object, so copies are verified on a grid.
GRID_SIDE, MIN_CELL_SIDE, MAX_CELL_DIFFERENCE = 128, 6, 24


def find_annotation_issues(image_sets: Sequence[ImageSet]) -> list[DataIssue]:
    """Report duplicate, doubly classified and 1-pixel boxes, and copies with other labels."""
    problems = [problem for images in image_sets for problem in _iter_box_problems(images)]
    return [*_iter_conflicting_copies(image_sets), *problems]


def _compute_paired_ious(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (N,) IoUs of corresponding rows of two (N, 4) xyxy arrays."""
    intersection_sizes = np.minimum(first[:, 2:], second[:, 2:]) - np.maximum(
        first[:, :2], second[:, :2]
    )
    intersections = intersection_sizes.clip(0).prod(1)
    areas = sum((boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (first, second))
    return intersections / np.maximum(areas - intersections, 1e-12)


def _iter_box_problems(images: ImageSet) -> Iterator[DataIssue]:
    boxes, box_images = images.boxes, images.box_images

    def make_issue(row: int, description: str) -> DataIssue:
        corners = ', '.join(f'{value:g}' for value in boxes[row].round(1))
        name = images.classes[images.labels[row]]
        return DataIssue(
            images.paths[box_images[row]], f"the '{name}' box ({corners}) {description}"
        )

    for row in np.flatnonzero((boxes[:, 2:] - boxes[:, :2]).min(1) <= MAX_DEGENERATE_SIDE).tolist():
        yield make_issue(row, 'is at most 1 pixel wide or high')
    if len(boxes) < 2:
        return
    # The fifth coordinate keeps images apart, so each box's nearest neighbor is in its own image.
    points = np.column_stack([boxes, box_images * 4 * np.ptp(boxes)])
    rows, neighbors = np.arange(len(boxes)), KDTree(points).query(points, k=2)[1]
    nearest_rows = np.where(neighbors[:, 0] == rows, neighbors[:, 1], neighbors[:, 0])
    is_duplicate = _compute_paired_ious(boxes, boxes[nearest_rows]) >= MIN_DUPLICATE_IOU
    is_duplicate &= (box_images == box_images[nearest_rows]) & (
        images.crowd == images.crowd[nearest_rows]
    )
    for row, duplicate_row in np.unique(
        np.sort(np.column_stack([rows, nearest_rows])[is_duplicate]), axis=0
    ):
        if images.labels[row] == images.labels[duplicate_row]:
            yield make_issue(row, 'has a duplicate')
        else:
            yield make_issue(
                row, f"is also labeled '{images.classes[images.labels[duplicate_row]]}'"
            )


def are_duplicate_images(first_path: str, second_path: str) -> bool:
    """Return whether two files differ by no more than resizing and compression do."""
    with suppress(UnreadableImageError):
        images = [Image.fromarray(read_image(path)) for path in (first_path, second_path)]
        size = (np.min([image.size for image in images], 0) // MIN_CELL_SIDE).clip(1, GRID_SIDE)
        first, second = (
            np.asarray(image.resize(size.tolist(), Image.Resampling.BILINEAR), np.int16)
            for image in images
        )
        return bool(np.abs(first - second).max() <= MAX_CELL_DIFFERENCE)
    return False


def _iter_conflicting_copies(image_sets: Sequence[ImageSet]) -> Iterator[DataIssue]:
    entries = [(images, index) for images in image_sets for index in range(len(images))]
    paths = [path for images in image_sets for path in images.paths]
    fingerprints = compute_fingerprints(paths)
    queries, targets, is_copy = NearDuplicateIndex(paths, fingerprints).find_pairs(fingerprints)
    original_indices = np.arange(len(paths))
    np.minimum.at(original_indices, queries[is_copy], targets[is_copy])
    for index in np.flatnonzero(original_indices < np.arange(len(paths))):
        path, original = paths[index], paths[original_indices[index]]
        labels = [
            _get_normalized_labels(*entries[item]) for item in (index, original_indices[index])
        ]
        if not _are_labels_equal(*labels) and are_duplicate_images(path, original):
            name = os.path.relpath(original, os.path.dirname(path))
            yield DataIssue(path, f'is the same image as {name}, but is labeled differently')


def _get_normalized_labels(images: ImageSet, index: int) -> tuple[np.ndarray, np.ndarray]:
    """Return an image's (N, 4) boxes as fractions of its size, and their (N,) class names."""
    rows, size = images.get_rows(index), np.tile(images.sizes[index].clip(1), 2)
    return images.boxes[rows] / size, np.array(images.classes, str)[images.labels[rows]]


def _are_labels_equal(
    first: tuple[np.ndarray, np.ndarray], second: tuple[np.ndarray, np.ndarray]
) -> bool:
    (boxes, names), (other_boxes, other_names) = first, second
    if sorted(names) != sorted(other_names):
        return False
    return all(
        _compute_paired_ious(box[None], other_boxes[other_names == name]).max() >= MIN_AGREEMENT_IOU
        for box, name in zip(boxes, names)
    )
