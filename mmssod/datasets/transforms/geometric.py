"""Geometric transforms. Matrices use continuous coordinates: pixel 0 spans 0 to 1."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS

from mmssod.utils.validation import validate_bounds, validate_choices, validate_number

FILL_COLOR = (128, 128, 128)


def _make_affine(a: float, b: float, c: float, d: float, x: float = 0, y: float = 0) -> np.ndarray:
    """Return the 3x3 matrix with linear part [[a, b], [c, d]] and translation (x, y)."""
    return np.array([[a, b, x], [c, d, y], [0, 0, 1]], np.float64)


def _update_results(results: dict, image: np.ndarray, matrix: np.ndarray) -> dict:
    results['img'], results['img_shape'] = image, image.shape[:2]
    results['homography_matrix'] = matrix @ results['homography_matrix']
    return results


def _warp_affine(results: dict, matrix: np.ndarray) -> dict:
    """Warp the image by `matrix`, keeping its size and padding with `FILL_COLOR`."""
    # OpenCV places the center of pixel 0 at 0, whereas box coordinates place it at 0.5.
    opencv_matrix = (
        _make_affine(1, 0, 0, 1, -0.5, -0.5) @ matrix @ _make_affine(1, 0, 0, 1, 0.5, 0.5)
    )
    image = results['img']
    image = cv2.warpAffine(image, opencv_matrix[:2], image.shape[1::-1], borderValue=FILL_COLOR)
    return _update_results(results, image, matrix)


@TRANSFORMS.register_module()
class Rescale(BaseTransform):
    """Resize to fit within `data.scale`, keeping the aspect ratio.

    Args:
        short_side: Range of a random factor on the short side of `data.scale`.
        long_side: Range of a random factor on its long side.
        per_batch: Whether all images of a batch share one random value. The marginal distribution
            of sizes is unchanged, and the batch needs far less padding.
    """

    def __init__(
        self,
        short_side: Sequence[float] = (1.0, 1.0),
        long_side: Sequence[float] = (1.0, 1.0),
        per_batch: bool = True,
    ) -> None:
        self.ranges = [
            validate_bounds('Rescale.short_side', short_side, 0.01, 10),
            validate_bounds('Rescale.long_side', long_side, 0.01, 10),
        ]
        self.per_batch = per_batch

    def transform(self, results: dict) -> dict:
        height, width = results['img'].shape[:2]
        random_value = results['batch_draw'] if self.per_batch else np.random.rand()
        factor = min(
            limit * (low + random_value * (high - low)) / side
            for limit, (low, high), side in zip(
                sorted(results['base_scale']), self.ranges, sorted((height, width))
            )
        )
        new_width, new_height = (max(int(side * factor + 0.5), 1) for side in (width, height))
        image = cv2.resize(results['img'], (new_width, new_height), interpolation=cv2.INTER_LINEAR)
        return _update_results(
            results, image, _make_affine(new_width / width, 0, 0, new_height / height)
        )


@TRANSFORMS.register_module()
class RandomMirror(BaseTransform):
    """Flip horizontally with probability `prob`."""

    def __init__(self, prob: float = 0.5) -> None:
        self.prob = validate_number('RandomMirror.prob', prob, 0, 1)

    def transform(self, results: dict) -> dict:
        if np.random.rand() >= self.prob:
            return results
        image = results['img']
        return _update_results(
            results, cv2.flip(image, 1), _make_affine(-1, 0, 0, 1, x=image.shape[1])
        )


@TRANSFORMS.register_module()
class RandomGeometricOp(BaseTransform):
    """Apply one random rotation, shear or translation, padding with gray.

    Args:
        ops: Operations to sample from.
        max_shift: Maximum translation, as a fraction of the image side.
        max_degrees: Maximum angle of the rotation about the center, and of the shears.
    """

    OPS = ('rotate', 'shear_x', 'shear_y', 'shift_x', 'shift_y')

    def __init__(
        self, ops: Sequence[str] = OPS, max_shift: float = 0.1, max_degrees: float = 30
    ) -> None:
        self.ops = validate_choices('RandomGeometricOp.ops', ops, self.OPS)
        self.max_shift = validate_number('max_shift', max_shift, 0, 1)
        self.max_degrees = validate_number('max_degrees', max_degrees, 0, 80)

    def _sample_matrix(self, width: int, height: int) -> np.ndarray:
        op, magnitude = self.ops[np.random.randint(len(self.ops))], np.random.uniform(-1, 1)
        angle, shift = math.radians(magnitude * self.max_degrees), magnitude * self.max_shift
        if op == 'rotate':
            cos, sin = math.cos(angle), math.sin(angle)
            to_center = _make_affine(1, 0, 0, 1, -width / 2, -height / 2)
            return _make_affine(cos, -sin, sin, cos, width / 2, height / 2) @ to_center
        return {
            'shear_x': _make_affine(1, math.tan(angle), 0, 1),
            'shear_y': _make_affine(1, 0, math.tan(angle), 1),
            'shift_x': _make_affine(1, 0, 0, 1, x=round(shift * width)),
            'shift_y': _make_affine(1, 0, 0, 1, y=round(shift * height)),
        }[op]

    def transform(self, results: dict) -> dict:
        height, width = results['img'].shape[:2]
        return _warp_affine(results, self._sample_matrix(width, height))


@TRANSFORMS.register_module()
class RandomZoom(BaseTransform):
    """Scale about a random point at a fixed output size, so cost is independent of the zoom.

    Unlike a rotation or a shear, it keeps boxes tight.

    Args:
        factor: Range of the zoom factor, which is sampled log-uniformly.
        max_stretch: Maximum factor by which the aspect ratio changes, in either direction.
    """

    def __init__(self, factor: Sequence[float] = (0.5, 1.6), max_stretch: float = 1.3) -> None:
        self.log_factor = np.log(validate_bounds('RandomZoom.factor', factor, 0.01, 100))
        self.max_stretch = validate_number('RandomZoom.max_stretch', max_stretch, 1, 100)

    def transform(self, results: dict) -> dict:
        stretch = self.max_stretch ** np.random.uniform(-0.5, 0.5)
        zoom = np.exp(np.random.uniform(*self.log_factor)) * np.array([stretch, 1 / stretch])
        offset = np.random.rand(2) * results['img'].shape[1::-1] * (1 - zoom)
        return _warp_affine(results, _make_affine(zoom[0], 0, 0, zoom[1], *offset))
