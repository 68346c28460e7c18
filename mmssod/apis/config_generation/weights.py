"""Deriving the detector and optimizer configs that continue from a checkpoint."""

import os
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from mmengine import Config

from mmssod.config.diff import parse_config, walk_config
from mmssod.config.load import load_config
from mmssod.config.overrides import translate_config_errors
from mmssod.config.sanitization import sanitize_config
from mmssod.config.schema import get_nested_value
from mmssod.data.decoding import DEFAULT_INTENSITY_RANGE
from mmssod.data.intensity import resolve_intensity_range
from mmssod.engine.checkpoint.io import Checkpoint
from mmssod.engine.checkpoint.loading import build_model, select_fine_tuning_weights
from mmssod.engine.checkpoint.sources import read_checkpoint_source
from mmssod.errors import UserError
from mmssod.models.detectors.detector_config import clear_num_classes
from mmssod.utils.containers import drop_none_values

DEFAULT_SCALE = (1333, 800)
OPTIMIZER_KEYS = ('optimizer', 'paramwise_cfg', 'constructor', 'clip_grad')
# The detectors that work without their mask branch, with their type then.
BOX_DETECTOR_TYPES = dict(MaskRCNN='FasterRCNN', CascadeRCNN='CascadeRCNN')
MASK_KEYS = ('mask_roi_extractor', 'mask_head', 'mask_size', 'mask_thr_binary', 'pad_mask')
UNUSED_KEYS = ('init_cfg', 'pretrained', 'batch_augments')
CONFIG_HINT = 'pass the config file that it was trained with as --weights-config'


@dataclass(frozen=True)
class InitialWeights:
    """A checkpoint, and the parts of its config that a new run inherits.

    Attributes:
        data: `scale`, and the `tiling` and `intensity_range` of a model from mmssod.
        optim_wrapper: The `OPTIMIZER_KEYS` that suit the detector.
        labeled_batch_size: The labeled images per step that the learning rate is for, if known.
        custom_imports: That section of `--weights-config`.
    """

    checkpoint: Checkpoint
    detector: dict[str, Any]
    data: dict[str, Any]
    optim_wrapper: dict[str, Any]
    labeled_batch_size: float | None
    custom_imports: dict[str, Any] | None

    def validate_model(self, model_cfg: Mapping[str, Any], classes: Sequence[str]) -> None:
        """Raise `UserError` unless the model builds, and the checkpoint loads into it."""
        try:
            model = build_model(model_cfg, classes)
        except (UserError, ImportError, KeyError, TypeError, AssertionError) as error:
            raise UserError(
                f'The detector of {self.checkpoint.path} cannot be trained: {error} '
                f'(If it has custom modules, {CONFIG_HINT}.)'
            ) from error
        select_fine_tuning_weights(model, self.checkpoint, model_cfg, classes)


def read_initial_weights(source: str, config_file: str | None = None) -> InitialWeights:
    """Read `--weights`. Only `config_file` is executed; a checkpoint's own config is sanitized."""
    checkpoint = read_checkpoint_source(source)
    cfg = _load_config_file(config_file) if config_file else _get_stored_config(checkpoint)
    model = cfg.get('model')
    if not isinstance(model, dict) or 'type' not in model:
        raise UserError(f'{config_file or checkpoint.path} has no model config: {CONFIG_HINT}.')
    detector = model.get('detector', model)
    if not config_file:
        detector = _sanitize_section(detector, checkpoint)
    detector = _convert_detector(detector, cfg)
    custom_imports = cfg.get('custom_imports') if config_file else None
    data: dict[str, Any] = {}
    if checkpoint.is_native or 'intensity_range' in checkpoint.meta:  # The latter is an export.
        intensity_range = resolve_intensity_range({}, checkpoint.meta)
        if intensity_range != DEFAULT_INTENSITY_RANGE:
            data['intensity_range'] = intensity_range
    if not checkpoint.is_native:
        data['scale'] = _find_test_scale(cfg)
        optim_wrapper = _get_fine_tuning_optimizer(detector)
        return InitialWeights(checkpoint, detector, data, optim_wrapper, None, custom_imports)

    stored_cfg = checkpoint.meta['config']
    data.update(scale=tuple(stored_cfg['data']['scale']), tiling=stored_cfg['data'].get('tiling'))
    optim_wrapper = (cfg if 'optim_wrapper' in cfg else stored_cfg)['optim_wrapper']
    optim_wrapper = {key: optim_wrapper.get(key) for key in OPTIMIZER_KEYS}
    if not config_file:
        # mmengine resolves `constructor` as it does a `type`.
        _sanitize_section(dict(type=optim_wrapper['constructor'] or 'dict'), checkpoint)
        optim_wrapper = _sanitize_section(optim_wrapper, checkpoint)
    batch_size = get_labeled_batch_size(
        stored_cfg['train_dataloader'], checkpoint.meta.get('batch_size')
    )
    return InitialWeights(
        checkpoint,
        detector,
        _sanitize_section(drop_none_values(data), checkpoint),
        drop_none_values(optim_wrapper),
        batch_size,
        custom_imports,
    )


def get_labeled_batch_size(loader: Mapping[str, Any], batch_size: int | None = None) -> float:
    """Return the labeled part of `batch_size`, by default of the loader's own."""
    ratio = loader['sampler'].get('source_ratio', (1, 1))
    return (batch_size or loader['batch_size']) * ratio[0] / sum(ratio)


def _sanitize_section(section: Any, checkpoint: Checkpoint) -> Any:
    try:
        return sanitize_config(section, checkpoint.path)
    except UserError as error:
        raise UserError(f'{str(error).partition(": if you")[0]}: {CONFIG_HINT}.') from error


def _load_config_file(file: str) -> dict[str, Any]:
    """Load an mmssod config, or else an MMDetection config."""
    try:
        return load_config(file).to_dict()
    except UserError:
        if not os.path.isfile(file):
            raise
    with translate_config_errors(file):
        return Config.fromfile(file, lazy_import=False).to_dict()


def _get_stored_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the config in `meta`: MMDetection 3's `cfg`, or mmssod's or version 2's `config`."""
    cfg = checkpoint.meta.get('cfg') or checkpoint.meta.get('config')
    if isinstance(cfg, str):
        try:
            cfg = parse_config(cfg)
        except (SyntaxError, ValueError) as error:
            raise UserError(
                f'The config in {checkpoint.path} cannot be parsed ({error}): {CONFIG_HINT}.'
            ) from error
    return cfg if isinstance(cfg, dict) else {}


def _convert_detector(detector: Mapping[str, Any], cfg: Mapping[str, Any]) -> dict[str, Any]:
    """Return a detector config without classes, masks and pretrained files, for MMDetection 3."""
    detector_cfg = deepcopy(dict(detector))
    if 'data_preprocessor' not in detector_cfg and isinstance(cfg.get('img_norm_cfg'), dict):
        norm_cfg = cfg['img_norm_cfg']  # MMDetection 2 normalizes and pads in the data pipeline.
        detector_cfg['data_preprocessor'] = dict(
            type='DetDataPreprocessor',
            mean=list(map(float, norm_cfg['mean'])),
            std=list(map(float, norm_cfg['std'])),
            bgr_to_rgb=bool(norm_cfg.get('to_rgb', True)),
            pad_size_divisor=32,
        )
    removed_keys: tuple[str, ...] = UNUSED_KEYS
    if detector_cfg.get('type') in BOX_DETECTOR_TYPES:
        detector_cfg['type'] = BOX_DETECTOR_TYPES[detector_cfg['type']]
        removed_keys += MASK_KEYS
    for _, node in walk_config(detector_cfg):
        if isinstance(node, dict):
            for key in removed_keys:
                node.pop(key, None)
    clear_num_classes(detector_cfg)
    return detector_cfg


def _find_test_scale(cfg: dict[str, Any]) -> tuple[int, ...]:
    """Return the scale of an MMDetection config's test pipeline."""
    sections = dict(
        dataset=get_nested_value(cfg, 'test_dataloader.dataset'), pipeline=cfg.get('test_pipeline')
    )
    for key, value in walk_config(sections):
        match key.rpartition('.')[2], value:
            case 'scale' | 'img_scale', [int(), int()]:
                return tuple(value)
    return DEFAULT_SCALE


def _get_fine_tuning_optimizer(detector: Mapping[str, Any]) -> dict[str, Any]:
    """Return DETR's AdamW settings, which suit any converged detector, with its clipping."""
    custom_keys = dict(backbone=dict(lr_mult=0.1))
    is_transformer = 'decoder' in detector
    if detector['type'] == 'DETR':
        # Its rows have a norm of about 3, which the base rate would reach after thousands of steps.
        custom_keys['fc_cls'] = dict(lr_mult=10.0)
    return dict(
        optimizer=dict(type='AdamW', lr=1e-4, weight_decay=1e-4),
        paramwise_cfg=dict(custom_keys=custom_keys),
        clip_grad=dict(max_norm=0.1 if is_transformer else 35.0),
    )
