"""Faster R-CNN's region proposal network, batched.

Its loss uses only a few hundred anchors per image. The dense pass that generates proposals
therefore runs without gradients, and the loss applies the same weights again at the sampled cells
only.
"""

from functools import cached_property
from itertools import accumulate
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from mmdet.models import RPNHead
from mmdet.models.task_modules import AnchorGenerator
from mmengine import ConfigDict
from torch import Tensor

from mmssod.models.layers.pyramid import FeaturePyramid
from mmssod.models.task_modules import assignment, box_coding
from mmssod.models.task_modules.nms import compute_padded_nms_mask
from mmssod.structures import box_ops
from mmssod.structures.boxes import Boxes
from mmssod.structures.view import View
from mmssod.utils import device

# Per generator, the largest (height, width, anchors per cell, 4) grid of each level so far.
_anchor_grids: WeakKeyDictionary[AnchorGenerator, dict[tuple, Tensor]] = WeakKeyDictionary()


def is_standard_nms(cfg: ConfigDict) -> bool:
    """Return whether `cfg.nms` is standard NMS with no option other than `iou_threshold`."""
    return cfg.nms.get('type', 'nms') == 'nms' and set(cfg.nms) <= {'type', 'iou_threshold'}


def _gather_boxes(boxes: Tensor, indices: Tensor) -> Tensor:
    """Gather (images, K, 4) from (images, N, 4) `boxes` at (images, K) `indices`."""
    return boxes.gather(1, indices[..., None].expand(-1, -1, 4))


def _get_anchor_grid(
    generator: AnchorGenerator, level: int, shape: tuple[int, ...], target_device: torch.device
) -> Tensor:
    """Return the anchors of one level, (height * width * anchors per cell, 4)."""
    grids, key = _anchor_grids.setdefault(generator, {}), (level, target_device)
    cached_shape = tuple(grids[key].shape[:2]) if key in grids else (0, 0)
    if (grid_shape := tuple(map(max, shape, cached_shape))) != cached_shape:
        grid = generator.single_level_grid_priors(grid_shape, level, device='cpu')
        grids[key] = grid.view(*grid_shape, -1, 4).to(target_device, non_blocking=True)
    return grids[key][: shape[0], : shape[1]].reshape(-1, 4)


class BatchedRPN:
    """Computes the proposals and losses of an `RPNHead` for all images of a view at once.

    Args:
        head: provides the weights, the assigner and the sampler.
        pyramid: the features of `view`.
        view: the input batch.
        size_divisor: the data preprocessor's `pad_size_divisor`.
    """

    def __init__(
        self, head: RPNHead, pyramid: FeaturePyramid, view: View, size_divisor: int
    ) -> None:
        self.head = head
        self.pyramid = pyramid
        self.view = view
        self.size_divisor = size_divisor

    @staticmethod
    def supports_head(head: RPNHead) -> bool:
        """Return whether this class reproduces the computation of `head`."""
        return (
            type(head) is RPNHead
            and head.num_convs == 1
            and head.use_sigmoid_cls
            and not head.reg_decoded_bbox
            and type(head.prior_generator) is AnchorGenerator
            and head.prior_generator.center_offset == 0
            and head.prior_generator.centers is None
            and head.train_cfg.allowed_border < 0
            and head.train_cfg.pos_weight <= 0
            and assignment.supports_assigner_and_sampler(head.assigner, head.sampler)
            and not head.sampler.add_gt_as_proposals
        )

    @cached_property
    def anchors(self) -> Tensor:
        """The anchors of all levels, (anchors, 4), shared by all images."""
        generator, target_device = self.head.prior_generator, self.view.images.device
        return torch.cat(
            [
                _get_anchor_grid(generator, level, shape, target_device)
                for level, shape in enumerate(self.pyramid.shapes)
            ]
        )

    @torch.no_grad()
    def generate_proposals(self, cfg: ConfigDict) -> tuple[Tensor, Tensor]:
        """Generate the top-scoring proposals after NMS.

        Args:
            cfg: the detector's `train_cfg.rpn_proposal` or `test_cfg.rpn`.

        Returns:
            Padded proposals, (images, proposals, 4), and their validity mask, (images, proposals).
        """
        head, num_priors = self.head, self.head.num_base_priors
        weight = torch.cat([head.rpn_cls.weight, head.rpn_reg.weight]).flatten(1)
        bias = torch.cat([head.rpn_cls.bias, head.rpn_reg.bias])
        level_outputs = [
            F.linear(head.rpn_conv(level).relu_().permute(0, 2, 3, 1), weight, bias).flatten(1, 2)
            for level in self.pyramid.get_levels()
        ]
        outputs = torch.cat(level_outputs, dim=1).float()
        anchor_counts = [level.shape[1] * num_priors for level in level_outputs]
        group_size = min(cfg.nms_pre, max(anchor_counts)) if cfg.nms_pre > 0 else max(anchor_counts)
        top_per_level = [
            (
                level
                if level.shape[1] >= group_size
                else F.pad(level, (0, group_size - level.shape[1]), value=-torch.inf)
            ).topk(group_size, sorted=device.is_on_cpu(level))
            for level in outputs[..., :num_priors].flatten(1).split(anchor_counts, dim=1)
        ]
        # Both are (images, levels, group_size).
        logits, indices = (torch.stack(column, dim=1) for column in zip(*top_per_level))
        offsets = device.make_device_tensor([0, *accumulate(anchor_counts[:-1])], indices)
        indices = (indices + offsets[:, None]).flatten(1).clamp_(max=sum(anchor_counts) - 1)
        deltas = _gather_boxes(outputs[..., num_priors:].reshape(len(outputs), -1, 4), indices)

        xyxy = box_coding.decode_boxes(head.bbox_coder, self.anchors[indices], deltas)
        xyxy = box_ops.clip_boxes(xyxy, self.view.sizes[:, None])
        valid_mask = (box_ops.get_box_sizes(xyxy) > max(cfg.get('min_bbox_size', 0), 0)).all(-1)
        xyxy = torch.where(valid_mask[..., None], xyxy, 0)
        logits = torch.where(valid_mask.view_as(logits), logits, -torch.inf)
        keep_mask = compute_padded_nms_mask(
            xyxy.view(*logits.shape, 4),
            logits,
            cfg.nms.iou_threshold,
            cfg.max_per_img,
            self.pyramid.use_triton,
        )
        candidate_count = sum(min(count, group_size) for count in anchor_counts)
        logits = torch.where(keep_mask, logits, -torch.inf).flatten(1)
        logits, top_indices = logits.topk(min(cfg.max_per_img, candidate_count))
        return _gather_boxes(xyxy, top_indices), logits > -torch.inf

    def compute_losses(self, cls: Boxes, reg: Boxes | None) -> dict[str, Tensor]:
        """Return the scalar losses `rpn_cls` on `cls` and, unless `reg` is None, `rpn_bbox`."""
        sampled = self._sample_anchors(cls)
        hidden = self._compute_hidden_features(sampled)
        logits = self._predict_sampled(self.head.rpn_cls, hidden, sampled)
        # MMDetection's RPN uses label 0 for foreground and 1 for background.
        labels = (sampled.box_indices < 0).long().flatten()
        loss = self._compute_objectness_losses(logits.view(-1, 1), labels).view_as(
            sampled.box_indices
        )
        is_sampled = sampled.box_indices != assignment.IGNORED
        losses = {'rpn_cls': (loss * is_sampled).sum() / self._compute_avg_factor(sampled)}
        if reg is not None:
            if reg is not cls:
                sampled = self._sample_anchors(reg)
                hidden = self._compute_hidden_features(sampled)
            anchors, is_positive = (
                self.anchors[sampled.prior_indices],
                (sampled.box_indices >= 0)[..., None],
            )
            matched_boxes = torch.where(
                is_positive, _gather_boxes(reg.xyxy, sampled.box_indices.clamp(min=0)), anchors
            )
            loss = self.head.loss_bbox(
                self._predict_sampled(self.head.rpn_reg, hidden, sampled),
                box_coding.encode_boxes(self.head.bbox_coder, anchors, matched_boxes),
                reduction_override='none',
            )
            losses['rpn_bbox'] = (loss * is_positive).sum() / self._compute_avg_factor(sampled)
        return losses

    def _compute_objectness_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        loss = self.head.loss_cls
        if type(loss).__name__ == 'CrossEntropyLoss':
            # One-hot targets skip a label expansion that causes a host synchronization.
            labels = 1 - labels[:, None]
        return loss(logits, labels, reduction_override='none')

    def _sample_anchors(self, boxes: Boxes) -> assignment.SamplingResult:
        if device.is_on_cpu(boxes.valid):
            boxes = boxes.trim_padding()
        # As in MMDetection, anchors are valid within each image's own padded size.
        padded_sizes = (self.view.sizes / self.size_divisor).ceil() * self.size_divisor - 0.5
        x1, y1, x2, y2 = self.anchors.unbind(1)
        valid_mask = ((x1 + x2) / 2 < padded_sizes[:, :1]) & ((y1 + y2) / 2 < padded_sizes[:, 1:])
        matches = assignment.assign_priors(
            self.head.assigner, self.anchors[None], valid_mask, boxes
        )
        return assignment.sample_priors(self.head.sampler, *matches)

    def _compute_hidden_features(self, sampled: assignment.SamplingResult) -> Tensor:
        """Return the activations of `rpn_conv` at the sampled anchors, (images * samples, C)."""
        image_indices = torch.arange(
            len(sampled.prior_indices), device=sampled.prior_indices.device
        )[:, None]
        patches = self.pyramid.gather_patches(
            image_indices, sampled.prior_indices // self.head.num_base_priors
        )
        conv = self.head.rpn_conv
        weight = conv.weight.permute(0, 2, 3, 1).flatten(1)
        return F.linear(patches.flatten(0, 1).float(), weight, conv.bias).relu()

    def _predict_sampled(
        self, conv: torch.nn.Conv2d, hidden: Tensor, sampled: assignment.SamplingResult
    ) -> Tensor:
        """Apply a 1x1 convolution at the sampled anchors: (images, samples, outputs per anchor)."""
        num_priors = self.head.num_base_priors
        outputs = F.linear(hidden, conv.weight.flatten(1), conv.bias)
        outputs = outputs.view(*sampled.prior_indices.shape, num_priors, -1)
        return outputs.take_along_dim((sampled.prior_indices % num_priors)[..., None, None], dim=2)[
            :, :, 0
        ]

    @staticmethod
    def _compute_avg_factor(sampled: assignment.SamplingResult) -> Tensor:
        """Count samples as MMDetection does: at least one positive and one negative per image."""
        num_positives = (sampled.box_indices >= 0).sum(1).clamp(min=1)
        return (
            num_positives + (sampled.box_indices == assignment.BACKGROUND).sum(1).clamp(min=1)
        ).sum()
