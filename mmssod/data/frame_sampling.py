"""Sampling the frames of a video over time, without near-identical ones."""

import math
import os
from collections import deque
from collections.abc import Iterable, Iterator

import cv2
import numpy as np

from mmssod.data.video import VideoFrame

DEFAULT_INTERVAL = 0.5  # seconds
# Frames are compared by the mean colors of grid cells. Averaging removes sensor and compression
# noise, while one small object that moves before a fixed camera still changes a cell.
MAX_GRID_SIDE, MIN_CELL_SIDE = 128, 6
MAX_CELL_DIFFERENCE = 16
HISTORY_LENGTH = 16  # The number of kept frames that a candidate is compared with.


def sample_frames(
    frames: Iterable[VideoFrame], interval: float = DEFAULT_INTERVAL
) -> Iterator[VideoFrame]:
    """Yield the first frame of every `interval` seconds, unless it repeats a recent one."""
    history: deque[np.ndarray] = deque(maxlen=HISTORY_LENGTH)
    previous_interval_index = -1
    for frame in frames:
        interval_index = math.floor(round(frame.timestamp / interval, 6))
        if interval_index > previous_interval_index:
            previous_interval_index, cell_colors = interval_index, _compute_cell_colors(frame.image)
            if not any(
                _is_near_identical(cell_colors, previous_colors) for previous_colors in history
            ):
                history.append(cell_colors)
                yield frame


def _compute_cell_colors(image: np.ndarray) -> np.ndarray:
    height, width = image.shape[:2]
    cell_side = max(MIN_CELL_SIDE, max(height, width) / MAX_GRID_SIDE)
    size = math.ceil(width / cell_side), math.ceil(height / cell_side)
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def _is_near_identical(first: np.ndarray, second: np.ndarray) -> bool:
    return (
        first.shape == second.shape and int(cv2.absdiff(first, second).max()) <= MAX_CELL_DIFFERENCE
    )


def get_frame_name(video_path: str, index: int) -> str:
    """Return the file name of a video's frame, such as `clip_000123.jpg`."""
    return f'{os.path.splitext(os.path.basename(video_path))[0]}_{index:06}.jpg'
