"""A batch of augmented images, with the geometry that maps boxes to and from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmssod.structures import box_ops
from mmssod.structures.boxes import Boxes
from mmssod.utils.device import make_device_tensor

if TYPE_CHECKING:
    from mmdet.models import DetDataPreprocessor


def is_labeled_view(view: str) -> bool:
    """Return whether `view` reads labeled images, which its name prefix 'labeled' marks."""
    return view.startswith('labeled')


def normalize_pixels(pixels: Tensor, preprocessor: 'DetDataPreprocessor') -> Tensor:
    """Convert (..., 3) uint8 BGR pixels to float32 in the preprocessor's color order and scale."""
    images = (pixels.flip(-1) if preprocessor._channel_conversion else pixels).float()
    if preprocessor._enable_normalize:
        return images.sub_(preprocessor.mean.flatten()).div_(preprocessor.std.flatten())
    return images


@dataclass(frozen=True, eq=False)
class View:
    """One augmentation of a batch of images, normalized, padded and on the device."""

    images: Tensor  # (images, 3, height, width), channels last
    shapes: list[tuple[int, int]]  # height and width without the padding
    sizes: Tensor  # (images, 2): the same as width and height, on the device
    matrices: Tensor  # (images, 3, 3): from the original image to this view
    inverses: Tensor
    boxes: Boxes | None = None  # the annotations, in a labeled view
    min_visible: float = 0  # a box needs more than this fraction of its area in the view
    originals: Boxes | None = None  # the annotations in the original images, before clipping

    @staticmethod
    def from_batch(
        batch: Mapping[str, Any], preprocessor: 'DetDataPreprocessor', canvas_step: int = 0
    ) -> 'View':
        """Normalize and pad a `collate_view` batch on the device, as `preprocessor` would.

        A positive `canvas_step` replaces the preprocessor's `pad_size_divisor`.
        """
        tensors = {
            name: value.to(preprocessor.device, non_blocking=True)
            for name, value in batch.items()
            if isinstance(value, Tensor)
        }
        pixels, sizes, matrices = tensors['pixels'], tensors['sizes'], tensors['matrices']
        divisor = canvas_step or preprocessor.pad_size_divisor
        pixels = F.pad(pixels, (0, 0, 0, -pixels.shape[2] % divisor, 0, -pixels.shape[1] % divisor))
        images = normalize_pixels(pixels, preprocessor)
        is_padding_row = torch.arange(images.shape[1], device=images.device) >= sizes[:, 1:]
        is_padding_column = torch.arange(images.shape[2], device=images.device) >= sizes[:, :1]
        images.masked_fill_(
            (is_padding_row[:, :, None] | is_padding_column[:, None])[..., None],
            preprocessor.pad_value,
        )
        boxes = originals = None
        min_visible = batch.get('min_visible', 0)
        if 'boxes' in tensors:
            valid = tensors['labels'] >= 0
            labels = tensors['labels'].clamp(min=0)
            originals = Boxes(tensors['boxes'], labels, valid.float(), valid)
            boxes = originals.transform(matrices, sizes, min_visible)
        shapes = [(height, width) for height, width in batch['shapes']]
        images, inverses = images.permute(0, 3, 1, 2), tensors['inverses']
        return View(images, shapes, sizes, matrices, inverses, boxes, min_visible, originals)

    @staticmethod
    def from_images(images: Tensor, shapes: list[tuple[int, int]]) -> 'View':
        """Wrap normalized and padded (images, 3, height, width) inputs, with identity matrices."""
        identity = torch.eye(3, device=images.device).expand(len(images), 3, 3)
        sizes = make_device_tensor(shapes, identity).flip(1)
        return View(images, shapes, sizes, identity, identity)

    def __len__(self) -> int:
        return len(self.images)

    def get_transforms_to(self, other: 'View') -> Tensor:
        """Return the (images, 3, 3) transforms from this view to `other`, of the same images."""
        return box_ops.compose_transforms(other.matrices, self.inverses)
