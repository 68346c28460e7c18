"""Tiled inference with any model: the caller supplies the function that detects on a batch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import batched, groupby

import numpy as np

from mmssod.data.config import MIN_TILE_SIDE
from mmssod.data.detections import Detections
from mmssod.data.tiling import Tiling, merge_tile_boxes
from mmssod.utils.validation import validate_integer

# An image is far larger than the training images from this ratio of side lengths up.
OVERSIZE_RATIO = 3
# If the training images' size is unknown, the ratio is to the model's input, and must be higher.
OVERSIZE_RATIO_TO_SCALE = 6


def detect_tiled(
    image: np.ndarray,
    tiling: Tiling,
    detect: Callable[[list[np.ndarray]], list[Detections]],
    batch_size: int = 8,
) -> Detections:
    """Detect on each tile of an (H, W, 3) image, and merge the results.

    Args:
        detect: Maps up to `batch_size` crops of one shape to their detections, in crop pixels.
            The crops are views of `image`.

    Returns:
        The detections in image pixels, by decreasing score, with an image index of 0. A merged box
        has the `sigmas` of its best detection.
    """
    windows = tiling.compute_windows(*image.shape[1::-1])
    crops = (image[y1:y2, x1:x2] for x1, y1, x2, y2 in windows)
    per_tile_detections = [
        detections
        for _, level_crops in groupby(crops, np.shape)
        for batch in batched(level_crops, batch_size)
        for detections in detect(list(batch))
    ]
    tile_indices = np.repeat(
        np.arange(len(per_tile_detections)), list(map(len, per_tile_detections))
    )
    tile_detections = Detections.concatenate(per_tile_detections)
    rows, boxes, scores = merge_tile_boxes(
        windows, tile_indices, tile_detections.boxes, tile_detections.scores, tile_detections.labels
    )
    return replace(
        tile_detections[rows],
        images=np.zeros_like(rows),
        boxes=boxes.astype(np.float32),
        scores=scores,
    )


def resolve_tiling(
    tile: bool | int | None, training_tiling: Tiling | None, scale: Sequence[int]
) -> Tiling | None:
    """Return the tiling that the option `tile` selects.

    Args:
        tile: None for `training_tiling`; False for no tiles; True for `training_tiling`, or else
            tiles of `scale`, which are not resized; or the side of a tile in pixels.
        training_tiling: The model's `data.tiling`.
        scale: The model's `data.scale`.
    """
    if tile is None or tile is False:
        return training_tiling if tile is None else None
    tiling = training_tiling or Tiling((max(scale), min(scale)))
    if tile is True:
        return tiling
    side = validate_integer('tile', tile, MIN_TILE_SIDE)
    return replace(tiling, size=(side, side))


def describe_oversized_image(
    size: Sequence[int], scale: Sequence[int], training_size: Sequence[int] | None = None
) -> str | None:
    """Return a message if an image of `size` is far larger than the training images, else None.

    Args:
        size: The image's width and height.
        scale: The model's `data.scale`.
        training_size: The median width and height of the labeled images, if known.
    """
    downscale_factor = _compute_size_ratio(size, scale)
    if training_size is None:
        is_oversized = downscale_factor >= OVERSIZE_RATIO_TO_SCALE
    else:
        is_oversized = (
            min(downscale_factor, _compute_size_ratio(size, training_size)) >= OVERSIZE_RATIO
        )
    if not is_oversized:
        return None
    return (
        f'An image of {size[0]} x {size[1]} pixels is downscaled by a factor of '
        f'{downscale_factor:.0f} to data.scale={tuple(scale)}, so small objects may be missed: '
        'pass --tile (tile=True in Python) to detect on tiles at full resolution.'
    )


def _compute_size_ratio(size: Sequence[int], reference: Sequence[int]) -> float:
    return max(side / limit for side, limit in zip(sorted(size), sorted(reference)))
