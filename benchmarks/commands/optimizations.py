"""Time SoftTeacher's forward and backward pass with one optimization disabled at a time.

    python -m benchmarks optimizations --data-root data/coco

The last output line is JSON: each variant's time relative to the fully optimized model, the padding
overhead, and the achieved GFLOP/s beside the peak, which is measured on one large convolution.
"""

import argparse
import json
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.profiling import Timer, get_synchronized_time
from benchmarks.speed.operator_counter import count_operations
from benchmarks.speed.step_timing import TimedStep, make_timed_step, time_interleaved
from benchmarks.speed.workload import Workload, add_workload_arguments, create_workload
from mmssod.data.load import load_data
from mmssod.datasets import TwoSourceSampler, ViewDataset
from mmssod.datasets.views import Views
from mmssod.models.adapters import TwoStageAdapter
from mmssod.models.adapters.rpn import BatchedRPN
from mmssod.models.detectors import teacher_student
from mmssod.utils.memory import use_huge_pages

PADDING_BATCH_COUNT = 100
_original_embed, _original_sample_rois = TwoStageAdapter._embed, TwoStageAdapter._sample_rois


def embed_with_mmdet_roi_align(self: TwoStageAdapter, images: Tensor, xyxy: Tensor) -> Tensor:
    """Embed boxes `xyxy` (N, 4) of the image indices `images` (N,) with MMDetection's extractor."""
    extractor = self.detector.roi_head.bbox_roi_extractor
    rois = torch.cat([images[:, None], xyxy], dim=1)
    pooled = extractor(self.features[: extractor.num_inputs], rois).permute(0, 2, 3, 1)
    with mock.patch.object(self.pyramid, 'roi_align', return_value=pooled):
        return _original_embed(self, images, xyxy)


def compute_dense_rpn_features(self: BatchedRPN, sampling_result: Any) -> Tensor:
    """Return the RPN's hidden features at the sampled priors, (B * K, C), by dense convolution.

    This repeats the forward pass that generated the proposals, which MMDetection would reuse.
    """
    feature_maps = [
        self.head.rpn_conv(level).relu().flatten(2) for level in self.pyramid.get_levels()
    ]
    locations = (sampling_result.prior_indices // self.head.num_base_priors)[:, None]
    return torch.cat(feature_maps, 2).take_along_dim(locations, dim=2).transpose(1, 2).flatten(0, 1)


def sample_rois_with_negatives(self: TwoStageAdapter, boxes: Any, positives_only: bool) -> Any:
    return _original_sample_rois(self, boxes, positives_only=False)


def build_variants(workload: Workload) -> dict[str, TimedStep]:
    def build_variant(**model_options: Any) -> TimedStep:
        cfg = workload.make_mmssod_config()
        cfg.model.update(model_options)
        return make_timed_step(cfg, workload)

    optimized = build_variant()
    with mock.patch.object(teacher_student, 'fuse_conv_bn'):
        unfused = build_variant()
    patches = {
        'MMDetection RoIAlign': (TwoStageAdapter, '_embed', embed_with_mmdet_roi_align),
        'dense RPN backward': (BatchedRPN, '_compute_hidden_features', compute_dense_rpn_features),
        'second RoI pass': (TwoStageAdapter, '_sample_rois', sample_rois_with_negatives),
    }
    return {
        **{name: mock.patch.object(*patch)(optimized) for name, patch in patches.items()},
        'channels first': build_variant(channels_last=False),
        'unfused BatchNorm, no recomputation': unfused,
        'no recomputation': build_variant(recompute_above=float('inf')),
        'optimized': optimized,
    }


def compute_padding_ratio(workload: Workload, is_grouped: bool) -> float:
    """Return the pixel count of padded batches divided by that of their images."""
    cfg = workload.make_mmssod_config()
    cfg.views.weak.pipeline[0].per_batch = is_grouped
    data = load_data(cfg.data)
    dataset = ViewDataset(data, Views(cfg.views, ['weak']), cfg.data.scale)
    widths, heights = data.unlabeled.sizes.T
    if not is_grouped:  # MMDetection does separate portrait from landscape images.
        dataset.data.unlabeled = data.unlabeled.select((widths > heights).nonzero()[0])
    sampler = TwoSourceSampler(
        data.labeled,
        dataset.data.unlabeled,
        workload.batch_size,
        PADDING_BATCH_COUNT,
        workload.source_ratio,
        16 if is_grouped else 1,
    )
    image_pixels = padded_pixels = 0
    for plan in sampler:
        shapes = torch.tensor(dataset[plan]['views']['weak']['shapes'])
        image_pixels += int(shapes.prod(1).sum())
        padded_pixels += len(shapes) * int(((shapes.amax(0) + 31) // 32 * 32).prod())
    return round(padded_pixels / image_pixels, 2)


def measure_peak_gigaflops(dtype: torch.dtype) -> float:
    """Return the best GFLOP/s of six large 3x3 convolutions."""
    device = 'cuda' if torch.cuda.is_available() else 'cpu'
    inputs, weight = (
        torch.randn(shape, device=device, dtype=dtype).contiguous(memory_format=torch.channels_last)
        for shape in ((4, 512, 64, 64), (512, 512, 3, 3))
    )
    timer = Timer(get_synchronized_time)
    for _ in range(6):
        with timer:
            F.conv2d(inputs, weight, padding=1)
    return 2 * inputs.numel() * weight[0].numel() / min(timer.durations) / 1e9


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(parser)
    parser.add_argument('--steps', type=int, default=20 if torch.cuda.is_available() else 3)


def run_benchmark(args: argparse.Namespace) -> None:
    use_huge_pages()
    with create_workload(args) as workload:
        workload.calibrate_thresholds()
        variants = build_variants(workload)
        durations = time_interleaved(variants, args.steps)
        counts = count_operations(lambda: list(map(variants['optimized'], range(args.steps))))
        padding_ratios = {
            name: compute_padding_ratio(workload, is_grouped)
            for name, is_grouped in dict(ours=True, stock=False).items()
        }
    optimized_seconds = sum(durations.pop('optimized'))
    dtype = torch.bfloat16 if args.amp else torch.float32
    summary = {
        'time': {
            name: round(sum(values) / optimized_seconds, 2) for name, values in durations.items()
        },
        'padded_over_real_pixels': padding_ratios,
        'gigaflops_per_second': round(counts['gigaflops'] / optimized_seconds),
        'peak_gigaflops_per_second': round(measure_peak_gigaflops(dtype)),
    }
    print(json.dumps(summary))
