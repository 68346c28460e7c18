"""Matching of detections to ground truth, and the resulting precision and recall."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mmssod.data.detections import Detections
from mmssod.data.image_set import ImageSet, concatenate_ranges

FALSE_POSITIVE, TRUE_POSITIVE, IGNORED = 0, 1, 2
IOU_50_INDEX, IOU_75_INDEX = 0, 5  # indices into the IoU thresholds 0.5, 0.55 ... 0.95
MAX_PAIRS_PER_BATCH = 500_000


@dataclass(frozen=True)
class Matching:
    """Match status at ten IoU thresholds of detections sorted by class and descending score."""

    detections: Detections
    rows: np.ndarray  # (detections,) index of each detection in the unsorted input
    statuses: np.ndarray  # (10, detections) int8: FALSE_POSITIVE, TRUE_POSITIVE or IGNORED
    truth: ImageSet
    gt_valid: np.ndarray  # (ground-truth boxes,) bool: False for ignored boxes

    def compute_average_precision(
        self, recall_points: np.ndarray | None, weights: np.ndarray | None = None
    ) -> np.ndarray:
        """Compute AP per class and IoU threshold.

        Args:
            recall_points: Recalls at which precision is sampled; None integrates the whole curve.
            weights: (resamples, images) multiplicity of each image. Defaults to one row of ones.

        Returns:
            (resamples, classes, thresholds) AP, NaN for a class without ground truth.
        """
        if weights is None:
            weights = np.ones((1, len(self.truth)), np.int32)
        class_count = len(self.truth.classes)
        result = np.full((len(weights), class_count, len(self.statuses)), np.nan)
        starts = np.searchsorted(self.detections.labels, np.arange(class_count + 1))
        gt_images = self.truth.box_images[self.gt_valid]
        gt_labels = self.truth.labels[self.gt_valid]
        for label in np.unique(gt_labels):
            gt_counts = weights[:, gt_images[gt_labels == label]].sum(1, keepdims=True)
            rows = slice(starts[label], starts[label + 1])
            counts = weights[:, self.detections.images[rows]]
            cumulative_counts = counts.cumsum(1)
            for threshold_index, statuses in enumerate(self.statuses[:, rows]):
                # False positives, the majority, enter only via `cumulative_counts`.
                matched_indices = np.flatnonzero(statuses)
                matched_counts = counts[:, matched_indices]
                is_true_positive = statuses[matched_indices] == TRUE_POSITIVE
                true_positives = (matched_counts * is_true_positive).cumsum(1)
                predicted_positives = cumulative_counts[:, matched_indices] - (
                    matched_counts * ~is_true_positive
                ).cumsum(1)
                result[:, label, threshold_index] = _integrate_precision(
                    true_positives / np.maximum(predicted_positives, 1),
                    true_positives / np.maximum(gt_counts, 1),
                    recall_points,
                )
            result[gt_counts[:, 0] == 0, label] = np.nan
        return result

    def precision_recall(
        self, score_thresholds: np.ndarray, label: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Compute precision and recall at IoU 0.5 as functions of the score threshold.

        Args:
            score_thresholds: (T,) thresholds; detections with a greater score are kept.
            label: Class index, or None for all classes.

        Returns:
            (T,) precision, NaN where no detection is kept, and (T,) recall, NaN without ground
            truth.
        """
        statuses, gt_valid = self.statuses[IOU_50_INDEX], self.gt_valid
        if label is not None:
            statuses = np.where(self.detections.labels == label, statuses, IGNORED)
            gt_valid = gt_valid & (self.truth.labels == label)

        def count_above_threshold(status: int) -> np.ndarray:
            scores = np.sort(self.detections.scores[statuses == status])
            return len(scores) - np.searchsorted(scores, score_thresholds, side='right')

        tp, fp = count_above_threshold(TRUE_POSITIVE), count_above_threshold(FALSE_POSITIVE)
        with np.errstate(invalid='ignore'):
            return tp / (tp + fp), tp / gt_valid.sum()


def _integrate_precision(
    precision: np.ndarray, recall: np.ndarray, recall_points: np.ndarray | None
) -> np.ndarray:
    envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    if recall_points is not None:
        recall = np.searchsorted(recall_points, recall, side='right') / len(recall_points)
    return (envelope * np.diff(recall, axis=1, prepend=0)).sum(1)


def argsort_detections(truth: ImageSet, detections: Detections) -> np.ndarray:
    """Return indices sorted by class, descending score and then image id, as in pycocotools."""
    for name, limit in ('images', len(truth)), ('labels', len(truth.classes)):
        column = getattr(detections, name)
        if len(column) and not 0 <= column.min() <= column.max() < limit:
            raise ValueError(
                f'detections.{name} must be in [0, {limit}), but ranges from {column.min()} to '
                f'{column.max()}.'
            )
    return np.lexsort((truth.ids[detections.images], -detections.scores, detections.labels))


def compute_box_areas(boxes: np.ndarray) -> np.ndarray:
    """Return the (N,) areas of (N, 4) xyxy boxes."""
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def find_overlapping_pairs(
    truth: ImageSet, detections: Detections, is_crowd: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the detection and ground-truth pairs of the same image and class with IoU >= 0.5.

    For ground-truth boxes in the (G,) mask `is_crowd`, the denominator is the detection's area
    instead of the union.

    Returns:
        Detection indices, ground-truth indices and IoUs, each of shape (P,).
    """
    boxes = detections.boxes.astype(np.float64)
    areas, gt_areas = compute_box_areas(boxes), compute_box_areas(truth.boxes)
    parts = []
    for rows, gt_rows in _iter_candidate_pairs(truth, detections):
        detection_boxes, gt_boxes = boxes[rows], truth.boxes[gt_rows]
        sides = np.minimum(detection_boxes[:, 2:], gt_boxes[:, 2:]) - np.maximum(
            detection_boxes[:, :2], gt_boxes[:, :2]
        )
        intersects = (sides[:, 0] > 0) & (sides[:, 1] > 0)
        rows, gt_rows, intersection = (
            rows[intersects],
            gt_rows[intersects],
            sides[intersects].prod(1),
        )
        union = areas[rows] + gt_areas[gt_rows] - intersection
        ious = intersection / np.where(is_crowd[gt_rows], areas[rows], union)
        is_candidate = ious >= 0.5
        parts.append((rows[is_candidate], gt_rows[is_candidate], ious[is_candidate]))
    rows, gt_rows, ious = (np.concatenate(column) for column in zip(*parts))
    return rows, gt_rows, ious


def _iter_candidate_pairs(
    truth: ImageSet, detections: Detections
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield all index pairs of the same image and class, in batches to bound memory."""
    gt_groups = truth.box_images * len(truth.classes) + truth.labels
    order = np.argsort(gt_groups, kind='stable')
    groups = detections.images * len(truth.classes) + detections.labels
    starts = np.searchsorted(gt_groups[order], groups)
    counts = np.searchsorted(gt_groups[order], groups, side='right') - starts
    split_indices = np.flatnonzero(np.diff(counts.cumsum() // MAX_PAIRS_PER_BATCH)) + 1
    for batch in np.split(np.arange(len(detections)), split_indices):
        positions = concatenate_ranges(starts[batch], counts[batch])
        yield np.repeat(batch, counts[batch]), order[positions]


def find_run_starts(values: np.ndarray) -> np.ndarray:
    """Return the start index of each run of equal values in a non-negative array."""
    return np.flatnonzero(np.diff(values, prepend=-1))
