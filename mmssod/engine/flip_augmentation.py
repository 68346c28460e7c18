"""Test-time augmentation: detecting on each image and on its mirror image."""

from dataclasses import replace
from typing import Any

import torch
from torchvision.ops import batched_nms

from mmssod.models import Boxes, TeacherStudent, View

NMS_IOU_THRESHOLD = 0.5  # as in MMDetection's default `tta_model`
FLIPPED_EDGE_ORDER = [2, 1, 0, 3]  # left, top, right, bottom, with left and right exchanged


class FlipAugmentation:
    """A proxy of `model` whose `detect` merges the boxes of both orientations by NMS."""

    def __init__(self, model: TeacherStudent) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _detect_flipped(self, view: View, role: str | None) -> Boxes:
        images = view.images.clone()
        for image, (_, width) in zip(images, view.shapes):
            image[..., :width] = image[..., :width].flip(-1)  # The padding stays on the right.
        boxes = self._model.detect(replace(view, images=images), role)
        xyxy, extras = boxes.xyxy[..., FLIPPED_EDGE_ORDER], dict(boxes.extras)
        xyxy[..., ::2] = view.sizes[:, None, :1] - xyxy[..., ::2]
        if 'sigmas' in extras:
            extras['sigmas'] = extras['sigmas'][..., FLIPPED_EDGE_ORDER]
        return replace(boxes, xyxy=xyxy, extras=extras)

    def detect(self, view: View, role: str | None = None) -> Boxes:
        """Return the merged detections of `role`, in the coordinates of `view`."""
        parts = [self._model.detect(view, role), self._detect_flipped(view, role)]
        tables = [
            dict(xyxy=part.xyxy, labels=part.labels, scores=part.scores, **part.extras)
            for part in parts
        ]
        merged: dict[str, list[torch.Tensor]] = {name: [] for name in tables[0]}
        for index in range(len(view)):
            columns = {
                name: torch.cat(
                    [table[name][index, part.valid[index]] for table, part in zip(tables, parts)]
                )
                for name in merged
            }
            rows = batched_nms(
                columns['xyxy'], columns['scores'], columns['labels'], NMS_IOU_THRESHOLD
            )
            for name, column in columns.items():
                merged[name].append(column[rows])
        return Boxes.from_lists(**merged)
