"""COCO box AP, vectorized over images and IoU thresholds."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mmssod.data.detections import Detections
from mmssod.data.image_set import ImageSet
from mmssod.evaluation.evaluator import EVALUATORS, Evaluator, compute_mean_score
from mmssod.evaluation.matching import (
    FALSE_POSITIVE,
    IGNORED,
    TRUE_POSITIVE,
    Matching,
    argsort_detections,
    compute_box_areas,
    find_overlapping_pairs,
    find_run_starts,
)
from mmssod.utils.validation import validate_flag, validate_integer

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
AREA_RANGES = {'': (0, np.inf), 's': (0, 32**2), 'm': (32**2, 96**2), 'l': (96**2, np.inf)}


@EVALUATORS.register_module()
class CocoAP(Evaluator):
    """AP over IoU 0.5 to 0.95 at 101 recall points, equal to that of pycocotools.

    Args:
        ignore_difficult: Whether to treat VOC's difficult boxes as crowd regions. COCO's evaluator
            has no such flag, so by default they are regular ground truth.
        max_detections: Maximum number of detections evaluated per image and class.
    """

    recall_points = np.linspace(0, 1, 101)

    def __init__(self, ignore_difficult: bool = False, max_detections: int = 100) -> None:
        self.ignore_difficult = validate_flag('val_evaluator.ignore_difficult', ignore_difficult)
        self.max_detections = validate_integer('val_evaluator.max_detections', max_detections)
        self.name = 'COCO'
        if ignore_difficult:
            self.name += ', difficult boxes ignored'
        if max_detections != 100:
            self.name += f', {max_detections} detections'

    def match(self, truth: ImageSet, detections: Detections) -> Matching:
        return next(self._match_by_area_range(truth, detections))

    def __call__(self, truth: ImageSet, detections: Detections) -> dict[str, Any]:
        matchings = dict(zip(AREA_RANGES, self._match_by_area_range(truth, detections)))
        scores = self.summarize(matchings[''])
        for area_suffix, matching in matchings.items():
            if area_suffix:
                scores[f'AP{area_suffix}'] = compute_mean_score(
                    matching.compute_average_precision(self.recall_points)
                )
            scores[f'AR{area_suffix}'] = compute_mean_score(_compute_recalls(matching))
        scores['per_class'] = scores.pop('per_class')  # the long entry goes last
        return scores

    def _match_by_area_range(self, truth: ImageSet, detections: Detections) -> Iterator[Matching]:
        rows = argsort_detections(truth, detections)
        ranks = _rank_within_groups(detections.labels[rows] * len(truth) + detections.images[rows])
        rows, ranks = rows[ranks < self.max_detections], ranks[ranks < self.max_detections]
        detections = detections[rows]
        crowd = truth.crowd | (truth.difficult & self.ignore_difficult)
        pairs = find_overlapping_pairs(truth, detections, crowd)
        areas = compute_box_areas(detections.boxes.astype(np.float64))
        for min_area, max_area in AREA_RANGES.values():
            gt_valid = ~crowd & (min_area <= truth.areas) & (truth.areas <= max_area)
            statuses = _match_greedily(*pairs, ranks, gt_valid, crowd)
            statuses[(statuses == FALSE_POSITIVE) & ((areas < min_area) | (areas > max_area))] = (
                IGNORED
            )
            yield Matching(detections, rows, statuses, truth, gt_valid)


def _rank_within_groups(groups: np.ndarray) -> np.ndarray:
    """Return, for each element of `groups`, the number of earlier elements equal to it."""
    order = np.argsort(groups, kind='stable')
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return ranks


def _match_greedily(
    rows: np.ndarray,
    gt_rows: np.ndarray,
    ious: np.ndarray,
    ranks: np.ndarray,
    gt_valid: np.ndarray,
    crowd: np.ndarray,
) -> np.ndarray:
    """Match each detection, in rank order, to its best unmatched ground-truth box.

    A crowd region can be matched repeatedly. Detections of equal rank belong to different images or
    classes, so they are matched in parallel.

    Args:
        rows: (P,) detection index of each candidate pair.
        gt_rows: (P,) ground-truth index of each pair.
        ious: (P,) IoU of each pair.
        ranks: (D,) score rank of each detection within its image and class.
        gt_valid: (G,) mask of the ground-truth boxes that are not ignored.
        crowd: (G,) mask of the crowd regions.

    Returns:
        (10, D) int8 match status per IoU threshold.
    """
    statuses = np.full((len(IOU_THRESHOLDS), len(ranks)), FALSE_POSITIVE, np.int8)
    is_unmatched = np.ones((len(IOU_THRESHOLDS), len(gt_valid)), bool)
    # Sort each detection's pairs by ascending priority: valid over ignored, then by IoU.
    order = np.lexsort((gt_rows, ious, gt_valid[gt_rows], rows, ranks[rows]))
    for pairs in np.split(order, find_run_starts(ranks[rows[order]]))[1:]:
        is_eligible = is_unmatched[:, gt_rows[pairs]] & (ious[pairs] >= IOU_THRESHOLDS[:, None])
        positions = np.where(is_eligible, np.arange(len(pairs)), -1)
        best_positions = np.maximum.reduceat(positions, find_run_starts(rows[pairs]), axis=1)
        thresholds, _ = np.nonzero(best_positions >= 0)
        matched_pairs = pairs[best_positions[best_positions >= 0]]
        matched_gt = gt_rows[matched_pairs]
        statuses[thresholds, rows[matched_pairs]] = np.where(
            gt_valid[matched_gt], TRUE_POSITIVE, IGNORED
        )
        is_unmatched[thresholds, matched_gt] = crowd[matched_gt]
    return statuses


def _compute_recalls(matching: Matching) -> np.ndarray:
    """Return recall as (thresholds, classes), for the classes with ground truth."""
    class_count = len(matching.truth.classes)
    gt_counts = np.bincount(matching.truth.labels[matching.gt_valid], minlength=class_count)
    labels = matching.detections.labels
    true_positives = np.array(
        [
            np.bincount(labels[row == TRUE_POSITIVE], minlength=class_count)
            for row in matching.statuses
        ]
    )
    return true_positives[:, gt_counts > 0] / gt_counts[gt_counts > 0]
