"""Scoring one image's possible label errors, from out-of-fold score maps and from detections.

Each kind of error is a logistic model of a few features, so that the kinds share one ranking. Boxes
are x1, y1, x2, y2 as fractions of the image's size, and maps are (classes, rows, columns).
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import roi_align

from mmssod.models.refiners.patch_classifier import compute_coverage, propose_boxes
from mmssod.structures import box_ops

# Fitted to errors injected into training images of VOC 2007 and NEU-DET.
WEIGHTS = {
    'wrong_class': dict(
        bias=-2.1,
        label_map_score=-20.6,
        other_class_map_score=12.6,
        label_detector_score=-6.6,
        other_class_detector_score=1.2,
    ),
    'loose': dict(
        bias=-2.3,
        edge_gap=-3.0,
        peak_map_score=-11.2,
        contrast=26.7,
        detector_score=-1.4,
        inner_box_score=3.3,
        log_area=0.4,
    ),
    'missing': dict(
        bias=-12.6,
        mean_map_score=7.2,
        peak_map_score=3.0,
        detector_score=2.7,
        annotation_iou=-4.7,
        log_area=1.5,
    ),
}
# The maps cannot show an object of fewer patches, so a confident detection alone counts there.
SMALL_BOX_AREA, SMALL_BOX_WEIGHT, SMALL_BOX_EXPONENT = 4, 0.3, 4
ROI_OUTPUT_SIZE = 8
MAX_LOG_AREA = 3.5  # of a box in patches; above it, the maps resolve a box equally well
MIN_CLASS_IOU, LOOSE_IOU_RANGE, MIN_INSIDE_FRACTION = 0.4, (0.25, 0.65), 0.85
MATCH_IOU = 0.5
# `propose_boxes` thresholds at 0.5, which a ridge regression often misses.
PROPOSAL_SCORE_SCALE = 1.4


class ScoredBoxes(NamedTuple):
    boxes: Tensor  # (N, 4)
    labels: Tensor  # (N,)
    scores: Tensor  # (N,)


def _compute_logistic_score(kind: str, **features: Tensor) -> Tensor:
    weights = WEIGHTS[kind]
    terms = torch.stack([weights[name] * values for name, values in features.items()])
    return (terms.sum(0) + weights['bias']).sigmoid()


def _get_row_maxima(values: Tensor) -> Tensor:
    """Return the (N,) maxima of non-negative (N, M) values; 0 if M is 0."""
    return F.pad(values, (0, 1)).amax(1)


def _pool_score_maps(score_maps: Tensor, boxes: Tensor) -> Tensor:
    """Return the (N, classes, ROI_OUTPUT_SIZE, ROI_OUTPUT_SIZE) maps within `boxes`."""
    scale = torch.tensor(score_maps.shape[:0:-1] * 2)
    return roi_align(
        score_maps[None], [boxes * scale], ROI_OUTPUT_SIZE, sampling_ratio=2, aligned=True
    )


def _compute_log_areas(score_maps: Tensor, boxes: Tensor) -> Tensor:
    return (box_ops.box_area(boxes) * score_maps[0].numel()).log().clamp(0, MAX_LOG_AREA)


def score_wrong_classes(
    score_maps: Tensor, coverage: Tensor, boxes: Tensor, labels: Tensor, detections: ScoredBoxes
) -> ScoredBoxes:
    """Return each annotation with the most probable other class.

    Args:
        coverage: The annotations' maps. Another class's annotation explains that class's evidence.
    """
    is_label = F.one_hot(labels, len(score_maps)).bool()
    label_means = _pool_score_maps(score_maps, boxes).mean((2, 3))[is_label]
    residual_means = _pool_score_maps(score_maps * (1 - coverage), boxes).mean((2, 3))
    overlap_mask = (box_ops.pairwise_iou(boxes, detections.boxes) > MIN_CLASS_IOU).float()
    detector_scores = torch.zeros(is_label.shape).scatter_reduce_(
        1, detections.labels.expand(len(boxes), -1), overlap_mask * detections.scores, 'amax'
    )
    scores = _compute_logistic_score(
        'wrong_class',
        label_map_score=label_means,
        other_class_map_score=(residual_means * ~is_label).amax(1),
        label_detector_score=detector_scores[is_label],
        other_class_detector_score=(detector_scores * ~is_label).amax(1),
    )
    return ScoredBoxes(
        boxes, (residual_means + detector_scores / 2).masked_fill(is_label, -1).argmax(1), scores
    )


def score_loose_boxes(
    score_maps: Tensor, boxes: Tensor, labels: Tensor, detections: ScoredBoxes
) -> ScoredBoxes:
    """Return a tighter box for each annotation. The object touches every edge of a tight box."""
    pooled_maps = _pool_score_maps(score_maps, boxes)[range(len(boxes)), labels]
    peaks = pooled_maps.flatten(1).topk(ROI_OUTPUT_SIZE).values.mean(1)
    # Shape (N, 2, ROI_OUTPUT_SIZE): the profiles along x and y.
    profiles = torch.stack([pooled_maps.amax(1), pooled_maps.amax(2)], 1)
    profiles = profiles / peaks.clamp(min=0.1)[:, None, None]
    # How far the two weakest edges are below the peak, from 0 to 1.
    edge_gaps = 1 - profiles[..., [0, -1]].flatten(1).sort().values[:, :2].mean(1)

    ious = box_ops.pairwise_iou(boxes, detections.boxes)
    intersections = box_ops.pairwise_intersection(boxes, detections.boxes)
    is_inside = intersections > MIN_INSIDE_FRACTION * box_ops.box_area(detections.boxes)
    class_scores = detections.scores * (labels[:, None] == detections.labels)
    min_iou, max_iou = LOOSE_IOU_RANGE
    inner_box_scores = class_scores * (is_inside & (ious > min_iou) & (ious < max_iou))
    scores = _compute_logistic_score(
        'loose',
        edge_gap=edge_gaps,
        peak_map_score=peaks,
        contrast=edge_gaps * peaks,
        detector_score=_get_row_maxima(class_scores * (ious >= max_iou)),
        inner_box_score=_get_row_maxima(inner_box_scores),
        log_area=_compute_log_areas(score_maps, boxes),
    )

    is_foreground = (profiles >= 0.7 * profiles.amax(2, keepdim=True)).int()
    margins = (
        torch.cat([is_foreground.argmax(2), -is_foreground.flip(2).argmax(2)], 1) / ROI_OUTPUT_SIZE
    )
    suggested_boxes = boxes + margins * box_ops.get_box_sizes(boxes).repeat(1, 2)
    if len(detections.boxes):
        best_scores, rows = inner_box_scores.max(1)
        suggested_boxes = torch.where(
            best_scores[:, None] > 0.5, detections.boxes[rows], suggested_boxes
        )
    return ScoredBoxes(suggested_boxes, labels, scores)


def score_missing_boxes(
    score_maps: Tensor, coverage: Tensor, boxes: Tensor, detections: ScoredBoxes
) -> ScoredBoxes:
    """Return the detections and map components that no annotation in `boxes` explains."""
    annotated_coverage = coverage.sum(0).clamp(max=1)
    residuals = score_maps * (1 - annotated_coverage)
    candidates = torch.cat([detections.boxes, propose_boxes(PROPOSAL_SCORE_SCALE * residuals)])
    ious = _get_row_maxima(box_ops.pairwise_iou(candidates, boxes))
    candidates, ious = candidates[ious < MATCH_IOU], ious[ious < MATCH_IOU]
    box_coverage = compute_coverage(candidates, *score_maps.shape[1:]).flatten(1)
    areas, residuals = box_coverage.sum(1).clamp(min=1e-6), residuals.flatten(1)
    means = box_coverage @ residuals.T / areas[:, None]
    is_match = box_ops.pairwise_iou(candidates, detections.boxes) > MATCH_IOU
    detector_scores = torch.zeros(means.shape).scatter_reduce_(
        1, detections.labels.expand(len(candidates), -1), is_match * detections.scores, 'amax'
    )
    labels = (means + detector_scores / 2).argmax(1)
    scores = _compute_logistic_score(
        'missing',
        mean_map_score=means[range(len(labels)), labels],
        peak_map_score=((box_coverage > 0.5) * residuals[labels]).amax(1),
        detector_score=detector_scores.amax(1),
        annotation_iou=ious,
        log_area=_compute_log_areas(score_maps, candidates),
    )
    small_box_scores = (
        SMALL_BOX_WEIGHT * (detector_scores.amax(1) * (1 - ious)) ** SMALL_BOX_EXPONENT
    )
    scores = torch.maximum(scores, small_box_scores * (areas < SMALL_BOX_AREA))
    return _suppress_overlaps(ScoredBoxes(candidates, labels, scores))


def _suppress_overlaps(candidates: ScoredBoxes) -> ScoredBoxes:
    """Keep one candidate per object, by NMS on the intersection over the smaller box."""
    areas = box_ops.box_area(candidates.boxes)
    intersections = box_ops.pairwise_intersection(candidates.boxes, candidates.boxes)
    overlaps = (intersections > MATCH_IOU * torch.minimum(areas[:, None], areas)).numpy()
    kept_rows: list[int] = []
    for row in candidates.scores.argsort(descending=True, stable=True).tolist():
        if not overlaps[row, kept_rows].any():
            kept_rows.append(row)
    return ScoredBoxes(*(column[kept_rows] for column in candidates))
