"""Suppression of nested pseudo boxes.

A teacher trained on few labels also detects parts of an object, or assigns it several classes.
"""

import torch
from mmdet.registry import MODELS
from mmengine.dist import all_reduce
from torch import Tensor

from mmssod.models.component import DetectorInfo
from mmssod.models.detectors.step import Step
from mmssod.models.filters.base import Filter
from mmssod.structures import box_ops
from mmssod.structures.boxes import Boxes
from mmssod.utils.validation import validate_number


@MODELS.register_module()
class NestingFilter(Filter):
    """Drops a box that is nested with a higher-scoring box, unless the annotations nest too.

    Args:
        min_cover: two boxes are nested if their intersection exceeds this fraction of the smaller
            box's area.
        usual_share: two classes may nest (helmets and people, for example) if their nested
            annotation pairs per box of the rarer class exceed this value.
    """

    # Accumulated over all labeled batches so far, and identical on every rank.
    annotated: Tensor  # (classes,): the number of annotations
    nested: Tensor  # (classes, classes): the number of nested annotation pairs

    def __init__(self, min_cover: float = 0.7, usual_share: float = 0.2) -> None:
        super().__init__()
        self.min_cover = validate_number("NestingFilter's min_cover", min_cover, 0, 1)
        self.usual_share = validate_number("NestingFilter's usual_share", usual_share, 0)

    def setup(self, detector: DetectorInfo) -> None:
        num_classes = detector.num_classes
        self.register_buffer('annotated', torch.zeros(num_classes, dtype=torch.long))
        self.register_buffer('nested', torch.zeros(num_classes, num_classes, dtype=torch.long))

    def _find_nested_pairs(self, boxes: Boxes) -> tuple[Tensor, Tensor]:
        """Return the mask of nested box pairs, and each pair's flat index into `nested`.

        Both are (images, rows, rows).
        """
        areas = box_ops.box_area(boxes.xyxy)
        min_areas = torch.minimum(areas[:, :, None], areas[:, None])
        is_nested = (
            box_ops.pairwise_intersection(boxes.xyxy, boxes.xyxy) > self.min_cover * min_areas
        )
        is_nested &= boxes.valid[:, :, None] & boxes.valid[:, None]
        is_nested.diagonal(dim1=1, dim2=2).fill_(False)
        return is_nested, boxes.labels[:, :, None] * len(self.annotated) + boxes.labels[:, None]

    def _update_counts(self, annotations: Boxes) -> None:
        is_nested, class_pair_indices = self._find_nested_pairs(annotations)
        for total, indices, mask in (
            (self.annotated, annotations.labels, annotations.valid),
            (self.nested.view(-1), class_pair_indices, is_nested),
        ):
            counts = torch.zeros_like(total).index_add_(0, indices.flatten(), mask.flatten().long())
            all_reduce(counts)
            total += counts

    def forward(self, step: Step, boxes: Boxes) -> Tensor:
        if 'labeled' in step.views:
            self._update_counts(step.original_annotations())
        min_class_counts = torch.minimum(self.annotated[:, None], self.annotated)
        is_rarely_nested = (self.nested <= self.usual_share * min_class_counts).flatten()
        is_nested, class_pair_indices = self._find_nested_pairs(boxes)
        is_suppressed_by = (
            is_nested
            & is_rarely_nested[class_pair_indices]
            & (boxes.scores[:, :, None] < boxes.scores[:, None])
        )
        # Only an unsuppressed box suppresses others, so that a suppressed box around a group of
        # objects does not remove them.
        return ~(is_suppressed_by & ~is_suppressed_by.any(2)[:, None]).any(2)
