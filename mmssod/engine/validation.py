"""Evaluating the teacher and the student on the validation images: accuracy and speed."""

import os
import pickle
import resource
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dist import all_gather_object, broadcast_object_list, get_dist_info, is_main_process
from tqdm import tqdm

from mmssod.data.config import parse_tiling
from mmssod.data.detections import Detections
from mmssod.data.image_set import ImageSet, PackedPaths
from mmssod.data.tiling import Tiling
from mmssod.engine.checkpoint.io import Checkpoint
from mmssod.engine.checkpoint.thresholds import read_score_thresholds
from mmssod.engine.flip_augmentation import FlipAugmentation
from mmssod.engine.inference import ImageDetections, detect_files
from mmssod.engine.run_directory import RunDirectory
from mmssod.errors import UserError
from mmssod.evaluation import build_evaluator
from mmssod.evaluation.matching import Matching
from mmssod.evaluation.scoring import compute_scores, get_tuned_thresholds
from mmssod.evaluation.thresholds import get_threshold_array, tune_score_thresholds
from mmssod.models import TeacherStudent
from mmssod.models.detectors.teacher_student import ROLES
from mmssod.utils.containers import to_list
from mmssod.utils.fileio import atomic_write, write_json
from mmssod.utils.validation import validate_choice
from mmssod.visualization.drawing import save_visualization

LATENCY_SAMPLE_COUNT = 20


def get_peak_memory_mb() -> float:
    """Return the peak allocated GPU memory in MiB, or the peak RSS if there is no GPU."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def measure_latency(
    model: TeacherStudent,
    paths: PackedPaths,
    scale: Sequence[int],
    role: str,
    tiling: Tiling | None = None,
) -> dict[str, float]:
    """Return the median and 90th-percentile latency from file to host boxes, at batch size 1."""
    indices = (
        np.linspace(0, len(paths) - 1, min(LATENCY_SAMPLE_COUNT, len(paths))).astype(int).tolist()
    )
    timestamps = [time.perf_counter()]
    for _ in detect_files(model, paths, scale, [role], indices, batch_size=1, tiling=tiling):
        timestamps.append(time.perf_counter())
    median, p90 = np.percentile(np.diff(timestamps), [50, 90]) * 1000
    return {'latency_ms': median, 'latency_p90_ms': p90}


def scale_to_annotations(
    images: ImageSet, index: int, size: tuple[int, int], detections: Detections
) -> Detections:
    """Return one image's detections in the pixels of its annotations, with its `index`.

    The annotations may have been made on a resized copy of the file, whose size is `size`.
    """
    boxes = detections.boxes * np.tile(images.sizes[index] / size, 2)
    return replace(detections, images=np.full(len(boxes), index), boxes=boxes)


class Validator:
    """Detects on the validation images, sharded over the ranks, and evaluates the result.

    Args:
        models: 'teacher', 'student' or 'both'; None for the one that the model predicts with.
        checkpoint: The source of the weights, whose stored score thresholds then apply. Without
            one, as during training, the thresholds are chosen on `images`.
    """

    def __init__(
        self,
        model: TeacherStudent,
        images: ImageSet,
        cfg: Mapping[str, Any],
        models: str | None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        if not len(images.labels):
            raise UserError('The validation images hold no box to score against: check data.val.')
        self.model, self.images, self.cfg, self.checkpoint = model, images, cfg, checkpoint
        self.evaluators = [build_evaluator(entry) for entry in to_list(cfg['val_evaluator'])]
        default_role = model.semi_test_cfg['predict_on']
        models = validate_choice('The models to score', models or default_role, [*ROLES, 'both'])
        self.roles = (
            sorted(ROLES, key=lambda role: role != default_role) if models == 'both' else [models]
        )
        self.detections: dict[str, Detections] = {}
        self._test_cfg = cfg.get('test_cfg') or {}
        self._tiling = parse_tiling(cfg['data'].get('tiling'))
        self._inference_model: Any = FlipAugmentation(model) if self._test_cfg.get('tta') else model

    def describe_inference(self) -> str:
        """Return the image scale, tile size and augmentation as text."""
        parts = ['scale {} x {}'.format(*self.cfg['data']['scale'])]
        if self._tiling:
            parts.append('tiles of {} x {}'.format(*self._tiling.size))
        if self._test_cfg.get('tta'):
            parts.append('with mirrored images')
        return ', '.join(parts)

    def _detect(self, poll: Callable[[], None]) -> Iterator[ImageDetections]:
        rank, world_size = get_dist_info()
        width, height = self.images.sizes.T
        # Sorting by aspect ratio puts images of equal shape in the same batch.
        order = np.array_split(np.argsort(width / height, kind='stable'), world_size)[rank].tolist()
        results = detect_files(
            self._inference_model,
            self.images.paths,
            self.cfg['data']['scale'],
            self.roles,
            order,
            tiling=self._tiling,
            **self.cfg.get('val_dataloader', {}),
        )
        for image in tqdm(
            results, 'Scoring', len(order), leave=False, disable=None if rank == 0 else True
        ):
            poll()
            yield image._replace(
                detections={
                    role: scale_to_annotations(self.images, image.index, image.size, boxes)
                    for role, boxes in image.detections.items()
                }
            )

    def _get_thresholds(self, role: str, matching: Matching) -> dict[str, float] | None:
        if self.checkpoint is None:
            return tune_score_thresholds(matching)
        return read_score_thresholds(self.checkpoint, role)

    def evaluate(self, poll: Callable[[], None] = lambda: None) -> dict[str, Any]:
        """Return the content of `metrics.json`: the first model's scores, and all under `all`."""
        was_training = self.model.training
        self.model.eval()
        start = time.perf_counter()
        results = [image for part in all_gather_object(list(self._detect(poll))) for image in part]
        seconds = time.perf_counter() - start
        self.model.train(was_training)
        results.sort(key=lambda image: image.index)
        self.detections = {
            role: Detections.concatenate([image.detections[role] for image in results])
            for role in self.roles
        }
        scores = [
            {'model': role, **entry}
            for role in (self.roles if is_main_process() else [])
            for entry in compute_scores(
                self.images,
                self.detections[role],
                self.evaluators,
                partial(self._get_thresholds, role),
            )
        ]
        broadcast_buffer = [scores]
        broadcast_object_list(broadcast_buffer)
        metrics = {**broadcast_buffer[0][0], 'images': len(self.images), 'all': broadcast_buffer[0]}
        if self._test_cfg.get('benchmark'):
            scale = self.cfg['data']['scale']
            metrics['speed'] = {
                'images_per_second': len(results) * len(self.roles) / seconds,
                **measure_latency(
                    self._inference_model, self.images.paths, scale, self.roles[0], self._tiling
                ),
                'peak_memory_mb': get_peak_memory_mb(),
            }
        return metrics

    def save(self, work_dir: str | Path, metrics: Mapping[str, Any]) -> None:
        """Write the scores, and the first model's detections for comparing runs, to `work_dir`."""
        if not is_main_process():
            return
        run_directory, boxes = RunDirectory(work_dir), self.detections[self.roles[0]]
        run_directory.path.mkdir(parents=True, exist_ok=True)
        with atomic_write(run_directory.detections_file) as file:
            columns = {name: rows for name, rows in vars(boxes).items() if rows is not None}
            np.savez(file, **columns)
        write_json(run_directory.metrics_file, metrics)
        if output_path := self._test_cfg.get('out'):
            self._dump_detections(Path(output_path).expanduser())
        if show_dir := self._test_cfg.get('show_dir'):
            self._draw_detections(run_directory.path / show_dir, metrics)

    def _split_by_image(self, boxes: Detections) -> Iterator[Detections]:
        starts = np.searchsorted(boxes.images, np.arange(len(self.images) + 1))
        return (boxes[start:end] for start, end in pairwise(starts))

    def _dump_detections(self, output_path: Path) -> None:
        """Pickle the first model's detections as MMDetection's `tools/test.py --out` does."""
        images = self.images
        results = [
            dict(
                img_id=int(images.ids[index]),
                img_path=images.paths[index],
                ori_shape=tuple(images.sizes[index, ::-1].tolist()),
                pred_instances=dict(
                    bboxes=torch.tensor(boxes.boxes, dtype=torch.float32),
                    scores=torch.tensor(boxes.scores),
                    labels=torch.tensor(boxes.labels),
                ),
            )
            for index, boxes in enumerate(self._split_by_image(self.detections[self.roles[0]]))
        ]
        output_path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(output_path) as file:
            pickle.dump(results, file)

    def _draw_detections(self, output_directory: Path, metrics: Mapping[str, Any]) -> None:
        """Write each image with each model's thresholded boxes, as `teacher/NAME.jpg`."""
        images = self.images
        root = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in images.paths])
        for role, boxes in self.detections.items():
            scores = next(scores for scores in metrics['all'] if scores['model'] == role)
            thresholds = get_threshold_array(get_tuned_thresholds(scores), images.classes)
            kept_detections = self._split_by_image(boxes[boxes.scores >= thresholds[boxes.labels]])
            for index, path in enumerate(tqdm(images.paths, 'Drawing', leave=False, disable=None)):
                save_visualization(
                    path,
                    output_directory / role / os.path.relpath(path, root),
                    next(kept_detections),
                    images.classes,
                    min_score=0,
                    reference_size=images.sizes[index],
                )


def format_metrics(metrics: Mapping[str, Any]) -> str:
    parts = [
        '{model}: AP {AP:.4f}, AP50 {AP50:.4f} ({evaluator})'.format(**scores)
        for scores in metrics['all']
    ]
    if 'speed' in metrics:
        speed_text = (
            '{images_per_second:.1f} images a second, latency {latency_ms:.0f} ms (90% within '
            '{latency_p90_ms:.0f} ms), peak memory {peak_memory_mb:.0f} MB'
        )
        parts.append(speed_text.format(**metrics['speed']))
    return '; '.join(parts)
