"""Batched encoding and decoding of box regression targets, without clipping."""

import math

import torch
from mmdet.models.task_modules import BaseBBoxCoder, DeltaXYWHBBoxCoder
from torch import Tensor

from mmssod.structures.box_ops import get_box_sizes
from mmssod.utils.device import make_device_tensor

MAX_LOG_SCALE = math.log(1000 / 16)


def _is_standard_delta_coder(coder: BaseBBoxCoder) -> bool:
    """Return whether `coder` is a `DeltaXYWHBBoxCoder` with zero means and no center clamp.

    That coder causes two host synchronizations per call, so this module reimplements it.
    """
    return type(coder) is DeltaXYWHBBoxCoder and not any(coder.means) and not coder.add_ctr_clamp


def _compute_centers(xyxy: Tensor) -> Tensor:
    return (xyxy[..., :2] + xyxy[..., 2:]) / 2


def encode_boxes(coder: BaseBBoxCoder, priors: Tensor, boxes: Tensor) -> Tensor:
    """Encode target boxes as regression deltas.

    Args:
        coder: the head's box coder.
        priors: anchors or RoIs in xyxy format, (..., 4).
        boxes: the target box of each prior, (..., 4).

    Returns:
        Deltas, (..., 4).
    """
    if not _is_standard_delta_coder(coder):
        return coder.encode(priors.view(-1, 4), boxes.view(-1, 4)).view(priors.shape)
    prior_sizes = get_box_sizes(priors)
    deltas = torch.cat(
        [
            (_compute_centers(boxes) - _compute_centers(priors)) / prior_sizes,
            (get_box_sizes(boxes) / prior_sizes).log(),
        ],
        -1,
    )
    return deltas / make_device_tensor(coder.stds, deltas)


def decode_boxes(coder: BaseBBoxCoder, priors: Tensor, deltas: Tensor) -> Tensor:
    """Decode regression deltas into boxes.

    Args:
        coder: the head's box coder.
        priors: anchors or RoIs in xyxy format, (..., 4).
        deltas: the predicted deltas of each prior, (..., 4).

    Returns:
        Unclipped boxes in xyxy format, (..., 4).
    """
    if not _is_standard_delta_coder(coder):
        return coder.decode(priors.view(-1, 4), deltas.view(-1, 4)).view(priors.shape)
    shift, log_scale = (deltas * make_device_tensor(coder.stds, deltas)).chunk(2, dim=-1)
    prior_sizes = get_box_sizes(priors)
    centers = _compute_centers(priors) + prior_sizes * shift
    half_sizes = prior_sizes * log_scale.clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE).exp() / 2
    return torch.cat([centers - half_sizes, centers + half_sizes], dim=-1)
