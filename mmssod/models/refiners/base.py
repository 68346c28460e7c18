"""The interface of a box refiner."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from mmengine.structures import InstanceData
from torch import Tensor
from torchvision.ops import batched_nms

from mmssod.models.component import Component, DetectorInfo

NMS_IOU_THRESHOLD = 0.5

type Features = Mapping[str, Tensor]


class Refiner(Component):
    """Maps one image's detections to better ones. It may move, relabel, rescore and add boxes.

    Detections are `InstanceData` with `bboxes` (N, 4), `labels` (N,) and `scores` (N,). Boxes are
    x1, y1, x2, y2 as fractions of the image's width and height.

    Attributes:
        enabled_classes: (num_classes,) bool, the classes that calibration has found it to improve.
    """

    enabled_classes: Tensor

    def setup(self, detector: DetectorInfo) -> None:
        self.register_buffer('enabled_classes', torch.ones(detector.num_classes, dtype=torch.bool))

    def load_network(self) -> None:
        """Load pretrained weights now, so that a run fails before burn-in if they are missing."""

    def get_cache_key(self) -> str:
        """Return a string that identifies all that `encode` depends on, except for the image."""
        raise NotImplementedError

    def encode(self, image: np.ndarray) -> Features:
        """Compute the expensive, cacheable features of a (H, W, 3) uint8 BGR image."""
        raise NotImplementedError

    def fit(self, examples: Iterable[tuple[Features, InstanceData]]) -> None:
        """Learn from the features and annotations of labeled images, replacing any earlier fit."""

    def get_supported_classes(self, annotations: InstanceData) -> Tensor:
        """Return the (num_classes,) mask of classes that may be enabled, given many annotations."""
        return annotations.labels.bincount(minlength=len(self.enabled_classes)) > 0

    def forward(self, features: Features, detections: InstanceData) -> InstanceData:
        """Return the refined detections, in any order and before NMS."""
        raise NotImplementedError

    def refine(self, features: Features, detections: InstanceData) -> InstanceData:
        """Apply `forward` to the enabled classes, then NMS. The result is sorted by score."""
        is_enabled = self.enabled_classes[detections.labels]
        refined = self(features, detections[is_enabled])
        refined = refined[self.enabled_classes[refined.labels]]
        merged = InstanceData.cat([refined, detections[~is_enabled]])
        return merged[batched_nms(merged.bboxes, merged.scores, merged.labels, NMS_IOU_THRESHOLD)]
