"""Rows that start from another pretrained model or have another length, as `mmssod init` writes."""

from typing import Any

from mmengine.config import Config

from mmssod.apis.config_generation import presets, sizing
from mmssod.apis.config_generation.backbones import get_backbone_overrides
from mmssod.apis.config_generation.merging import merge_overrides
from mmssod.apis.config_generation.weights import read_initial_weights
from mmssod.data.load import load_data

PRESET = presets.PRESETS['cpu']
PRETRAINED_DETECTORS = {'detr': 'hf://facebook/detr-resnet-50'}


def apply_variant(cfg: Config, start: str | None, steps: str | None) -> Config:
    """Return `cfg` with the pretrained model `start` and a schedule of `steps`, where not None."""
    settings: dict[str, Any] = cfg.to_dict()
    if steps:
        schedule = presets.get_schedule_overrides(cfg, PRESET, int(steps))
        schedule['model']['burn_in'] = cfg.model.burn_in * int(steps) // cfg.train_cfg.max_iters
        settings = merge_overrides(settings, schedule)
    if start in PRETRAINED_DETECTORS:
        weights = read_initial_weights(PRETRAINED_DETECTORS[start])
        settings['model']['detector'] = weights.detector
        settings['optim_wrapper'] = dict(weights.optim_wrapper, type=cfg.optim_wrapper.type)
        images, max_pixels = load_data(cfg.data, ['labeled']).labeled, PRESET.max_pixels
        settings['data']['scale'] = sizing.choose_image_scale(
            images, weights.data['scale'], max_pixels
        )
        settings['load_from'] = PRETRAINED_DETECTORS[start]
    elif start:
        settings = merge_overrides(settings, get_backbone_overrides(start, settings))
    return Config(settings)
