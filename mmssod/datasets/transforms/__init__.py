"""Augmentations on uint8 BGR images.

Each is an mmcv transform that reads and returns a dict with `img`. A geometric transform also
left-multiplies `homography_matrix` by its 3x3 matrix, which alone determines the box coordinates.
"""

from mmssod.datasets.transforms.color import ColourJitter, RandomBlur, RandomColourOp, RandomGrey
from mmssod.datasets.transforms.erasing import GreyPatches, NoisePatch
from mmssod.datasets.transforms.geometric import (
    RandomGeometricOp,
    RandomMirror,
    RandomZoom,
    Rescale,
)

__all__ = [
    'ColourJitter',
    'GreyPatches',
    'NoisePatch',
    'RandomBlur',
    'RandomColourOp',
    'RandomGeometricOp',
    'RandomGrey',
    'RandomMirror',
    'RandomZoom',
    'Rescale',
]
