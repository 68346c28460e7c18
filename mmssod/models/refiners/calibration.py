"""Decides for which classes a refiner improves the teacher's boxes.

The teacher has memorized the labeled images, so its error cannot be measured there, and the
unlabeled images have no annotations. Two distances can be measured: the refiner's error on labeled
images that it was not fitted to, and its disagreement with the teacher on unlabeled images. If the
two models err independently, disagreement^2 = refiner error^2 + teacher error^2.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from mmengine.structures import InstanceData
from torch import Tensor

from mmssod.models.refiners.base import Features, Refiner
from mmssod.structures import box_ops

CROSS_VALIDATION_FOLDS = 5
# Chosen on tuning folds of VOC, NEU-DET and BCCD. It is below sqrt(2) because 1 - IoU saturates.
MIN_DISAGREEMENT_RATIO = 1.1
# Above this error both distances are near saturation, and their ratio is mostly sampling noise.
MAX_ERROR = 0.55
# Each class's mean distance is shrunk towards the mean over all classes by this many images.
PRIOR_IMAGE_COUNT = 5


class Calibration(NamedTuple):
    """Mean distances (1 - IoU) and the decision, each of shape (num_classes,)."""

    error: Tensor
    disagreement: Tensor
    enabled: Tensor


class CalibrationImage(NamedTuple):
    path: str
    detections: InstanceData  # the teacher's
    annotations: InstanceData  # with `is_difficult` (N,) bool; empty in an unlabeled image


def select_top_boxes(images: Sequence[InstanceData], quotas: Tensor) -> list[InstanceData]:
    """Keep, over all images together, the `quotas[c]` highest-scoring boxes of each class `c`."""
    scores, labels = (torch.cat([image[key] for image in images]) for key in ('scores', 'labels'))
    order, is_kept = scores.argsort(descending=True, stable=True), torch.zeros_like(labels).bool()
    for label, quota in enumerate(quotas.tolist()):
        is_kept[order[labels[order] == label][:quota]] = True
    masks = is_kept.split([len(image) for image in images])
    return [image[mask] for image, mask in zip(images, masks)]


def count_boxes(images: Sequence[InstanceData], class_count: int) -> Tensor:
    return torch.cat([image.labels for image in images]).bincount(minlength=class_count)


def compute_iou_distance(
    references: Sequence[InstanceData], outputs: Sequence[InstanceData], class_count: int
) -> Tensor:
    """Return each class's mean of 1 - IoU between a reference box and the nearest output box.

    A class keeps only as many outputs as it has references, so the ranking counts too. Each image
    has a total weight of 1 in each of its classes, so that one crowded image cannot decide.
    """
    counts = count_boxes(references, class_count)
    sums, image_counts = torch.zeros(2, class_count, device=counts.device)
    for reference, output in zip(references, select_top_boxes(outputs, counts)):
        ious = box_ops.pairwise_iou(reference.bboxes, output.bboxes)
        ious *= reference.labels[:, None] == output.labels
        best_ious = torch.nn.functional.pad(ious, (0, 1)).amax(1)
        weights = 1 / count_boxes([reference], class_count)[reference.labels]
        sums.index_add_(0, reference.labels, weights * (1 - best_ious))
        image_counts.index_add_(0, reference.labels, weights)
    prior = sums.sum() / image_counts.sum().clamp(min=1)
    return (sums + PRIOR_IMAGE_COUNT * prior) / (image_counts + PRIOR_IMAGE_COUNT)


def calibrate_refiner(
    refiner: Refiner,
    labeled: Sequence[CalibrationImage],
    unlabeled: Sequence[CalibrationImage],
    get_features: Callable[[str], Features],
) -> Calibration:
    """Fit `refiner` to `labeled`, and set its `enabled_classes`.

    Args:
        refiner: changed in place.
        labeled: two or more images with annotations.
        unlabeled: one or more images.
        get_features: returns the refiner's features for an image path.
    """

    def fit(images: Sequence[CalibrationImage]) -> None:
        refiner.fit((get_features(image.path), image.annotations) for image in images)

    def refine(images: Sequence[CalibrationImage]) -> list[InstanceData]:
        return [refiner.refine(get_features(image.path), image.detections) for image in images]

    class_count = len(refiner.enabled_classes.fill_(True))
    fold_count = min(CROSS_VALIDATION_FOLDS, len(labeled))
    annotations, held_out = [], []
    for fold in range(fold_count):
        fit([image for index, image in enumerate(labeled) if index % fold_count != fold])
        annotations += [image.annotations for image in labeled[fold::fold_count]]
        held_out += refine(labeled[fold::fold_count])
    error = compute_iou_distance(
        [item[~item.is_difficult] for item in annotations], held_out, class_count
    )

    fit(labeled)
    counts = count_boxes(annotations, class_count)
    quotas = (counts * len(unlabeled) / len(labeled)).ceil().long()
    top_boxes = select_top_boxes([image.detections for image in unlabeled], quotas)
    disagreement = compute_iou_distance(top_boxes, refine(unlabeled), class_count)
    enabled = (disagreement > MIN_DISAGREEMENT_RATIO * error) & (error <= MAX_ERROR)
    enabled &= refiner.get_supported_classes(InstanceData.cat(annotations))
    refiner.enabled_classes.copy_(enabled)
    return Calibration(error, disagreement, enabled)
