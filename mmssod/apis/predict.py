"""Batch inference: labels, drawings and a ranking for any number of images and videos."""

import os
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain, permutations
from typing import Any

from tqdm import tqdm

from mmssod.apis._prediction_outputs import RankingWriter, VisualizationWriter, open_video_file
from mmssod.apis.load import load_detector
from mmssod.data.files import PathLike, is_within, walk_directory
from mmssod.data.formats import read_unlabeled
from mmssod.data.formats.writers import WRITERS, Writer, open_writer
from mmssod.data.image_set import PackedPaths
from mmssod.data.images import is_image_name
from mmssod.data.video import UnreadableVideoError, VideoReader, is_video_name
from mmssod.engine.base_detector import BaseDetector
from mmssod.engine.inputs import BATCH_SIZE
from mmssod.errors import UserError
from mmssod.utils.containers import to_list
from mmssod.utils.signals import exit_on_termination
from mmssod.utils.validation import validate_choice, validate_integer, validate_number
from mmssod.visualization.drawing import MAX_JPEG_SIDE

CPU_WORKER_COUNT, GPU_WORKER_COUNT = 2, 4
LOAD_OPTIONS = ('config', 'model', 'device', 'refine', 'tile', 'masks')


@dataclass
class PredictionSummary:
    """The counts and output paths of one `predict_sources` call."""

    output_paths: list[str]
    ignored_suffixes: Counter[str] = field(default_factory=Counter)
    image_count: int = 0
    frame_count: int = 0
    box_count: int = 0
    skipped_count: int = 0


def find_inputs(sources: Sequence[PathLike]) -> tuple[PackedPaths, str]:
    """Return the images, then the videos, of directories, lists and files, and their root."""
    videos: list[str] = []
    groups: list[Any] = [read_unlabeled(source, videos=videos).paths for source in sources]
    groups += [videos] if videos else []
    paths = (
        groups[0] if len(groups) == 1 else PackedPaths(dict.fromkeys(chain.from_iterable(groups)))
    )
    source_paths = (os.path.abspath(os.path.expanduser(source)) for source in sources)
    directories = chain(filter(os.path.isdir, source_paths), map(os.path.dirname, paths))
    return paths, reduce(lambda a, b: a if a == b else os.path.commonpath([a, b]), directories)


def count_ignored_files(sources: Sequence[PathLike]) -> Counter[str]:
    """Count the files in source directories that are neither images nor videos, by suffix."""
    return Counter(
        os.path.splitext(name)[1].lower() or 'without a suffix'
        for directory in filter(os.path.isdir, map(os.path.expanduser, sources))
        for _, names in walk_directory(directory)
        for name in names
        if not (is_image_name(name) or is_video_name(name))
    )


def _estimate_frame_count(video: str, frame_stride: int) -> int:
    with suppress(UnreadableVideoError):  # `detect_sources` reports it.
        return -(-(VideoReader(video).frame_count or 1) // frame_stride)
    return 1


def _resolve_label_path(output: PathLike | None, format: str, has_masks: bool) -> str:
    validate_choice('--format', format, WRITERS)
    output = os.path.expanduser(output or f'predictions{".json" if format == "coco" else ""}')
    if output.lower().endswith('.json') != (format == 'coco'):
        raise UserError(
            f'-o {output} does not match the format {format}: name a .json file for coco, or a '
            'directory with --format yolo or --format voc.'
        )
    if has_masks and format == 'voc':
        raise UserError('--format voc cannot store the polygons of --masks: use coco or yolo.')
    return output


def predict_sources(
    detector: BaseDetector,
    images: PathLike | Sequence[PathLike],
    output: PathLike | None = None,
    *,
    format: str = 'coco',
    draw: PathLike | None = None,
    rank: PathLike | None = None,
    min_score: float | None = None,
    frame_stride: int = 1,
    batch_size: int = BATCH_SIZE,
    workers: int | None = None,
) -> PredictionSummary:
    """Run inference once, and write the detections to each output.

    Args:
        detector: From `load_detector`.
        images: Directories, lists, images or videos. Unreadable files are reported and skipped.
        output: The labels' path; by default `predictions.json` or `predictions`.
        format: 'coco', 'yolo' or 'voc'.
        draw: A directory for the drawn images and videos, or a video file for a single video.
        rank: A file that lists the images by decreasing uncertainty, without video frames.
        min_score: The score threshold of all classes; by default the detector's per class.
        frame_stride: Use every `frame_stride`-th frame of a video.
        batch_size: The number of images, frames or tiles per forward pass.
        workers: The number of threads that decode image files.
    """
    output = _resolve_label_path(output, format, detector.segmenter is not None)
    draw_path, rank_path = (os.path.expanduser(path) if path else None for path in (draw, rank))
    thresholds = detector.get_thresholds(min_score)
    validate_integer('--frame-stride', frame_stride)
    validate_number('--batch-size', batch_size, 1)
    default_workers = CPU_WORKER_COUNT if detector.device == 'cpu' else GPU_WORKER_COUNT
    workers = validate_number('--workers', default_workers if workers is None else workers, 0)
    if not (sources := to_list(images)):
        raise UserError(f'images must name at least one directory or file, not {images!r}.')
    paths, root = find_inputs(sources)
    videos = list(filter(is_video_name, paths))
    if rank and len(videos) == len(paths):
        raise UserError(f'--rank lists images, but {videos[0]} is a video: use mmssod select.')
    draws_video_file = draw_path is not None and is_video_name(draw_path)
    if draws_video_file and not len(paths) == len(videos) == 1:
        raise UserError(
            f'--draw {draw_path} names one video, but the input has {len(videos):,} videos and '
            f'{len(paths) - len(videos):,} images: name a directory.'
        )
    output_paths = [path for path in (output, draw_path, rank_path) if path]
    for inner_path, outer_path in permutations(output_paths, 2):
        if is_within(inner_path, outer_path):
            raise UserError(
                f'The outputs {inner_path} and {outer_path} overlap: give each a separate path.'
            )
    summary = PredictionSummary(output_paths, count_ignored_files(sources))
    total = len(paths) + sum(_estimate_frame_count(video, frame_stride) - 1 for video in videos)

    with ExitStack() as stack:

        def open_output(kind: str | type[Writer], path: str) -> Any:
            return stack.enter_context(open_writer(kind, path, detector.classes, root))

        def print_warning(message: str) -> None:
            progress_bar.write(f'warning: {message}', file=sys.stderr)

        def report_skipped(path: str, reason: str) -> None:
            progress_bar.write(f'skipped {path}: {reason}', file=sys.stderr)
            progress_bar.update()
            summary.skipped_count += 1

        label_writer = open_output(format, output)
        visualization_writer: Any = None
        if draw_path and draws_video_file:
            visualization_writer = stack.enter_context(
                open_video_file(draw_path, detector.classes, root)
            )
        elif draw_path:
            visualization_writer = open_output(VisualizationWriter, draw_path)
            if detector.tiling:  # Downscaling would hide the small objects.
                visualization_writer.max_long_side = MAX_JPEG_SIDE
        ranking_writer = open_output(RankingWriter, rank_path) if rank_path else None
        progress_bar = stack.enter_context(
            tqdm(desc='Detecting', total=total, unit=' images', delay=1, mininterval=0.5)
        )
        results = detector.detect_sources(
            paths, frame_stride, batch_size, workers, report_skipped, print_warning
        )
        for result in stack.enter_context(closing(results)):
            path = paths[result.source_index]
            selected_detections = detector.select_detections(result, thresholds)
            label_writer.add(path, result.size, selected_detections, result.frame)
            if visualization_writer:
                visualization_writer.pixels = result.image
                visualization_writer.add(path, result.size, selected_detections, result.frame)
            if ranking_writer and result.frame is None:
                ranking_writer.add(path, result.size, result.detections)
            summary.image_count += result.frame is None
            summary.frame_count += result.frame is not None
            summary.box_count += len(selected_detections)
            progress_bar.update()
        if not summary.image_count + summary.frame_count:
            kind = 'files' if videos else 'images'
            raise UserError(f'None of the {len(paths):,} {kind} can be read: check their paths.')
    return summary


def load_and_predict(source: PathLike, **options: Any) -> tuple[BaseDetector, PredictionSummary]:
    """Run `mmssod predict`. `options` are those of `load_detector` and `predict_sources`."""
    detector = load_detector(source, **{name: options.pop(name) for name in LOAD_OPTIONS})
    with exit_on_termination():
        return detector, predict_sources(detector, **options)
