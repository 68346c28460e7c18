"""Completion of a detector config with values from the dataset and from its other modules."""

import math
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from mmengine import ConfigDict

from mmssod.config.diff import walk_config
from mmssod.errors import UserError

# These upsample by exactly 2, so the input size must be a multiple of their largest stride.
FIXED_UPSAMPLING_NECKS = ('CSPNeXtPAFPN', 'YOLOXPAFPN')


def _is_class_head(key_path: str, node: Any) -> bool:
    """Return whether `node` is the config of a head with per-class outputs."""
    return isinstance(node, dict) and (
        key_path.rstrip('.0123456789').endswith('bbox_head')
        or ('num_classes' in node and not key_path.endswith('rpn_head'))
    )


def clear_num_classes(detector: dict[str, Any]) -> None:
    """Set `num_classes` to None in every head, so that the data determines it."""
    for key_path, node in walk_config(detector, 'model.detector'):
        if _is_class_head(key_path, node):
            node['num_classes'] = None


def set_num_classes(
    detector: Mapping[str, Any], num_classes: int | None, override: bool = False
) -> tuple[ConfigDict, int]:
    """Set `num_classes` in every head of a detector config.

    Args:
        detector: the detector config, which is not modified.
        num_classes: the dataset's number of classes, or None to use the config's.
        override: replace a conflicting `num_classes` instead of raising `UserError`.

    Returns:
        A completed copy of the config, and the number of classes.
    """
    cfg = ConfigDict(deepcopy(detector))
    heads = {
        key_path: node
        for key_path, node in walk_config(cfg, 'model.detector')
        if _is_class_head(key_path, node)
    }
    configured_counts = {
        key_path: head['num_classes'] for key_path, head in heads.items() if head.get('num_classes')
    }
    num_classes = num_classes or next(iter(configured_counts.values()), None)
    if num_classes is None:
        raise UserError(
            'model.num_classes is None, and no head of model.detector sets num_classes: '
            'set model.num_classes to the number of classes.'
        )
    for key_path, count in configured_counts.items():
        if count != num_classes and not override:
            raise UserError(
                f'{key_path}.num_classes is {count}, but the data has {num_classes} classes: '
                'set it to None to use the value from the data.'
            )
    for head in heads.values():
        head['num_classes'] = num_classes
    roi_head = cfg.get('roi_head') or {}
    if isinstance(roi_head.get('bbox_head'), dict) and 'bbox_roi_extractor' in roi_head:
        # A head config that replaces the inherited one entirely has no `in_channels`.
        roi_head['bbox_head'].setdefault(
            'in_channels', roi_head['bbox_roi_extractor']['out_channels']
        )
    preprocessor = cfg.setdefault('data_preprocessor', dict(type='DetDataPreprocessor'))
    neck = cfg.get('neck')
    if isinstance(neck, dict) and neck.get('type') in FIXED_UPSAMPLING_NECKS:
        # Their configs pad in the data pipeline, which is not used here. The first stride is 8.
        cfg['data_preprocessor']['pad_size_divisor'] = math.lcm(
            preprocessor.get('pad_size_divisor', 1), 4 * 2 ** len(neck['in_channels'])
        )
    return cfg, num_classes
