"""Measure the latency of `mmssod --help`, of training startup, and of a checkpoint write.

    python -m benchmarks cli-latency --data-root data/coco

Runs `mmssod train` for one step and timestamps its log. The last output line is JSON, in seconds.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.profiling import Timer
from benchmarks.speed.workload import Workload, add_workload_arguments, create_workload
from mmssod.engine.checkpoint.resume import format_config_source

MMSSOD_COMMAND = [sys.executable, '-m', 'mmssod']
STEP_LOG_MARKER, CHECKPOINT_LOG_MARKER = 'Iter(train)', 'Saved'


def measure_help_latency() -> float:
    with Timer() as timer:
        subprocess.run([*MMSSOD_COMMAND, '--help'], check=True, capture_output=True)
    return timer.total_seconds


def measure_training_latencies(workload: Workload) -> dict[str, float]:
    """Return the seconds before the first step, and the checkpoint's write time and size."""
    cfg = workload.make_mmssod_config()
    cfg.log_level, cfg.train_cfg.max_iters = 'INFO', 1
    config_path = workload.temp_directory / 'one_step.py'
    config_path.write_text(format_config_source(cfg), encoding='utf-8')
    environment, start_time = {**os.environ, 'PYTHONUNBUFFERED': '1'}, time.perf_counter()
    with subprocess.Popen(
        [*MMSSOD_COMMAND, 'train', config_path], stdout=subprocess.PIPE, text=True, env=environment
    ) as process:
        for line in process.stdout or ():
            elapsed = time.perf_counter() - start_time
            if STEP_LOG_MARKER in line:
                step_end, step_seconds = elapsed, float(line.partition('  time: ')[2].split()[0])
            elif CHECKPOINT_LOG_MARKER in line:
                process.kill()  # Skips the evaluation, which `eval-time` measures.
                size_mb = (Path(cfg.work_dir) / 'iter_1.pth').stat().st_size / 2**20
                return dict(
                    start=step_end - step_seconds, saving=elapsed - step_end, megabytes=size_mb
                )
    sys.exit(f'`mmssod train` exited with status {process.returncode} without saving a checkpoint.')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(parser)


def run_benchmark(args: argparse.Namespace) -> None:
    with create_workload(args) as workload:
        workload.calibrate_thresholds()
        results = dict(help=measure_help_latency(), **measure_training_latencies(workload))
    print(json.dumps({name: round(value, 2) for name, value in results.items()}))
