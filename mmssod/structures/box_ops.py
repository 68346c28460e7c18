"""Box arithmetic in xyxy format. It avoids matmul, so autocast cannot lower its precision."""

import torch
from torch import Tensor


def get_box_sizes(xyxy: Tensor) -> Tensor:
    """Return the width and height, (..., 2), of (..., 4) boxes."""
    return xyxy[..., 2:] - xyxy[..., :2]


def get_coordinate_scales(xyxy: Tensor) -> Tensor:
    """Return (width, height, width, height), (..., 4): the scale of each box coordinate."""
    return get_box_sizes(xyxy).tile(2)


def clip_boxes(xyxy: Tensor, sizes: Tensor) -> Tensor:
    """Clip (..., 4) boxes to images whose width and height are `sizes`, (..., 2)."""
    return torch.minimum(xyxy.clamp(min=0), sizes.tile(2))


def compose_transforms(second: Tensor, first: Tensor) -> Tensor:
    """Return the (..., 3, 3) matrices that apply `first` and then `second`."""
    return (second[..., :, :, None] * first[..., None, :, :]).sum(-2)


def transform_boxes(xyxy: Tensor, matrices: Tensor) -> Tensor:
    """Apply affine transforms to boxes.

    Args:
        xyxy: boxes, (..., 4).
        matrices: affine matrices, (..., 3, 3).

    Returns:
        The axis-aligned bounding boxes of the transformed boxes, (..., 4).
    """
    linear, shift = matrices[..., :2, :2], matrices[..., :2, 2]
    half_sizes = get_box_sizes(xyxy) / 2
    centers = (linear * (xyxy[..., :2] + half_sizes)[..., None, :]).sum(-1) + shift
    half_sizes = (linear.abs() * half_sizes[..., None, :]).sum(-1)
    return torch.cat([centers - half_sizes, centers + half_sizes], dim=-1)


def compute_axis_coverage(starts: Tensor, ends: Tensor, cell_count: int) -> Tensor:
    """Return the fraction of each unit cell inside each of N intervals, (N, cell_count)."""
    cells = torch.arange(cell_count, device=starts.device)
    return (ends[:, None] - cells).clamp(0, 1) - (starts[:, None] - cells).clamp(0, 1)


def pairwise_intersection(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the intersection areas, (..., N, M), of (..., N, 4) and (..., M, 4) boxes."""
    # One contiguous row per coordinate vectorizes; interleaved pairs are several times slower.
    ax1, ay1, ax2, ay2 = boxes1.movedim(-1, 0).contiguous()[..., :, None]
    bx1, by1, bx2, by2 = boxes2.movedim(-1, 0).contiguous()[..., None, :]
    intersection = torch.minimum(ax2, bx2).sub_(torch.maximum(ax1, bx1)).clamp_(min=0)
    return intersection.mul_(torch.minimum(ay2, by2).sub_(torch.maximum(ay1, by1)).clamp_(min=0))


def box_area(xyxy: Tensor) -> Tensor:
    """Return the areas, (...), of (..., 4) boxes."""
    x1, y1, x2, y2 = xyxy.unbind(-1)
    return (x2 - x1) * (y2 - y1)


def pairwise_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the IoUs, (..., N, M), of (..., N, 4) and (..., M, 4) boxes."""
    intersection = pairwise_intersection(boxes1, boxes2)
    union = (box_area(boxes1)[..., :, None] + box_area(boxes2)[..., None, :]).sub_(intersection)
    return intersection.div_(union.clamp_(min=1e-6))
