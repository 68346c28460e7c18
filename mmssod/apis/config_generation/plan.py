"""Adapting a recipe to a dataset: the values of a generated config."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmssod.apis.config_generation import presets, sizing
from mmssod.apis.config_generation.backbones import get_backbone_overrides
from mmssod.apis.config_generation.merging import apply_differences, merge_overrides
from mmssod.apis.config_generation.tiling import choose_tiling
from mmssod.apis.config_generation.weights import InitialWeights, get_labeled_batch_size
from mmssod.config.load import load_config
from mmssod.data.config import parse_tiling
from mmssod.data.image_set import ImageSet
from mmssod.data.load import LoadedData
from mmssod.data.problems import DataIssue
from mmssod.datasets.tiles import TileEpochSampler, tile_images

MAX_PRESENCE_WINDOW = 5000


@dataclass(frozen=True)
class ImageSettings:
    """How the labeled images reach the detector.

    Attributes:
        data: `scale`, and optionally `tiling` and `intensity_range`.
        images: The labeled images, or their tiles.
        epoch_size: The number of those in an epoch.
        max_detections: The evaluator's minimum limit per whole image.
        comment: Why the images are tiled, if that was chosen here.
    """

    data: dict[str, Any]
    images: ImageSet
    epoch_size: int
    max_detections: int = 0
    comment: str = ''


def choose_image_settings(
    recipe: Any,
    preset: presets.Preset,
    data: LoadedData,
    weights: InitialWeights | None,
    tile: bool,
) -> ImageSettings:
    """Keep the scale and tiling of an earlier run, or else derive them from the boxes."""
    images = data.labeled
    if weights and weights.checkpoint.is_native:
        data_cfg = {key: value for key, value in weights.data.items() if tile or key != 'tiling'}
        if (tiling := parse_tiling(data_cfg.get('tiling'))) is None:
            return ImageSettings(data_cfg, images, len(images))
        tiles = tile_images(images, tiling)
        evaluator = weights.checkpoint.meta['config'].get('val_evaluator')
        max_detections = evaluator.get('max_detections') if isinstance(evaluator, dict) else None
        max_detections = max(int(max_detections or 0), int(np.diff(images.offsets).max()))
        return ImageSettings(
            data_cfg, tiles, len(TileEpochSampler(tiles, tiling.max_background)), max_detections
        )
    data_cfg = dict(weights.data) if weights else dict(scale=recipe.data.scale)
    scale = data_cfg['scale']
    if tile and (tiling_choice := choose_tiling(data, scale, preset.max_pixels)):
        data_cfg.update(scale=tiling_choice.scale, tiling=tiling_choice.section)
        return ImageSettings(
            data_cfg,
            tiling_choice.tiles,
            tiling_choice.epoch_size,
            tiling_choice.max_detections,
            tiling_choice.comment,
        )
    if preset.max_pixels:
        data_cfg['scale'] = sizing.choose_image_scale(images, scale, preset.max_pixels)
    return ImageSettings(data_cfg, images, len(images))


def build_sections(
    recipe: Any,
    preset_name: str,
    data: LoadedData,
    settings: ImageSettings,
    *,
    steps: int | None,
    is_supervised: bool,
    has_burn_in: bool,
    weights: InitialWeights | None,
    backbone: str | None,
) -> dict[str, Any]:
    """Return the recipe with the adapted values. Warnings are appended to `data.problems`."""
    preset, images = presets.PRESETS[preset_name], settings.images
    is_pretrained = weights is not None and not weights.checkpoint.is_native
    steps = steps or presets.compute_default_steps(
        recipe, preset, settings.epoch_size, is_pretrained
    )
    cfg = merge_overrides(recipe.to_dict(), preset.overrides)
    cfg = merge_overrides(cfg, presets.get_schedule_overrides(recipe, preset, steps, has_burn_in))
    if weights:
        _apply_initial_weights(cfg, weights, preset_name)
    else:
        cfg = merge_overrides(cfg, presets.get_short_run_overrides(recipe, preset, steps))
        if backbone:
            cfg = merge_overrides(cfg, get_backbone_overrides(backbone, cfg))
        box_sizes = sizing.compute_box_sizes(images, settings.data['scale'])
        anchor_overrides = sizing.get_anchor_overrides(cfg['model']['detector'], box_sizes)
        cfg = merge_overrides(cfg, dict(model=dict(detector=anchor_overrides)))
    if preset.uses_mixed_precision:
        cfg['optim_wrapper']['type'] = 'AmpOptimWrapper'  # The dtype depends on the device.

    model = cfg['model']
    box_count_overrides, max_detections = sizing.get_box_count_overrides(model['detector'], images)
    model['detector'] = merge_overrides(model['detector'], box_count_overrides)
    _check_query_count(model['detector'], images, data)
    if presence_filter_cfg := ((model.get('filters') or {}).get('cls') or {}).get('presence'):
        # A class in 1 of N labeled images needs a window of N for a quota of one pseudo box.
        presence_filter_cfg['window'] = max(
            presence_filter_cfg['window'], min(len(images), MAX_PRESENCE_WINDOW)
        )
    if is_supervised:
        model['terms']['pseudo'] = model['filters'] = None
    cfg['val_evaluator'] = dict(type='CocoAP')
    if data.val.difficult.any():
        cfg['val_evaluator']['ignore_difficult'] = True
    if (max_detections := max(max_detections, settings.max_detections)) > 100:
        cfg['val_evaluator']['max_detections'] = max_detections
    return cfg


def _apply_initial_weights(cfg: dict[str, Any], weights: InitialWeights, preset_name: str) -> None:
    """Replace the detector and the optimizer, and keep the method's changes to a Faster R-CNN."""
    detector = deepcopy(weights.detector)
    if detector['type'] == cfg['model']['detector']['type']:
        default_recipe = load_config(
            presets.resolve_base_config(presets.DEFAULT_METHOD, preset_name)
        )
        apply_differences(
            detector, default_recipe.to_dict()['model']['detector'], cfg['model']['detector']
        )
    cfg['model']['detector'] = detector
    cfg['optim_wrapper'] = dict(type='OptimWrapper', **deepcopy(weights.optim_wrapper))
    optimizer = cfg['optim_wrapper']['optimizer']
    if weights.labeled_batch_size and 'lr' in optimizer:
        ratio = get_labeled_batch_size(cfg['train_dataloader']) / weights.labeled_batch_size
        optimizer['lr'] = round(optimizer['lr'] * min(ratio, 1), 10)


def _check_query_count(detector: Mapping[str, Any], images: ImageSet, data: LoadedData) -> None:
    query_count, box_count = detector.get('num_queries'), np.diff(images.offsets).max()
    if query_count and box_count > query_count:
        message = (
            f'An image has {box_count} boxes, but this detector finds at most num_queries='
            f'{query_count} objects: use other --weights, or set data.tiling.'
        )
        data.problems.append(DataIssue('', message))
