"""`mmcv._ext` from torchvision's kernels, for installs that have no compiled mmcv.

The functions keep the compiled module's signatures, which write into their output arguments.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from mmssod.errors import UserError

AVERAGE_POOLING = 1


def _raise_unsupported_op(name: str) -> NoReturn:
    raise UserError(
        f'The op {name} needs a compiled mmcv, and mmcv-lite is installed: choose a model '
        'without it, or see "With a compiled mmcv" in docs/install.md.'
    )


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    boxes = boxes.float()
    boxes = torch.cat([boxes[:, :2], boxes[:, 2:] + offset], dim=1)
    return torchvision.ops.nms(boxes, scores.float(), iou_threshold)


def roi_align_forward(
    features: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    if pool_mode != AVERAGE_POOLING:
        _raise_unsupported_op("RoIAlign(pool_mode='max')")
    pooling_args = (spatial_scale, aligned_height, aligned_width, sampling_ratio, aligned)
    output.copy_(torch.ops.torchvision.roi_align(features.float(), rois.float(), *pooling_args))


def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    pooling_args = (
        spatial_scale,
        aligned_height,
        aligned_width,
        *grad_input.shape,
        sampling_ratio,
        aligned,
    )
    backward = torch.ops.torchvision._roi_align_backward
    grad_input.copy_(backward(grad_output.float(), rois.float(), *pooling_args))


def _compute_focal_loss(
    logits: Tensor, labels: Tensor, weight: Tensor, gamma: float, alpha: float
) -> Tensor:
    one_hot = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
    loss = torchvision.ops.sigmoid_focal_loss(logits.float(), one_hot.float(), alpha, gamma)
    # The background label is the number of classes, and has no entry in `weight`.
    return loss * F.pad(weight, (0, 1), value=1)[labels, None] if weight.numel() else loss


def sigmoid_focal_loss_forward(
    logits: Tensor, labels: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    output.copy_(_compute_focal_loss(logits, labels, weight, gamma, alpha))


def sigmoid_focal_loss_backward(
    logits: Tensor, labels: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    with torch.enable_grad():
        logits = logits.detach().requires_grad_()
        loss = _compute_focal_loss(logits, labels, weight, gamma, alpha).sum()
        grad_input.copy_(torch.autograd.grad(loss, logits)[0])


class _Extension(ModuleType):
    """mmcv checks at import that every op exists, so the missing ones fail only when called."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith('_'):
            raise AttributeError(name)
        return lambda *args, **kwargs: _raise_unsupported_op(name)


def install() -> None:
    if find_spec('mmcv._ext') is not None:
        return
    extension = _Extension('mmcv._ext')
    extension.__spec__ = ModuleSpec('mmcv._ext', loader=None)
    for op in (
        nms,
        roi_align_forward,
        roi_align_backward,
        sigmoid_focal_loss_forward,
        sigmoid_focal_loss_backward,
    ):
        setattr(extension, op.__name__, op)
    sys.modules['mmcv._ext'] = extension
