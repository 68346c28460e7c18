"""Paths that name a region of an image file, such as `photo.jpg#xywh=0,192,256,256`."""

import os
import re
from collections.abc import Sequence

from mmssod.data.files import PathLike

_TILE_PATH = re.compile(r'(.+)#xywh=(\d+),(\d+),(\d+),(\d+)', re.DOTALL)


def format_tile_path(path: str, window: Sequence[int]) -> str:
    """Return the path of the `window` (x1, y1, x2, y2) of the upright image at `path`."""
    x1, y1, x2, y2 = window
    return f'{path}#xywh={x1},{y1},{x2 - x1},{y2 - y1}'


def parse_tile_path(path: PathLike) -> tuple[str, tuple[int, int, int, int] | None]:
    """Return the file and the window (x1, y1, x2, y2), which is None for a whole image."""
    if not (match := _TILE_PATH.fullmatch(os.fspath(path))):
        return os.fspath(path), None
    x, y, width, height = map(int, match.groups()[1:])
    return match[1], (x, y, x + width, y + height)


def get_source_path(path: PathLike) -> str:
    """Return the file that a tile or a whole image is read from."""
    return parse_tile_path(path)[0]
