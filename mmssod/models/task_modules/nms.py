"""Batched non-maximum suppression."""

import torch
import torchvision
from torch import Tensor

from mmssod.models.layers.kernel_loader import get_kernels
from mmssod.utils import device

# The GPU kernel stores one bit per pair of boxes: 200 MB at this limit.
MAX_BOXES_PER_CALL = 40_000


def compute_padded_nms_mask(
    xyxy: Tensor, scores: Tensor, iou_threshold: float, max_kept: int, use_triton: bool = False
) -> Tensor:
    """Run NMS within equally sized groups.

    Args:
        xyxy: boxes with non-negative coordinates, (..., boxes per group, 4).
        scores: (..., boxes per group), with -inf for padding.
        iou_threshold: see `compute_nms_mask`.
        max_kept: the caller uses at most this many boxes of a group, so the others may be dropped.
        use_triton: whether to run the Triton kernel on a CUDA device, which does not synchronize.

    Returns:
        A boolean mask of the kept boxes, with the shape of `scores`.
    """
    kernels = get_kernels(scores.device) if use_triton else None
    if kernels and scores.shape[-1] <= kernels.MAX_NMS_GROUP_SIZE:
        return kernels.compute_nms_mask(xyxy, scores, iou_threshold, max_kept)
    return suppress_with_torchvision(xyxy, scores, iou_threshold)


def suppress_with_torchvision(xyxy: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Compute `compute_padded_nms_mask` on any device, with host synchronizations."""
    (indices,) = (scores.flatten() > -torch.inf).nonzero(as_tuple=True)
    if (
        len(indices) > MAX_BOXES_PER_CALL
        and scores.numel() > len(scores) > 1
        and not device.is_on_cpu(scores)
    ):
        # A few large calls are faster than the one per group that `compute_nms_mask` would make.
        halves = zip(xyxy.chunk(2), scores.chunk(2))
        return torch.cat([suppress_with_torchvision(*half, iou_threshold) for half in halves])
    groups = indices // scores.shape[-1]
    is_kept = compute_nms_mask(
        xyxy.reshape(-1, 4)[indices], scores.flatten()[indices], groups, iou_threshold
    )
    return is_kept.new_zeros(scores.numel()).index_copy_(0, indices, is_kept).view(scores.shape)


def compute_nms_mask(xyxy: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float) -> Tensor:
    """Run NMS independently within each group.

    Args:
        xyxy: boxes with non-negative coordinates, (N, 4).
        scores: (N,).
        groups: non-negative group indices, (N,).
        iou_threshold: a box is suppressed if its IoU with a higher-scoring kept box exceeds this.

    Returns:
        A boolean mask of the kept boxes, (N,).
    """
    keep_mask = torch.zeros_like(scores, dtype=torch.bool)
    if len(scores) == 0:
        return keep_mask
    if device.is_on_cpu(scores) or len(scores) > MAX_BOXES_PER_CALL:
        # The cost is quadratic, so one call per group is faster than one call for all boxes.
        group_sizes = groups.bincount()
        order = groups.argsort(stable=True)
        for indices in order.split(group_sizes[group_sizes > 0].tolist()):
            keep_mask[
                indices[torchvision.ops.nms(xyxy[indices], scores[indices], iou_threshold)]
            ] = True
        return keep_mask
    # One call, with each group shifted to its own tile of a 2D grid. A single row of tiles would
    # reach coordinates at which float32 no longer resolves a pixel.
    tiles_per_row = (groups.max() + 1).sqrt().ceil().long()
    tile_coordinates = torch.stack([groups % tiles_per_row, groups // tiles_per_row], dim=1)
    shifted_boxes = xyxy + (tile_coordinates * (xyxy.max() + 1)).tile(2)
    return keep_mask.index_fill_(0, torchvision.ops.nms(shifted_boxes, scores, iou_threshold), True)
