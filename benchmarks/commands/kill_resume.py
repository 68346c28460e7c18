"""Kill and resume a run at random times, and compare its final state with an uninterrupted run's.

    python -m benchmarks kill-resume [--kills 20] [--steps 60] [--cfg-options KEY=VALUE ...]

`mmssod train` trains the demo detector, with every module enabled, on synthetic images. Each run is
forked from this process to avoid the import time. Every third kill targets a checkpoint write.
"""

import argparse
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # Otherwise the first optimizer imports it in every child process.

from mmssod.cli import main as mmssod_main
from mmssod.config.load import load_config
from mmssod.data.shapes import generate_shapes_dataset
from mmssod.engine.checkpoint.resume import format_config_source
from mmssod.engine.run_directory import RunDirectory

CONFIG_TEMPLATE = """
_base_ = 'mmssod::demo.py'
model = dict(
    burn_in={burn_in},
    detector=dict(
        backbone=dict(base_channels=8),
        neck=dict(in_channels=[16, 32]),
        roi_head=dict(bbox_head=dict(
            type='UncertaintyBBoxHead', bbox_coder=None, loss_bbox=None, fc_out_channels=32)),
        test_cfg=dict(rcnn=dict(max_per_img=5))),
    # Permissive thresholds, so that a nearly untrained teacher produces pseudo boxes.
    filters=dict(cls=dict(score=dict(thr=0.1)), reg=dict(
        score=dict(thr=0.1), jitter=None, sigma=dict(type='SigmaFilter', thr=100))),
    terms=dict(
        align=dict(type='PrototypeAlignment'),
        contrast=dict(type='ObjectContrast', hidden_channels=64)))
train_dataloader = dict(batch_size=4, num_workers=1)
train_cfg = dict(max_iters={steps}, val_interval={burn_in})
default_hooks = dict(logger=dict(interval=1), checkpoint=dict(interval=3))
"""


def write_dataset_and_config(root: Path, steps: int, burn_in: int) -> Path:
    """Generate a dataset in `root`, and return the path of a config with its `_base_` resolved."""
    generate_shapes_dataset(root, labeled=6, unlabeled=20, val=4)
    config_path = root / 'config.py'
    config_path.write_text(CONFIG_TEMPLATE.format(steps=steps, burn_in=burn_in))
    config_path.write_text(format_config_source(load_config(config_path, data_root=root)))
    return config_path


def _run_training(argv: list[str]) -> None:
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.exit(mmssod_main(argv))


class TrainingProcess:
    """A forked `mmssod train --resume` in its own process group."""

    def __init__(self, config_path: Path, run: RunDirectory, cfg_options: list[str]) -> None:
        argv = ['train', str(config_path), '--work-dir', str(run.path), '--resume']
        argv += ['--cfg-options', *cfg_options] if cfg_options else []
        context = multiprocessing.get_context('fork')
        self.process = context.Process(target=_run_training, args=(argv,))
        self.process.start()

    def wait_until(self, predicate: Callable[[], bool], poll_interval: float) -> None:
        while self.process.is_alive() and not predicate():
            time.sleep(poll_interval)

    def kill(self) -> bool:
        """Send SIGKILL to the process group, as preemption does. Return False if it had exited."""
        if self.process.is_alive():
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()
        return self.process.exitcode == -signal.SIGKILL

    def join(self) -> None:
        self.process.join()
        if self.process.exitcode:
            sys.exit(f'`mmssod train` exited with status {self.process.exitcode}.')


def flatten_state(state: Any, prefix: str = '') -> dict[str, Any]:
    """Flatten nested containers into a dict by path, with tensors converted to bytes."""
    if isinstance(state, dict | list | tuple):
        items = state.items() if isinstance(state, dict) else enumerate(state)
        return {
            path: value
            for key, item in items
            for path, value in flatten_state(item, f'{prefix}/{key}').items()
        }
    return {prefix: state.numpy().tobytes() if isinstance(state, torch.Tensor) else state}


def load_flat_state(run: RunDirectory, step: int) -> dict[str, Any]:
    return flatten_state({**torch.load(run.get_checkpoint_path(step)), 'meta': None})


def is_writing_checkpoint(run: RunDirectory) -> bool:
    return any(name.endswith('.pth.partial') for name in os.listdir(run.path))


def kill_after_step(
    process: TrainingProcess, run: RunDirectory, step: int, delay: float | None
) -> bool:
    """Kill `process` `delay` seconds after `step`, or in its next checkpoint write if that is None.

    Returns:
        False if the process exited first.
    """

    def has_reached_step() -> bool:
        start_records, train_records = run.read_history('start'), run.read_history('train')
        is_running = run.history_file.exists() and run.history_file.stat().st_mtime > start_time
        has_records = bool(start_records and train_records)
        return is_running and has_records and train_records[-1]['step'] >= step

    start_time = time.time()
    process.wait_until(has_reached_step, 0.03)
    if delay is None:
        process.wait_until(lambda: is_writing_checkpoint(run), 0.0005)
    else:
        time.sleep(delay)
    return process.kill()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--kills', type=int, default=20)
    parser.add_argument('--steps', type=int, default=60)
    parser.add_argument('--seed', type=int, default=0, help='random seed of the kill times')
    parser.add_argument('--cfg-options', nargs='+', default=[], metavar='KEY=VALUE')


def run_benchmark(args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    rng = random.Random(args.seed)
    with tempfile.TemporaryDirectory() as temp_directory:
        root = Path(temp_directory)
        config_path = write_dataset_and_config(root, args.steps, burn_in=args.steps // 3)
        reference_run, killed_run = RunDirectory(root / 'reference'), RunDirectory(root / 'killed')
        TrainingProcess(config_path, reference_run, args.cfg_options).join()
        step_seconds = min(record['time'] for record in reference_run.read_history('train'))
        kill_count = interrupted_write_count = 0
        for index, step in enumerate(sorted(rng.choices(range(1, args.steps), k=args.kills))):
            delay = None if index % 3 == 0 else rng.uniform(0, 2 * step_seconds)
            process = TrainingProcess(config_path, killed_run, args.cfg_options)
            if kill_after_step(process, killed_run, step, delay):
                was_writing = is_writing_checkpoint(killed_run)
                kill_count += 1
                interrupted_write_count += was_writing
                phase = 'a checkpoint write' if was_writing else 'training'
                print(
                    f'killed during {phase} after step {step}; '
                    f'checkpoints {killed_run.list_checkpoint_steps()}',
                    flush=True,
                )
        TrainingProcess(config_path, killed_run, args.cfg_options).join()
        expected, actual = (load_flat_state(run, args.steps) for run in (reference_run, killed_run))
    mismatched_keys = [key for key in expected | actual if expected.get(key) != actual.get(key)]
    print(
        f'{kill_count} kills, {interrupted_write_count} during a checkpoint write: '
        f'{len(mismatched_keys)} of {len(expected)} entries differ'
    )
    sys.exit(bool(mismatched_keys))
