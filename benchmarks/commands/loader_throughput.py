"""Measure one data loader worker's images per CPU second, in MMDetection and in mmssod.

    python -m benchmarks loader-throughput --data-root data/coco

MMDetection has no Unbiased Teacher pipeline. Its proxy is MMDetection's resize and flip followed
by torchvision transforms on Pillow images, which is how the paper's authors built the strong view.
"""

import argparse
import json
import time
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import mmssod.compat  # noqa: F401  (provides the mmcv ops that mmdet imports)

# isort: split
import cv2
import numpy as np
import torch
from mmdet.datasets.transforms import PackDetInputs
from mmdet.registry import TRANSFORMS
from mmengine.registry import init_default_scope
from mmengine.runner import Runner
from PIL import Image, ImageFilter
from torchvision import transforms

from benchmarks.profiling import Timer
from benchmarks.speed.workload import (
    SOFT_TEACHER_CONFIG,
    UNBIASED_TEACHER_CONFIG,
    Workload,
    add_workload_arguments,
    create_workload,
)
from mmssod.data.load import load_data
from mmssod.datasets import TwoSourceSampler, ViewDataset
from mmssod.datasets.views import Views

CONFIGS = dict(soft_teacher=SOFT_TEACHER_CONFIG, unbiased_teacher=UNBIASED_TEACHER_CONFIG)
# Probability, area range and aspect ratio range of each `RandomErasing`.
ERASING_PARAMETERS = [
    (0.7, (0.05, 0.2), (0.3, 3.3)),
    (0.5, (0.02, 0.2), (0.1, 6)),
    (0.3, (0.02, 0.2), (0.05, 8)),
]


@TRANSFORMS.register_module()
class WeakStrongTransform:
    """Packs the input as the weak view, and an augmented copy as the strong view."""

    def __init__(self) -> None:
        blur = transforms.Lambda(
            lambda image: image.filter(ImageFilter.GaussianBlur(np.random.uniform(0.1, 2)))
        )
        self.augment = transforms.Compose(
            [
                transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
                transforms.RandomGrayscale(0.2),
                transforms.RandomApply([blur], 0.5),
                transforms.ToTensor(),
                *(transforms.RandomErasing(*args, value='random') for args in ERASING_PARAMETERS),
                transforms.ToPILImage(),
            ]
        )
        self.pack = PackDetInputs()

    def __call__(self, results: dict) -> dict:
        strong = {**results, 'img': np.array(self.augment(Image.fromarray(results['img'])))}
        return {'weak': self.pack(results), 'strong': self.pack(strong)}


def iter_mmdet_batches(workload: Workload, method: str) -> Iterator[Any]:
    loader = deepcopy(workload.make_mmdet_config().train_dataloader)
    loader.update(num_workers=0, persistent_workers=False, pin_memory=False)
    if method == 'unbiased_teacher':
        for dataset in loader.dataset.datasets:
            dataset.pipeline[2:] = [
                dict(type='RandomResize', scale=[(1333, 640), (1333, 800)], keep_ratio=True),
                dict(type='RandomFlip', prob=0.5),
                dict(type='WeakStrongTransform'),
            ]
    return iter(Runner.build_dataloader(loader, seed=0))


def iter_mmssod_batches(workload: Workload, method: str) -> Iterator[Any]:
    cfg = workload.make_mmssod_config(CONFIGS[method])
    data = load_data(cfg.data)
    dataset = ViewDataset(data, Views(cfg.views, ['labeled', 'weak', 'strong']), cfg.data.scale)
    sampler = TwoSourceSampler(
        data.labeled, data.unlabeled, workload.batch_size, 10**6, workload.source_ratio
    )
    return (dataset[plan] for plan in sampler)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(parser)
    parser.add_argument('--batches', type=int, default=48)
    parser.set_defaults(scale=1.0)


def run_benchmark(args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    init_default_scope('mmdet')
    results = {}
    with create_workload(args) as workload:
        for method in CONFIGS:
            loaders = dict(
                stock=iter_mmdet_batches(workload, method),
                ours=iter_mmssod_batches(workload, method),
            )
            timers = {name: Timer(time.process_time) for name in loaders}
            for _ in range(args.batches):
                for name, batches in loaders.items():
                    with timers[name]:
                        next(batches)
            image_count = args.batches * workload.batch_size
            rates = {name: image_count / timer.total_seconds for name, timer in timers.items()}
            results[method] = {name: round(rate, 1) for name, rate in rates.items()}
            results[method]['speedup'] = round(rates['ours'] / rates['stock'], 2)
    print(json.dumps(results))
