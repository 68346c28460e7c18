"""LabelMatch's adaptive thresholds, which match each class's annotation count per image."""

import torch
from mmdet.registry import MODELS
from mmengine.dist import all_reduce
from torch import Tensor

from mmssod.models.component import DetectorInfo
from mmssod.models.detectors.step import Step
from mmssod.models.filters.base import Filter
from mmssod.structures.boxes import Boxes
from mmssod.utils.distributed import all_gather_rows
from mmssod.utils.validation import validate_integer, validate_number

# The history's capacity per image. More detections per image shorten the effective window.
HISTORY_BOXES_PER_IMAGE = 100
REJECT_ALL_THRESHOLD = 2.0  # above every score, and finite because checkpoints reject inf


@MODELS.register_module()
class SelfThresholdFilter(Filter):
    """Keeps the top `share` * images * n_c of each class's recent detections.

    n_c is the number of boxes of class c per labeled image, over all labeled batches so far. The
    state is identical on every rank.

    Args:
        share: 1 matches the labeled images' counts; 0.2 gives LabelMatch's reliable boxes.
        window: the number of most recent unlabeled images, over all ranks, that set the thresholds.
        floor: boxes with a score at or below this value never pass.
    """

    annotated: Tensor  # (classes + 1,): the annotation count per class, then the image count
    # The detection history, newest first. `ages` counts the images processed since each entry.
    scores: Tensor
    labels: Tensor
    ages: Tensor
    thresholds: Tensor

    def __init__(self, share: float = 1.0, window: int = 1000, floor: float = 0.05) -> None:
        super().__init__()
        self.share = validate_number("SelfThresholdFilter's share", share, 0.001, 10)
        self.window = validate_integer("SelfThresholdFilter's window", window)
        self.floor = validate_number("SelfThresholdFilter's floor", floor, 0, 1)

    def setup(self, detector: DetectorInfo) -> None:
        capacity = self.window * HISTORY_BOXES_PER_IMAGE + 1
        self.register_buffer('annotated', torch.zeros(detector.num_classes + 1, dtype=torch.long))
        self.register_buffer('scores', torch.zeros(capacity))
        self.register_buffer('labels', torch.zeros(capacity, dtype=torch.int32))
        self.register_buffer('ages', torch.zeros(capacity, dtype=torch.int32))
        self.register_buffer(
            'thresholds', torch.full((detector.num_classes,), REJECT_ALL_THRESHOLD)
        )

    @property
    def min_score(self) -> float:
        return self.floor

    def forward(self, step: Step, boxes: Boxes) -> Tensor:
        if 'labeled' in step.views:
            self.update_annotation_counts(step.original_annotations())
        return self.update_and_select(boxes)

    def update_and_select(self, boxes: Boxes) -> Tensor:
        """Add `boxes` to the history, update the thresholds and apply them.

        Returns:
            A boolean mask of the boxes within their class's quota, (images, rows).
        """
        boxes = boxes.where(boxes.scores > self.floor)
        self._update_history(boxes)
        self.thresholds.copy_(self._compute_thresholds())
        return boxes.valid & (boxes.scores >= self.thresholds[boxes.labels])

    def update_annotation_counts(self, annotations: Boxes) -> None:
        """Add the box and image counts of a labeled batch, summed over ranks, to `annotated`."""
        counts = torch.zeros_like(self.annotated)
        counts.index_add_(0, annotations.labels.flatten(), annotations.valid.flatten().long())
        counts[-1:] += len(annotations.valid)
        all_reduce(counts)
        self.annotated += counts

    def _update_history(self, boxes: Boxes) -> None:
        batch_sizes, rank = all_gather_rows(self.ages.new_full((1, 1), len(boxes.valid)))
        image_indices = torch.arange(len(boxes.valid), device=boxes.valid.device)[:, None]
        ages = (batch_sizes[rank:].sum() - 1 - image_indices).expand_as(boxes.valid)
        columns = [column.float() for column in (boxes.valid, boxes.scores, boxes.labels, ages)]
        new_entries = all_gather_rows(torch.stack(columns, dim=2).flatten(0, 1))[0].flip(0)
        # The valid entries come first and shift the history by their count, which stays on the
        # device.
        is_valid = new_entries[:, 0] > 0
        new_entries = new_entries[is_valid.logical_not().byte().argsort(stable=True), 1:]
        positions, new_count = torch.arange(len(self.ages), device=ages.device), is_valid.sum()
        sources = positions + (positions >= new_count) * (len(new_entries) - new_count)
        self.ages.add_(batch_sizes.sum()).clamp_(max=self.window)
        for history, column in zip((self.scores, self.labels, self.ages), new_entries.T):
            history.copy_(torch.cat([column.to(history.dtype), history]).index_select(0, sources))

    def _compute_thresholds(self) -> Tensor:
        """Return the score at each class's quota, (classes,)."""
        # The last entry is either unused, with the age of the run, or belongs to the newest image
        # whose detections overflowed the history.
        num_images = self.ages[-1].clamp(max=self.window)
        num_classes = len(self.thresholds)
        labels = torch.where(self.ages < num_images, self.labels, num_classes)
        order = (2 * labels - self.scores.double()).argsort()  # by class, then descending score
        class_indices = torch.arange(num_classes + 1, dtype=labels.dtype, device=labels.device)
        class_offsets = torch.searchsorted(labels[order], class_indices)
        boxes_per_image = self.annotated[:-1].double() / self.annotated[-1].clamp(min=1)
        quotas = (self.share * num_images.double() * boxes_per_image + 0.5).long()
        scores_at_quota = self.scores[
            order[(class_offsets[:-1] + quotas - 1).clamp(0, len(order) - 1)]
        ]
        thresholds = torch.where(quotas <= class_offsets.diff(), scores_at_quota, self.floor)
        return torch.where(quotas > 0, thresholds, REJECT_ALL_THRESHOLD)
