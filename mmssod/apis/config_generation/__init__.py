"""Generating a short config that adapts a packaged recipe to a custom dataset."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmssod.apis.config_generation import plan, presets, sources, writer
from mmssod.apis.config_generation.weights import read_initial_weights
from mmssod.config.load import load_config
from mmssod.data.classes import find_classes
from mmssod.data.load import LoadedData
from mmssod.data.problems import DataIssue, format_truncated_list
from mmssod.engine.checkpoint.split_record import get_recorded_split
from mmssod.engine.detector import Detector
from mmssod.errors import UserError
from mmssod.utils.fileio import atomic_write
from mmssod.utils.validation import validate_number


def generate_config(
    output: Path,
    labeled: Sequence[str],
    unlabeled: Sequence[str] = (),
    val: Sequence[str] = (),
    *,
    method: str | None = None,
    preset: str | None = None,
    steps: int | None = None,
    weights: str | None = None,
    weights_config: str | None = None,
    backbone: str | None = None,
    teacher: str | None = None,
    tile: bool = True,
    val_images: str | None = None,
    force: bool = False,
    **reader_options: Any,
) -> tuple[LoadedData, str, str]:
    """Write a config to `output`. The arguments are the options of `mmssod init`.

    Returns:
        The loaded data, and the names of the method and the preset, with defaults resolved.
    """
    if output.suffix != '.py':
        raise UserError(f'-o must be a file name that ends in .py, not {output}.')
    if os.path.lexists(output) and not force:
        raise UserError(
            f'{output} exists: choose another name with -o, or replace it with --force.'
        )
    if steps is not None:
        validate_number('--steps', steps, 1)
    if val_images and not val:
        raise UserError('--val-images requires --val: pass the validation annotations too.')
    method = method or (presets.DEFAULT_METHOD if unlabeled else presets.SUPERVISED)
    preset, is_supervised = preset or presets.get_default_preset(), method == presets.SUPERVISED
    base = presets.resolve_base_config(method, preset)
    if not (is_supervised or unlabeled):
        raise UserError(f'--method {method} requires unlabeled images: pass --unlabeled.')
    if weights and backbone:
        raise UserError('--weights includes a backbone: pass only one of --weights and --backbone.')
    if weights_config and not weights:
        raise UserError('--weights-config requires --weights: pass the checkpoint too.')
    if teacher and is_supervised:
        raise UserError(
            '--teacher labels the unlabeled images: pass --unlabeled, and a --method other than '
            'supervised.'
        )
    initial_weights = read_initial_weights(str(weights), weights_config) if weights else None
    checkpoint = initial_weights.checkpoint if initial_weights else None

    labeled_sources = [dict(path=path, **reader_options) for path in labeled]
    val_sources = [dict(path=path, **reader_options | {'images': val_images}) for path in val]
    # --format selects among a directory's annotations; a file's own format is unambiguous.
    for source in [*val_sources, *(labeled_sources if len(labeled) > 1 else [])]:
        if not os.path.isdir(source['path']):
            source['format'] = None
    section, is_portable = sources.build_data_section(
        labeled_sources, unlabeled, val_sources, output.parent
    )
    run_classes = (checkpoint.classes or ()) if checkpoint and checkpoint.is_native else ()
    section['classes'] = _sort_classes(section['classes'], run_classes)
    data = sources.load_verified_data(section, get_recorded_split(checkpoint))
    if unlabeled and not len(data.unlabeled):
        raise UserError('Every --unlabeled image is also a validation image: pass other images.')
    if dropped_classes := _find_missing_classes(run_classes, data.classes):
        message = (
            f'The labels lack these classes of {weights}, so the new model will not detect them: '
            f'{format_truncated_list(dropped_classes)}. To keep them, add its labels to --labeled.'
        )
        data.problems.append(DataIssue('', message))
    # Burn-in trains the first teacher, unless one was already trained on every class.
    has_burn_in = bool(_find_missing_classes(data.classes, run_classes))
    if teacher and not _check_teacher_classes(str(teacher), data):
        has_burn_in = False

    recipe = load_config(base)
    settings = plan.choose_image_settings(
        recipe, presets.PRESETS[preset], data, initial_weights, tile
    )
    cfg = plan.build_sections(
        recipe,
        preset,
        data,
        settings,
        steps=steps,
        is_supervised=is_supervised,
        has_burn_in=has_burn_in,
        weights=initial_weights,
        backbone=backbone,
    )
    if settings.comment:
        data.problems.append(DataIssue('', f'{settings.comment} --no-tile disables this.'))
    if initial_weights:
        initial_weights.validate_model(cfg['model'], data.classes)
        cfg['load_from'] = _make_path_value(str(weights), output.parent)
        if initial_weights.custom_imports:
            cfg['custom_imports'] = initial_weights.custom_imports
    if teacher:
        cfg['model']['pseudo_labeler'] = dict(
            checkpoint=_make_path_value(str(teacher), output.parent)
        )
    cfg['data'] = {**section, **settings.data}
    if is_portable:
        cfg['data']['root'] = writer.ConfigRelativePath(section['root'], output.parent)
    text = writer.format_config(base, recipe, preset, cfg, data, settings)
    output.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(output) as file:
        file.write(text.encode())
    return data, method, preset


def _sort_classes(classes: Sequence[str], run_classes: Sequence[str]) -> tuple[str, ...]:
    """Put the classes of an earlier run first and in its order, so that their labels are stable."""
    indices = dict(zip(classes, find_classes(classes, run_classes)))
    return tuple(sorted(classes, key=lambda name: (indices[name] < 0, indices[name])))


def _find_missing_classes(classes: Sequence[str], available: Sequence[str]) -> list[str]:
    return [name for name, index in zip(classes, find_classes(classes, available)) if index < 0]


def _check_teacher_classes(teacher: str, data: LoadedData) -> list[str]:
    """Return the classes that `teacher` lacks, and report them in `data.problems`."""
    teacher_classes = Detector(teacher, device='cpu').classes
    missing = _find_missing_classes(data.classes, teacher_classes)
    if len(missing) == len(data.classes):
        raise UserError(
            f'--teacher {teacher} detects {format_truncated_list(teacher_classes)}, and none of '
            f'the labeled classes ({format_truncated_list(missing)}): train it on these labels.'
        )
    if missing:
        message = (
            f'{teacher} lacks these classes, so the EMA teacher labels them after burn-in: '
            f'{format_truncated_list(missing)}.'
        )
        data.problems.append(DataIssue('', message))
    return missing


def _make_path_value(source: str, config_directory: Path) -> str | writer.ConfigRelativePath:
    """Return a URL or name unchanged, and a path so that any working directory resolves it."""
    path = os.path.abspath(os.path.expanduser(source))
    if not os.path.exists(path):
        return source
    is_portable = sources.is_in_project(source, config_directory)
    return writer.ConfigRelativePath(path, config_directory) if is_portable else path
