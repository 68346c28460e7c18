"""Build transforms, verifying that third-party ones update `homography_matrix` correctly."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from mmdet.registry import TRANSFORMS

from mmssod.config.builder import build_from_registry
from mmssod.datasets.transforms.inputs import make_pipeline_input
from mmssod.errors import UserError
from mmssod.utils.seeding import seed_cpu_generators

Transform = Callable[[dict], Any]

TRIAL_COUNT = 12
PROBE_WIDTH, PROBE_HEIGHT, MARKER_SIZE = 160, 120, 24
MIN_INTENSITY_DIFFERENCE = 16
ERROR_HINT = 'use Rescale, RandomMirror or RandomGeometricOp, or see docs/config.md'


def build_transform(cfg: Mapping[str, Any], config_key: str) -> Transform:
    """Build a transform that maps uint8 images to uint8 images and tracks its geometry.

    Args:
        cfg: Transform config.
        config_key: Dotted key of `cfg`, for error messages.

    Raises:
        UserError: If a third-party transform's matrix does not match its output image.
    """
    transform = build_from_registry(TRANSFORMS, cfg, config_key)
    if _is_builtin(transform):
        return transform
    with _preserve_rng_state():
        for nested_cfg in _iter_transform_cfgs(cfg):
            # A few trials could miss a rare branch, so each is verified separately with prob=1.
            forced_cfg = (
                {**nested_cfg, 'prob': 1.0}
                if isinstance(nested_cfg.get('prob'), float)
                else nested_cfg
            )
            if not _is_builtin(
                candidate := build_from_registry(TRANSFORMS, forced_cfg, config_key)
            ):
                _verify_transform(
                    _Uint8Wrapper(candidate), f'{config_key} ({type(candidate).__name__})'
                )
    return _Uint8Wrapper(transform)


def _is_builtin(transform: Transform) -> bool:
    return type(transform).__module__.startswith('mmssod.')


class _Uint8Wrapper:
    """Clip float outputs, such as `PhotoMetricDistortion`'s, to 0-255 to avoid uint8 overflow."""

    def __init__(self, transform: Transform) -> None:
        self.transform = transform

    def __call__(self, sample: dict) -> dict:
        sample = self.transform(sample)
        if sample['img'].dtype != np.uint8:
            sample['img'] = sample['img'].round().clip(0, 255).astype(np.uint8)
        return sample


def _iter_transform_cfgs(cfg: Any) -> Iterator[Mapping[str, Any]]:
    """Yield the transform configs nested in `cfg`, in post-order."""
    if isinstance(cfg, Mapping | list | tuple):
        for value in cfg.values() if isinstance(cfg, Mapping) else cfg:
            yield from _iter_transform_cfgs(value)
    transform_type = cfg.get('type') if isinstance(cfg, Mapping) else None
    if isinstance(transform_type, type) or (
        isinstance(transform_type, str) and TRANSFORMS.get(transform_type)
    ):
        yield cfg


@contextmanager
def _preserve_rng_state() -> Iterator[None]:
    """Restore the global RNG states: weight initialization follows and must use the run's seed."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def _make_probe_sample(left: int, top: int, intensities: Sequence[int]) -> dict[str, Any]:
    image = np.full((PROBE_HEIGHT, PROBE_WIDTH, 3), 90, np.uint8)
    image[top : top + MARKER_SIZE, left : left + MARKER_SIZE] = np.repeat(
        intensities, MARKER_SIZE // 2
    )[:, None]
    return make_pipeline_input(image, (PROBE_WIDTH, PROBE_HEIGHT))


def _apply_seeded(transform: Transform, sample: dict, trial: int, name: str) -> dict:
    seed_cpu_generators([trial])
    try:
        sample = transform(sample)
    except (AssertionError, KeyError, TypeError) as error:
        raise UserError(
            f'{name} fails on a single image without boxes ({error!r}): {ERROR_HINT}.'
        ) from error
    if sample['img'].shape[2:] != (3,):
        raise UserError(
            f'{name} must return an image with three channels, not of shape '
            f'{sample["img"].shape}: change or remove it.'
        )
    return sample


def _verify_transform(transform: Transform, name: str) -> None:
    """Check that two inputs that differ only in a marker differ only in its transformed box.

    The inputs have equal histograms, so color operations treat them identically.
    """
    was_marker_visible = was_marker_detected = False
    for trial in range(TRIAL_COUNT):
        left, top = np.random.default_rng(trial).integers(
            [PROBE_WIDTH - MARKER_SIZE, PROBE_HEIGHT - MARKER_SIZE]
        )
        first, second = (
            _apply_seeded(transform, _make_probe_sample(left, top, intensities), trial, name)
            for intensities in ((0, 230), (230, 0))
        )
        matrix, image = first['homography_matrix'], first['img']
        corners = [(x, y, 1) for x in (left, left + MARKER_SIZE) for y in (top, top + MARKER_SIZE)]
        corners = np.array(corners) @ matrix[:2].T
        low, high = corners.min(0), corners.max(0)
        was_marker_visible |= bool((low >= 0).all() and (high <= image.shape[1::-1]).all())
        is_consistent = image.shape == second['img'].shape and np.allclose(matrix[2], (0, 0, 1))
        if is_consistent:
            difference = np.maximum(image, second['img']) - np.minimum(image, second['img'])
            # Thresholding at half the peak excludes what a blur spreads beyond the marker.
            rows, columns, _ = np.nonzero(
                difference > max(difference.max() // 2, MIN_INTENSITY_DIFFERENCE)
            )
            centers = np.stack([columns, rows], axis=1) + 0.5
            tolerance = 1 + np.abs(matrix[:2, :2]).max()
            is_consistent = ((centers > low - tolerance) & (centers < high + tolerance)).all()
            was_marker_detected |= len(centers) > 0
        if not is_consistent:
            raise UserError(
                f'{name} moves pixels without a matching affine homography_matrix, or is not '
                f'deterministic given a seed, so boxes would be misaligned: {ERROR_HINT}.'
            )
    if was_marker_visible and not was_marker_detected:
        raise UserError(
            f'{name} destroys the image content after conversion to uint8: remove it, since the '
            'model normalizes its own input.'
        )
