"""Detection operators with data-dependent output sizes, and their ONNX translations."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from onnxscript import opset18 as op
from torch import Tensor

OPSET = op.version


def select_top_k(scores: Tensor, max_count: int) -> Tensor:
    """Return the indices of the `max_count` highest `scores`, or of all if it is not positive."""
    count = scores.shape[0]
    return scores.topk(torch.sym_min(count, max_count) if max_count > 0 else count).indices


@torch.library.custom_op('mmssod::nms', mutates_args=())
def _nms(boxes: Tensor, scores: Tensor, iou: float, max_count: int) -> Tensor:
    """Unlike torchvision's, this tells onnxruntime to stop at `max_count` boxes."""
    return torchvision.ops.nms(boxes, scores, iou)[:max_count].clone()


@_nms.register_fake
def _make_fake_nms_output(boxes: Tensor, scores: Tensor, iou: float, max_count: int) -> Tensor:
    count = torch.library.get_ctx().new_dynamic_size(max=max_count)
    return boxes.new_empty(count, dtype=torch.long)


def _translate_nms(boxes: Any, scores: Any, iou: float, max_count: int) -> Any:
    boxes, scores = op.Unsqueeze(boxes, [0]), op.Unsqueeze(scores, [0, 1])
    return op.Gather(op.NonMaxSuppression(boxes, scores, [max_count], [iou]), 2, axis=1)


ONNX_TRANSLATIONS: dict[Callable, Any] = {torch.ops.mmssod.nms.default: _translate_nms}


def batched_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, max_coordinate: int, cfg: Any
) -> Tensor:
    """Return the indices that NMS keeps within each group, by decreasing score.

    Args:
        boxes: shape (num_boxes, 4), with no coordinate above `max_coordinate`.
        scores: shape (num_boxes,).
        groups: the class or level of each box, shape (num_boxes,).
    """
    # ONNX would swap the corners of an inverted box; in PyTorch it overlaps nothing.
    boxes = torch.cat([boxes[:, :2], torch.maximum(boxes[:, :2], boxes[:, 2:])], dim=1)
    offset_boxes = boxes + groups[:, None].float() * (max_coordinate + 1)
    max_count = cfg.max_per_img if cfg.max_per_img > 0 else 2**31 - 1
    return _nms(offset_boxes, scores, float(cfg.nms.iou_threshold), max_count)


def roi_align(feature_map: Tensor, boxes: Tensor, layer: Any) -> Tensor:
    """Pool `boxes` (num_boxes, 4) from `feature_map` (1, channels, H, W) as `layer` does."""
    roi_align_args = (layer.spatial_scale, *layer.output_size, max(layer.sampling_ratio, 0), True)
    return torch.ops.torchvision.roi_align(feature_map, F.pad(boxes, [1, 0]), *roi_align_args)
