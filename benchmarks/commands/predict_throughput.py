"""Measure images per second of `mmssod predict` and MMDetection's DetInferencer on one model.

    python -m benchmarks predict-throughput run photos/ --export model

`mmssod predict` runs the checkpoint and each ONNX file of the export. After a warm-up, the
predictors alternate in one process, and each one's fastest round is reported. Model loading is not
timed there; the cold start is a new `mmssod predict` process on one image. `mmssod predict` also
writes its COCO file; DetInferencer writes nothing.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

os.environ.setdefault('THP_MEM_ALLOC_ENABLE', '1')  # As the CLI does; applies to all predictors.

import torch

from benchmarks.profiling import Timer
from mmssod.apis.load import load_detector
from mmssod.apis.predict import find_inputs, predict_sources
from mmssod.engine.detector import Detector
from mmssod.export import CONFIG, WEIGHTS, export_detector
from mmssod.utils.memory import enable_memory_tuning


def build_predictors(
    sources: dict[str, Path], export: Path, labels: Path, batch_sizes: list[int]
) -> dict[str, Callable[[list[str]], object]]:
    """Return the functions to compare, by name. Each takes a list of image paths."""
    from mmdet.apis import DetInferencer

    enable_memory_tuning()  # As the CLI does.
    inferencer = DetInferencer(str(export / CONFIG), str(export / WEIGHTS), show_progress=False)
    return {
        **{
            name: partial(predict_sources, load_detector(source), output=labels)
            for name, source in sources.items()
        },
        **{
            f'DetInferencer, batch {batch_size}': partial(inferencer, batch_size=batch_size)
            for batch_size in batch_sizes
        },
    }


def measure_cold_start(source: Path, image: str, labels: Path, cpu_time: bool) -> float:
    command = [sys.executable, '-m', 'mmssod', 'predict', source, image, '-o', labels]
    with Timer((lambda: sum(os.times()[2:4])) if cpu_time else time.perf_counter) as timer:
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return timer.total_seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('run', type=Path, help='run directory or checkpoint')
    add('images', help='image directory')
    add('--export', type=Path, help='from `mmssod export --onnx --int8`; default: no int8 graph')
    add('--count', type=int, default=64, help='number of images to use')
    add('--rounds', type=int, default=3)
    add('--batch-sizes', type=int, nargs='+', default=[1, 4, 8, 16], help="DetInferencer's")
    add(
        '--cpu-time', action='store_true', help='measure CPU time, for one thread on a busy machine'
    )


def run_benchmark(args: argparse.Namespace) -> None:
    clock = time.process_time if args.cpu_time else time.perf_counter
    paths = list(islice(find_inputs([args.images])[0], args.count))
    with tempfile.TemporaryDirectory() as directory:
        export, labels = args.export or Path(directory, 'model'), Path(directory, 'labels.json')
        if not args.export:
            export_detector(Detector(args.run, device='cpu'), export, onnx=True)
        sources = {'mmssod, PyTorch': args.run}
        sources |= {f'mmssod, {file.name}': file for file in sorted(export.glob('*.onnx'))}
        predictors = build_predictors(sources, export, labels, args.batch_sizes)
        timers = {name: Timer(clock) for name in predictors}
        for predict in predictors.values():
            predict(paths[:10])
        for _ in range(args.rounds):
            for name, predict in predictors.items():
                with timers[name]:
                    predict(paths)
        cold_starts = {
            name: measure_cold_start(source, paths[0], labels, args.cpu_time)
            for name, source in sources.items()
        }
    rates = {name: len(paths) / min(timer.durations) for name, timer in timers.items()}
    reference = max(rate for name, rate in rates.items() if name not in sources)
    print(
        f'{len(paths)} images, {torch.get_num_threads()} threads; ratios to the best DetInferencer'
    )
    for name, rate in rates.items():
        cold_start = f'; cold start {cold_starts[name]:.1f} s' if name in sources else ''
        print(f'{name:26} {rate:7.2f} images/s, {rate / reference:.2f}x{cold_start}')
