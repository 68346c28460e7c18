"""PASCAL VOC's AP50, and its extension to IoU 0.5 to 0.95 as Detectron2 computes it."""

import numpy as np

from mmssod.data.detections import Detections
from mmssod.data.image_set import ImageSet
from mmssod.evaluation.evaluator import EVALUATORS, Evaluator
from mmssod.evaluation.matching import (
    FALSE_POSITIVE,
    IGNORED,
    TRUE_POSITIVE,
    Matching,
    argsort_detections,
    find_overlapping_pairs,
    find_run_starts,
)
from mmssod.utils.validation import validate_choice

IOU_THRESHOLDS = np.arange(50, 100, 5) / 100
RECALL_POINTS = {'11point': np.arange(11) * 0.1, 'area': None}


@EVALUATORS.register_module()
class VocAP(Evaluator):
    """VOC AP: each detection is assigned to its highest-IoU box, even if already matched.

    Difficult and crowd boxes are ignored. VOC adds one pixel to each side length; the annotation
    readers already do so, so the standard IoU equals VOC's.

    Args:
        interpolation: '11point' as in VOC 2007, or 'area' as in VOC 2010 and later.
    """

    def __init__(self, interpolation: str = '11point') -> None:
        validate_choice('val_evaluator.interpolation', interpolation, RECALL_POINTS)
        self.recall_points = RECALL_POINTS[interpolation]
        self.name = f'VOC, {interpolation}'

    def match(self, truth: ImageSet, detections: Detections) -> Matching:
        sorted_rows = argsort_detections(truth, detections)
        detections = detections[sorted_rows]
        gt_valid = ~(truth.difficult | truth.crowd)
        rows, gt_rows, ious = find_overlapping_pairs(truth, detections, np.zeros_like(gt_valid))
        order = np.lexsort((gt_rows, -ious, rows))
        best_pairs = order[find_run_starts(rows[order])]
        statuses = np.full((len(IOU_THRESHOLDS), len(detections)), FALSE_POSITIVE, np.int8)
        for status, threshold in zip(statuses, IOU_THRESHOLDS):
            candidates = best_pairs[ious[best_pairs] > threshold]
            _, first_indices = np.unique(gt_rows[candidates], return_index=True)
            status[rows[candidates[first_indices]]] = TRUE_POSITIVE
            status[rows[candidates[~gt_valid[gt_rows[candidates]]]]] = IGNORED
        return Matching(detections, sorted_rows, statuses, truth, gt_valid)
