"""Box proposals, labels and scores from a linear probe on DINOv2 (Oquab et al., 2024) patches."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmengine.structures import InstanceData
from scipy import ndimage
from torch import Tensor, nn

from mmssod.models.refiners.base import Features
from mmssod.models.refiners.pretrained import PretrainedRefiner
from mmssod.structures import box_ops
from mmssod.utils.validation import validate_integer, validate_number

FEATURE_NORM = 8.0
LBFGS_ITERATIONS = 40
UPSAMPLING_FACTOR = 4  # of the probability maps, before connected components are found
MIN_PROPOSAL_PATCHES = 2
MIN_OBJECT_PATCHES = 9  # a smaller object's edges cannot be located on the patch grid
CONTEXT_MARGIN = 0.5  # on each edge, as a fraction of the box's side
COMPLETENESS_EXPONENT = 3


def compute_coverage(boxes: Tensor, height: int, width: int) -> Tensor:
    """Return the fraction of each grid cell inside each of (N, 4) normalized boxes: (N, H, W)."""
    x1, y1, x2, y2 = boxes.unbind(1)
    rows = box_ops.compute_axis_coverage(y1 * height, y2 * height, height)
    return rows[:, :, None] * box_ops.compute_axis_coverage(x1 * width, x2 * width, width)[:, None]


def propose_boxes(probabilities: Tensor) -> Tensor:
    """Return the (N, 4) normalized bounds of the components where a (C, H, W) map exceeds 0.5."""
    probability_maps = F.interpolate(
        probabilities[None], scale_factor=UPSAMPLING_FACTOR, mode='bilinear'
    )[0]
    masks = (probability_maps > 0.5).cpu().numpy()
    bounds = [
        (columns.start, rows.start, columns.stop, rows.stop)
        for mask in masks[masks.any((1, 2))]
        for rows, columns in ndimage.find_objects(ndimage.label(mask)[0])
    ]
    boxes = probability_maps.new_tensor(bounds).view(-1, 4)
    boxes = boxes[box_ops.box_area(boxes) >= MIN_PROPOSAL_PATCHES * UPSAMPLING_FACTOR**2]
    return boxes / probability_maps.new_tensor(probability_maps.shape[:0:-1] * 2)


def score_boxes(probabilities: Tensor, boxes: Tensor) -> InstanceData:
    """Label (N, 4) normalized boxes by (C, H, W) maps, and score purity * completeness ** 3.

    Purity is the class's mean probability in the box. Completeness is the fraction of the class's
    probability mass in the box and its margin that lies in the box; it is low for a part.
    """
    margin = CONTEXT_MARGIN * box_ops.get_box_sizes(boxes)
    context = torch.cat([boxes[:, :2] - margin, boxes[:, 2:] + margin], dim=1)
    box_coverage, context_coverage = (
        compute_coverage(item, *probabilities.shape[1:]) for item in (boxes, context)
    )
    mass, labels = torch.einsum('nhw,chw->nc', box_coverage, probabilities).max(1)
    purity = mass / box_coverage.sum((1, 2)).clamp(min=1e-6)
    completeness = mass / (context_coverage * probabilities[labels]).sum((1, 2)).clamp(min=1e-6)
    scores = purity * completeness**COMPLETENESS_EXPONENT
    return InstanceData(bboxes=boxes, labels=labels, scores=scores.clamp(max=1))


@MODELS.register_module()
class PatchClassifierRefiner(PretrainedRefiner):
    """Adds, relabels and rescores boxes by a per-patch classifier fitted to the labeled boxes.

    Args:
        checkpoint: a DINOv2 model; see `PretrainedRefiner`.
        input_size: images are resized to the area of this square, keeping their aspect ratio.
        weight_decay: the L2 penalty of the logistic regression.
    """

    def __init__(
        self,
        checkpoint: str = 'hf://facebook/dinov2-small',
        input_size: int = 280,
        weight_decay: float = 1e-3,
    ) -> None:
        name = type(self).__name__
        super().__init__(checkpoint, validate_integer(f"{name}'s input_size", input_size, 28))
        self.weight_decay = validate_number(f"{name}'s weight_decay", weight_decay, 0)
        # (channels + 1, num_classes + 1): the bias is the last row, background the last column.
        self.probe = torch.zeros(0)

    def get_extra_state(self) -> Tensor:
        """Return the probe. It is no buffer, as its shape is unknown until the network loads."""
        return self.probe

    def set_extra_state(self, state: Tensor) -> None:
        self.probe = state

    def build_network(self, transformers: Any, directory: Path) -> nn.Module:
        return self.load_weights(transformers.Dinov2Model, directory)

    def encode(self, image: np.ndarray) -> Features:
        patch_size, (height, width) = self.network.config.patch_size, image.shape[:2]
        scale = self.input_size / patch_size / math.sqrt(height * width)
        rows, columns = (max(round(side * scale), 1) for side in (height, width))
        pixels = self.preprocess(image, columns * patch_size, rows * patch_size)
        tokens = self.network(pixels).last_hidden_state[0, 1:]  # without the class token
        return {'patches': FEATURE_NORM * F.normalize(tokens.float()).view(rows, columns, -1)}

    def fit(self, examples: Iterable[tuple[Features, InstanceData]]) -> None:
        class_count, all_inputs, all_targets = len(self.enabled_classes), [], []
        for features, annotations in examples:
            patches = features['patches']
            coverage = compute_coverage(annotations.bboxes, *patches.shape[:2]).flatten(1)
            foreground = coverage.T @ F.one_hot(annotations.labels, class_count).float()
            background = (1 - foreground.sum(1, keepdim=True)).clamp(min=0)
            all_inputs.append(patches.flatten(0, 1))
            all_targets.append(torch.cat([foreground, background], dim=1))
        inputs, targets = torch.cat(all_inputs), torch.cat(all_targets)
        probe = inputs.new_zeros(inputs.shape[1] + 1, class_count + 1, requires_grad=True)
        optimizer = torch.optim.LBFGS(
            [probe], max_iter=LBFGS_ITERATIONS, line_search_fn='strong_wolfe'
        )

        def compute_loss() -> Tensor:
            optimizer.zero_grad()
            loss = F.cross_entropy(inputs @ probe[:-1] + probe[-1], targets)
            loss = loss + self.weight_decay * probe[:-1].square().sum()
            loss.backward()
            return loss

        optimizer.step(compute_loss)
        self.probe = probe.detach().cpu()

    def get_supported_classes(self, annotations: InstanceData) -> Tensor:
        """Return the classes in which most boxes cover at least `MIN_OBJECT_PATCHES` patches."""
        patch_count = (self.input_size / self.network.config.patch_size) ** 2
        is_large = box_ops.box_area(annotations.bboxes) * patch_count >= MIN_OBJECT_PATCHES
        votes = torch.zeros_like(self.enabled_classes, dtype=torch.long)
        return votes.index_add_(0, annotations.labels, 2 * is_large - 1) > 0

    def forward(self, features: Features, detections: InstanceData) -> InstanceData:
        patches = features['patches']
        probe = self.probe.to(patches.device)
        probabilities = (patches @ probe[:-1] + probe[-1]).softmax(-1).permute(2, 0, 1)[:-1]
        boxes = torch.cat([propose_boxes(probabilities), detections.bboxes])
        return score_boxes(probabilities, boxes)
