"""Config overrides that replace a recipe's ResNet by a timm model."""

import math
from collections.abc import Mapping
from typing import Any

from mmssod.errors import UserError

BACKBONE_ALIASES = {
    'dinov2-small': 'vit_small_patch14_reg4_dinov2.lvd142m',
    'dinov2-base': 'vit_base_patch14_reg4_dinov2.lvd142m',
    'convnext-nano': 'convnext_nano.in12k_ft_in1k',
    'convnext-tiny': 'convnext_tiny.in12k_ft_in1k',
    'convnext-base': 'convnext_base.fb_in22k_ft_in1k',
}
RESNET_STRIDES = (4, 8, 16, 32)
VIT_OUTPUT_COUNT = 4  # evenly spaced blocks of a plain ViT
# The learning rate of the backbone's last layer, and the factor from there to its first layer. For
# 12 blocks the latter gives a decay of 0.8 per block, and for 4 stages 0.7 per stage.
VIT_LR, VIT_TOTAL_DECAY = 5e-5, 0.8**12
HIERARCHICAL_LR, HIERARCHICAL_TOTAL_DECAY = 1e-4, 0.7**4
DEFAULT_OPTIMIZER: dict[str, Any] = dict(type='AdamW', lr=1e-4, weight_decay=0.05)


def _select_outputs(
    stages: list[dict[str, Any]], strides: list[int], detector: Mapping[str, Any]
) -> tuple[list[int], dict[str, Any]]:
    """Return the backbone's `out_indices`, and neck overrides that keep the recipe's strides.

    Args:
        stages: timm's `feature_info` entry of each stage or block.
        strides: the stride of each.
        detector: the recipe's detector, whose backbone is a ResNet.
    """
    neck, resnet_indices = detector['neck'], detector['backbone']['out_indices']
    last_stage_by_stride = {stride: index for index, stride in enumerate(strides)}
    if all(stride in last_stage_by_stride for stride in RESNET_STRIDES):
        indices = [last_stage_by_stride[RESNET_STRIDES[index]] for index in resnet_indices]
        return indices, dict(in_channels=[stages[index]['num_chs'] for index in indices])
    in_stride = min(strides, key=lambda stride: abs(math.log2(stride / 16)))
    block_indices = [index for index, stride in enumerate(strides) if stride == in_stride]
    positions = range(1, VIT_OUTPUT_COUNT + 1)
    indices = sorted(
        {
            block_indices[math.ceil(len(block_indices) * position / VIT_OUTPUT_COUNT) - 1]
            for position in positions
        }
    )
    return indices, dict(
        _delete_=True,
        type='SimpleFeaturePyramid',
        in_channels=[stages[index]['num_chs'] for index in indices],
        in_stride=in_stride,
        out_channels=neck['out_channels'],
        start_level=resnet_indices[0] + neck.get('start_level', 0),
        num_outs=neck.get('num_outs') or len(resnet_indices),
    )


def _get_optimizer_overrides(
    optimizer: Mapping[str, Any], is_single_scale: bool, layer_count: int
) -> dict[str, Any]:
    overrides = {}
    if optimizer['type'] != 'AdamW':  # These backbones were pretrained with adaptive optimizers.
        optimizer = overrides['optimizer'] = dict(_delete_=True, **DEFAULT_OPTIMIZER)
    lr, total_decay = (
        (VIT_LR, VIT_TOTAL_DECAY)
        if is_single_scale
        else (HIERARCHICAL_LR, HIERARCHICAL_TOTAL_DECAY)
    )
    paramwise_cfg = dict(
        custom_keys=dict(backbone=dict(lr_mult=round(min(lr / optimizer['lr'], 1.0), 4))),
        layer_decay=round(total_decay ** (1 / max(layer_count, 1)), 2),
    )
    return dict(overrides, paramwise_cfg=paramwise_cfg)


def get_backbone_overrides(name: str, recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Return the overrides that train `recipe` with a pretrained timm backbone.

    Args:
        name: a key of `BACKBONE_ALIASES`, or a timm name, optionally with the prefix `timm/`.
        recipe: a config with `model.detector` and `optim_wrapper`. It is not modified.

    Returns:
        `model` and `optim_wrapper` sections, to be merged as those of a child config are.
    """
    from mmssod.models.backbones import timm_backbone

    name = BACKBONE_ALIASES.get(name) or name.removeprefix('hf://').removeprefix('timm/')
    pretrained_cfg = timm_backbone.get_pretrained_config(name)
    if not pretrained_cfg.hf_hub_id:
        raise UserError(
            f'timm has no pretrained weights for {name} on the Hugging Face hub: choose a name '
            'from timm.list_pretrained().'
        )
    backbone = timm_backbone.TimmBackbone(name)
    stages = backbone.model.feature_info.info
    strides = [timm_backbone.round_stride(stage['reduction']) for stage in stages]
    indices, neck = _select_outputs(stages, strides, recipe['model']['detector'])
    is_single_scale = len(set(strides)) == 1
    layer_count = max(backbone.get_layer_indices().values())
    hub_id = pretrained_cfg.hf_hub_id
    if hub_id == 'timm/':
        hub_id += f'{pretrained_cfg.architecture}.{pretrained_cfg.tag}'
    detector = dict(
        data_preprocessor=dict(
            mean=[round(255 * value, 3) for value in pretrained_cfg.mean],
            std=[round(255 * value, 3) for value in pretrained_cfg.std],
            bgr_to_rgb=True,
            pad_size_divisor=max(RESNET_STRIDES[-1], strides[indices[-1]]),
        ),
        backbone=dict(
            _delete_=True,
            type='TimmBackbone',
            model_name=name,
            out_indices=tuple(indices),
            # A ViT's embeddings; otherwise the stem and the first stage, as in the ResNets.
            frozen_layers=min(1 if is_single_scale else 2, layer_count),
            init_cfg=dict(type='Pretrained', checkpoint=f'hf://{hub_id}'),
        ),
        neck=neck,
    )
    return dict(
        model=dict(detector=detector),
        optim_wrapper=_get_optimizer_overrides(
            recipe['optim_wrapper']['optimizer'], is_single_scale, layer_count
        ),
    )
