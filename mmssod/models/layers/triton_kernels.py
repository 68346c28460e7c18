"""RoIAlign and NMS as Triton kernels, whose output shapes do not depend on their input values.

Import this module through `kernel_loader.get_kernels`, as Triton is not installed everywhere.
"""

# Triton reads the annotations of a kernel as its own types.
# ruff: noqa: ANN001, ANN202

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# One program keeps all boxes of a group in its registers.
MAX_NMS_GROUP_SIZE = 8192
MIN_NMS_BLOCK_SIZE = 1024
CHANNEL_BLOCK_SIZE = 256


@triton.jit(do_not_specialize=['box_count', 'max_kept'])
def _nms_kernel(  # type: ignore[no-untyped-def]
    boxes, scores, keep_mask, box_count, max_kept, iou_threshold, BLOCK_SIZE: tl.constexpr
):
    """Keep the best remaining box of one group and suppress its overlaps, until none remains."""
    start = tl.program_id(0).to(tl.int64) * box_count
    indices = tl.arange(0, BLOCK_SIZE)
    in_range = indices < box_count
    rows = boxes + (start + indices) * 4
    x1, y1 = tl.load(rows, in_range, 0.0), tl.load(rows + 1, in_range, 0.0)
    x2, y2 = tl.load(rows + 2, in_range, 0.0), tl.load(rows + 3, in_range, 0.0)
    areas = (x2 - x1) * (y2 - y1)
    remaining_scores = tl.load(scores + start + indices, in_range, float('-inf'))
    # Drops NaN.
    remaining_scores = tl.where(remaining_scores > float('-inf'), remaining_scores, float('-inf'))
    is_kept = indices < 0
    kept_count = 0
    best_score, best_index = tl.max(remaining_scores, 0, return_indices=True)
    while (best_score > float('-inf')) & (kept_count < max_kept):
        row = boxes + (start + best_index) * 4
        left, top, right, bottom = (
            tl.load(row),
            tl.load(row + 1),
            tl.load(row + 2),
            tl.load(row + 3),
        )
        widths = tl.maximum(tl.minimum(x2, right) - tl.maximum(x1, left), 0.0)
        heights = tl.maximum(tl.minimum(y2, bottom) - tl.maximum(y1, top), 0.0)
        intersections = widths * heights
        unions = areas + (right - left) * (bottom - top) - intersections
        is_best = indices == best_index
        is_removed = is_best | (intersections > iou_threshold * unions)
        remaining_scores = tl.where(is_removed, float('-inf'), remaining_scores)
        is_kept = is_kept | is_best
        kept_count += 1
        best_score, best_index = tl.max(remaining_scores, 0, return_indices=True)
    tl.store(keep_mask + start + indices, is_kept, in_range)


def compute_nms_mask(xyxy: Tensor, scores: Tensor, iou_threshold: float, max_kept: int) -> Tensor:
    """Implement `nms.compute_padded_nms_mask` for at most `MAX_NMS_GROUP_SIZE` boxes per group."""
    box_count = scores.shape[-1]
    keep_mask = torch.empty(scores.shape, dtype=torch.bool, device=scores.device)
    if not scores.numel():
        return keep_mask
    block_size = max(triton.next_power_of_2(box_count), MIN_NMS_BLOCK_SIZE)
    with torch.cuda.device_of(scores):
        _nms_kernel[(scores.numel() // box_count,)](
            xyxy.float().contiguous(),
            scores.float().contiguous(),
            keep_mask,
            box_count,
            max_kept,
            float(iou_threshold),
            BLOCK_SIZE=block_size,
            num_warps=min(block_size // 256, 16),
        )
    return keep_mask


@triton.jit
def _locate_sample(position, size):  # type: ignore[no-untyped-def]
    """Return the two cells around `position` on an axis of `size` cells, and their weights."""
    clamped = tl.minimum(tl.maximum(position, 0.0), size - 1.0)
    lower = clamped.to(tl.int32)
    is_inside = ((position >= -1.0) & (position <= size)).to(tl.float32)
    upper_weight = (clamped - lower) * is_inside
    return lower, tl.minimum(lower + 1, size - 1), is_inside - upper_weight, upper_weight


@triton.jit
def _roi_align_kernel(  # type: ignore[no-untyped-def]
    flat_features,
    pooled,
    xyxy,
    map_layouts,
    CHANNELS: tl.constexpr,
    OUTPUT_SIZE: tl.constexpr,
    SAMPLING_RATIO: tl.constexpr,
    IS_BACKWARD: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    """Average one bin of `flat_features` into `pooled`, or scatter its gradient back."""
    bin_index = tl.program_id(0)
    box_index = bin_index // (OUTPUT_SIZE * OUTPUT_SIZE)
    channels = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = channels < CHANNELS
    feature_map = (
        flat_features + tl.load(map_layouts + box_index * 3).to(tl.int64) * CHANNELS + channels
    )
    height, width = (
        tl.load(map_layouts + box_index * 3 + 1),
        tl.load(map_layouts + box_index * 3 + 2),
    )
    left, top = tl.load(xyxy + box_index * 4), tl.load(xyxy + box_index * 4 + 1)
    bin_width = (tl.load(xyxy + box_index * 4 + 2) - left) / OUTPUT_SIZE
    bin_height = (tl.load(xyxy + box_index * 4 + 3) - top) / OUTPUT_SIZE
    left += (bin_index % OUTPUT_SIZE) * bin_width
    top += (bin_index // OUTPUT_SIZE % OUTPUT_SIZE) * bin_height
    if SAMPLING_RATIO > 0:
        column_count = tl.full((), SAMPLING_RATIO, tl.int32)
        row_count = column_count
    else:
        column_count = tl.maximum(tl.ceil(bin_width), 0.0).to(tl.int32)
        row_count = tl.maximum(tl.ceil(bin_height), 0.0).to(tl.int32)
    scale = 1.0 / tl.maximum(column_count * row_count, 1)
    bin_values = pooled + bin_index.to(tl.int64) * CHANNELS + channels
    if IS_BACKWARD:
        values = tl.load(bin_values, mask, 0.0).to(tl.float32) * scale
    else:
        values = tl.zeros((BLOCK_SIZE,), tl.float32)
    for row in range(row_count):
        y = top + (row + 0.5) * tl.maximum(bin_height, 0.0) / row_count
        y0, y1, y0_weight, y1_weight = _locate_sample(y, height)
        for column in range(column_count):
            x = left + (column + 0.5) * tl.maximum(bin_width, 0.0) / column_count
            x0, x1, x0_weight, x1_weight = _locate_sample(x, width)
            for corner in tl.static_range(4):
                pixel_index = (y1 if corner // 2 else y0) * width + (x1 if corner % 2 else x0)
                weight = y1_weight if corner // 2 else y0_weight
                weight *= x1_weight if corner % 2 else x0_weight
                pointers = feature_map + pixel_index.to(tl.int64) * CHANNELS
                if IS_BACKWARD:
                    tl.atomic_add(pointers, values * weight, mask, sem='relaxed')
                else:
                    values += tl.load(pointers, mask, 0.0).to(tl.float32) * weight
    if not IS_BACKWARD:
        tl.store(bin_values, values * scale, mask)


def _launch_roi_align(
    flat_features: Tensor,
    pooled: Tensor,
    xyxy: Tensor,
    map_layouts: Tensor,
    sampling_ratio: int,
    is_backward: bool,
) -> None:
    box_count, output_size, _, channels = pooled.shape
    block_size = min(triton.next_power_of_2(channels), CHANNEL_BLOCK_SIZE)
    with torch.cuda.device_of(flat_features):
        _roi_align_kernel[
            (box_count * output_size * output_size, triton.cdiv(channels, block_size))
        ](
            flat_features,
            pooled,
            xyxy,
            map_layouts,
            channels,
            output_size,
            sampling_ratio,
            is_backward,
            block_size,
            num_warps=1,
        )


class RoIAlign(torch.autograd.Function):
    """Pools (boxes, output_size, output_size, channels) features, in the dtype of `flat_features`.

    The arguments are `flat_features` and those of `FeaturePyramid.pool_with_embedding_bag`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        flat_features: Tensor,
        xyxy: Tensor,
        map_layouts: Tensor,
        output_size: int,
        sampling_ratio: int,
    ) -> Tensor:
        xyxy, map_layouts = xyxy.float().contiguous(), map_layouts.contiguous()
        ctx.save_for_backward(xyxy, map_layouts)
        ctx.input_shape, ctx.sampling_ratio = flat_features.shape, sampling_ratio
        pooled = flat_features.new_empty(
            len(xyxy), output_size, output_size, flat_features.shape[1]
        )
        _launch_roi_align(
            flat_features.contiguous(), pooled, xyxy, map_layouts, sampling_ratio, False
        )
        return pooled

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        xyxy, map_layouts = ctx.saved_tensors
        grad_input = gradient.new_zeros(ctx.input_shape, dtype=torch.float32)
        _launch_roi_align(
            grad_input, gradient.contiguous(), xyxy, map_layouts, ctx.sampling_ratio, True
        )
        return grad_input.to(gradient.dtype), None, None, None, None
