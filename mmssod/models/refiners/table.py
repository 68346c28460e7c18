"""The refined boxes of one round, and their use as a step's pseudo-label candidates."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mmssod.structures import box_ops
from mmssod.structures.boxes import Boxes
from mmssod.structures.view import View

COLUMN_COUNT = 6  # x1, y1, x2, y2 in the original image's pixels, score, label


@dataclass(frozen=True)
class RefinedBatch:
    """The refined boxes of a batch's unlabeled images, on the host.

    Attributes:
        rows: for each image, (N, 6); see `COLUMN_COUNT`.
        is_replaced: (images, num_classes) bool, where `rows` replace the teacher's detections.
    """

    rows: list[Tensor]
    is_replaced: Tensor

    def get_candidates(self, view: View, detect: Callable[[], Boxes], needs_extras: bool) -> Boxes:
        """Return the refined boxes in `view`, with the teacher's boxes for the remaining classes.

        Args:
            view: the weak view of the images.
            detect: runs the teacher on `view`. It is called only if the result is needed.
            needs_extras: whether to give each refined box the `extras`, such as sigmas, of the
                teacher's box that overlaps it most.
        """
        device = view.images.device
        rows = [image.to(device, non_blocking=True) for image in self.rows]
        columns = zip(*((image[:, :4], image[:, 5].long(), image[:, 4]) for image in rows))
        refined = Boxes.from_lists(*columns).transform(view.matrices, view.sizes)
        if self.is_replaced.all() and not needs_extras:
            return refined
        detections = detect()
        ious = box_ops.pairwise_iou(refined.xyxy, detections.xyxy) * detections.valid[:, None]
        nearest_indices = torch.arange(len(view), device=device)[:, None], ious.argmax(2)
        extras = {
            name: torch.cat([column[nearest_indices], column], dim=1)
            for name, column in detections.extras.items()
        }
        is_replaced = self.is_replaced.to(device, non_blocking=True).gather(1, detections.labels)
        parts = refined, detections.where(~is_replaced)
        merged = {
            name: torch.cat([getattr(part, name) for part in parts], dim=1)
            for name in ('xyxy', 'labels', 'scores', 'valid')
        }
        return Boxes(**merged, extras=extras)


@dataclass(frozen=True)
class RefinedBoxTable:
    """One round's boxes.

    Attributes:
        rows: by the image's index among the unlabeled images, (N, 6); see `COLUMN_COUNT`.
        classes: (num_classes,) bool, the classes for which any refiner is enabled.
    """

    rows: Mapping[int, Tensor]
    classes: Tensor

    def state_dict(self) -> dict[str, Any]:
        """Return the table as four tensors, which load much faster than one for each image."""
        return dict(
            indices=torch.tensor(list(self.rows), dtype=torch.long),
            counts=torch.tensor([len(image) for image in self.rows.values()], dtype=torch.long),
            rows=torch.cat([torch.zeros(0, COLUMN_COUNT), *self.rows.values()]),
            classes=self.classes,
        )

    @staticmethod
    def from_state_dicts(*states: Mapping[str, Any]) -> 'RefinedBoxTable':
        """Return the union of the tables that gave these `state_dict` results."""
        rows: dict[int, Tensor] = {}
        for state in states:
            rows.update(
                zip(state['indices'].tolist(), state['rows'].split(state['counts'].tolist()))
            )
        return RefinedBoxTable(rows, states[0]['classes'])

    def get_batch(self, indices: Sequence[int | None]) -> RefinedBatch | None:
        """Return these images' boxes, or None if the table has none of the images."""
        is_present = torch.tensor([index in self.rows for index in indices], dtype=torch.bool)
        if not is_present.any():
            return None
        empty = torch.zeros(0, COLUMN_COUNT)
        rows = [empty if index is None else self.rows.get(index, empty) for index in indices]
        return RefinedBatch(rows, is_present[:, None] & self.classes)
