"""Adaptive thresholds from two statistics that few labeled images suffice to estimate."""

from dataclasses import replace

import torch
from mmdet.registry import MODELS
from torch import Tensor

from mmssod.models.component import DetectorInfo
from mmssod.models.detectors.step import Step
from mmssod.models.filters.base import Filter
from mmssod.models.filters.self_thresholds import SelfThresholdFilter
from mmssod.structures.boxes import Boxes
from mmssod.utils.validation import validate_integer, validate_number


def _find_top_box_per_class(boxes: Boxes, num_classes: int) -> tuple[Tensor, Tensor]:
    """Find the top-scoring box of each class in each image.

    Returns:
        For each box, the index of the top box of its class and image, and a mask of the top boxes.
        Both are (images, rows).
    """
    order = (boxes.scores * boxes.valid).argsort(dim=1, descending=True, stable=True)
    ranks = order.argsort(dim=1)
    top_ranks = ranks.new_full((len(ranks), num_classes), ranks.shape[1] - 1)
    top_ranks.scatter_reduce_(1, boxes.labels, ranks, 'amin')
    top_indices = order.gather(1, top_ranks.gather(1, boxes.labels))
    return top_indices, boxes.valid & (
        top_indices == torch.arange(ranks.shape[1], device=ranks.device)
    )


def _merge_classes(boxes: Boxes) -> Boxes:
    return replace(boxes, labels=torch.zeros_like(boxes.labels))


@MODELS.register_module()
class PresenceFilter(Filter):
    """Selects the classes present in each image, and then the number of boxes.

    A class is present in the same fraction of unlabeled images as of labeled images: those where
    its top box scores highest. The additional boxes of present classes are ranked jointly by their
    score divided by that of their class's top box, and their number matches the labeled images.
    With a per-class box count instead, one crowded labeled image would determine its class's quota.

    Args:
        window: the number of most recent unlabeled images, over all ranks, that set the thresholds.
        floor: boxes with a score at or below this value never pass.
    """

    def __init__(self, window: int = 1000, floor: float = 0.2) -> None:
        super().__init__()
        self.floor = validate_number("PresenceFilter's floor", floor, 0, 1)
        validate_integer("PresenceFilter's window", window)
        self.best, self.further = (SelfThresholdFilter(1, window, floor) for _ in range(2))

    def setup(self, detector: DetectorInfo) -> None:
        self.num_classes = detector.num_classes
        self.best.setup(detector)
        self.further.setup(DetectorInfo(1, None))

    @property
    def min_score(self) -> float:
        return self.floor

    def forward(self, step: Step, boxes: Boxes) -> Tensor:
        if 'labeled' in step.views:
            annotations = step.original_annotations()
            is_first_of_class = _find_top_box_per_class(annotations, self.num_classes)[1]
            self.best.update_annotation_counts(annotations.where(is_first_of_class))
            self.further.update_annotation_counts(
                _merge_classes(annotations.where(~is_first_of_class))
            )
        boxes = boxes.where(boxes.scores > self.floor)
        top_indices, is_top = _find_top_box_per_class(boxes, self.num_classes)
        is_present = self.best.update_and_select(boxes.where(is_top))
        additional_boxes = _merge_classes(boxes.where(is_present.gather(1, top_indices) & ~is_top))
        relative_scores = boxes.scores / boxes.scores.gather(1, top_indices).clamp(min=1e-6)
        return is_present | self.further.update_and_select(
            replace(additional_boxes, scores=relative_scores)
        )
