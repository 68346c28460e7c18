"""Converting a trained detector to MMDetection's built-in modules."""

from dataclasses import asdict
from typing import Any

import torch
from mmdet.registry import MODELS, TASK_UTILS
from mmengine import ConfigDict
from torch import Tensor

from mmssod.config.diff import walk_config
from mmssod.config.serialization import format_assignment
from mmssod.engine.checkpoint.io import to_serializable
from mmssod.engine.detector import Detector
from mmssod.errors import UserError
from mmssod.models.detectors.detector_config import set_num_classes
from mmssod.models.heads.quality import EdgeOffsetCoder
from mmssod.visualization.drawing import get_class_color

# For each mmssod module type: the config overrides, and the config keys and layers to remove.
MMDET_EQUIVALENTS: dict[str, tuple[dict[str, Any], tuple[str, ...]]] = {
    'UncertaintyBBoxHead': (
        dict(
            type='Shared2FCBBoxHead',
            bbox_coder=dict(type='TBLRBBoxCoder', normalizer=1 / EdgeOffsetCoder.SCALE),
            loss_bbox=dict(type='SmoothL1Loss', beta=1.0),
        ),
        ('uncertainty_weight', 'fc_quality'),
    ),
    'IoUBBoxHead': (dict(type='Shared2FCBBoxHead'), ('iou_weight', 'fc_quality')),
    'UncertaintyFCOSHead': (dict(type='FCOSHead'), ('uncertainty_weight', 'conv_sigma')),
    'SoftmaxFocalLoss': (dict(type='CrossEntropyLoss'), ('gamma',)),
}
UPSTREAM_PACKAGES = ('mmdet', 'mmcv', 'mmengine', 'mmpretrain', 'torch')


def _convert_to_tblr(weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Convert a linear layer that predicts edge offsets to predict `TBLRBBoxCoder`'s targets.

    Those are the distances from the RoI's center to the top, bottom, left and right edge: half a
    side, minus the offset of the top or left edge, or plus that of the other two.

    Args:
        weight: shape (4 * num_classes, channels).
        bias: shape (4 * num_classes,).
    """
    rows = (torch.arange(0, len(bias), 4)[:, None] + torch.tensor([1, 3, 0, 2])).flatten()
    signs = torch.tensor([-1.0, 1.0]).repeat(len(bias) // 2)
    return weight[rows] * signs[:, None], bias[rows] * signs + EdgeOffsetCoder.SCALE / 2


def _get_custom_module(type_name: str) -> str | None:
    """Return the Python module that registers `type_name`, unless MMDetection provides it."""
    cls = MODELS.get(type_name) or TASK_UTILS.get(type_name)
    is_custom = cls and cls.__module__.partition('.')[0] not in UPSTREAM_PACKAGES
    return cls.__module__ if is_custom else None


def _build_metadata(detector: Detector) -> dict[str, Any]:
    """Return what prediction needs besides the network, as JSON values."""
    return dict(
        format_version=1,
        classes=detector.classes,
        scale=detector.scale,
        intensity_range=detector.intensity_range,
        score_thresholds=detector.score_thresholds,
        tiling=detector.tiling and asdict(detector.tiling),
        image_size=detector.training_image_size,
        role=detector.role,
    )


class MMDetectionExporter:
    """Rebuilds a detector from MMDetection's modules, as `network`, with converted weights."""

    def __init__(self, detector: Detector) -> None:
        self.classes, self.scale = detector.classes, detector.scale
        self.intensity_range = detector.intensity_range
        self.metadata = to_serializable(_build_metadata(detector))
        self.custom_imports: set[str] = set()
        self.cfg = to_serializable(
            set_num_classes(detector.config.model.detector, len(self.classes))[0]
        )
        weights = getattr(detector.model, detector.role).state_dict()
        weights = {name: value.cpu().contiguous() for name, value in weights.items()}
        for name, module_cfg in walk_config(self.cfg):
            if not isinstance(module_cfg, dict):
                continue
            is_pretrained = module_cfg.get('pretrained')
            for key in ('init_cfg', 'pretrained', '_scope_'):
                module_cfg.pop(key, None)
            if isinstance(is_pretrained, bool):  # A timm wrapper's flag, which may default to True.
                module_cfg['pretrained'] = False
            if module_cfg.get('type') == 'UncertaintyBBoxHead':
                weight_key, bias_key = f'{name}.fc_reg.weight', f'{name}.fc_reg.bias'
                weights[weight_key], weights[bias_key] = _convert_to_tblr(
                    weights[weight_key], weights[bias_key]
                )
            overrides, removed_keys = MMDET_EQUIVALENTS.get(module_cfg.get('type', ''), ({}, ()))
            module_cfg.update(to_serializable(overrides))
            for key in removed_keys:
                module_cfg.pop(key, None)
                weights = {
                    weight_name: tensor
                    for weight_name, tensor in weights.items()
                    if not weight_name.startswith(f'{name}.{key}.')
                }
            if 'type' in module_cfg and (module := _get_custom_module(module_cfg['type'])):
                self._add_custom_import(f'{name}.type'.lstrip('.'), module_cfg['type'], module)
        with MODELS.switch_scope_and_registry('mmdet'):
            self.network = MODELS.build(ConfigDict(to_serializable(self.cfg)))
        self.network.load_state_dict(weights)
        self.network.eval()

    def _add_custom_import(self, key: str, type_name: str, module: str) -> None:
        # The ONNX graph runs any feature extractor, but has its own code for the rest.
        if not key.startswith(('backbone.', 'neck.')):
            raise UserError(
                f'model.detector.{key} is {type_name}, which MMDetection does not provide: use '
                'mmssod predict, or pass --config with an MMDetection module for that key.'
            )
        self.custom_imports.add(module)

    @property
    def _metainfo(self) -> dict[str, Any]:
        return dict(
            classes=self.classes, palette=list(map(get_class_color, range(len(self.classes))))
        )

    def format_config(self) -> str:
        """Return the source of an MMDetection inference config."""
        keys = ('img_id', 'img_path', 'ori_shape', 'img_shape', 'scale_factor')
        pipeline = [
            dict(type='LoadImageFromFile'),
            dict(type='Resize', scale=self.scale, keep_ratio=True),
            dict(type='PackDetInputs', meta_keys=keys),
        ]
        dataset = dict(type='CocoDataset', metainfo=self._metainfo, pipeline=pipeline)
        sections: dict[str, Any] = dict(
            default_scope='mmdet',
            model=self.cfg,
            test_dataloader=dict(dataset=dataset),
            visualizer=dict(type='DetLocalVisualizer', name='visualizer'),
        )
        if self.custom_imports:
            sections['custom_imports'] = dict(imports=sorted(self.custom_imports))
        return '\n'.join(format_assignment(*section) for section in sections.items())

    def build_checkpoint(self) -> dict[str, Any]:
        """Return an MMDetection checkpoint that embeds the config."""
        meta = dict(
            dataset_meta=self._metainfo,
            cfg=self.format_config(),
            intensity_range=self.intensity_range,
            export=self.metadata,
        )
        return dict(meta=meta, state_dict=dict(self.network.state_dict()))
