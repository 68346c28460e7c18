"""Classifying a detector's errors by kind, and its confusion matrix."""

from dataclasses import dataclass

import numpy as np

from mmssod.data.detections import Detections
from mmssod.data.image_set import ImageSet
from mmssod.evaluation.matching import (
    IGNORED,
    IOU_50_INDEX,
    TRUE_POSITIVE,
    Matching,
    compute_box_areas,
)

ERROR_KINDS = ('class', 'localization', 'duplicate', 'background', 'missed')
MATCH_IOU, MIN_LOCALIZATION_IOU = 0.5, 0.1


@dataclass(frozen=True)
class ErrorAnalysis:
    """The outcome at IoU 0.5 of D thresholded detections and of G ground-truth boxes.

    A false positive has the first of these kinds that applies:

    - 'duplicate': IoU >= 0.5 with a box of its class, which a higher score has matched.
    - 'class': IoU >= 0.5 with a box of another class.
    - 'localization': IoU >= 0.1 with a box of its class.
    - 'background': any other.
    """

    truth: ImageSet
    detections: Detections  # sorted by image and descending score
    kinds: np.ndarray  # (D,) str: 'correct', 'ignored' or the kind of false positive
    gt_rows: np.ndarray  # (D,) the ground-truth box that the kind refers to, or -1
    ious: np.ndarray  # (D,) IoU with that box, or 0
    gt_valid: np.ndarray  # (G,) bool: False for the boxes that the evaluator ignores

    def _get_target_mask(self, *kinds: str) -> np.ndarray:
        return np.isin(np.arange(len(self.gt_valid)), self.gt_rows[np.isin(self.kinds, kinds)])

    @property
    def is_matched(self) -> np.ndarray:
        """(G,) mask of the boxes that have a correct detection."""
        return self._get_target_mask('correct')

    @property
    def is_missed(self) -> np.ndarray:
        """(G,) mask of the unmatched boxes that no class or localization error accounts for."""
        return self.gt_valid & ~self._get_target_mask('correct', 'class', 'localization')

    def count_errors(self, by_image: bool = False) -> dict[str, np.ndarray]:
        """Return the counts of each of `ERROR_KINDS`, as (classes,) or (images,) arrays.

        A false positive counts for its predicted class.
        """
        truth = self.truth
        groups, gt_groups, group_count = (
            (self.detections.images, truth.box_images, len(truth))
            if by_image
            else (self.detections.labels, truth.labels, len(truth.classes))
        )
        return {
            kind: np.bincount(
                gt_groups[self.is_missed] if kind == 'missed' else groups[self.kinds == kind],
                minlength=group_count,
            )
            for kind in ERROR_KINDS
        }

    def compute_confusion_matrix(self) -> np.ndarray:
        """Return (classes + 1, classes + 1) counts by true and predicted class.

        Each ground-truth box is paired with its correct detection, or else with its highest-scoring
        class error. The last row has the unpaired detections, the last column the unpaired boxes.
        """
        class_count, labels = len(self.truth.classes), self.detections.labels
        rows = np.concatenate([np.flatnonzero(self.kinds == kind) for kind in ('correct', 'class')])
        gt_rows, first_indices = np.unique(self.gt_rows[rows], return_index=True)
        predicted_labels = np.full(len(self.gt_valid), class_count)
        predicted_labels[gt_rows] = labels[rows[first_indices]]
        matrix = np.zeros((class_count + 1, class_count + 1), np.int64)
        np.add.at(matrix, (self.truth.labels[self.gt_valid], predicted_labels[self.gt_valid]), 1)
        totals = np.bincount(labels[self.kinds != 'ignored'], minlength=class_count)
        matrix[-1, :-1] = totals - matrix[:, :-1].sum(0)
        return matrix


def compute_ious(boxes: np.ndarray, other_boxes: np.ndarray) -> np.ndarray:
    """Return the (N, M) IoUs of (N, 4) and (M, 4) xyxy boxes; 0 if neither has an area."""
    boxes, other_boxes = boxes.astype(np.float64), other_boxes.astype(np.float64)
    top_left = np.maximum(boxes[:, None, :2], other_boxes[:, :2])
    bottom_right = np.minimum(boxes[:, None, 2:], other_boxes[:, 2:])
    intersections = (bottom_right - top_left).clip(0).prod(2)
    unions = compute_box_areas(boxes)[:, None] + compute_box_areas(other_boxes) - intersections
    return np.divide(intersections, unions, out=np.zeros_like(unions), where=unions > 0)


def analyze_errors(matching: Matching, thresholds: np.ndarray | float) -> ErrorAnalysis:
    """Classify the detections whose score is at or above their threshold.

    Args:
        matching: From `Evaluator.match`. It decides which detections are correct or ignored.
        thresholds: (classes,) score thresholds, or one for all classes.
    """
    truth, detections = matching.truth, matching.detections
    thresholds = np.broadcast_to(thresholds, len(truth.classes))
    rows = np.flatnonzero(detections.scores >= thresholds[detections.labels])
    rows = rows[np.lexsort((-detections.scores[rows], detections.images[rows]))]
    detections, statuses = detections[rows], matching.statuses[IOU_50_INDEX, rows]
    kinds = np.where(statuses == IGNORED, 'ignored', 'background').astype(object)
    gt_rows, ious = np.full(len(rows), -1), np.zeros(len(rows))
    is_unmatched = matching.gt_valid.copy()
    for row in np.flatnonzero(statuses != IGNORED):
        image_rows = truth.get_rows(detections.images[row])
        [overlaps] = compute_ious(detections.boxes[row, None], truth.boxes[image_rows])
        is_same_class = truth.labels[image_rows] == detections.labels[row]
        rules = (
            [('correct', is_same_class & is_unmatched[image_rows], MATCH_IOU)]
            if statuses[row] == TRUE_POSITIVE
            else [
                ('duplicate', is_same_class & ~is_unmatched[image_rows], MATCH_IOU),
                ('class', ~is_same_class, MATCH_IOU),
                ('localization', is_same_class, MIN_LOCALIZATION_IOU),
            ]
        )
        for kind, is_eligible, min_iou in rules:
            candidates = overlaps * (is_eligible & matching.gt_valid[image_rows])
            if (iou := candidates.max(initial=0)) >= min_iou:
                # Of equal IoUs, COCO's protocol matches the last box.
                gt_row = image_rows.start + np.flatnonzero(candidates == iou)[-1]
                kinds[row], gt_rows[row], ious[row] = kind, gt_row, iou
                is_unmatched[gt_row] &= kind != 'correct'
                break
    return ErrorAnalysis(truth, detections, kinds.astype(str), gt_rows, ious, matching.gt_valid)
