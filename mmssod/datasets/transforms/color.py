"""Color operations with Pillow's definitions, each a single OpenCV pass.

The functions take and return (H, W, 3) uint8 BGR images. A `factor` of 1 is the identity.
"""

from collections.abc import Callable, Sequence

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS

from mmssod.utils.validation import validate_bounds, validate_choices, validate_number

INTENSITIES = np.arange(256)
LUMA_WEIGHTS = np.array([0.114, 0.587, 0.299])  # blue, green, red
SMOOTH_KERNEL = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]]) / 13


def _apply_lut(image: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Apply a lookup table of shape (256,) or, per channel, (256, 3)."""
    return cv2.LUT(image, np.ascontiguousarray(table.clip(0, 255), np.uint8).reshape(1, 256, -1))


def _compute_histograms(image: np.ndarray) -> np.ndarray:
    counts = [cv2.calcHist([image], [channel], None, [256], [0, 256]) for channel in range(3)]
    return np.stack([channel.ravel() for channel in counts], axis=1).astype(np.int64)


def _get_intensity_range(histograms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest and the highest intensity in each channel of (256, 3) histograms."""
    return (histograms > 0).argmax(0), 255 - (histograms[::-1] > 0).argmax(0)


def auto_contrast(image: np.ndarray) -> np.ndarray:
    low, high = _get_intensity_range(_compute_histograms(image))
    stretched = (INTENSITIES[:, None] - low) * 255 / np.maximum(high - low, 1)
    return _apply_lut(image, np.where(high > low, stretched, INTENSITIES[:, None]))


def equalize(image: np.ndarray) -> np.ndarray:
    counts = _compute_histograms(image)
    step = (counts.sum(0) - counts[_get_intensity_range(counts)[1], range(3)]) // 255
    equalized = (counts.cumsum(0) - counts + step // 2) // np.maximum(step, 1)
    return _apply_lut(image, np.where(step > 0, equalized, INTENSITIES[:, None]))


def solarize(image: np.ndarray, threshold: float) -> np.ndarray:
    return _apply_lut(image, np.where(threshold > INTENSITIES, INTENSITIES, 255 - INTENSITIES))


def posterize(image: np.ndarray, bits: int) -> np.ndarray:
    return image & np.uint8(256 - 2 ** (8 - bits))


def adjust_brightness(image: np.ndarray, factor: float) -> np.ndarray:
    return cv2.convertScaleAbs(image, alpha=factor)


def adjust_contrast(image: np.ndarray, factor: float) -> np.ndarray:
    mean = round(float(LUMA_WEIGHTS @ cv2.mean(image)[:3]))
    return cv2.addWeighted(image, factor, image, 0, mean * (1 - factor))


def adjust_saturation(image: np.ndarray, factor: float) -> np.ndarray:
    return cv2.transform(image, factor * np.eye(3) + (1 - factor) * LUMA_WEIGHTS)


def adjust_sharpness(image: np.ndarray, factor: float) -> np.ndarray:
    kernel = (1 - factor) * SMOOTH_KERNEL
    kernel[1, 1] += factor
    return cv2.filter2D(image, -1, kernel)


def adjust_hue(image: np.ndarray, hue_shift: float) -> np.ndarray:
    """Rotate the hue by `hue_shift`, a fraction of the color circle."""
    table = np.stack(
        [(INTENSITIES + round(hue_shift * 256)) % 256, INTENSITIES, INTENSITIES], axis=1
    )
    shifted = _apply_lut(cv2.cvtColor(image, cv2.COLOR_BGR2HSV_FULL), table)
    return cv2.cvtColor(shifted, cv2.COLOR_HSV2BGR_FULL)


@TRANSFORMS.register_module()
class RandomColourOp(BaseTransform):
    """Apply one of SoftTeacher's nine color operations with a random magnitude."""

    OPS: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {  # noqa: RUF012
        'identity': lambda image, magnitude: image,
        'auto_contrast': lambda image, magnitude: auto_contrast(image),
        'equalize': lambda image, magnitude: equalize(image),
        'solarize': lambda image, magnitude: solarize(image, 256 * magnitude),
        'posterize': lambda image, magnitude: posterize(image, 1 + int(4 * magnitude)),
        'saturation': lambda image, magnitude: adjust_saturation(image, 0.1 + 1.8 * magnitude),
        'contrast': lambda image, magnitude: adjust_contrast(image, 0.1 + 1.8 * magnitude),
        'brightness': lambda image, magnitude: adjust_brightness(image, 0.1 + 1.8 * magnitude),
        'sharpness': lambda image, magnitude: adjust_sharpness(image, 0.1 + 1.8 * magnitude),
    }

    def __init__(self, ops: Sequence[str] = tuple(OPS)) -> None:
        self.ops = validate_choices('RandomColourOp.ops', ops, self.OPS)

    def transform(self, results: dict) -> dict:
        op = self.OPS[self.ops[np.random.randint(len(self.ops))]]
        results['img'] = op(results['img'], np.random.rand())
        return results


class RandomApplyTransform(BaseTransform):
    """Base class of transforms that call `apply` on the image with probability `prob`."""

    def __init__(self, prob: float) -> None:
        self.prob = validate_number(f'{type(self).__name__}.prob', prob, 0, 1)

    def apply(self, image: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def transform(self, results: dict) -> dict:
        if np.random.rand() < self.prob:
            results['img'] = self.apply(results['img'])
        return results


@TRANSFORMS.register_module()
class ColourJitter(RandomApplyTransform):
    """Scale brightness, contrast and saturation by 1 +- `strength`; shift hue by +- `max_hue`."""

    def __init__(self, prob: float = 0.8, strength: float = 0.4, max_hue: float = 0.1) -> None:
        super().__init__(prob)
        self.strength = validate_number('ColourJitter.strength', strength, 0, 1)
        self.max_hue = validate_number('ColourJitter.max_hue', max_hue, 0, 0.5)

    def apply(self, image: np.ndarray) -> np.ndarray:
        factors = np.random.uniform(1 - self.strength, 1 + self.strength, 3)
        magnitudes = [*factors, np.random.uniform(-self.max_hue, self.max_hue)]
        for index in np.random.permutation(4):
            image = (adjust_brightness, adjust_contrast, adjust_saturation, adjust_hue)[index](
                image, magnitudes[index]
            )
        return image


@TRANSFORMS.register_module()
class RandomGrey(RandomApplyTransform):
    """Convert to three-channel grayscale with probability `prob`."""

    def __init__(self, prob: float = 0.2) -> None:
        super().__init__(prob)

    def apply(self, image: np.ndarray) -> np.ndarray:
        return adjust_saturation(image, 0)


@TRANSFORMS.register_module()
class RandomBlur(RandomApplyTransform):
    """Apply a Gaussian blur whose standard deviation in pixels is sampled from `sigma`."""

    def __init__(self, prob: float = 0.5, sigma: Sequence[float] = (0.1, 2.0)) -> None:
        super().__init__(prob)
        self.sigma = validate_bounds('RandomBlur.sigma', sigma, 0.01, 100)

    def apply(self, image: np.ndarray) -> np.ndarray:
        return cv2.GaussianBlur(image, (0, 0), np.random.uniform(*self.sigma))
