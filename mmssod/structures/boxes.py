"""Padded batches of boxes, and flat lists of regions.

Both are immutable and compare by identity, so they can be cache keys.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mmssod.structures import box_ops
from mmssod.utils import device

# Pixels. A box whose clipped width or height does not exceed this is outside the view.
MIN_VISIBLE_SIDE = 0.01

AnyRegions = TypeVar('AnyRegions', bound='Regions')


def get_covering_indices(mask: Tensor) -> Tensor:
    """Return ascending flat indices that include every True entry of `mask`.

    They are exact on a CPU. Elsewhere they list all entries, which avoids a host synchronization,
    so the caller must still apply `mask` to its results.
    """
    if device.is_on_cpu(mask):
        return mask.flatten().nonzero()[:, 0]
    return torch.arange(mask.numel(), device=mask.device)


@dataclass(frozen=True, eq=False)
class Boxes:
    """The boxes of a batch, padded to (images, rows); there is always at least one row.

    A subset only clears entries of `valid`, so a row index always identifies the same object.

    Attributes:
        xyxy: (images, rows, 4) coordinates in pixels.
        labels: (images, rows) class indices.
        scores: (images, rows) confidences.
        valid: (images, rows) mask, False for padding and for rejected boxes.
        extras: Additional (images, rows, ...) tensors, such as `sigmas`.
    """

    xyxy: Tensor
    labels: Tensor
    scores: Tensor
    valid: Tensor
    extras: Mapping[str, Tensor] = field(default_factory=dict)

    @staticmethod
    def from_lists(
        xyxy: Sequence[Tensor],
        labels: Sequence[Tensor],
        scores: Sequence[Tensor],
        **extras: Sequence[Tensor],
    ) -> 'Boxes':
        """Pad lists of one (boxes, ...) tensor per image to a batch."""

        def pad_column(column: Sequence[Tensor]) -> Tensor:
            padding_row = column[0].new_zeros(1, *column[0].shape[1:])
            return pad_sequence([*column, padding_row], batch_first=True)[:-1]

        valid = pad_column([torch.ones_like(image, dtype=torch.bool) for image in labels])
        columns = {name: pad_column(column) for name, column in extras.items()}
        return Boxes(pad_column(xyxy), pad_column(labels), pad_column(scores), valid, columns)

    def where(self, mask: Tensor) -> 'Boxes':
        """Return the subset where the (images, rows) `mask` is True."""
        return replace(self, valid=self.valid & mask)

    def trim_padding(self) -> 'Boxes':
        """Drop the trailing rows that are valid in no image. It causes a host synchronization."""
        one_based_indices = torch.arange(1, self.valid.shape[1] + 1, device=self.valid.device)
        rows = slice(None), slice(max(int((self.valid * one_based_indices).max()), 1))
        extras = {name: column[rows] for name, column in self.extras.items()}
        return Boxes(
            self.xyxy[rows], self.labels[rows], self.scores[rows], self.valid[rows], extras
        )

    def transform(self, matrices: Tensor, sizes: Tensor, min_visible: float = 0) -> 'Boxes':
        """Transform and clip the boxes; those outside the target images become invalid.

        Args:
            matrices: (images, 3, 3) affine transforms.
            sizes: (images, 2) width and height of the target images.
            min_visible: A valid box keeps more than this fraction of its area after clipping.
        """
        unclipped = box_ops.transform_boxes(self.xyxy, matrices[:, None])
        xyxy = box_ops.clip_boxes(unclipped, sizes[:, None])
        is_visible = (box_ops.get_box_sizes(xyxy) > MIN_VISIBLE_SIDE).all(-1)
        if min_visible:
            is_visible &= box_ops.box_area(xyxy) > min_visible * box_ops.box_area(unclipped)
        return replace(self, xyxy=xyxy, valid=self.valid & is_visible)

    def regions(self) -> 'Regions':
        """Return the valid rows as a flat list. It causes a host synchronization."""
        return self._select_regions(*self.valid.nonzero(as_tuple=True))

    def get_covering_regions(self) -> 'Regions':
        """Return `regions()` on a CPU, and all rows elsewhere; see `get_covering_indices`."""
        indices, row_count = get_covering_indices(self.valid), self.valid.shape[1]
        return self._select_regions(indices // row_count, indices % row_count)

    def _select_regions(self, images: Tensor, rows: Tensor) -> 'Regions':
        return Regions(images, rows, self.xyxy[images, rows], self.labels[images, rows])


@dataclass(frozen=True, eq=False)
class Regions:
    """A flat list of regions in a view, each associated with one row of a `Boxes`."""

    images: Tensor
    rows: Tensor  # negative for background
    xyxy: Tensor
    labels: Tensor  # the number of classes for background

    def __len__(self) -> int:
        return len(self.images)

    def select(self: AnyRegions, indices: Tensor) -> AnyRegions:
        """Return the regions at `indices`."""
        columns = {column.name: getattr(self, column.name)[indices] for column in fields(self)}
        return type(self)(**columns)


@dataclass(frozen=True, eq=False)
class RoISample(Regions):
    """The RoIs that a two-stage detector sampled for training."""

    ious: Tensor  # with the matched box
    is_box: Tensor  # the RoI is that box itself, not a proposal
    valid: Tensor  # False for padding, which only `sample(boxes, allow_padding=True)` returns
