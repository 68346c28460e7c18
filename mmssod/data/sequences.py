"""Detecting the frames of a video among numbered image files.

A file name alone is no evidence, as most datasets are numbered. Consecutive files are frames of
one sequence only if they also show the same scene.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from mmssod.data.fingerprints import THUMBNAIL_SIDE

MAX_SHIFT = 4  # In thumbnail pixels: the camera may pan by an eighth of the image per frame.
MAX_FREQUENCY = 10  # Cycles per image. Higher frequencies are mostly aliasing and noise.
# Unrelated photos have a median peak of 0.2, and panned, zoomed or rotated frames about 0.9.
MIN_CORRELATION = 0.6
# A static camera: the share and number of edge pixels that must keep their intensity.
MIN_STATIC_FRACTION, MIN_STATIC_PIXELS = 0.5, 64
MIN_EDGE_GRADIENT = 6
MAX_STATIC_DIFFERENCE = 0.25  # Relative to the gradient, so that noise is not static.
BATCH_SIZE = 1024
MAX_DIRECTORY_DEPTH = 3  # The parent directories of a frame that may be named after its clip.
# The random parts that Label Studio and Roboflow add to a file name.
_TOOL_AFFIXES = re.compile(r'^[0-9a-f]{8}-|_[a-zA-Z]+\.rf\.[0-9a-zA-Z]+$')
_WINDOW = np.hanning(THUMBNAIL_SIDE + 2)[1:-1].astype(np.float32)


def find_numbered_series(paths: Sequence[str]) -> list[list[int]]:
    """Group the indices of paths that differ only in the numbers in their base names.

    Each series is in numeric order.
    """
    series = defaultdict(list)
    for index, path in enumerate(paths):
        directory, name = os.path.split(path)
        pattern, frame_numbers = parse_name(name)
        series[directory, pattern].append((frame_numbers, name, index))
    return [[index for *_, index in sorted(entries)] for entries in series.values()]


def find_consecutive_frames(
    paths: Sequence[str], series: list[list[int]], thumbnails: np.ndarray
) -> np.ndarray:
    """Return (pairs, 2) indices of consecutive frames, in sequences of at least three frames.

    Args:
        paths: The image files.
        series: The result of `find_numbered_series`.
        thumbnails: (images, 32, 32) uint8.
    """
    pairs = _select_same_scene([pair for item in series for pair in pairwise(item)], thumbnails)
    # Only the ends of sequences are compared, since one chance match would merge two clips.
    has_successor, has_predecessor = (set(column) for column in pairs.T.tolist())
    candidates = [
        (first, second)
        for first, second in _find_neighbors_across_directories(paths)
        if first not in has_successor or second not in has_predecessor
    ]
    pairs = np.concatenate([pairs, _select_same_scene(candidates, thumbnails)])
    first, second = pairs.T
    # An isolated pair can correlate by chance.
    return pairs[np.isin(first, second) | np.isin(second, first)]


def parse_name(name: str) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """Return the text between the numbers of a base name, and the numbers."""
    tokens = re.split(r'([0-9]+)', _TOOL_AFFIXES.sub('', os.path.splitext(name)[0]))
    return tuple(tokens[::2]), tuple(map(int, tokens[1::2]))


def _find_neighbors_across_directories(paths: Sequence[str]) -> list[tuple[int, int]]:
    """Return index pairs with the same name pattern and neighboring numbers, in two directories.

    Neighbors are found among all paths, and among those that share a parent directory's name, as
    `jan/clip1` and `feb/clip1` do. A number that occurs twice is ambiguous, and has no neighbor.
    """
    series = defaultdict(list)
    for index, path in enumerate(paths):
        directory, name = os.path.split(path)
        pattern, frame_numbers = parse_name(name)
        parents = directory.split(os.sep)[::-1][:MAX_DIRECTORY_DEPTH]
        for scope in (None, *enumerate(parents)):
            series[scope, pattern].append((frame_numbers, directory, index))
    pairs = set()
    for entries in series.values():
        counts = Counter(frame_numbers for frame_numbers, *_ in entries)
        for previous, (frame_numbers, directory, index) in pairwise(sorted(entries)):
            previous_frame_numbers, previous_directory, previous_index = previous
            if (
                directory != previous_directory
                and counts[previous_frame_numbers] == counts[frame_numbers] == 1
            ):
                pairs.add((previous_index, index))
    return sorted(pairs)


def _select_same_scene(candidates: list[tuple[int, int]], thumbnails: np.ndarray) -> np.ndarray:
    """Return, as (pairs, 2), the index pairs whose thumbnails show the same scene."""
    pairs = np.array(candidates, np.int64).reshape(-1, 2)
    is_same_scene = np.zeros(len(pairs), bool)
    for start in range(0, len(pairs), BATCH_SIZE):
        batch = thumbnails[pairs[start : start + BATCH_SIZE]].astype(np.float32)
        is_panned = _compute_correlation_peaks(batch) >= MIN_CORRELATION
        is_same_scene[start : start + BATCH_SIZE] = is_panned | _has_static_background(batch)
    return pairs[is_same_scene]


def _compute_correlation_peaks(pairs: np.ndarray) -> np.ndarray:
    """Return the phase correlation's peak within `MAX_SHIFT`, for (pairs, 2, 32, 32) images."""
    centered = pairs - pairs.mean((2, 3), keepdims=True)
    spectra = np.fft.fft2(centered * np.outer(_WINDOW, _WINDOW))
    cross_power = spectra[:, 0] * spectra[:, 1].conj()
    frequencies = np.fft.fftfreq(THUMBNAIL_SIDE)
    passband = np.hypot(frequencies, frequencies[:, None]) * THUMBNAIL_SIDE <= MAX_FREQUENCY
    phases = cross_power / (np.abs(cross_power) + 1e-3) * passband / passband.sum()
    # The inverse transform, evaluated only at these half-pixel shifts.
    shifts = np.linspace(-MAX_SHIFT, MAX_SHIFT, 4 * MAX_SHIFT + 1)
    basis = np.exp(2j * np.pi * np.outer(shifts, frequencies))
    return (basis @ phases @ basis.T).real.max((1, 2))


def _has_static_background(pairs: np.ndarray) -> np.ndarray:
    """Return whether most edges are unchanged, for (pairs, 2, 32, 32) images."""
    gradients = np.hypot(*np.gradient(pairs, axis=(2, 3))).max(1)
    is_edge = gradients >= MIN_EDGE_GRADIENT
    is_static = is_edge & (np.abs(pairs[:, 0] - pairs[:, 1]) <= MAX_STATIC_DIFFERENCE * gradients)
    min_static_count = np.maximum(MIN_STATIC_FRACTION * is_edge.sum((1, 2)), MIN_STATIC_PIXELS)
    return is_static.sum((1, 2)) >= min_static_count
