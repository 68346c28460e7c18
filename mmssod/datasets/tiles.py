"""Training on tiles: image sets in which each tile is an image, and the order of their epochs."""

from contextlib import suppress
from dataclasses import replace
from itertools import chain, groupby

import numpy as np

from mmssod.data.files import map_files
from mmssod.data.image_set import ImageSet, PackedPaths, compute_offsets
from mmssod.data.images import UnreadableImageError, read_size
from mmssod.data.load import LoadedData
from mmssod.data.pixel_cache import GROUP_BYTES
from mmssod.data.tile_paths import format_tile_path, parse_tile_path
from mmssod.data.tiling import Tiling

# A cut box stays if this fraction of the object is visible, or if it covers as much of the tile.
MIN_VISIBLE_FRACTION = 0.2
# Smaller boxes, as a fraction of the tile side, are invisible on the pyramid's upper levels.
MIN_COARSE_BOX_SIDE = 1 / 32
# The passes of an epoch over files that exceed the pixel cache. Each pass decodes them again.
MAX_PASS_COUNT, MIN_TILES_PER_DECODE = 8, 32


def tile_data(data: LoadedData, tiling: Tiling | None) -> LoadedData:
    """Return `data` with its training images replaced by tiles. Validation images stay whole."""
    labeled, unlabeled = (tile_images(images, tiling) for images in (data.labeled, data.unlabeled))
    return replace(data, labeled=labeled, unlabeled=unlabeled)


def tile_images(images: ImageSet, tiling: Tiling | None) -> ImageSet:
    """Return all tiles of `images` with their clipped boxes, or `images` if `tiling` is None.

    Only headers are read. An image that fits in one tile, or is unreadable, keeps its path.
    """
    if tiling is None or not len(images):
        return images
    paths = list(images.paths)
    all_windows, box_counts, all_rows, all_boxes = [], [], [np.zeros(0, int)], [np.zeros((0, 4))]
    for index, size in enumerate(map_files(_read_size_or_zero, paths, 'Reading image sizes')):
        size = size if all(size) else tuple(images.sizes[index])
        windows = tiling.compute_windows(*size) if all(size) else np.zeros((1, 4), int)
        rows = np.arange(*images.offsets[index : index + 2])
        counts = np.zeros(len(windows), int)
        if len(rows):
            # The annotations may have been made on a resized copy of the file.
            boxes = images.boxes[rows] * np.tile(size / images.sizes[index], 2)
            for tile_index, window in enumerate(windows):
                kept_rows, clipped = _clip_boxes(
                    boxes, window, (window[2:] - window[:2] > tiling.size)
                )
                counts[tile_index] = len(kept_rows)
                all_rows.append(rows[kept_rows])
                all_boxes.append(clipped)
        all_windows.append(windows)
        box_counts.append(counts)
    tile_paths = chain.from_iterable(
        [format_tile_path(path, window) for window in windows.tolist()]
        if len(windows) > 1
        else [path]
        for path, windows in zip(paths, all_windows)
    )
    windows, rows, boxes = map(np.concatenate, (all_windows, all_rows, all_boxes))
    return ImageSet(
        PackedPaths(tile_paths),
        (windows[:, 2:] - windows[:, :2]).astype(np.int32),
        np.arange(len(windows)),
        compute_offsets(np.concatenate(box_counts)),
        images.classes,
        boxes,
        images.labels[rows],
        (boxes[:, 2:] - boxes[:, :2]).prod(1),
        images.crowd[rows],
        images.difficult[rows],
    )


def _read_size_or_zero(path: str) -> tuple[int, int]:
    with suppress(UnreadableImageError):  # Training reports the images that it samples.
        return read_size(path)
    return 0, 0


def _clip_boxes(
    boxes: np.ndarray, window: np.ndarray, is_coarse: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (K,) indices of the (N, 4) `boxes` that a tile keeps, and those in its pixels."""
    tile_size = window[2:] - window[:2]
    clipped = (boxes - np.tile(window[:2], 2)).clip(0, np.tile(tile_size, 2))
    sizes = clipped[:, 2:] - clipped[:, :2]
    # An object longer than the tile can show at most the tile's length.
    max_visible_areas = np.minimum(boxes[:, 2:] - boxes[:, :2], tile_size).prod(1)
    is_kept = sizes.prod(1) > MIN_VISIBLE_FRACTION * max_visible_areas
    if is_coarse.any():
        is_kept &= sizes.max(1) >= MIN_COARSE_BOX_SIDE * tile_size.max()
    return np.flatnonzero(is_kept), clipped[is_kept]


class TileEpochSampler:
    """Samples the epochs of a set of tiles.

    An epoch has every tile with an object, and a new sample of the others. It visits the source
    files in groups that fit in the pixel cache. If there are several groups, it makes several
    passes, each with a part of every file's tiles: a group's tiles can outnumber the samples of a
    whole run, which would then see no other file.

    Args:
        tiles: The result of `tile_images`, or a selection from it in the same order.
        max_background: The maximum fraction of an epoch without an object. It has no effect on a
            set without boxes.
    """

    def __init__(self, tiles: ImageSet, max_background: float = 1) -> None:
        has_object = np.bincount(tiles.box_images[~tiles.crowd], minlength=len(tiles)) > 0
        self._foreground, self._background = np.flatnonzero(has_object), np.flatnonzero(~has_object)
        self._background_count = len(self._background)
        if len(self._foreground) and max_background < 1:
            limit = round(len(self._foreground) * max_background / (1 - max_background))
            self._background_count = min(self._background_count, limit)
        tile_counts, file_bytes = [], []
        for _, entries in groupby(map(parse_tile_path, tiles.paths), lambda entry: entry[0]):
            extent_bytes = [3 * window[2] * window[3] if window else 0 for _, window in entries]
            tile_counts.append(len(extent_bytes))
            file_bytes.append(max(extent_bytes))
        self._file_bytes = np.array(file_bytes, np.int64)
        self._file_indices = np.repeat(np.arange(len(tile_counts)), tile_counts)

    def __len__(self) -> int:
        return len(self._foreground) + self._background_count

    def sample_order(self, generator: np.random.Generator) -> np.ndarray:
        """Return the tile indices of one epoch."""
        background = generator.permutation(self._background)[: self._background_count]
        order = generator.permutation(np.concatenate([self._foreground, background]))
        group_count = int(self._file_bytes.sum()) // GROUP_BYTES + 1
        pass_limit = len(order) // (MIN_TILES_PER_DECODE * len(self._file_bytes))
        pass_count = max(min(pass_limit, group_count, MAX_PASS_COUNT), 1)
        parts = np.array_split(order, pass_count)
        return np.concatenate([self._sort_by_group(part, group_count, generator) for part in parts])

    def _sort_by_group(
        self, order: np.ndarray, group_count: int, generator: np.random.Generator
    ) -> np.ndarray:
        """Assign the files to random groups, and sort the tile indices `order` by group."""
        file_order = generator.permutation(len(self._file_bytes))
        # Groups of equal size, so that the last one is not a single file.
        cumulative_bytes = np.cumsum(self._file_bytes[file_order])
        groups = (cumulative_bytes * group_count // (cumulative_bytes[-1] + 1))[
            np.argsort(file_order)
        ]
        return order[np.argsort(groups[self._file_indices[order]], kind='stable')]
