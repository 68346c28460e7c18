"""Measure the peak memory on a short and a long video, and the decode/inference overlap.

    python -m benchmarks video --work-dir video-benchmark

Generates a video of each length. On each, `mmssod train` trains the demo's detector with the video
as its unlabeled data, and `mmssod predict --draw` runs it, each in a new process. Finished
measurements are kept in WORK_DIR/results.json, and are not repeated.

The overlap is the fraction of the shorter of two times, decoding alone and inference alone, that
running both together saves: 1 is ideal and 0 is sequential. Inference gets one thread, so this
needs two idle cores.
"""

import argparse
import json
import os
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np

import mmssod
from benchmarks.profiling import Timer
from mmssod.data.shapes import generate_shapes_dataset, render_image
from mmssod.data.video import VideoReader, VideoWriter
from mmssod.utils.fileio import write_json

SCENE_SECONDS = 2


def generate_video(path: Path, seconds: float, frame_rate: int, size: tuple[int, int]) -> None:
    """Write scenes of generated shapes, each of which scrolls horizontally."""
    generator, staged = np.random.default_rng(0), path.with_stem('partial')
    with VideoWriter(staged, frame_rate) as writer:
        for index in range(round(seconds * frame_rate)):
            if index % (SCENE_SECONDS * frame_rate) == 0:
                scene = cv2.resize(render_image(generator)[0], size)
            writer.write(np.roll(scene, 4 * index, axis=1), index / frame_rate)
    staged.replace(path)


def measure_command(arguments: list[object], work_dir: Path) -> dict[str, float]:
    """Run an mmssod command, and return its wall time and peak resident memory."""
    command = [sys.executable, '-m', 'mmssod', *map(str, arguments)]
    environment = {**os.environ, 'XDG_CACHE_HOME': str(work_dir / 'cache')}
    with Timer() as timer:
        process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return dict(seconds=round(timer.total_seconds, 1), peak_mib=round(usage.ru_maxrss / 1024))


def measure_overlap(run: Path, video: Path, frame_stride: int, rounds: int) -> dict[str, float]:
    os.environ['OMP_NUM_THREADS'] = '1'  # Neither PyTorch nor ONNX Runtime is imported yet.
    cv2.setNumThreads(0)
    model = mmssod.load(run, tile=False)
    frames = [frame.image for frame in islice(VideoReader(video, frame_stride), 8)]
    frame_count = len(model(video, frame_stride=frame_stride))  # also a warm-up
    pipelines = dict(
        decoding=lambda: VideoReader(video, frame_stride),
        inference=lambda: model.stream(islice(cycle(frames), frame_count)),
        combined=lambda: model.stream(video, frame_stride=frame_stride),
    )
    timers = {name: Timer() for name in pipelines}
    for _ in range(rounds):
        for name, create_pipeline in pipelines.items():
            with timers[name]:
                deque(create_pipeline(), maxlen=0)
    decoding, inference, combined = (min(timer.durations) for timer in timers.values())
    overlap = (decoding + inference - combined) / min(decoding, inference)
    results = {f'{name}_seconds': round(min(timer.durations), 2) for name, timer in timers.items()}
    return dict(results, frame_count=frame_count, overlap=round(overlap, 2))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('--work-dir', type=Path, required=True, help='use a new one after changing an option')
    add('--run', type=Path, help='the model to predict with; default: the one trained here')
    add('--seconds', type=float, nargs='+', default=[60, 600], help="the videos' lengths")
    add('--size', type=int, nargs=2, default=[1280, 720], metavar=('WIDTH', 'HEIGHT'))
    add('--frame-rate', type=int, default=10)
    add('--frame-stride', type=int, default=5)
    add('--steps', type=int, default=20, help='training steps')
    add('--rounds', type=int, default=3, help='repetitions of the overlap measurement')


def run_benchmark(args: argparse.Namespace) -> None:
    work_dir = args.work_dir.resolve()
    results_file = work_dir / 'results.json'
    results = json.loads(results_file.read_text()) if results_file.exists() else {}

    def record_result(name: str, measure: Callable[[], dict[str, float]]) -> None:
        if name not in results:
            results[name] = measure()
            write_json(results_file, results)
        print(f'{name:16} {results[name]}', flush=True)

    generate_shapes_dataset(work_dir / 'shapes', labeled=16, unlabeled=0, val=8)
    for seconds in args.seconds:
        video, run = work_dir / f'{seconds:g}s.mp4', work_dir / f'{seconds:g}s'
        if not video.exists():
            generate_video(video, seconds, args.frame_rate, tuple(args.size))
        train = ['train', 'mmssod::demo.py', '--data-root', work_dir / 'shapes', '--work-dir', run]
        train += ['--resume', '--cfg-options', f'data.unlabeled.photos.path=../{video.name}']
        train += [f'train_cfg.max_iters={args.steps}', 'model.burn_in=1']
        predict = ['predict', args.run or run, video, '--frame-stride', args.frame_stride]
        predict += ['--no-tile', '-o', run / 'labels.json', '--draw', run / 'drawn']
        for command in (train, predict):
            record_result(
                f'{command[0]} {seconds:g} s', partial(measure_command, command, work_dir)
            )
    # Last, as a child's peak memory starts at this process's, and this imports PyTorch.
    name = f'{min(args.seconds):g}s'
    run, video = args.run or work_dir / name, work_dir / f'{name}.mp4'
    record_result('overlap', partial(measure_overlap, run, video, args.frame_stride, args.rounds))
