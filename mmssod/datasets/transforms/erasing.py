"""Random erasing transforms. They work in place, since each view has its own copy of the image."""

from collections.abc import Sequence

import numpy as np
from mmdet.registry import TRANSFORMS

from mmssod.datasets.transforms.color import RandomApplyTransform
from mmssod.datasets.transforms.geometric import FILL_COLOR
from mmssod.utils.validation import validate_bounds, validate_number


def _sample_region(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return a writable (height, width, 3) slice of `image` at a random position."""
    top = np.random.randint(image.shape[0] - height + 1)
    left = np.random.randint(image.shape[1] - width + 1)
    return image[top : top + height, left : left + width]


@TRANSFORMS.register_module()
class GreyPatches(RandomApplyTransform):
    """SoftTeacher's cutout: fill random rectangles with gray.

    Args:
        count: Inclusive range of the number of rectangles.
        max_side: Maximum side length, as a fraction of the image side.
        prob: Probability of applying the transform.
    """

    def __init__(
        self, count: Sequence[int] = (1, 4), max_side: float = 0.2, prob: float = 1.0
    ) -> None:
        super().__init__(prob)
        self.count = validate_bounds('GreyPatches.count', count, 0)
        self.max_side = validate_number('GreyPatches.max_side', max_side, 0, 1)

    def apply(self, image: np.ndarray) -> np.ndarray:
        for _ in range(np.random.randint(self.count[0], self.count[1] + 1)):
            height, width = (np.random.uniform(0, self.max_side, 2) * image.shape[:2]).astype(int)
            _sample_region(image, height, width).fill(FILL_COLOR[0])
        return image


@TRANSFORMS.register_module()
class NoisePatch(RandomApplyTransform):
    """Unbiased Teacher's cutout: fill one random rectangle with uniform noise.

    Args:
        prob: Probability of applying the transform.
        area: Range of the rectangle's area, as a fraction of the image area.
        ratio: Range of its aspect ratio, height / width.
    """

    MAX_ATTEMPTS = 10

    def __init__(self, prob: float, area: Sequence[float], ratio: Sequence[float]) -> None:
        super().__init__(prob)
        self.area = validate_bounds('NoisePatch.area', area, 0, 1)
        self.log_ratio = np.log(validate_bounds('NoisePatch.ratio', ratio, 0.001))

    def apply(self, image: np.ndarray) -> np.ndarray:
        for _ in range(self.MAX_ATTEMPTS):
            area = np.random.uniform(*self.area) * image.shape[0] * image.shape[1]
            ratio = np.exp(np.random.uniform(*self.log_ratio))
            height, width = round(np.sqrt(area * ratio)), round(np.sqrt(area / ratio))
            if height < image.shape[0] and width < image.shape[1]:
                region = _sample_region(image, height, width)
                region[:] = np.random.randint(256, size=region.shape, dtype=np.uint8)
                break
        return image
