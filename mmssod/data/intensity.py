"""Resolution of the intensity range for images of more than 8 bits per sample."""

import math
from collections.abc import Mapping
from typing import Any

from mmssod.data.decoding import DEFAULT_INTENSITY_RANGE, IntensityRange
from mmssod.errors import UserError


def validate_intensity_range(name: str, value: Any) -> IntensityRange:
    """Return `value` as an `IntensityRange`, or raise `UserError` naming `name`."""
    match value:
        case 'image' | 'dtype':
            return value
        case [int() | float() as low, int() | float() as high] if 0 < high - low < math.inf:
            return float(low), float(high)
    raise UserError(
        f"{name} must be 'image', 'dtype' or (low, high) with low < high, not {value!r}."
    )


def resolve_intensity_range(
    data_cfg: Mapping[str, Any], checkpoint_meta: Mapping[str, Any] | None
) -> IntensityRange:
    """Return the intensity range for new weights, or the one that a checkpoint was trained with.

    Args:
        data_cfg: The config's `data` section.
        checkpoint_meta: The `meta` of the checkpoint to resume, score or predict with; None when
            a new run starts.
    """
    configured_range = data_cfg.get('intensity_range')
    if configured_range is not None:
        configured_range = validate_intensity_range('data.intensity_range', configured_range)
    if checkpoint_meta is None:
        return configured_range or DEFAULT_INTENSITY_RANGE
    has_native_config = isinstance(checkpoint_meta.get('config'), Mapping)
    if 'intensity_range' not in checkpoint_meta and not has_native_config:
        return configured_range or 'dtype'  # MMDetection's checkpoint; 'dtype' matches `cv2.imread`
    # Version 0.1.0 always used 'dtype', and did not store it.
    stored_range = checkpoint_meta.get('intensity_range', 'dtype')
    stored_range = validate_intensity_range("The checkpoint's intensity_range", stored_range)
    if configured_range not in (None, stored_range):
        raise UserError(
            f'data.intensity_range is {configured_range!r}, but the checkpoint was trained with '
            f'{stored_range!r}: remove the setting, or start a new run with load_from.'
        )
    return stored_range
