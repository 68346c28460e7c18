"""Evaluating a checkpoint or a loaded model, on a run's validation images or on any dataset."""

import logging
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from mmengine.config import Config
from mmengine.dist import is_main_process
from mmengine.logging import print_log
from tqdm import tqdm

from mmssod.apis._evaluation_data import EvaluationData, count_max_boxes, load_evaluation_data
from mmssod.apis._run_setup import enter_run_context, lock_work_dir
from mmssod.apis.load import EXPORT_FILE_NAMES, load_detector
from mmssod.config.overrides import apply_override
from mmssod.config.sanitization import sanitize_config
from mmssod.config.schema import check_sections
from mmssod.data.classes import remap_classes, validate_class_names
from mmssod.data.detections import Detections
from mmssod.data.files import PathLike
from mmssod.data.image_set import ImageSet, PackedPaths
from mmssod.data.load import LoadedData
from mmssod.engine.checkpoint.io import Checkpoint, to_serializable
from mmssod.engine.checkpoint.loading import (
    get_checkpoint_config,
    load_for_inference,
    require_classes,
)
from mmssod.engine.run_directory import RunDirectory, resolve_checkpoint_path
from mmssod.engine.validation import Validator, format_metrics, scale_to_annotations
from mmssod.errors import UserError
from mmssod.evaluation import CocoAP, build_evaluator
from mmssod.evaluation.scoring import compute_scores
from mmssod.evaluation.table import Metrics
from mmssod.utils.containers import to_list
from mmssod.utils.fileio import write_json

# The keys of `data` that determine the size of the objects in the detector's input.
INPUT_SIZE_KEYS = ('scale', 'tiling')


class DetectionSource(Protocol):
    """A model that `evaluate_model` accepts."""

    @property
    def classes(self) -> Sequence[str]: ...

    def detect_files(
        self, paths: PackedPaths, /
    ) -> Iterable[tuple[int, tuple[int, int], Detections]]:
        """Yield each image's index, its width and height, and its unthresholded detections."""


def _read_checkpoint(source: PathLike) -> Checkpoint:
    if not Path(source).expanduser().exists():
        raise UserError(f'There is no run directory or checkpoint {source}: check the path.')
    return Checkpoint.read(resolve_checkpoint_path(Path(source)))


def load_stored_config(
    source: PathLike, options: Mapping[str, Any], data_root: PathLike | None = None
) -> Config:
    """Return the sections that evaluation needs from the config in a checkpoint or run.

    Args:
        source: A checkpoint, or a run directory for its best one.
        options: Overrides by dotted key.
        data_root: Override of `data.root`.
    """
    checkpoint = _read_checkpoint(source)
    cfg = Config(get_checkpoint_config(checkpoint))
    for key in ('val_dataloader', 'test_cfg'):
        cfg[key] = sanitize_config(checkpoint.meta['config'].get(key), checkpoint.path)
    for key, value in options.items():
        apply_override(cfg, key, value, options)
    if data_root is not None:
        cfg.data.root = str(data_root)
    check_sections(cfg)
    return cfg


def inherit_input_size(cfg: Config, source: PathLike, options: Mapping[str, Any]) -> None:
    """Give `cfg` the `INPUT_SIZE_KEYS` of the checkpoint `source`, except those in `options`."""
    checkpoint = _read_checkpoint(source)
    if not checkpoint.is_native:
        return
    for key in INPUT_SIZE_KEYS:
        stored_value, configured_value = (
            checkpoint.meta['config']['data'].get(key),
            cfg.data.get(key),
        )
        is_overridden = any(
            option.split('.')[:2] in (['data'], ['data', key]) for option in options
        )
        if not is_overridden and stored_value != to_serializable(configured_value):
            cfg.data[key] = sanitize_config(stored_value, checkpoint.path)
            print_log(
                f"Using the checkpoint's data.{key}={stored_value}, not the config's "
                f'{configured_value}. To change it, pass --cfg-options data.{key}=VALUE.',
                'current',
            )


def _build_validator(cfg: Config, checkpoint: Checkpoint, data: LoadedData) -> Validator:
    require_classes(checkpoint, data.classes)
    model = load_for_inference(checkpoint, cfg, data.classes)
    return Validator(model, data.val, cfg, cfg.get('test_cfg', {}).get('models'), checkpoint)


def build_validator(
    cfg: Config, checkpoint_path: str | Path
) -> tuple[Validator, Checkpoint, LoadedData]:
    """Return a validator for `cfg`'s validation images, with its checkpoint and its data."""
    checkpoint = _read_checkpoint(checkpoint_path)
    data = load_evaluation_data(None, None, cfg, checkpoint, None, {}).data
    return _build_validator(cfg, checkpoint, data), checkpoint, data


def _check_selection_bias(
    evaluation: EvaluationData, run: RunDirectory, checkpoint: Checkpoint
) -> None:
    """Record a warning if the images also selected `checkpoint` as the best of `run`."""
    count = evaluation.metrics.get('thresholds_chosen_on_images')
    if count and run.path.is_dir() and len(run.read_history('val')) > 1:
        evaluation.metrics['selected_on_images'] = count
        evaluation.warnings.append(
            f'{checkpoint.path.name} was selected as the best checkpoint of {run.path} by its AP '
            f'on {count} of these same {len(evaluation.data.val)} images, so this score is '
            'optimistic. For an unbiased one, test on other images: mmssod test RUN DATASET.'
        )


def get_default_output_directory(source: PathLike, dataset: PathLike | None) -> Path:
    """Return `RUN/test`, or its subdirectory named after `dataset`."""
    path = Path(source).expanduser()
    directory = path if path.is_dir() else path.parent
    if not RunDirectory(directory).is_training_run():
        directory = Path('work_dirs', path.resolve().stem)
    return directory / 'test' / (Path(dataset).expanduser().resolve().stem if dataset else '')


def _resolve_output_directory(output_directory: PathLike) -> Path:
    """Return `output_directory`, or its subdirectory `test` if it has a run's own scores."""
    path = Path(output_directory)
    while RunDirectory(path).is_training_run():
        path /= 'test'
    return path


def evaluate_detector(
    cfg: Config,
    checkpoint: str | Path,
    launcher: str = 'none',
    dataset: PathLike | None = None,
    split: str | None = None,
    **reader_options: Any,
) -> Metrics:
    """Evaluate a checkpoint, print the result, and return the content of `metrics.json`.

    Args:
        cfg: The output directory is its `work_dir`, or the subdirectory `test` if that holds a
            training run. `test_cfg` may have `models`, `show_dir`, `benchmark`, `out` and `tta`.
        checkpoint: A checkpoint, or a run directory for its best one.
        launcher: 'none', 'pytorch' or 'slurm'.
        dataset: An annotation dataset to use instead of the validation images of `cfg`.
        split: As in `evaluate_model`.
        **reader_options: As in `evaluate_model`.
    """
    with enter_run_context(cfg, launcher):
        loaded_checkpoint = _read_checkpoint(checkpoint)
        classes = loaded_checkpoint.classes
        if classes is None and cfg.data.get('classes'):
            classes = validate_class_names('data.classes', cfg.data.classes)
        evaluation = load_evaluation_data(
            dataset, classes, cfg, loaded_checkpoint, split, reader_options
        )
        validator = _build_validator(cfg, loaded_checkpoint, evaluation.data)
        evaluation.check_leakage(loaded_checkpoint, cfg.data.get('root'))
        evaluation.check_detection_limit(validator.evaluators)
        _check_selection_bias(
            evaluation, RunDirectory(Path(checkpoint).expanduser()), loaded_checkpoint
        )
        output_directory = _resolve_output_directory(cfg.work_dir)
        with lock_work_dir(str(output_directory)):
            metrics = Metrics(
                validator.evaluate(),
                step=loaded_checkpoint.meta.get('iter'),
                checkpoint=str(loaded_checkpoint.path),
                inference=validator.describe_inference(),
                warnings=evaluation.warnings,
                **evaluation.metrics,
            )
            validator.save(output_directory, metrics)
        if is_main_process():
            print(metrics, end='\n\n')
        print_log(format_metrics(metrics), 'current')
        for message in evaluation.warnings:
            print_log(message, 'current', logging.WARNING)
        print_log(f'Wrote {RunDirectory(output_directory).metrics_file}', 'current')
        return metrics


def _build_default_evaluator(images: ImageSet, detections: Detections) -> CocoAP:
    """Return a `CocoAP` that drops no detection, and ignores difficult boxes as `init`'s does."""
    max_count = count_max_boxes(detections.images, detections.labels)
    return CocoAP(bool(images.difficult.any()), 100 * max(math.ceil(max_count / 100), 1))


def evaluate_model(
    model: DetectionSource,
    dataset: PathLike | None = None,
    *,
    checkpoint: PathLike | None = None,
    score_thresholds: Mapping[str, float] | None = None,
    split: str | None = None,
    data_root: PathLike | None = None,
    **reader_options: Any,
) -> Metrics:
    """Evaluate a loaded model, without writing a file.

    Args:
        model: The source of the detections.
        dataset: An annotation dataset in any format, whose classes are matched by name. By default
            the validation images of `checkpoint`.
        checkpoint: The file that `model` was loaded from. One from `mmssod train` supplies the
            evaluators, and the record of its training images. Otherwise `CocoAP` is used.
        score_thresholds: The model's thresholds by class name, for precision and recall.
        split: 'test', 'val' or 'train'; by default the first of these that `dataset` has.
        data_root: Override of the checkpoint's `data.root`.
        **reader_options: `images`, `format`, `size_mismatch` or `exif`, for an ambiguous dataset.

    Returns:
        The metrics. Each of their `warnings` is also issued as a `UserWarning`.
    """
    loaded_checkpoint = None if checkpoint is None else _read_checkpoint(checkpoint)
    cfg = None
    if loaded_checkpoint is not None and loaded_checkpoint.is_native:
        stored_sections = {
            key: loaded_checkpoint.meta['config'][key] for key in ('data', 'val_evaluator')
        }
        cfg = Config(sanitize_config(stored_sections, loaded_checkpoint.path))
        if data_root is not None:
            cfg.data.root = str(data_root)
    evaluation = load_evaluation_data(
        dataset, model.classes, cfg, loaded_checkpoint, split, reader_options
    )
    if loaded_checkpoint is not None and cfg is not None:
        evaluation.check_leakage(loaded_checkpoint, cfg.data.get('root'))
        if (
            run := RunDirectory(loaded_checkpoint.path.parent)
        ).get_best_step() == loaded_checkpoint.meta.get('iter'):
            _check_selection_bias(evaluation, run, loaded_checkpoint)
    images = remap_classes(evaluation.data.val, tuple(model.classes))
    results = tqdm(
        model.detect_files(images.paths), 'Scoring', len(images), leave=False, disable=None
    )
    detections = Detections.concatenate([scale_to_annotations(images, *item) for item in results])
    evaluators = (
        list(map(build_evaluator, to_list(cfg.val_evaluator)))
        if cfg
        else [_build_default_evaluator(images, detections)]
    )
    evaluation.check_detection_limit(evaluators)
    scores = compute_scores(images, detections, evaluators, lambda _: score_thresholds)
    for message in evaluation.warnings:
        warnings.warn(message, stacklevel=2)
    return Metrics(
        scores[0],
        images=len(images),
        all=scores,
        checkpoint=None if loaded_checkpoint is None else str(loaded_checkpoint.path),
        warnings=evaluation.warnings,
        **evaluation.metrics,
    )


def is_export(source: PathLike) -> bool:
    """Return whether `source` is a directory or a model file that `mmssod export` wrote."""
    path = Path(source).expanduser()
    if path.is_dir():
        has_model = any((path / name).is_file() for name in EXPORT_FILE_NAMES)
        return has_model and not RunDirectory(path).list_checkpoint_steps()
    return path.suffix.lower() == '.onnx' or 'export' in _read_checkpoint(source).meta


def evaluate_export(
    source: PathLike, dataset: PathLike | None, work_dir: PathLike | None, **options: Any
) -> Metrics:
    """Evaluate an export, print the result, and write it to `metrics.json`.

    Args:
        source: An export's directory, weights or ONNX file.
        dataset: An annotation dataset in any format.
        work_dir: The output directory; by default `get_default_output_directory`.
        **options: `split` and the reader options, as in `evaluate_model`.
    """
    detector = load_detector(source)
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter('always', UserWarning)
        metrics = evaluate_model(
            detector, dataset, score_thresholds=detector.score_thresholds, **options
        )
    metrics['checkpoint'] = str(detector.checkpoint)
    output = RunDirectory(
        _resolve_output_directory(work_dir or get_default_output_directory(source, dataset))
    )
    with output.lock():
        write_json(output.metrics_file, metrics)
    print(metrics, end='\n\n')
    for record in (record for record in records if record.category is UserWarning):
        print_log(str(record.message), 'current', logging.WARNING)
    print_log(f'Wrote {output.metrics_file}', 'current')
    return metrics
