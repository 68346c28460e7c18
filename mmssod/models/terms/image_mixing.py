"""Single normalized images with boxes, and MixPL's mixup, mosaic and erasing.

Padded and erased pixels are 0, which is the mean color after normalization.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mmssod.structures import box_ops
from mmssod.structures.boxes import Boxes
from mmssod.structures.view import View
from mmssod.utils.device import make_device_tensor


class AnnotatedImage(NamedTuple):
    """One image and its boxes."""

    pixels: Tensor  # (3, height, width), with no padding
    xyxy: Tensor  # (boxes, 4)
    labels: Tensor  # (boxes,)

    @property
    def shape(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[2]


def split_view(view: View, boxes: Boxes) -> list[AnnotatedImage]:
    """Split a batch into unpadded images with their valid boxes."""
    return [
        AnnotatedImage(pixels[:, :height, :width], xyxy[valid], labels[valid])
        for pixels, (height, width), xyxy, labels, valid in zip(
            view.images, view.shapes, boxes.xyxy, boxes.labels, boxes.valid
        )
    ]


def collate_images(images: Sequence[AnnotatedImage], size_divisor: int) -> tuple[View, Boxes]:
    """Pad images to a common multiple of `size_divisor`, and batch them.

    Returns:
        A view with identity matrices, because it has no single original image, and its boxes.
    """
    shapes = [image.shape for image in images]
    height, width = (max(sides) + -max(sides) % size_divisor for sides in zip(*shapes))
    batch = images[0].pixels.new_zeros(len(images), height, width, 3).permute(0, 3, 1, 2)
    for canvas, image in zip(batch, images):
        canvas[:, : image.shape[0], : image.shape[1]] = image.pixels
    view = View.from_images(batch, shapes)
    _, xyxy, labels = zip(*images)
    return view, Boxes.from_lists(xyxy, labels, [torch.ones_like(boxes[:, 0]) for boxes in xyxy])


def _overlay_images(
    images: Sequence[AnnotatedImage], offsets: Sequence[tuple[int, int]], opacity: float
) -> AnnotatedImage:
    """Sum `images` times `opacity`, with their top-left corners at the (x, y) `offsets`."""
    ends = [(y + image.shape[0], x + image.shape[1]) for image, (x, y) in zip(images, offsets)]
    canvas = images[0].xyxy.new_zeros(*map(max, zip(*ends)), 3).permute(2, 0, 1)
    for image, (x, y), (bottom, right) in zip(images, offsets, ends):
        canvas[:, y:bottom, x:right].add_(image.pixels, alpha=opacity)
    xyxy = [
        image.xyxy + make_device_tensor(offset * 2, image.xyxy)
        for image, offset in zip(images, offsets)
    ]
    return AnnotatedImage(canvas, torch.cat(xyxy), torch.cat([image.labels for image in images]))


def apply_mixup(first: AnnotatedImage, second: AnnotatedImage) -> AnnotatedImage:
    """Average two images, aligned at the top-left corner, and concatenate their boxes."""
    return _overlay_images([first, second], [(0, 0), (0, 0)], opacity=0.5)


def _resize_image(image: AnnotatedImage, factor: float) -> AnnotatedImage:
    height, width = (max(round(side * factor), 1) for side in image.shape)
    pixels = F.interpolate(image.pixels[None].float(), (height, width), mode='bilinear')[0]
    scale_factor = make_device_tensor(
        [width / image.shape[1], height / image.shape[0]] * 2, image.xyxy
    )
    return AnnotatedImage(pixels, image.xyxy * scale_factor, image.labels)


def apply_mosaic(images: Sequence[AnnotatedImage], factor: float) -> AnnotatedImage:
    """Resize four images by `factor`, and tile them in a 2x2 grid in row-major order."""
    tiles = [_resize_image(image, factor) for image in images]
    x, y = max(tiles[0].shape[1], tiles[2].shape[1]), max(tiles[0].shape[0], tiles[1].shape[0])
    return _overlay_images(tiles, [(0, 0), (x, 0), (0, y), (x, y)], opacity=1)


def erase_patches(
    image: AnnotatedImage, patches: Sequence[Sequence[int]], max_covered: float
) -> AnnotatedImage:
    """Set rectangular patches to 0, and drop the boxes that they occlude.

    Args:
        image: the input, which is not modified.
        patches: rectangles as (x1, y1, x2, y2), in pixels.
        max_covered: a box is dropped if at least this fraction of its area is erased.

    Returns:
        The erased image with the remaining boxes.
    """
    xyxy = image.xyxy
    erase_mask = xyxy.new_zeros(image.shape)
    for x1, y1, x2, y2 in patches:
        erase_mask[y1:y2, x1:x2].fill_(1)
    rows = box_ops.compute_axis_coverage(xyxy[:, 1], xyxy[:, 3], image.shape[0])
    columns = box_ops.compute_axis_coverage(xyxy[:, 0], xyxy[:, 2], image.shape[1])
    erased_areas = ((rows @ erase_mask) * columns).sum(1)
    keep_mask = erased_areas < max_covered * box_ops.get_box_sizes(xyxy).prod(1)
    return AnnotatedImage(image.pixels * (1 - erase_mask), xyxy[keep_mask], image.labels[keep_mask])
