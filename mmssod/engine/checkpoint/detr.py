"""Converting a `DetrForObjectDetection` of Hugging Face Transformers to MMDetection's `DETR`."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from mmdet.evaluation.functional.class_names import coco_classes
from mmengine import Config, ConfigDict
from torch import Tensor

from mmssod.compat.configs import get_config_directory
from mmssod.compat.weights import read_weights
from mmssod.engine.checkpoint.io import Checkpoint
from mmssod.errors import UserError

DETR_CONFIG = '_base_/detectors/detr_r50.py'
COCO_CLASSES = tuple(name.replace('_', ' ') for name in coco_classes())
COCO_ID_COUNT = 91  # including the IDs that have no annotations
BACKBONE_DEPTHS = {f'resnet{depth}': depth for depth in (18, 34, 50, 101, 152)}
SUPPORTED_SETTINGS = dict(
    model_type='detr', activation_function='relu', position_embedding_type='sine'
)
# Regular expression substitutions, applied in order.
KEY_SUBSTITUTIONS = (
    (r'^model\.backbone\.conv_encoder\.model', 'backbone'),
    (r'^model\.input_projection', 'neck.convs.0.conv'),
    (r'^model\.query_position_embeddings', 'query_embedding'),
    (r'^model\.decoder\.layernorm', 'decoder.post_norm'),
    (r'^model\.', ''),
    (r'self_attn_layer_norm', 'norms.0'),
    (r'encoder_attn_layer_norm', 'norms.1'),
    (r'^(encoder\..*)final_layer_norm', r'\1norms.1'),
    (r'final_layer_norm', 'norms.2'),
    (r'self_attn', 'self_attn.attn'),
    (r'encoder_attn', 'cross_attn.attn'),
    (r'fc1', 'ffn.layers.0.0'),
    (r'fc2', 'ffn.layers.1'),
    (r'^class_labels_classifier', 'bbox_head.fc_cls'),
    (r'^bbox_predictor\.layers\.0', 'bbox_head.reg_ffn.layers.0.0'),
    (r'^bbox_predictor\.layers\.1', 'bbox_head.reg_ffn.layers.1'),
    (r'^bbox_predictor\.layers\.2', 'bbox_head.fc_reg'),
)


def load_detr_config() -> dict[str, Any]:
    """Return the packaged config of the DETR R50 detector."""
    cfg = Config.fromfile(get_config_directory() / DETR_CONFIG, lazy_import=False)
    return cfg.to_dict()['detector']


def read_detr_checkpoint(config_file: Path, weights_file: Path) -> Checkpoint:
    """Return an MMDetection checkpoint, whose `meta['cfg']` has the matching detector config.

    Args:
        config_file: The model's `config.json`.
        weights_file: Its `model.safetensors`.
    """
    try:
        settings = json.loads(config_file.read_bytes())
        detector = _convert_config(settings, config_file)
        names = [settings['id2label'][str(index)] for index in range(len(settings['id2label']))]
        classes = [name for name in names if name != 'N/A']
        if len(names) == COCO_ID_COUNT and set(COCO_CLASSES) <= set(names):
            classes = list(COCO_CLASSES)
        weights = _convert_weights(read_weights(weights_file), list(map(names.index, classes)))
    except (ValueError, LookupError, AttributeError) as error:
        raise UserError(
            f'{config_file.parent} is not a DetrForObjectDetection ({error!r}): give a DETR such '
            'as hf://facebook/detr-resnet-50. For a timm backbone, use init --backbone.'
        ) from error
    meta = dict(dataset_meta=dict(classes=classes), cfg=dict(model=detector))
    return Checkpoint(weights_file, dict(state_dict=weights, meta=meta))


def _convert_config(settings: Mapping[str, Any], config_file: Path) -> dict[str, Any]:
    backbone = settings.get('backbone') or (settings.get('backbone_config') or {}).get('backbone')
    for key, expected in SUPPORTED_SETTINGS.items():
        if settings.get(key) != expected:
            raise ValueError(f'{key} is {settings.get(key)}, expected {expected}')
    if backbone not in BACKBONE_DEPTHS or settings.get('dilation'):
        raise UserError(
            f'{config_file} has backbone={backbone!r} and dilation={settings.get("dilation")}, '
            f'expected one of {", ".join(BACKBONE_DEPTHS)} without dilation: use another DETR.'
        )
    detector = ConfigDict(load_detr_config())
    depth, embed_dims = BACKBONE_DEPTHS[backbone], settings['d_model']
    detector.backbone.depth = depth
    detector.neck.update(in_channels=[512 if depth < 50 else 2048], out_channels=embed_dims)
    for name in ('encoder', 'decoder'):
        detector[name].num_layers = settings[f'{name}_layers']
        for key, layer in detector[name].layer_cfg.items():
            layer.embed_dims = embed_dims
            if key == 'ffn_cfg':
                layer.feedforward_channels = settings[f'{name}_ffn_dim']
            else:
                layer.num_heads = settings[f'{name}_attention_heads']
    detector.positional_encoding.num_feats = embed_dims // 2
    detector.bbox_head.embed_dims = embed_dims
    detector.num_queries = detector.test_cfg.max_per_img = settings['num_queries']
    return detector.to_dict()


def _convert_weights(source: Mapping[str, Tensor], class_rows: list[int]) -> dict[str, Tensor]:
    """Rename the tensors, fuse each attention's projections, and keep `class_rows`."""
    weights = {}
    for name, value in source.items():
        for pattern, replacement in KEY_SUBSTITUTIONS:
            name = re.sub(pattern, replacement, name)
        weights[name] = value
    for name in [name for name in weights if '.q_proj.' in name]:
        prefix, suffix = name.split('q_proj.')
        parts = [weights.pop(f'{prefix}{part}_proj.{suffix}') for part in 'qkv']
        weights[f'{prefix}in_proj_{suffix}'] = torch.cat(parts)
    for name in ('bbox_head.fc_cls.weight', 'bbox_head.fc_cls.bias'):
        weights[name] = weights[name][[*class_rows, -1]]  # The last row is "no object".
    return weights
