"""Validating image files, and reading their headers and pixels."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError
from pillow_heif import register_heif_opener

from mmssod.data.decoding import (
    DEFAULT_INTENSITY_RANGE,
    ORIENTATIONS,
    IntensityRange,
    apply_orientation,
    decode_image,
    decode_jpeg,
    parse_orientation,
)
from mmssod.data.files import PathLike, map_files
from mmssod.data.image_set import ImageSet
from mmssod.data.pixel_cache import read_cached_pixels
from mmssod.data.tile_paths import parse_tile_path
from mmssod.errors import UserError

MAX_PIXELS = 250_000_000  # allows 200-megapixel cameras
MIN_CACHED_PIXELS = 500_000  # A smaller image is decoded again for each of its tiles.
IMAGE_SUFFIXES = (
    *('.jpg', '.jpeg', '.jpe', '.jfif', '.png', '.bmp', '.tif', '.tiff', '.webp', '.gif'),
    *('.avif', '.heic', '.heif', '.hif', '.jp2', '.ppm', '.pgm'),
)
# An allowlist, so that Pillow never runs an external program, as it does for PostScript.
_FORMATS = ('JPEG', 'PNG', 'BMP', 'TIFF', 'WEBP', 'GIF', 'PPM', 'JPEG2000', 'AVIF', 'HEIF')
register_heif_opener()
Image.MAX_IMAGE_PIXELS = MAX_PIXELS

_JPEG_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_END, _PNG_END = b'\xff\xd9', b'IEND\xaeB`\x82'
_TOO_LARGE_REASON = f'it has more than {MAX_PIXELS:,} pixels'


class UnreadableImageError(UserError):
    """An image that is missing, damaged or too large."""

    def __init__(self, path: PathLike, reason: str) -> None:
        super().__init__(os.fspath(path), reason)
        self.path, self.reason = os.fspath(path), reason

    def __str__(self) -> str:
        return f'Cannot read the image {self.path}: {self.reason}; replace or remove it.'


class ImageHeader(NamedTuple):
    """An image's size as stored, and the EXIF orientation that makes it upright."""

    width: int
    height: int
    orientation: int = 1
    has_end_marker: bool = False  # if so, the file is not truncated, and needs no trial decoding
    jpeg_frame: int = 0  # byte offset of a gray or color JPEG's frame, after any thumbnail

    @property
    def size(self) -> tuple[int, int]:
        """Width and height of the upright image."""
        is_transposed = ORIENTATIONS[self.orientation][0]
        return (self.height, self.width) if is_transposed else (self.width, self.height)


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def read_header(path: PathLike) -> ImageHeader:
    with _open_image_file(path) as (_, header):
        return header


def read_size(path: PathLike) -> tuple[int, int]:
    """Return the width and height of the upright image, reading only its header."""
    if window := parse_tile_path(path)[1]:
        return window[2] - window[0], window[3] - window[1]
    return read_header(path).size


def read_image(
    path: PathLike, intensity_range: IntensityRange = DEFAULT_INTENSITY_RANGE
) -> np.ndarray:
    """Return what `decoding.read_image` returns, after checking the format and the size.

    Args:
        path: The image file, or a tile path, which is read through the pixel cache.
        intensity_range: How samples of more than 8 bits map to 0..255.

    Returns:
        An upright (height, width, 3) uint8 BGR array, with transparency composited over white.

    Raises:
        UnreadableImageError: If the file is missing, damaged, truncated or too large.
    """
    path, window = parse_tile_path(path)
    if window is None:
        return _decode_file(path, intensity_range)
    x1, y1, x2, y2 = window
    width, height = read_header(path).size
    if x2 > width or y2 > height:
        raise UnreadableImageError(path, f'its {width} x {height} pixels lack the tile {window}')
    decode = partial(_decode_file, path, intensity_range)
    if width * height >= MIN_CACHED_PIXELS:
        return np.array(read_cached_pixels(path, intensity_range, decode)[y1:y2, x1:x2])
    return decode()[y1:y2, x1:x2].copy()


def _decode_file(path: str, intensity_range: IntensityRange) -> np.ndarray:
    with _open_image_file(path) as (file, header):
        pixels = None
        if header.jpeg_frame:
            file.seek(0)
            data = file.read()
            # OpenCV would pad a truncated JPEG with gray; Pillow, below, rejects it.
            if data.rfind(_JPEG_END, header.jpeg_frame) >= 0:
                pixels = decode_jpeg(data)
        if pixels is None:
            pixels = decode_image(Image.open(file, formats=_FORMATS), file, intensity_range)
    return apply_orientation(pixels, header.orientation)


def find_unreadable_images(images: ImageSet) -> list[tuple[str, str]]:
    """Return the path and the reason for each image that is missing, truncated or too large.

    A JPEG or PNG with a valid header and end marker is not decoded.
    """
    paths = list(images.paths)
    reasons = map_files(_get_unreadable_reason, paths, 'Checking images')
    return [(path, reason) for reason, path in zip(reasons, paths) if reason]


def _get_unreadable_reason(path: str) -> str | None:
    try:
        if not read_header(path).has_end_marker:
            read_image(path)
    except UnreadableImageError as error:
        return error.reason
    return None


@contextmanager
def _open_image_file(path: PathLike) -> Iterator[tuple[BinaryIO, ImageHeader]]:
    """Yield the open file and its header, converting any failure to `UnreadableImageError`."""
    try:
        with open(path, 'rb', buffering=4096) as file:
            leading_bytes = file.read(2)
            if not leading_bytes:
                raise UnreadableImageError(path, 'the file is empty')
            parse = {b'\xff\xd8': _parse_jpeg_header, b'\x89P': _parse_png_header}.get(
                leading_bytes
            )
            header = (parse and parse(file)) or _parse_header_with_pillow(file)
            if header.width * header.height > MAX_PIXELS:
                raise UnreadableImageError(path, _TOO_LARGE_REASON)
            yield file, header
    except (UnreadableImageError, MemoryError, ImportError):
        raise
    except FileNotFoundError:
        raise UnreadableImageError(path, 'the file is missing') from None
    except Image.DecompressionBombError:
        raise UnreadableImageError(path, _TOO_LARGE_REASON) from None
    except UnidentifiedImageError:
        raise UnreadableImageError(path, 'it is damaged, or not in a supported format') from None
    except Exception as error:  # decoders raise many exception types for damaged files
        reason = getattr(error, 'strerror', None) or f'it is damaged or truncated ({error})'
        raise UnreadableImageError(path, reason) from None


# These two parsers are several times faster than Pillow's, which matters for large datasets.
def _parse_jpeg_header(file: BinaryIO) -> ImageHeader | None:
    exif = b''
    while len(segment := file.read(4)) == 4:
        marker_prefix, marker, length = struct.unpack('>BBH', segment)
        if marker_prefix != 0xFF or marker == 0xFF or length < 2:
            break
        if marker in _JPEG_FRAME_MARKERS:
            bit_depth, height, width, channels = struct.unpack('>BHHB', file.read(6))
            frame_offset = file.tell() if bit_depth == 8 and channels in (1, 3) else 0
            header = ImageHeader(
                width, height, parse_orientation(exif), _ends_with(file, _JPEG_END), frame_offset
            )
            return header if width and height else None
        body = file.read(length - 2)
        if marker == 0xE1 and not exif and body.startswith(b'Exif'):
            exif = body
    return None


def _parse_png_header(file: BinaryIO) -> ImageHeader | None:
    leading_bytes = file.read(31)
    if leading_bytes[10:14] != b'IHDR':
        return None
    width, height = struct.unpack_from('>II', leading_bytes, 14)
    exif = b''
    while True:
        length, chunk_type = struct.unpack('>I4s', file.read(8))
        if chunk_type == b'IDAT' or not chunk_type.isalpha():
            header = ImageHeader(width, height, parse_orientation(exif), _ends_with(file, _PNG_END))
            return header if width and height and chunk_type == b'IDAT' else None
        if chunk_type == b'eXIf':
            exif = file.read(min(length, 2**16))
            length -= len(exif)
        file.seek(length + 4, os.SEEK_CUR)


def _ends_with(file: BinaryIO, suffix: bytes) -> bool:
    file.seek(-len(suffix), os.SEEK_END)
    return file.read(len(suffix)) == suffix


def _parse_header_with_pillow(file: BinaryIO) -> ImageHeader:
    image = Image.open(file, formats=_FORMATS)
    # The TIFF and HEIF decoders apply the orientation themselves, and report none here.
    return ImageHeader(image.width, image.height, parse_orientation(image.info.get('exif', b'')))
