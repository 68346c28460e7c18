"""Time mmssod's RoIAlign and NMS against torchvision's kernels, on one SoftTeacher view.

    python -m benchmarks kernel-speed

The last output line is JSON: the median milliseconds of each implementation, and the largest
difference between their results. RoIAlign includes the backward pass. On a GPU, mmssod uses its
Triton kernels.
"""

import argparse
import json
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torchvision
from torch import Tensor

from benchmarks.profiling import Timer, get_synchronized_time
from mmssod.models.layers.pyramid import FeaturePyramid
from mmssod.models.task_modules.nms import compute_padded_nms_mask
from mmssod.structures import box_ops

STRIDES, CHANNELS, FINEST_SCALE = (4, 8, 16, 32), 256, 56
ROIS_PER_IMAGE = 512
NMS_GROUPS_PER_IMAGE, NMS_GROUP_SIZE, NMS_THRESHOLD = 5, 2000, 0.7


def make_random_boxes(shape: tuple[int, ...], size: Tensor) -> Tensor:
    """Return (*shape, 4) boxes within an image whose width and height are `size`."""
    sides = size * (0.02 + 0.6 * torch.rand(*shape, 1, device=size.device) ** 2)
    sides = sides * (0.5 + torch.rand(*shape, 2, device=size.device))
    corners = torch.rand_like(sides) * (size - sides)
    return torch.cat([corners, corners + sides], dim=-1)


def compare_functions(
    mmssod_function: Callable[[], Tensor],
    reference_function: Callable[[], Tensor],
    repeat_count: int,
) -> dict[str, Any]:
    # These calls are also the warm-up.
    difference = (mmssod_function().float() - reference_function().float()).abs().max().item()
    result = {'max_difference': round(difference, 5)}
    for name, function in dict(ours_ms=mmssod_function, torchvision_ms=reference_function).items():
        timer = Timer(get_synchronized_time)
        for _ in range(repeat_count):
            with timer:
                function()
        result[name] = round(1000 * statistics.median(timer.durations), 2)
    return result


def compare_roi_align(image_count: int, size: Tensor, repeat_count: int) -> dict[str, Any]:
    """Each side gets its preferred memory format, and selects the level of each box itself."""
    width, height = size.int().tolist()
    levels = [
        torch.randn(image_count, CHANNELS, height // stride, width // stride).to(size.device)
        for stride in STRIDES
    ]
    pyramid = FeaturePyramid(levels, use_triton=True)
    for tensor in (pyramid.flat_features, *levels):
        tensor.requires_grad_()
    xyxy = make_random_boxes((image_count * ROIS_PER_IMAGE,), size)
    images = torch.arange(len(xyxy), device=size.device) // ROIS_PER_IMAGE

    def pool_with_mmssod() -> Tensor:
        pooled = pyramid.roi_align(images, xyxy, STRIDES, finest_scale=FINEST_SCALE)
        torch.autograd.grad(pooled, pyramid.flat_features, pooled)
        return pooled.detach().permute(0, 3, 1, 2)

    def pool_with_torchvision() -> Tensor:
        rois = torch.cat([images[:, None], xyxy], dim=1)
        level_indices = torch.log2(box_ops.box_area(xyxy).sqrt() / FINEST_SCALE + 1e-6).floor()
        level_indices = level_indices.clamp(0, len(STRIDES) - 1)
        pooled = xyxy.new_zeros(len(xyxy), CHANNELS, 7, 7)
        for index, (level, stride) in enumerate(zip(levels, STRIDES)):
            rows = (level_indices == index).nonzero()[:, 0]
            pooled[rows] = torchvision.ops.roi_align(level, rois[rows], 7, 1 / stride, 0, True)
        torch.autograd.grad(pooled, levels, pooled)
        return pooled.detach()

    return compare_functions(pool_with_mmssod, pool_with_torchvision, repeat_count)


def compare_nms(image_count: int, size: Tensor, repeat_count: int) -> dict[str, Any]:
    """torchvision runs once per image, with the levels as its groups."""
    shape = image_count, NMS_GROUPS_PER_IMAGE, NMS_GROUP_SIZE
    xyxy = make_random_boxes(shape, size).round()  # Shifting the groups then causes no rounding.
    scores = torch.randperm(xyxy[..., 0].numel(), device=size.device).view(shape).float()
    groups = torch.arange(scores[0].numel(), device=size.device) // NMS_GROUP_SIZE

    def suppress_with_torchvision() -> Tensor:
        keep_mask = torch.zeros(image_count, len(groups), dtype=torch.bool, device=size.device)
        for mask, boxes, values in zip(keep_mask, xyxy.flatten(1, 2), scores.flatten(1)):
            kept = torchvision.ops.batched_nms(boxes, values, groups, NMS_THRESHOLD)
            mask.index_fill_(0, kept, True)
        return keep_mask.view(shape)

    return compare_functions(
        lambda: compute_padded_nms_mask(
            xyxy, scores, NMS_THRESHOLD, NMS_GROUP_SIZE, use_triton=True
        ),
        suppress_with_torchvision,
        repeat_count,
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    has_gpu = torch.cuda.is_available()
    parser.add_argument('--images', type=int, default=4 if has_gpu else 1)
    parser.add_argument('--repeats', type=int, default=20 if has_gpu else 3)


def run_benchmark(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    size = torch.tensor([1344.0, 800.0], device='cuda' if torch.cuda.is_available() else 'cpu')
    comparisons = dict(roi_align=compare_roi_align, nms=compare_nms)
    results = {name: run(args.images, size, args.repeats) for name, run in comparisons.items()}
    print(json.dumps({**results, 'device': size.device.type}))
