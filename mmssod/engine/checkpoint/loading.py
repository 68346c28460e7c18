"""Loading a checkpoint's weights into a model, and reporting mismatches."""

from collections.abc import Mapping, Sequence
from logging import WARNING
from typing import Any

import numpy as np
import torch
from mmdet.registry import MODELS
from mmengine import ConfigDict
from mmengine.device import get_device
from mmengine.logging import print_log
from mmengine.model import revert_sync_batchnorm

from mmssod.config.builder import build_from_registry
from mmssod.config.diff import flatten_config
from mmssod.config.sanitization import sanitize_config
from mmssod.data.classes import find_classes
from mmssod.data.intensity import resolve_intensity_range
from mmssod.data.problems import format_truncated_list
from mmssod.engine.checkpoint.class_layers import find_source_classes, transfer_class_rows
from mmssod.engine.checkpoint.io import Checkpoint, is_extra_state
from mmssod.errors import UserError
from mmssod.models import TeacherStudent
from mmssod.models.detectors.detector_config import set_num_classes

DETECTOR_PREFIXES = ('student.', 'teacher.')
STORED_SECTIONS = ('model', 'data', 'val_evaluator')
QUALITY_LAYERS = ('.fc_quality.', '.conv_sigma.')  # absent from MMDetection's heads
# A teacher from another toolkit is assumed to have finished its EMA warm-up.
WARMED_UP_TEACHER_AGE = 10**6


def build_model(model_cfg: Mapping[str, Any], classes: Sequence[str]) -> TeacherStudent:
    configured_count = model_cfg.get('num_classes')
    if configured_count not in (None, len(classes)):
        raise UserError(
            f'model.num_classes is {configured_count}, but the data has {len(classes)} classes: '
            'remove it to take the number from the data.'
        )
    return build_from_registry(
        MODELS, {**model_cfg, 'num_classes': len(classes)}, 'model', TeacherStudent
    )


def has_classes(checkpoint: Checkpoint, classes: Sequence[str]) -> bool:
    """Return whether the checkpoint has exactly `classes`, in any order or letter case."""
    return sorted(find_classes(checkpoint.classes or (), classes)) == list(range(len(classes)))


def require_classes(checkpoint: Checkpoint, classes: Sequence[str]) -> None:
    if checkpoint.classes is None:
        order = f'so they are assumed to be {", ".join(classes)}, in that order'
        print_log(f'{checkpoint.path} does not name its classes, {order}.', 'current', WARNING)
    elif not has_classes(checkpoint, classes):
        raise UserError(
            f'{checkpoint.path} was trained on the classes ({", ".join(checkpoint.classes)}), but '
            f'the data has ({", ".join(classes)}): use its own config, or fine-tune it with '
            '--cfg-options load_from=FILE.'
        )


def _get_teacher_student_weights(checkpoint: Checkpoint) -> dict[str, Any]:
    weights = checkpoint.weights
    if not any(name.startswith(DETECTOR_PREFIXES) for name in weights):
        return {role + name: value for role in DETECTOR_PREFIXES for name, value in weights.items()}
    return {'teacher_age': torch.tensor(WARMED_UP_TEACHER_AGE), **weights}


def _get_shape(value: Any) -> list[int] | None:
    return list(value.shape) if isinstance(value, torch.Tensor) else None


def _find_mismatched_keys(
    weights: Mapping[str, Any], expected: Mapping[str, Any]
) -> dict[str, str]:
    """Return the reason for each `expected` key that is missing or has another shape."""
    return {
        name: f'{name} has shape {_get_shape(weights[name])}, expected {_get_shape(value)}'
        if name in weights
        else f'it lacks {name}'
        for name, value in expected.items()
        if not name.endswith('num_batches_tracked')
        and not (
            name in weights
            and (is_extra_state(name) or _get_shape(weights[name]) == _get_shape(value))
        )
    }


def _raise_on_mismatches(
    checkpoint: Checkpoint, reasons: Sequence[str], classes: Sequence[str]
) -> None:
    if reasons:
        raise UserError(
            f'{checkpoint.path} is of another architecture than the config: {reasons[0]} '
            f'({len(reasons)} differences; its classes: '
            f"{', '.join(checkpoint.classes or ['not stated'])}; the config's: "
            f'{", ".join(classes)}). Use the config that it was trained with.'
        )


def _get_weight_semantics(model_cfg: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that change the meaning of the weights, but not their shapes."""
    relevant_keys = ('bbox_coder', 'anchor_generator', 'data_preprocessor', 'style')
    return {
        key: value
        for key, value in flatten_config(model_cfg['detector'], 'model.detector').items()
        if any(part in relevant_keys for part in key.split('.')) and 'pad_' not in key
    }


def load_state_dict_strict(
    model: TeacherStudent,
    checkpoint: Checkpoint,
    model_cfg: Mapping[str, Any],
    classes: Sequence[str],
    detectors_only: bool = False,
) -> None:
    """Load the weights, and raise `UserError` for missing, unexpected or mismatched keys.

    Args:
        model_cfg: The config that `model` was built from.
        classes: The class names of `model`, for error messages.
        detectors_only: Ignore all keys except those of the teacher and the student.
    """
    prefixes = DETECTOR_PREFIXES if detectors_only else ('',)
    weights, expected = (
        {name: value for name, value in source.items() if name.startswith(prefixes)}
        for source in (_get_teacher_student_weights(checkpoint), model.state_dict())
    )
    mismatches = _find_mismatched_keys(weights, expected)
    mismatches |= {name: f'it also has {name}' for name in weights if name not in expected}
    # Refiners may be added or removed, as each round recalibrates them.
    reasons = [reason for name, reason in mismatches.items() if not name.startswith('refiners.')]
    if checkpoint.is_native:
        stored = _get_weight_semantics(checkpoint.meta['config']['model'])
        reasons += [
            f'{key} is {stored[key]}, expected {value}'
            for key, value in _get_weight_semantics(model_cfg).items()
            if stored.get(key, value) != value
        ]
    _raise_on_mismatches(checkpoint, reasons, classes)
    model.load_state_dict(weights, strict=False)


def _find_class_specific_keys(
    model: TeacherStudent, model_cfg: Mapping[str, Any]
) -> dict[str, int]:
    """Return the detectors' keys whose shape depends on the classes, with their rows per class."""
    cfg, _ = set_num_classes(model_cfg['detector'], model.num_classes + 1, override=True)
    with MODELS.switch_scope_and_registry('mmdet'):
        extended_state = MODELS.build(cfg).state_dict()
    current_state = model.student.state_dict()
    return {
        role + name: len(extended_state[name]) - len(current_state[name])
        for name in _find_mismatched_keys(extended_state, current_state)
        for role in DETECTOR_PREFIXES
    }


def _transfer_class_layers(
    weights: Mapping[str, Any],
    expected: Mapping[str, Any],
    rows_per_class: Mapping[str, int],
    indices: np.ndarray,
    source_count: int,
) -> dict[str, torch.Tensor]:
    """Apply `transfer_class_rows` to the keys whose stored shape fits `source_count` classes."""
    transferred = {}
    for name, row_count in rows_per_class.items():
        length, *other_sizes = expected[name].shape
        source_shape = [length + row_count * (source_count - len(indices)), *other_sizes]
        if row_count and not length % row_count and _get_shape(weights.get(name)) == source_shape:
            transferred[name] = transfer_class_rows(
                name, weights[name], indices, source_count, row_count
            )
    return transferred


def select_fine_tuning_weights(
    model: TeacherStudent,
    checkpoint: Checkpoint,
    model_cfg: Mapping[str, Any],
    classes: Sequence[str],
) -> tuple[dict[str, Any], str]:
    """Return the part of the model's state that `checkpoint` provides, and a log message.

    Raises:
        UserError: If the checkpoint is of another architecture.
    """
    weights, expected = _get_teacher_student_weights(checkpoint), model.state_dict()
    mismatches = _find_mismatched_keys(weights, expected)
    reinitialized = {
        name for name in expected.keys() - weights if any(part in name for part in QUALITY_LAYERS)
    }
    if _has_sigmas(weights) != _has_sigmas(expected):
        # The uncertainty head encodes boxes differently, so the stored box layer does not apply.
        reinitialized |= {name for name in expected if '.fc_reg.' in name or '.fc_quality.' in name}
    has_mismatches = any(
        name.startswith(DETECTOR_PREFIXES) for name in mismatches.keys() - reinitialized
    )
    source_classes = checkpoint.classes or ()
    indices = find_source_classes(classes, source_classes)
    transferred: dict[str, torch.Tensor] = {}
    is_same_order = len(source_classes) == len(classes) and indices.tolist() == list(
        range(len(classes))
    )
    if not is_same_order and (source_classes or has_mismatches):
        class_keys = _find_class_specific_keys(model, model_cfg)
        if source_classes:
            candidates = {key: rows for key, rows in class_keys.items() if key not in reinitialized}
            transferred = _transfer_class_layers(
                weights, expected, candidates, indices, len(source_classes)
            )
        reinitialized |= class_keys.keys()
        reinitialized |= {name for name in expected if not name.startswith(DETECTOR_PREFIXES)}
    # A reinitialized teacher repeats its warm-up. Extra state is specific to the old run's data.
    reinitialized |= {'teacher_age'} if reinitialized else set()
    reinitialized |= set(filter(is_extra_state, expected))
    reasons = [
        reason
        for name, reason in mismatches.items()
        if name.startswith(DETECTOR_PREFIXES) and name not in reinitialized
    ]
    reasons += [
        f'it also has {name}'
        for name in weights
        if name.startswith('student.backbone.')
        and name not in expected
        and not name.endswith('num_batches_tracked')
    ]
    _raise_on_mismatches(checkpoint, reasons, classes)
    loaded_keys = expected.keys() & weights.keys() - reinitialized - mismatches.keys()
    layers = sorted(
        {
            name.split('.', 1)[1].rpartition('.')[0]
            for name in reinitialized
            if name.startswith(DETECTOR_PREFIXES)
        }
    )
    message = f'Starting from the weights of {checkpoint.path}.'
    if layers:
        message += (
            f' These layers are new or specific to its classes, and are reinitialized: '
            f'{", ".join(layers)}.'
        )
    if transferred and (
        known_classes := [name for name, index in zip(classes, indices) if index >= 0]
    ):
        message += f' Rows are copied for the classes {format_truncated_list(known_classes, 20)}.'
    return {**{name: weights[name] for name in loaded_keys}, **transferred}, message


def load_for_fine_tuning(
    model: TeacherStudent,
    checkpoint: Checkpoint,
    model_cfg: Mapping[str, Any],
    classes: Sequence[str],
) -> None:
    """Load the `load_from` weights, with class-specific layers adapted to `classes`."""
    weights, message = select_fine_tuning_weights(model, checkpoint, model_cfg, classes)
    model.load_state_dict(weights, strict=False)
    print_log(message, 'current')


def _has_sigmas(weights: Mapping[str, Any]) -> bool:
    head = 'student.roi_head.bbox_head'
    quality, scores = (weights.get(f'{head}.{name}.bias') for name in ('fc_quality', 'fc_cls'))
    return quality is not None and scores is not None and len(quality) == 4 * (len(scores) - 1)


def get_checkpoint_config(checkpoint: Checkpoint) -> ConfigDict:
    """Return the sanitized `STORED_SECTIONS` of a checkpoint's config."""
    if not checkpoint.is_native:
        raise UserError(
            f'{checkpoint.path} is not from mmssod train: give its config with --config.'
        )
    sections = {key: checkpoint.meta['config'].get(key) for key in STORED_SECTIONS}
    return ConfigDict(sanitize_config(sections, checkpoint.path))


def load_for_inference(
    checkpoint: Checkpoint,
    cfg: Mapping[str, Any],
    classes: Sequence[str],
    device: str | None = None,
) -> TeacherStudent:
    """Build a model with the teacher and student weights of `checkpoint`, in evaluation mode.

    Args:
        checkpoint: Source of the weights and of the intensity range.
        cfg: Config with `model` and `data` sections, such as from `get_checkpoint_config`.
        classes: Class names, in the order of the checkpoint's labels.
        device: Target device; by default the available accelerator, or else the CPU.
    """
    # Inference needs no terms, filters or refiners, so their modules need not be importable.
    terms = dict(labeled=dict(type='LabeledDetection'))
    model_cfg = dict(cfg['model'], terms=terms, filters=None, refiners=None)
    model = revert_sync_batchnorm(build_model(model_cfg, classes))
    model.intensity_range = resolve_intensity_range(cfg['data'], checkpoint.meta)
    load_state_dict_strict(model, checkpoint, model_cfg, classes, detectors_only=True)
    try:
        return model.to(torch.device(device or get_device())).eval()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, AssertionError) as error:
        reason = str(error).splitlines()[0]
        raise UserError(f'The device {device} cannot be used ({reason}): try cpu.') from error
