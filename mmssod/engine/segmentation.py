"""Instance outlines for detected boxes, from SAM."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from mmssod.models.component import DetectorInfo
from mmssod.models.refiners import SamRefiner

# SAM's mask logits have a stride of 4, so a box must span many input pixels to get a shape.
MIN_BOX_FRACTION = 1 / 16  # of the long side of SAM's input window
MIN_WINDOW_SIDE = 128


def select_windows(boxes: np.ndarray, width: int, height: int) -> np.ndarray:
    """Return the image region in which to segment each box, shape (num_boxes, 4).

    A box gets the whole image, unless it is small in it. It then gets a square of 1/4, 1/16, ...
    of the long side, from a grid with a stride of half the square, so that neighbors share one.
    """
    size = np.array([width, height])
    box_sides = (boxes[:, 2:] - boxes[:, :2]).max(1, keepdims=True)
    largest_sides = np.maximum(box_sides / MIN_BOX_FRACTION, 4 * MIN_WINDOW_SIDE)
    levels = np.ceil(np.log2(size.max() / largest_sides) / 2).clip(min=0)
    sides = np.ceil(size.max() / 4**levels)
    centers, extents = (boxes[:, :2] + boxes[:, 2:]) / 2, np.minimum(sides, size)
    starts = ((np.round(centers / (sides / 2)) - 1) * sides // 2).clip(0, size - extents)
    return np.hstack([starts, starts + extents]).astype(int)


class Segmenter:
    """Predicts a polygon for each box.

    Args:
        refiner_cfgs: A config's `model.refiners`. Its `SamRefiner`, if any, names the model.
        device: Where SAM runs.
    """

    def __init__(self, refiner_cfgs: Mapping[str, Any] | None, device: torch.device | str) -> None:
        cfgs = (cfg for cfg in (refiner_cfgs or {}).values() if cfg)
        cfg: Any = next((cfg for cfg in cfgs if cfg.get('type') == SamRefiner.__name__), {})
        self.sam = SamRefiner(
            **{key: cfg[key] for key in ('checkpoint', 'input_size') if key in cfg}
        )
        self.sam.setup(DetectorInfo(1, None))
        with torch.random.fork_rng([]):
            self.sam.to(device).load_network()

    @torch.no_grad()
    def compute_polygons(self, image: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """Return an object array with the (num_points, 2) outline of each box, in pixels.

        Args:
            image: (height, width, 3) uint8 BGR.
            boxes: (num_boxes, 4) x1, y1, x2, y2 in pixels.
        """
        polygons = np.empty(len(boxes), object)
        windows = select_windows(boxes, *image.shape[1::-1])
        for window in np.unique(windows, axis=0):
            (x1, y1, x2, y2), origin, size = window, window[:2], window[2:] - window[:2]
            rows = np.flatnonzero((windows == window).all(1))
            prompts = (boxes[rows] - np.tile(origin, 2)) / np.tile(size, 2)
            features = self.sam.encode(image[y1:y2, x1:x2])
            for row, polygon in zip(rows, self.sam.predict_polygons(features, prompts)):
                polygons[row] = (polygon * size + origin).astype(np.float32)
        return polygons
