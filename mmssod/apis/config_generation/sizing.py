"""Deriving the image scale, anchors and box count limits from the labeled images."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmssod.data.image_set import ImageSet
from mmssod.data.images import read_image

TARGET_BOX_SIDE = 24  # pixels; small boxes are upscaled toward this size
MIN_BOX_SIDE = 16  # pixels; the smallest size that is still useful for training
TAIL_QUANTILE = 0.15  # of the size and aspect ratio distributions; outliers are ignored
MAX_ANCHOR_SIZE_RATIO = math.sqrt(2)  # anchor side over box side at IoU 0.5
MAX_DETECTIONS = 3000


def _compute_resize_factors(images: ImageSet, scale: Sequence[int]) -> np.ndarray:
    """Return the factor that fits each image to `scale`, shape (num_images,)."""
    return (np.sort(scale) / np.sort(images.sizes, axis=1)).min(1)


def compute_box_sizes(images: ImageSet, scale: Sequence[int]) -> np.ndarray:
    """Return the resized width and height of each non-crowd box, shape (num_boxes, 2)."""
    box_sizes = images.boxes[:, 2:] - images.boxes[:, :2]
    return (box_sizes * _compute_resize_factors(images, scale)[images.box_images, None])[
        ~images.crowd
    ]


def compute_small_box_side(box_sizes: np.ndarray) -> float:
    """Return the `TAIL_QUANTILE` quantile of the square root of the box area."""
    return float(np.quantile(np.sqrt(box_sizes.prod(1)), TAIL_QUANTILE))


def choose_image_scale(images: ImageSet, scale: Sequence[int], max_pixels: int) -> tuple[int, ...]:
    """Return `scale`, reduced for small images and increased for small boxes to `max_pixels`."""
    resize_factors = _compute_resize_factors(images, scale)
    native_factor = 1 / np.median(resize_factors)
    required_factor = TARGET_BOX_SIDE / compute_small_box_side(compute_box_sizes(images, scale))
    max_factor = math.sqrt(max_pixels / np.quantile(resize_factors**2 * images.sizes.prod(1), 0.9))
    factor = min(
        max(min(native_factor, 1), min(required_factor, 2 * native_factor), 0.5), max_factor
    )
    return (
        tuple(scale) if factor == 1 else tuple(32 * math.ceil(side * factor / 32) for side in scale)
    )


def get_anchor_overrides(detector: Mapping[str, Any], box_sizes: np.ndarray) -> dict[str, Any]:
    """Return overrides that add a pyramid level, anchor scales and ratios to cover the boxes."""
    if 'rpn_head' not in detector:
        return {}
    generator, neck = detector['rpn_head']['anchor_generator'], detector['neck']
    strides, scales, ratios = (list(generator[key]) for key in ('strides', 'scales', 'ratios'))
    max_anchor_side, overrides = compute_small_box_side(box_sizes) * MAX_ANCHOR_SIZE_RATIO, {}
    if max_anchor_side < scales[0] * strides[0] and neck.get('start_level'):
        strides.insert(0, strides[0] // 2)
        roi_strides = detector['roi_head']['bbox_roi_extractor']['featmap_strides']
        overrides = dict(
            neck=dict(start_level=neck['start_level'] - 1, num_outs=neck['num_outs'] + 1),
            roi_head=dict(bbox_roi_extractor=dict(featmap_strides=[strides[0], *roi_strides])),
        )
    while max_anchor_side < scales[0] * strides[0] and scales[0] > 2:
        scales.insert(0, scales[0] // 2)
    # An anchor's ratio is its height over its width.
    min_ratio, max_ratio = np.quantile(
        box_sizes[:, 1] / box_sizes[:, 0], [TAIL_QUANTILE, 1 - TAIL_QUANTILE]
    )
    while min_ratio * MAX_ANCHOR_SIZE_RATIO < ratios[0] and ratios[0] > 1 / 8:
        ratios.insert(0, ratios[0] / 2)
    while max_ratio / MAX_ANCHOR_SIZE_RATIO > ratios[-1] and ratios[-1] < 8:
        ratios.append(ratios[-1] * 2)
    generator = dict(strides=strides, scales=scales, ratios=ratios)
    return dict(overrides, rpn_head=dict(anchor_generator=generator))


def _increase_limits(
    current_limits: Mapping[str, int], keys: Sequence[str], required_count: float, max_count: int
) -> dict:
    """Raise the values of `keys` to `required_count`, rounded up to a power of two and capped."""
    required_count = min(2 ** math.ceil(math.log2(required_count)), max_count)
    return {key: max(current_limits[key], required_count) for key in keys if key in current_limits}


def get_box_count_overrides(
    detector: Mapping[str, Any], images: ImageSet
) -> tuple[dict[str, Any], int]:
    """Return box limit overrides for dense images, and the detection limit per image."""
    box_counts = np.bincount(images.box_images[~images.crowd])
    box_count_p90 = float(np.quantile(box_counts[box_counts > 0], 0.9))
    base_test_cfg, base_train_cfg = detector.get('test_cfg') or {}, detector.get('train_cfg') or {}
    output_cfg = base_test_cfg.get('rcnn', base_test_cfg)
    max_count = output_cfg.get('max_per_img', 100)
    if 'num_queries' in detector or 'num_proposals' in (detector.get('rpn_head') or {}):
        # The weights determine this limit.
        return {}, max_count
    if box_counts.max() > max_count:
        max_count = min(100 * math.ceil(box_counts.max() * 1.2 / 100), MAX_DETECTIONS)
    limit_keys = ('nms_pre', 'max_per_img')
    if 'rcnn' not in base_test_cfg:
        # A negative value is no limit.
        keys = [key for key in limit_keys if output_cfg.get(key, -1) > 0]
        return dict(test_cfg={key: max(output_cfg[key], max_count) for key in keys}), max_count
    proposal_count = max(4 * float(box_count_p90), float(box_counts.max()))
    train_cfg = dict(
        rpn_proposal=_increase_limits(
            base_train_cfg.get('rpn_proposal', {}), limit_keys, proposal_count, 4096
        )
    )
    for stage in ('rpn', 'rcnn'):
        if isinstance(base_train_cfg.get(stage), Mapping):  # A cascade has a list, which is kept.
            sampler = _increase_limits(
                base_train_cfg[stage].get('sampler', {}), ['num'], 4 * box_count_p90, 512
            )
            train_cfg[stage] = dict(sampler=sampler)
    test_cfg = dict(
        rpn=_increase_limits(base_test_cfg.get('rpn') or {}, limit_keys, proposal_count, 4096),
        rcnn=dict(max_per_img=max_count),
    )
    return dict(train_cfg=train_cfg, test_cfg=test_cfg), max_count


def is_grayscale(images: ImageSet, sample_count: int = 12) -> bool:
    """Return whether evenly spaced sample images all have near-equal color channels."""
    indices = range(0, len(images), math.ceil(len(images) / sample_count))
    return all(np.ptp(read_image(images.paths[i])[::8, ::8], axis=2).max() <= 2 for i in indices)
