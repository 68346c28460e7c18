"""Measure the time and memory of `mmssod train` up to its first batch, and over a long run.

    python -m benchmarks train-scaling [--unlabeled 120000 1200000] [--steps 2000]

A COCO file lists the unlabeled images. Each run is forked from this process after its imports, and
the peak memory is relative to the RSS at that point. Linux only.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook

from benchmarks.commands.kill_resume import write_dataset_and_config
from benchmarks.commands.read_scaling import write_coco, write_images
from benchmarks.profiling import read_memory_mb
from mmssod.cli import main as mmssod_main

REPORT_COUNT = 5  # over the long run
INTERVAL_OPTIONS = ('default_hooks.checkpoint.interval=500', 'default_hooks.logger.interval=50')


def print_result(line: str) -> None:
    print(line, file=sys.stderr, flush=True)  # The training process's stdout is discarded.


def get_worker_memory_mb() -> float:
    """Return the largest private memory of any data loader worker."""
    pids = [worker.pid for worker in multiprocessing.active_children()]
    return max((read_memory_mb('Private_Dirty', 'smaps_rollup', pid) for pid in pids), default=0)


@HOOKS.register_module()
class StartupCostHook(Hook):
    """Prints the time and peak memory up to the first batch, and worker memory at the last."""

    start_time = start_cpu_time = idle_memory_mb = 0.0

    def before_train_iter(self, runner: Any, **kwargs: Any) -> None:
        if runner.iter == 0:
            print_result(
                f'{len(runner.data.unlabeled):>9,} unlabeled: '
                f'{time.perf_counter() - self.start_time:.1f} s '
                f'({time.process_time() - self.start_cpu_time:.1f} s of CPU), '
                f'peak {read_memory_mb("VmHWM") - self.idle_memory_mb:.0f} MB above idle'
            )
        elif runner.iter == runner.max_iters - 1:
            print_result(f'{"":>21}worker private memory {get_worker_memory_mb():.0f} MB')


@HOOKS.register_module()
class ResourceDriftHook(Hook):
    """Prints the median step time and the memory use `REPORT_COUNT` times during a run."""

    def before_train(self, runner: Any) -> None:
        self.timestamps = [time.process_time()]

    def after_step(self, runner: Any) -> None:
        self.timestamps.append(time.process_time())
        if runner.iter % max(runner.max_iters // REPORT_COUNT, 1) == 0:
            median_ms = np.median(np.diff(self.timestamps)) * 1000
            print_result(
                f'step {runner.iter:>6}: median {median_ms:.1f} ms of CPU per step, '
                f'{read_memory_mb("RssAnon"):.0f} MB, worker {get_worker_memory_mb():.0f} MB'
            )
            self.timestamps = self.timestamps[-1:]


def _run_training(argv: list[str]) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    StartupCostHook.start_time = time.perf_counter()
    StartupCostHook.start_cpu_time = time.process_time()
    StartupCostHook.idle_memory_mb = read_memory_mb('VmRSS')
    sys.exit(mmssod_main(argv))


def train_with_hook(base_config_path: Path, hook_type: str, *cfg_options: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        config_path = Path(directory, 'instrumented.py')
        config_path.write_text(
            f"{base_config_path.read_text()}\ncustom_hooks = [dict(type='{hook_type}')]\n"
        )
        argv = ['train', str(config_path), '--work-dir', f'{directory}/run']
        argv += ['--cfg-options', *cfg_options, *INTERVAL_OPTIONS]
        process = multiprocessing.get_context('fork').Process(target=_run_training, args=(argv,))
        process.start()
        process.join()
    if process.exitcode:
        sys.exit(f'`mmssod train` exited with status {process.exitcode}.')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--unlabeled', type=int, nargs='*', default=[120_000, 1_200_000])
    parser.add_argument('--steps', type=int, default=2000, help='long run length; 0 skips it')


def run_benchmark(args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as root:
        config_path = write_dataset_and_config(Path(root), steps=20, burn_in=0)
        for image_count in args.unlabeled:
            with tempfile.TemporaryDirectory() as directory:
                write_images(Path(directory, 'images'), image_count)
                write_coco(Path(directory, 'coco.json'), image_count, boxes_per_image=0)
                train_with_hook(
                    config_path,
                    'StartupCostHook',
                    'train_dataloader.num_workers=2',
                    f'data.unlabeled.photos.path={directory}/coco.json',
                    f'data.unlabeled.photos.images={directory}/images',
                )
        if args.steps:
            train_with_hook(
                config_path,
                'ResourceDriftHook',
                f'train_cfg.max_iters={args.steps}',
                'train_cfg.val_interval=500',
                'train_dataloader.batch_size=2',
                'data.scale=(64,64)',
            )
