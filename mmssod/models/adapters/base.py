"""The generic adapter, which runs a detector on one view through MMDetection's public API."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch
from mmdet.models import BaseDetector
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from mmssod.errors import UserError
from mmssod.structures.boxes import AnyRegions, Boxes, Regions, RoISample
from mmssod.structures.view import View

# The capabilities that a term or filter can require, with descriptions for error messages.
CAPABILITIES = {
    'embeddings': 'a feature vector for any box, which Faster R-CNN, FCOS and RetinaNet provide',
    'rois': "Faster R-CNN's standard RPN, RoI sampler and box head",
    'separate_sets': 'a detector that can train its cls and reg losses on different pseudo boxes',
    'sigmas': 'a head that predicts sigmas, such as UncertaintyBBoxHead or UncertaintyFCOSHead',
    'ious': 'a head that predicts its IoU, such as IoUBBoxHead',
}
# Matches the names of MMDetection's localization losses.
REGRESSION_LOSS_PATTERN = re.compile(
    r'bbox|iou|dfl|centerness|(\b|_)(xy|wh|l1|pts|off|offset|shape|grid)(\b|_)'
)


@dataclass(frozen=True, eq=False)
class Targets:
    """The target boxes of each loss of a detector.

    Attributes:
        cls: the targets of classification, in the RPN too.
        reg: the targets of box regression, or None to disable it.
        rpn_reg: the targets of the RPN's regression, or None to disable it.
        is_labeled: whether the boxes are annotations, which also train the quality layers.
        roi_weights: the classification weight of each RoI of `sample(cls)`, with or without
            padding, (RoIs,).
    """

    cls: Boxes
    reg: Boxes | None
    rpn_reg: Boxes | None
    is_labeled: bool
    roi_weights: Tensor | None = None


class Adapter:
    """Runs any MMDetection detector on one view. Subclasses are faster for one detector family.

    An adapter is used for one step, and caches its intermediate results. All outputs are float32.

    Args:
        detector: the student or the teacher.
        view: the input batch.
        dtype: the autocast dtype of the networks.
    """

    def __init__(self, detector: BaseDetector, view: View, dtype: torch.dtype) -> None:
        self.detector = detector
        self.view = view
        self.dtype = dtype
        # If set, it is called with the detector and the images, instead of `extract_feat`.
        self.compiled_features: Callable[[BaseDetector, Tensor], tuple[Tensor, ...]] | None = None
        self._pending_regions: dict[Regions, None] = {}
        self._embeddings: dict[Regions, Tensor] = {}

    @classmethod
    def supports_detector(cls, detector: BaseDetector) -> bool:
        """Return whether this adapter class supports `detector`."""
        return True

    @classmethod
    def get_capabilities(cls, detector: BaseDetector) -> set[str]:
        """Return the keys of `CAPABILITIES` that the adapter provides for `detector`."""
        return set()

    @classmethod
    def get_embedding_size(cls, detector: BaseDetector) -> int:
        """Return the number of channels of the result of `embed`."""
        raise NotImplementedError

    def autocast(self) -> AbstractContextManager:
        """Return the autocast context, which must enclose network forward passes only."""
        device = self.view.images.device.type
        return torch.autocast(device, self.dtype, enabled=self.dtype != torch.float32)

    def extract_features(self) -> tuple[Tensor, ...]:
        """Run the backbone and the neck under autocast, without caching."""
        with self.autocast():
            if self.compiled_features is not None:
                return self.compiled_features(self.detector, self.view.images)
            return tuple(self.detector.extract_feat(self.view.images))

    @cached_property
    def features(self) -> tuple[Tensor, ...]:
        """The neck's outputs, each (images, channels, height, width)."""
        # A detector may call compiled mmcv kernels, which do not support channels-last inputs.
        return tuple(level.float().contiguous() for level in self.extract_features())

    def detect(self, min_score: float = 0.0) -> Boxes:
        """Return the detections above both `min_score` and the detector's own score threshold."""
        with self._reuse_features(), torch.no_grad():
            samples = self.detector.predict(
                self.view.images, self.make_data_samples(), rescale=False
            )
        return self.instances_to_boxes([sample.pred_instances for sample in samples], min_score)

    def prepare(self, targets: Targets) -> None:
        """Reserve the regions that `losses(targets)` will embed."""

    def losses(self, targets: Targets) -> dict[str, Tensor]:
        """Compute the detector's losses, each on its own set of boxes in `targets`.

        Returns:
            Scalar losses, by MMDetection's name without `loss_`.
        """
        losses_by_set = {targets.cls: self.compute_native_losses(targets.cls)}
        names = list(losses_by_set[targets.cls])
        if targets.reg is None and not any(REGRESSION_LOSS_PATTERN.search(name) for name in names):
            raise UserError(
                f"reg is None, but none of this detector's losses ({', '.join(names)}) is a "
                'separate regression loss, so regression cannot be disabled: set the pseudo '
                "term's reg to the same filter set as its cls."
            )
        losses = {}
        for name in names:
            boxes = targets.rpn_reg if 'rpn' in name else targets.reg
            boxes = boxes if REGRESSION_LOSS_PATTERN.search(name) else targets.cls
            if boxes is not None:
                if boxes not in losses_by_set:
                    losses_by_set[boxes] = self.compute_native_losses(boxes)
                losses[name] = losses_by_set[boxes][name]
        return losses

    def compute_native_losses(self, boxes: Boxes) -> dict[str, Tensor]:
        """Compute all of the detector's losses with `boxes` as the ground truth.

        Every rank must call this, even without boxes: the losses may use collective operations.
        """
        with self._reuse_features():
            return self.reduce_losses(
                self.detector.loss(self.view.images, self.make_data_samples(boxes))
            )

    def reserve(self, regions: AnyRegions) -> AnyRegions:
        """Queue `regions` so that all pending regions are embedded in one pass, and return them."""
        if regions not in self._embeddings:
            self._pending_regions[regions] = None
        return regions

    def embed(self, regions: Regions) -> Tensor:
        """Return the embeddings, (regions, channels); in Faster R-CNN, the classifier's input."""
        if self.reserve(regions) in self._pending_regions:
            pending, self._pending_regions = list(self._pending_regions), {}
            image_indices = torch.cat([item.images for item in pending])
            embeddings = self._embed(image_indices, torch.cat([item.xyxy for item in pending]))
            self._embeddings.update(zip(pending, embeddings.split([len(item) for item in pending])))
        return self._embeddings[regions]

    def _embed(self, image_indices: Tensor, xyxy: Tensor) -> Tensor:
        """Embed (N, 4) boxes of the images `image_indices`, (N,), without caching."""
        raise NotImplementedError

    def sample(self, boxes: Boxes, allow_padding: bool = False) -> RoISample:
        """Return the RoIs sampled to train on `boxes`. The result is cached for the step.

        Args:
            boxes: the targets.
            allow_padding: whether the result may have background rows that are not `valid`, which
                saves a host synchronization.
        """
        raise NotImplementedError

    def classify(self, regions: Regions) -> Tensor:
        """Return class probabilities, (regions, classes + 1), with background last."""
        raise NotImplementedError

    def refine(self, regions: Regions) -> Tensor:
        """Return the box regressed from each region for its label, (regions, 4)."""
        raise NotImplementedError

    def make_data_samples(self, boxes: Boxes | None = None) -> list[DetDataSample]:
        """Return one `DetDataSample` per image, with `boxes` as its `gt_instances`."""
        divisor = self.detector.data_preprocessor.pad_size_divisor
        samples = []
        for index, shape in enumerate(self.view.shapes):
            sample = DetDataSample(
                metainfo=dict(
                    img_shape=shape,
                    ori_shape=shape,
                    scale_factor=(1.0, 1.0),
                    border=(0, 0, 0, 0),  # CenterNet's pipeline would pad on all sides.
                    pad_shape=tuple(side + -side % divisor for side in shape),
                    batch_input_shape=tuple(self.view.images.shape[2:]),
                )
            )
            if boxes is not None:
                valid = boxes.valid[index]
                sample.gt_instances = InstanceData(
                    bboxes=boxes.xyxy[index][valid], labels=boxes.labels[index][valid]
                )
            samples.append(sample)
        return samples

    @staticmethod
    def instances_to_boxes(predictions: list[InstanceData], min_score: float) -> Boxes:
        """Pad the per-image predictions above `min_score` into one `Boxes`."""
        filtered = [instances[instances.scores > min_score] for instances in predictions]
        columns = (
            [instances[name] for instances in filtered] for name in ('bboxes', 'labels', 'scores')
        )
        return Boxes.from_lists(*columns)

    @staticmethod
    def reduce_losses(outputs: dict[str, Tensor | list[Tensor]]) -> dict[str, Tensor]:
        """Reduce MMDetection's losses to scalars, and drop other entries such as accuracies."""
        return {
            name.replace('loss_', ''): torch.stack([part.mean() for part in loss]).sum()
            if isinstance(loss, list | tuple)
            else loss.mean()
            for name, loss in outputs.items()
            if 'loss' in name
        }

    @contextmanager
    def _reuse_features(self) -> Iterator[None]:
        """Make `detector.extract_feat` return the cached features within the context."""
        features = self.features
        self.detector.extract_feat = lambda images: features
        try:
            yield
        finally:
            del self.detector.extract_feat
