"""Formatting the generated config: the overrides of the recipe, with comments."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mmssod.apis.config_generation import presets, sizing
from mmssod.apis.config_generation.merging import mark_replaced_sections
from mmssod.apis.config_generation.plan import ImageSettings
from mmssod.config.diff import find_overrides
from mmssod.config.serialization import format_assignment
from mmssod.data.load import LoadedData
from mmssod.engine.checkpoint.detr import DETR_CONFIG, load_detr_config
from mmssod.utils.containers import drop_none_values

SCHEDULE_KEYS = (
    'train_cfg',
    'train_dataloader',
    'auto_scale_lr',
    'param_scheduler',
    'default_hooks',
)
GRAYSCALE_VIEWS_TEMPLATE = """
# The images are grayscale, so intensity may be the only cue: exclude ops that invert it.
for __view in _base_.views.values():
    for __transform in __view.pipeline if __view else ():
        if __transform.type == 'RandomColourOp':
            __transform.ops = ('identity', 'contrast', 'brightness', 'sharpness')
"""
SMALL_BOX_VIEWS_TEMPLATE = """
# Limit downscaling, which would make the small boxes undetectable.
for __view in _base_.views.values():
    for __transform in __view.pipeline:
        for __key in {{'short_side', 'long_side', 'factor'}} & set(__transform):
            __transform[__key] = (max(__transform[__key][0], {min_factor}), __transform[__key][1])
"""


class ConfigRelativePath:
    """A path that `format_assignment` writes relative to the config file."""

    def __init__(self, path: str, config_directory: Path) -> None:
        self.relative_path = os.path.relpath(path, config_directory)

    def __repr__(self) -> str:
        # mmengine pastes the directory into the source, so the quotes must allow a ' or " in it.
        directory = '"""{{ fileDirname }}/"""'
        if self.relative_path == '.':
            return directory
        literal = format_assignment('', self.relative_path).removeprefix(' = ').rstrip()
        return f'{directory} + {literal}'


def format_config(
    base: str,
    recipe: Any,
    preset_name: str,
    cfg: Mapping[str, Any],
    data: LoadedData,
    settings: ImageSettings,
) -> str:
    """Return the source of a config that inherits `base`, and has the sections of `cfg`.

    Args:
        base: The reference of the packaged recipe.
        recipe: Its content.
        cfg: The complete sections. Paths may be `ConfigRelativePath` objects.
    """
    preset, images, inherited = presets.PRESETS[preset_name], settings.images, recipe.to_dict()
    box_sizes = sizing.compute_box_sizes(images, settings.data['scale'])
    header = format_assignment('_base_', base)
    if cfg['model']['detector']['type'] == 'DETR':
        inherited['model']['detector'] = load_detr_config()
        header = format_assignment('_base_', [base, f'mmssod::{DETR_CONFIG}'])
        header += "_base_.model.detector = _base_.pop('detector')\n"

    def format_block(comment: str, *keys: str, is_replaced: bool = False) -> str:
        entries = {key: cfg[key] for key in keys if key in cfg}
        entries = {
            key: mark_replaced_sections(value, None if is_replaced else inherited[key])
            if key in inherited
            else value
            for key, value in entries.items()
        }
        lines = [format_assignment(*entry) for entry in find_overrides(entries, inherited).items()]
        return f'\n# {comment}\n' + ''.join(lines) if lines else ''

    small_side, median_side = (
        sizing.compute_small_box_side(box_sizes),
        np.median(np.sqrt(box_sizes.prod(1))),
    )
    transforms = [
        transform
        for view in drop_none_values(recipe.views).values()
        for transform in view['pipeline']
    ]
    has_color_ops = any(transform['type'] == 'RandomColourOp' for transform in transforms)
    # The smallest view scale factor that keeps small boxes at `MIN_BOX_SIDE`.
    min_factor = round(min(sizing.MIN_BOX_SIDE / small_side, 0.9), 2)
    min_resize_factor = recipe.views.labeled.pipeline[0].get('short_side', [1])[0]
    zoom_factors = [
        transform['factor'][0] for transform in transforms if transform['type'] == 'RandomZoom'
    ]
    # Such a view resizes twice, and each transform is limited to the square root.
    needs_min_factor = (
        preset.max_pixels and zoom_factors and zoom_factors[0] * min_resize_factor < min_factor
    )
    return (
        f'# Preset {preset_name}: {preset.description}.\n'
        + header
        + format_block(
            f'{format_data_summary(data)}.' + (settings.comment and f'\n# {settings.comment}'),
            'data',
            'val_evaluator',
            is_replaced=True,
        )
        + format_block('The initial weights.', 'load_from', 'custom_imports')
        + format_block(
            f'At this scale small boxes are {small_side:.0f} pixels across and most are about '
            f'{median_side:.0f}; an image has up to {np.diff(images.offsets).max()}.',
            'model',
        )
        + format_block(
            'AmpOptimWrapper selects the precision by device; OptimWrapper is float32.',
            'optim_wrapper',
        )
        + format_block(
            'These, and any burn-in or weight above, suit the number of steps.', *SCHEDULE_KEYS
        )
        + (
            GRAYSCALE_VIEWS_TEMPLATE
            if has_color_ops and preset.max_pixels and sizing.is_grayscale(data.labeled)
            else ''
        )
        + (
            SMALL_BOX_VIEWS_TEMPLATE.format(min_factor=round(min_factor**0.5, 2))
            if needs_min_factor
            else ''
        )
    )


def format_data_summary(data: LoadedData) -> str:
    """Return the image and box counts as one line."""
    return (
        f'{len(data.labeled):,} labeled images with {len(data.labeled.labels):,} boxes, '
        f'{len(data.unlabeled):,} unlabeled, {len(data.val):,} for validation'
    )
