"""Deciding from the labeled boxes whether a generated config tiles its images, and how."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mmssod.apis.config_generation import sizing
from mmssod.data.image_set import ImageSet
from mmssod.data.load import LoadedData
from mmssod.data.tiling import Tiling

MIN_SCALE_RATIO = 1.5  # Tiles must show the objects this much larger than whole images do.
LARGE_BOX_QUANTILE = 0.9
LARGE_BOXES_PER_TILE_SIDE = 4
OVERLAP_RANGE = (0.2, 0.4)


class TilingChoice(NamedTuple):
    section: dict[str, Any]  # `data.tiling`
    scale: tuple[int, int]  # `data.scale`
    tiles: ImageSet  # of the labeled images
    epoch_size: int  # the labeled tiles in an epoch
    max_detections: int  # per whole image, for the evaluator
    comment: str


def choose_tiling(
    data: LoadedData, scale: Sequence[int], max_pixels: int | None
) -> TilingChoice | None:
    """Return a tiling if small boxes are too small at the largest allowed scale, else None.

    Args:
        data: The labeled and validation images.
        scale: The recipe's `data.scale`.
        max_pixels: The preset's limit on the pixels of an input; None if its scale is fixed.
    """
    images = data.labeled
    if not max_pixels:
        return None
    untiled_scale = sizing.choose_image_scale(images, scale, max_pixels)
    resized_side = sizing.compute_small_box_side(sizing.compute_box_sizes(images, untiled_scale))
    box_sizes = (images.boxes[:, 2:] - images.boxes[:, :2])[~images.crowd]
    small_side = sizing.compute_small_box_side(box_sizes)
    scale_factor = min(sizing.TARGET_BOX_SIDE / small_side, 1)
    if (
        resized_side >= sizing.MIN_BOX_SIDE
        or scale_factor * small_side < MIN_SCALE_RATIO * resized_side
    ):
        return None

    from mmssod.datasets.tiles import TileEpochSampler, tile_images  # imports PyTorch

    large_side = float(np.quantile(box_sizes.max(1), LARGE_BOX_QUANTILE))
    input_side = max(LARGE_BOXES_PER_TILE_SIDE * large_side * scale_factor, min(scale))
    input_side = 32 * min(math.ceil(input_side / 32), math.isqrt(max_pixels) // 32)
    tile_side = round(input_side / scale_factor)
    overlap = round(float(np.clip(large_side / tile_side, *OVERLAP_RANGE)), 2)
    use_pyramid = bool(box_sizes.max() > tile_side)
    tiling = Tiling((tile_side, tile_side), overlap, use_pyramid)
    tiles = tile_images(images, tiling)
    max_box_count = max(np.diff(part.offsets).max(initial=0) for part in (images, data.val))
    return TilingChoice(
        dict(size=tile_side, overlap=overlap, pyramid=use_pyramid),
        (input_side, input_side),
        tiles,
        len(TileEpochSampler(tiles, tiling.max_background)),
        100 * math.ceil(3 * max_box_count / 100),
        f'Small boxes would be {resized_side:.0f} pixels across in a downscaled image, so images '
        f'are split into tiles of {tile_side} x {tile_side} pixels.',
    )
