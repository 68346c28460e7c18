"""Drawing boxes on images. Arrays are BGR, as `read_image` returns; results are Pillow images."""

import colorsys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mmssod.data.detections import Detections
from mmssod.data.images import read_image

Color = tuple[int, int, int]
HUE_STEP = 0.381966  # The golden angle, which separates adjacent classes' hues for any count.
GRID_PADDING = 6
JPEG_QUALITY = 90
MAX_JPEG_SIDE = 65_500  # libjpeg's limit, which a line-scan image can exceed
MIN_LONG_SIDE = 512  # A smaller image is enlarged, so that its captions are legible.
POLYGON_ALPHA = 100
_load_font = lru_cache(ImageFont.truetype)


def get_class_color(label: int) -> Color:
    """Return the RGB color of a class index."""
    red, green, blue = colorsys.hsv_to_rgb((0.33 + label * HUE_STEP) % 1, 0.7, 1)
    return round(red * 255), round(green * 255), round(blue * 255)


@cache
def _list_font_paths() -> list[str]:
    """Return the installed fonts: Matplotlib's bundled DejaVu Sans first, then regular styles."""
    from matplotlib import font_manager  # slow to import

    fonts = sorted(
        font_manager.fontManager.ttflist,
        key=lambda font: (font.style != 'normal', font.weight != 400, font.name != 'DejaVu Sans'),
    )
    # The Last Resort font maps every character to a placeholder glyph.
    paths = (font.fname for font in fonts if 'lastresort' not in font.name.lower().replace(' ', ''))
    return list(dict.fromkeys(paths))


@lru_cache(maxsize=4096)
def _find_font_path(characters: frozenset[str]) -> str | None:
    """Return the first font that has a glyph for each of `characters`, or None."""
    from matplotlib import font_manager

    for path in _list_font_paths():
        with suppress(OSError, RuntimeError):  # Matplotlib's cache may list a removed font.
            font = font_manager.get_font(path)
            if all(font.get_char_index(ord(character)) for character in characters):
                return path
    return None


def _get_font_path(text: str) -> str | None:
    # Captions differ in their scores, so the cache key normalizes the digits.
    return _find_font_path(frozenset(text + '0123456789'))


def _draw_text(
    canvas: ImageDraw.ImageDraw,
    position: tuple[float, float],
    text: str,
    size: int,
    background: Color | None = None,
) -> None:
    """Draw `text` in black; as backslash escapes if no installed font has its glyphs."""
    if _get_font_path(text) is None:
        text = text.encode('unicode_escape').decode()
    font = _load_font(_get_font_path(text), size)
    if background:
        canvas.rectangle(canvas.textbbox(position, text, font), fill=background)
    canvas.text(position, text, 'black', font)


def draw_boxes(
    image: np.ndarray,
    boxes: np.ndarray,
    captions: Sequence[str],
    colors: Sequence[Color],
    long_side: int | None = None,
    reference_size: np.ndarray | None = None,
    polygons: np.ndarray | None = None,
) -> Image.Image:
    """Draw captioned boxes on a copy of `image`.

    Args:
        image: uint8 BGR pixels, shape (height, width, 3).
        boxes: x1, y1, x2, y2, shape (num_boxes, 4).
        long_side: the output's long side. The image is resized first, so that text stays sharp.
        reference_size: the width and height that `boxes` refer to, if not those of `image`.
        polygons: an outline to fill for each box, each of shape (num_points, 2).
    """
    pil_image = Image.frombytes('RGB', image.shape[1::-1], image.tobytes(), 'raw', 'BGR')
    scale_factor = long_side / max(pil_image.size) if long_side else 1
    pil_image = pil_image.resize(
        (
            max(round(pil_image.width * scale_factor), 1),
            max(round(pil_image.height * scale_factor), 1),
        )
    )
    size_ratio = np.ones(2) if reference_size is None else image.shape[1::-1] / reference_size
    factors = size_ratio * scale_factor
    canvas = ImageDraw.Draw(pil_image, 'RGBA')
    thickness = int(np.clip(max(pil_image.size) // 400, 2, 5))
    for polygon, color in zip([] if polygons is None else polygons, colors):
        canvas.polygon((polygon * factors).ravel().tolist(), (*color, POLYGON_ALPHA), color)
    scaled_boxes = (np.reshape(boxes, (-1, 4)) * np.tile(factors, 2)).tolist()
    for (x1, y1, x2, y2), caption, color in zip(scaled_boxes, captions, colors):
        canvas.rectangle((x1, y1, max(x1, x2), max(y1, y2)), outline=color, width=thickness)
        if caption:
            text_position = (x1 + 1, max(y1 - 7 * thickness, 0))
            _draw_text(canvas, text_position, caption, 6 * thickness, color)
    return pil_image


def draw_detections(
    image: np.ndarray,
    detections: Detections,
    classes: Sequence[str] | Mapping[int, str],
    min_score: float = 0.3,
    long_side: int | None = None,
    reference_size: np.ndarray | None = None,
) -> Image.Image:
    """Draw the detections from `min_score` up, with class names and scores. See `draw_boxes`."""
    selected = detections[detections.scores >= min_score]
    selected = selected[np.argsort(selected.scores)]  # The highest score is drawn last.
    captions = [
        f'{classes[label]} {score:.2f}'
        if _get_font_path(classes[label])
        else f'class {label} {score:.2f}'
        for label, score in zip(selected.labels, selected.scores)
    ]
    colors = [get_class_color(label) for label in selected.labels]
    return draw_boxes(
        image, selected.boxes, captions, colors, long_side, reference_size, selected.polygons
    )


def save_visualization(
    image_path: str | Path,
    output_path: Path,
    detections: Detections,
    classes: Sequence[str],
    **options: Any,
) -> None:
    """Draw detections on an image file and save a JPEG. `options` go to `draw_detections`."""
    output_path.parent.mkdir(parents=True, exist_ok=True)
    # Any other suffix stays in the name, so that a.png and a.jpg do not collide.
    draw_detections(read_image(image_path), detections, classes, **options).save(
        f'{str(output_path).removesuffix(".jpg")}.jpg', quality=JPEG_QUALITY
    )


def make_image_grid(rows: Sequence[Sequence[Image.Image]], titles: Sequence[str]) -> Image.Image:
    """Arrange images in a grid, with a title above each column."""
    title_height = 26
    width = max(pil_image.width for row in rows for pil_image in row) + GRID_PADDING
    heights = [max(pil_image.height for pil_image in row) + GRID_PADDING for row in rows]
    grid = Image.new(
        'RGB', (width * len(titles) + GRID_PADDING, title_height + sum(heights)), 'white'
    )
    for column, title in enumerate(titles):
        _draw_text(ImageDraw.Draw(grid), (GRID_PADDING + column * width, 4), title, 16)
        for row_index, row in enumerate(rows):
            grid.paste(
                row[column],
                (GRID_PADDING + column * width, title_height + sum(heights[:row_index])),
            )
    return grid
