"""Choosing a score threshold per class, and the precision and recall that result."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmssod.evaluation.matching import IGNORED, IOU_50_INDEX, TRUE_POSITIVE, Matching

DEFAULT_SCORE_THRESHOLD = 0.3
# The weight of the global threshold in a class's threshold, as a number of images of that class.
PRIOR_IMAGE_COUNT = 10


def get_threshold_array(
    thresholds: Mapping[str, float] | None, classes: Sequence[str]
) -> np.ndarray:
    """Return the (classes,) thresholds, with `DEFAULT_SCORE_THRESHOLD` for missing ones."""
    return np.array([(thresholds or {}).get(name, DEFAULT_SCORE_THRESHOLD) for name in classes])


def count_class_images(matching: Matching) -> np.ndarray:
    """Return, for each class, the number of images with an evaluated ground-truth box of it."""
    truth, class_count = matching.truth, len(matching.truth.classes)
    pairs = np.unique((truth.box_images * class_count + truth.labels)[matching.gt_valid])
    return np.bincount(pairs % class_count, minlength=class_count)


def _maximize_f1(scores: np.ndarray, is_correct: np.ndarray, gt_count: int) -> float | None:
    """Return the threshold with the highest F1, or None if no detection is correct."""
    if not is_correct.any():
        return None
    order = np.argsort(-scores, kind='stable')
    scores = np.append(scores[order].astype(np.float64), 0)
    f1 = 2 * is_correct[order].cumsum() / (np.arange(1, len(order) + 1) + gt_count)
    f1[scores[:-1] == scores[1:]] = 0  # No threshold separates equal scores.
    best_index = f1.argmax()
    # All thresholds between the two scores have this F1. The midpoint has the largest margin.
    return float(scores[best_index] + scores[best_index + 1]) / 2


def tune_score_thresholds(
    matching: Matching, prior_image_count: float = PRIOR_IMAGE_COUNT
) -> dict[str, float] | None:
    """Choose each class's threshold by F1 at IoU 0.5, shrunk towards that of all classes.

    Args:
        matching: Unthresholded detections on validation images.
        prior_image_count: A class in this many images gets the mean of its own threshold and the
            global one. Images are counted instead of boxes, as the boxes of one are correlated.

    Returns:
        The thresholds by class name, or None if no detection is correct.
    """
    statuses = matching.statuses[IOU_50_INDEX]
    detections = matching.detections[statuses != IGNORED]
    is_correct = statuses[statuses != IGNORED] == TRUE_POSITIVE
    gt_labels = matching.truth.labels[matching.gt_valid]
    global_threshold = _maximize_f1(detections.scores, is_correct, len(gt_labels))
    if global_threshold is None:
        return None
    thresholds, image_counts = {}, count_class_images(matching).tolist()
    starts = np.searchsorted(detections.labels, np.arange(len(image_counts) + 1))
    for label, (name, count) in enumerate(zip(matching.truth.classes, image_counts)):
        rows, threshold = slice(starts[label], starts[label + 1]), global_threshold
        gt_count = int((gt_labels == label).sum())
        if class_threshold := _maximize_f1(detections.scores[rows], is_correct[rows], gt_count):
            threshold += (class_threshold - global_threshold) * count / (count + prior_image_count)
        thresholds[name] = round(threshold, 4)
    return thresholds


def compute_threshold_metrics(
    matching: Matching, thresholds: Mapping[str, float] | None
) -> dict[str, Any]:
    """Return precision and recall at IoU 0.5 of the detections at or above their threshold.

    Returns:
        `precision` and `recall` over all boxes, `threshold_source` ('validation', or 'default' if
        `thresholds` is None), and `per_class`, with `images`, `boxes`, `threshold`, `precision` and
        `recall` by class name. A ratio whose denominator is zero is None.
    """
    classes, detections = matching.truth.classes, matching.detections
    statuses, class_thresholds = (
        matching.statuses[IOU_50_INDEX],
        get_threshold_array(thresholds, classes),
    )
    is_kept = (detections.scores >= class_thresholds[detections.labels]) & (statuses != IGNORED)
    label_arrays = (
        detections.labels[is_kept & (statuses == TRUE_POSITIVE)],
        detections.labels[is_kept],
        matching.truth.labels[matching.gt_valid],
    )
    counts = np.array([np.bincount(labels, minlength=len(classes)) for labels in label_arrays])

    def compute_ratios(correct_count: int, kept_count: int, gt_count: int) -> dict[str, Any]:
        return {
            'precision': correct_count / kept_count if kept_count else None,
            'recall': correct_count / gt_count if gt_count else None,
        }

    rows = zip(
        classes, count_class_images(matching).tolist(), class_thresholds.tolist(), counts.T.tolist()
    )
    return {
        **compute_ratios(*counts.sum(1).tolist()),
        'threshold_source': 'default' if thresholds is None else 'validation',
        'per_class': {
            name: dict(images=image_count, boxes=row[2], threshold=value, **compute_ratios(*row))
            for name, image_count, value, row in rows
        },
    }
