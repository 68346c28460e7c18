"""Decodes an image file into the pixels that the detector was trained on.

This module depends only on NumPy, OpenCV and Pillow, because it is copied into each exported
model. For HEIC files, call `pillow_heif.register_heif_opener()` first.
"""

import math
import os
import struct
from contextlib import suppress
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image

# How samples of more than 8 bits map to 0..255: 'image' stretches each image's own range,
# 'dtype' the data type's range, and (low, high) that fixed range.
IntensityRange = str | tuple[float, float]
DEFAULT_INTENSITY_RANGE: IntensityRange = 'image'

# A constant extreme is excluded from the 'image' range if its gap to the other values exceeds their
# range by this ratio. No-data and saturation values need the first; any other value the second.
_SENTINEL_GAP_RATIO = 8
_CONSTANT_GAP_RATIO = 256
_MARGIN_RATIO = 0.25  # of the remaining range; keeps an excluded region distinguishable

# The operations of each EXIF orientation, in this order: transpose, flip x, flip y.
ORIENTATIONS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


def read_image(
    path: str | os.PathLike[str], intensity_range: IntensityRange = DEFAULT_INTENSITY_RANGE
) -> np.ndarray:
    """Return an upright (height, width, 3) uint8 BGR array, with transparency over white."""
    with open(path, 'rb') as file:
        image = Image.open(file)
        # A TIFF has no such entry: its decoders apply the orientation.
        orientation = parse_orientation(image.info.get('exif', b''))
        pixels = None
        if image.format in ('JPEG', 'MPO') and image.mode != 'CMYK':
            file.seek(0)
            pixels = decode_jpeg(file.read())
        if pixels is None:
            pixels = decode_image(image, file, intensity_range)
    return apply_orientation(pixels, orientation)


def parse_orientation(exif: bytes | None) -> int:
    """Return the orientation in raw EXIF data; 1 if it is absent or malformed, as viewers do."""
    if exif:
        with suppress(SyntaxError, struct.error):
            tags = Image.Exif()
            tags.load(exif)
            if (orientation := tags.get(ExifTags.Base.Orientation)) in ORIENTATIONS:
                return int(orientation)
    return 1


def apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    import cv2  # slow to import, and not needed for reading headers

    transpose, flip_x, flip_y = ORIENTATIONS[orientation]
    if transpose:
        pixels = cv2.transpose(pixels)
    if flip_x or flip_y:
        pixels = cv2.flip(pixels, -1 if flip_x and flip_y else int(flip_x))
    return pixels


def decode_jpeg(data: bytes) -> np.ndarray | None:
    """Return a gray or color JPEG's stored pixels as BGR, or None if OpenCV cannot decode it."""
    import cv2

    flags = cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
    return cv2.imdecode(np.frombuffer(data, np.uint8), flags)


def decode_image(
    image: Image.Image, file: BinaryIO | None, intensity_range: IntensityRange
) -> np.ndarray:
    """Return the stored pixels of `image` as a (height, width, 3) uint8 BGR array.

    Args:
        image: A Pillow image.
        file: The file that `image` was opened from, if any. Pillow truncates 16-bit color to
            8 bits, so OpenCV decodes such a file.
        intensity_range: See `IntensityRange`.
    """
    import cv2

    if image.mode.startswith(('I', 'F')):
        image = Image.fromarray(map_intensities(np.asarray(image), intensity_range))
    elif file and intensity_range != 'dtype' and _may_have_16_bit_color(image):
        image.load()  # raises on a truncated file
        file.seek(0)
        samples = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
        if samples is not None and samples.dtype == np.uint16 and samples.ndim == 3:
            rgb = map_intensities(samples[..., 2::-1], intensity_range)
            image = Image.fromarray(np.dstack([rgb, (samples[..., 3:] >> 8).astype(np.uint8)]))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new('RGBA', image.size, 'white'), image.convert('RGBA'))
    return cv2.cvtColor(np.asarray(image.convert('RGB')), cv2.COLOR_RGB2BGR)


def _may_have_16_bit_color(image: Image.Image) -> bool:
    if image.format in ('PNG', 'TIFF'):  # Their raw modes, such as 'RGB;16B', state the depth.
        return any(';16' in str(tile[3]) for tile in getattr(image, 'tile', ()))
    return image.format in ('PPM', 'JPEG2000')


def map_intensities(samples: np.ndarray, intensity_range: IntensityRange) -> np.ndarray:
    """Map (height, width) or (height, width, 3) samples linearly to uint8; NaN becomes 0.

    With 'image', a constant image has no range to stretch, and is mapped as with 'dtype'.
    """
    values = samples.astype(np.float32)
    low = high = 0.0
    if not isinstance(intensity_range, str):
        low, high = intensity_range
    elif intensity_range == 'image':
        low, high = _find_inlier_range(values)
    if low < high:
        values = (np.nan_to_num(values.clip(low, high), nan=low) - low) / (high - low) * 255
    else:
        values = np.nan_to_num(values)
        if (samples.dtype.kind, samples.itemsize) == ('u', 2) or values.max() > 255:
            values = values / 257
        elif samples.dtype.kind == 'f' and values.max() <= 1:
            values = values * 255
    return values.round().clip(0, 255).astype(np.uint8)


def _find_inlier_range(values: np.ndarray) -> tuple[float, float]:
    """Return the minimum and maximum of float32 `values`, ignoring outliers.

    A 3 x 3 median filter removes isolated pixels and lines but, unlike a percentile, keeps small
    objects. A value is an outlier if it is outside the filtered range by more than its width.
    Constant regions far outside the range of the rest, such as borders, are outliers too.
    """
    import cv2

    # Beyond this are infinities and the "no data" markers near float32's limits.
    is_valid = np.abs(values) < 1e30
    if not is_valid.any():
        return 0.0, 0.0
    low_margin = high_margin = 0.0
    while True:
        inliers = values[is_valid]
        imputed_values = (
            values if is_valid.all() else np.where(is_valid, values, np.median(inliers))
        )
        filtered = cv2.medianBlur(np.ascontiguousarray(imputed_values), 3)
        low, high = float(filtered.min()), float(filtered.max())
        exclude_low, exclude_high = _find_constant_outliers(inliers, filtered, low, high)
        if not (exclude_low or exclude_high):
            break
        if exclude_low:
            is_valid &= values > low
            low_margin = _MARGIN_RATIO
        if exclude_high:
            is_valid &= values < high
            high_margin = _MARGIN_RATIO
    if range_width := high - low:
        inliers = inliers[(inliers >= low - range_width) & (inliers <= high + range_width)]
    low, high = float(inliers.min()), float(inliers.max())
    return low - low_margin * (high - low), high + high_margin * (high - low)


def _find_constant_outliers(
    values: np.ndarray, filtered: np.ndarray, low: float, high: float
) -> tuple[bool, bool]:
    """Return whether `low` and `high`, the extremes of `filtered`, are constant outliers.

    The remaining values must have a range of their own, so a two-level image has no outliers.
    """

    def is_outlier(value: float, gap: float, width: float) -> bool:
        is_saturated = value >= 255 and math.log2(value + 1).is_integer()
        ratio = _SENTINEL_GAP_RATIO if value <= 0 or is_saturated else _CONSTANT_GAP_RATIO
        return gap > ratio * width > 0 and int(np.count_nonzero(values == value)) > 1

    next_low = float(filtered.min(where=filtered > low, initial=high))
    next_high = float(filtered.max(where=filtered < high, initial=low))
    low_gap, high_gap, inner_width = next_low - low, high - next_high, next_high - next_low
    if is_outlier(low, low_gap, inner_width) and is_outlier(high, high_gap, inner_width):
        return True, True
    return is_outlier(low, low_gap, high - next_low), is_outlier(high, high_gap, next_high - low)
