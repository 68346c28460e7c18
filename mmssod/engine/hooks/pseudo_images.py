"""Draws the pseudo boxes that a training step has used."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from PIL import ImageOps
from torch import Tensor, nn

from mmssod.data.detections import Detections
from mmssod.models import Boxes, TeacherStudent
from mmssod.visualization.drawing import draw_detections

MAX_IMAGES = 4
PANEL_SIZE = 384  # pixels


class PseudoBoxRecorder:
    """Records each filter set's result on the model's next batch, with forward hooks.

    Running the filters again instead would advance their state.

    Args:
        model: The model in training.
        weak_view: The batch's weak view, from `collate_view`.
    """

    def __init__(self, model: TeacherStudent, weak_view: dict[str, Any]) -> None:
        self._view = weak_view
        self._boxes: dict[str, Boxes] = {}
        self._handles = [
            list(filters.values())[-1].register_forward_hook(partial(self._record_boxes, name))
            for name, filters in model.filters.items()
            if len(filters)
        ]

    def _record_boxes(self, name: str, module: nn.Module, inputs: tuple, mask: Tensor) -> None:
        self._boxes.setdefault(name, inputs[1].where(mask))

    def remove_hooks(self) -> None:
        for handle in self._handles:
            handle.remove()

    def draw_sets(self, classes: Sequence[str]) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each set's name, and a row of the batch's first images as an RGB array."""
        for name, boxes in self._boxes.items():
            panels = []
            for index, (height, width) in enumerate(self._view['shapes'][:MAX_IMAGES]):
                xyxy, scores, labels = (
                    column[index][boxes.valid[index]].cpu().numpy()
                    for column in (boxes.xyxy, boxes.scores, boxes.labels)
                )
                pixels = self._view['pixels'][index, :height, :width].cpu().numpy()
                detections = Detections(np.full_like(labels, index), xyxy, scores, labels)
                panel = draw_detections(pixels, detections, classes, 0, PANEL_SIZE)
                panels.append(np.asarray(ImageOps.pad(panel, (PANEL_SIZE, PANEL_SIZE))))
            yield name, np.hstack(panels)
