"""Loading what a run's checkpoint and data add to its history. Each artifact may be missing."""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from mmssod.analysis.runs import Run
from mmssod.data.classes import remap_classes
from mmssod.data.config import parse_tiling
from mmssod.data.detections import Detections
from mmssod.data.digest import compute_annotation_digest
from mmssod.data.image_set import ImageSet
from mmssod.data.load import load_data
from mmssod.datasets.tiles import tile_images
from mmssod.engine.checkpoint.io import Checkpoint
from mmssod.engine.checkpoint.loading import get_checkpoint_config
from mmssod.engine.checkpoint.split_record import get_recorded_split
from mmssod.engine.detector import Detector
from mmssod.engine.screening import apply_screening
from mmssod.errors import UserError
from mmssod.evaluation import Evaluator, build_evaluator
from mmssod.evaluation.evaluator import compute_mean_score
from mmssod.evaluation.matching import Matching
from mmssod.report.teacher import FilteredImage, detect_on_sample, filter_sample
from mmssod.utils.containers import drop_none_values

INTERVAL_SECTION = 'the interval of the gain'
QUALITY_SECTION = "the pseudo-labels' precision and recall"
GALLERY_SECTION = 'the gallery'
ERROR_SECTION = 'the mistakes on validation images'


class MissingDataError(UserError):
    """The data has been moved or modified since training."""


@dataclass(eq=False)
class RunArtifacts:
    run: Run
    data_root: str | Path | None
    thresholds: dict[str, float] = field(default_factory=dict)  # score thresholds by set name
    teacher_step: int | None = None
    checkpoint_path: Path | None = None  # of the final validation
    evaluator: Evaluator | None = None
    val_images: ImageSet | None = None
    detections: Detections | None = None  # of the final validation
    matching: Matching | None = None  # of `detections`
    teacher_matching: Matching | None = None  # the teacher's detections on validation images
    matching_step: int | None = None
    # For a run that recorded no digest: that of the labels which its config refers to now.
    current_labeled_digest: str | None = None
    gallery: list[FilteredImage] = field(default_factory=list)
    omissions: list[tuple[list[str], Exception]] = field(default_factory=list)  # sections, cause

    @contextmanager
    def omit_on_error(self, *sections: str) -> Iterator[None]:
        """Suppress errors from missing or invalid files, and record `sections` as omitted."""
        try:
            yield
        except (UserError, OSError) as error:
            self.omissions.append((list(sections), error))


class _DataCache:
    """Loads each subset once, since runs usually share their data."""

    def __init__(self, root: str | Path | None) -> None:
        self._overrides = {} if root is None else {'root': str(root)}
        self._subsets: dict[tuple[str, str, int], ImageSet] = {}

    def load_subset(self, checkpoint: Checkpoint, subset: str) -> ImageSet:
        data_cfg = {**get_checkpoint_config(checkpoint)['data'], **self._overrides}
        recorded_split = get_recorded_split(checkpoint)
        split_key = hash(recorded_split and recorded_split.val_keys.tobytes())
        if (key := (repr(data_cfg), subset, split_key)) not in self._subsets:
            try:
                self._subsets[key] = getattr(load_data(data_cfg, [subset], recorded_split), subset)
            except (UserError, OSError) as error:
                raise MissingDataError(f'The data cannot be read: {error}') from error
        return self._subsets[key]


def _read_checkpoint(run: Run) -> Checkpoint:
    """Read the checkpoint of the final score, or else the newest readable one."""
    final_step = run.scores['step'] if run.scores and run.is_finished else None
    last_error = UserError(f'{run.path} has no checkpoint (iter_N.pth).')
    steps = sorted(
        run.directory.list_checkpoint_steps(), key=lambda step: (step == final_step, step)
    )
    for step in reversed(steps):
        try:
            return Checkpoint.read(run.directory.get_checkpoint_path(step))
        except UserError as error:
            last_error = error
    raise last_error


def _read_detections(run: Run) -> Detections:
    if run.has_overwritten_metrics:
        raise UserError(
            "mmssod test has overwritten the run's detections.npz: restore it with mmssod train "
            '--resume.'
        )
    try:
        with open(run.directory.detections_file, 'rb') as file, np.load(file) as columns:
            detections = Detections(**columns)
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile):
        raise UserError('detections.npz is missing or damaged: copy it again.') from None
    is_in_range = (detections.images < run.start['val']) & (detections.labels < len(run.classes))
    if not is_in_range.all():
        raise UserError("detections.npz is not from this run's validation: copy it again.")
    return detections


def _get_score_threshold(cfg: Mapping[str, Any], key: str, weights: Mapping[str, Any]) -> float:
    """Return a filter's fixed threshold, the median of its per-class thresholds, or else 0."""
    if cfg['type'].endswith('ScoreFilter'):
        return cfg.get('thr', 0)
    state = weights.get(f'{key}.thresholds', weights.get(f'{key}.best.thresholds'))
    valid_thresholds = (
        [] if state is None else [value for value in state.flatten().tolist() if value <= 1]
    )
    return round(float(np.median(valid_thresholds)), 2) if valid_thresholds else 0


def _get_set_thresholds(filters: Any, weights: Mapping[str, Any]) -> dict[str, float]:
    thresholds: dict[str, float] = {}
    for set_name, filter_cfgs in drop_none_values(filters).items():
        for name, cfg in drop_none_values(filter_cfgs).items():
            if threshold := _get_score_threshold(cfg, f'filters.{set_name}.{name}', weights):
                thresholds[set_name] = max(thresholds.get(set_name, 0), threshold)
    return thresholds


def _load_validation(
    artifacts: RunArtifacts, checkpoint: Checkpoint, data_cache: _DataCache, sections: list[str]
) -> None:
    """Load and verify the run's validation images. The `sections` also need its detections."""
    run, evaluators = artifacts.run, get_checkpoint_config(checkpoint)['val_evaluator']
    evaluator = build_evaluator(
        evaluators[0] if isinstance(evaluators, list | tuple) else evaluators
    )
    images = remap_classes(data_cache.load_subset(checkpoint, 'val'), run.classes)
    prefix = 'The validation data is not what the run was scored on:'
    if len(images) != run.start['val']:
        raise MissingDataError(f'{prefix} it has {len(images)} images, not {run.start["val"]}.')
    if run.start.get('val_digest') not in (None, compute_annotation_digest(images)):
        raise MissingDataError(f'{prefix} its file names or annotations have changed.')
    if run.scores and run.is_finished:
        with artifacts.omit_on_error(*sections):
            artifacts.detections = _read_detections(run)
        if artifacts.detections is not None:
            matching = evaluator.match(images, artifacts.detections)
            score = compute_mean_score(matching.compute_average_precision(evaluator.recall_points))
            if abs((score or 0) - (run.scores['AP'] or 0)) > 1e-9:
                raise MissingDataError(f"{prefix} detections.npz does not reproduce the run's AP.")
            artifacts.matching = matching
            if run.scores['model'] == 'teacher' and not run.is_baseline:
                artifacts.teacher_matching, artifacts.matching_step = matching, run.scores['step']
    artifacts.val_images, artifacts.evaluator = images, evaluator


def _run_teacher(artifacts: RunArtifacts, checkpoint: Checkpoint, data_cache: _DataCache) -> None:
    detector = None
    images, evaluator = artifacts.val_images, artifacts.evaluator
    if artifacts.teacher_matching is None and images is not None and evaluator:
        with artifacts.omit_on_error(QUALITY_SECTION):
            detector = Detector(checkpoint.path)
            artifacts.teacher_matching = evaluator.match(*detect_on_sample(detector, images))
            artifacts.matching_step = artifacts.teacher_step
    with artifacts.omit_on_error(GALLERY_SECTION):
        detector = detector or Detector(checkpoint.path)
        tiling = parse_tiling(detector.config.data.get('tiling'))
        unlabeled_images = tile_images(data_cache.load_subset(checkpoint, 'unlabeled'), tiling)
        unlabeled_images = apply_screening(unlabeled_images, checkpoint.content.get('screened', {}))
        artifacts.gallery = filter_sample(detector, checkpoint, unlabeled_images)


def _load_run_artifacts(
    run: Run, data_cache: _DataCache, data_root: str | Path | None, is_compared: bool
) -> RunArtifacts:
    artifacts = RunArtifacts(run, data_root)
    detection_sections = [INTERVAL_SECTION] * is_compared + [ERROR_SECTION] * run.is_finished
    val_sections = detection_sections + [QUALITY_SECTION] * bool(run.set_names)
    with artifacts.omit_on_error(*val_sections, *[GALLERY_SECTION] * bool(run.set_names)):
        checkpoint = _read_checkpoint(run)
        cfg = get_checkpoint_config(checkpoint)
        artifacts.thresholds = _get_set_thresholds(cfg['model'].get('filters'), checkpoint.weights)
        artifacts.teacher_step = checkpoint.meta['iter']
        if run.scores and run.scores['step'] == artifacts.teacher_step:
            artifacts.checkpoint_path = checkpoint.path
        with artifacts.omit_on_error(*val_sections):
            _load_validation(artifacts, checkpoint, data_cache, detection_sections)
        if is_compared and 'labeled_digest' not in run.start:
            with suppress(UserError):  # The comparison then reports the labels as unverified.
                labeled = remap_classes(data_cache.load_subset(checkpoint, 'labeled'), run.classes)
                artifacts.current_labeled_digest = compute_annotation_digest(labeled)
        if run.set_names:
            _run_teacher(artifacts, checkpoint, data_cache)
    return artifacts


def load_artifacts(runs: Sequence[Run], data_root: str | Path | None) -> list[RunArtifacts]:
    """Load each run's artifacts. `data_root`, if given, replaces the configs' `data.root`."""
    data_cache = _DataCache(data_root)
    has_comparison = len({run.is_baseline for run in runs if run.is_finished}) == 2
    return [
        _load_run_artifacts(run, data_cache, data_root, has_comparison and run.is_finished)
        for run in tqdm(runs, 'Reading runs', leave=False, disable=None)
    ]
