"""Detections on the images of an `ImageSet`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Detections:
    """One row per box, in pixels of the original image."""

    images: np.ndarray  # (boxes,) int64: index into the image set
    boxes: np.ndarray  # (boxes, 4) x1 y1 x2 y2
    scores: np.ndarray
    labels: np.ndarray  # (boxes,) int64: index into the set's classes
    sigmas: np.ndarray | None = None  # (boxes, 4) left, top, right, bottom, if the head has them
    polygons: np.ndarray | None = None  # (boxes,) objects: each outline as (points, 2) x, y

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: np.ndarray | slice) -> 'Detections':
        columns = vars(self).items()
        return Detections(**{name: array[rows] for name, array in columns if array is not None})

    @staticmethod
    def concatenate(parts: Sequence['Detections']) -> 'Detections':
        names = [name for name, column in vars(parts[0]).items() if column is not None]
        return Detections(
            **{name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        )
