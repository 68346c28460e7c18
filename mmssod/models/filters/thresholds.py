"""Filters that compare one of the teacher's outputs with a fixed threshold."""

from mmdet.registry import MODELS
from torch import Tensor

from mmssod.models.detectors.step import Step
from mmssod.models.filters.base import Filter
from mmssod.structures import box_ops
from mmssod.structures.boxes import Boxes
from mmssod.utils.validation import validate_number


@MODELS.register_module()
class ScoreFilter(Filter):
    """Keeps boxes whose score exceeds `thr`."""

    def __init__(self, thr: float) -> None:
        super().__init__()
        self.thr = validate_number("ScoreFilter's thr", thr, 0, 1)

    @property
    def min_score(self) -> float:
        return self.thr

    def forward(self, step: Step, boxes: Boxes) -> Tensor:
        return boxes.scores > self.thr


@MODELS.register_module()
class SizeFilter(Filter):
    """Keeps boxes whose sides both exceed `min_side` pixels of the original image."""

    def __init__(self, min_side: float) -> None:
        super().__init__()
        self.min_side = validate_number("SizeFilter's min_side", min_side, 0)

    def forward(self, step: Step, boxes: Boxes) -> Tensor:
        original = box_ops.transform_boxes(boxes.xyxy, step.views['weak'].inverses[:, None])
        return (box_ops.get_box_sizes(original) > self.min_side).all(-1)


@MODELS.register_module()
class SigmaFilter(Filter):
    """RUPL (Eq. 8): keeps boxes whose mean sigma over the four edges is below `thr`."""

    needs = ('sigmas',)

    def __init__(self, thr: float = 0.5) -> None:
        super().__init__()
        self.thr = validate_number("SigmaFilter's thr", thr, 0)

    def forward(self, step: Step, boxes: Boxes) -> Tensor:
        return boxes.extras['sigmas'].mean(-1) < self.thr


@MODELS.register_module()
class IoUFilter(Filter):
    """Keeps boxes whose predicted IoU, on the head's scale of 0 to 1, is above `thr`."""

    needs = ('ious',)

    def __init__(self, thr: float = 0.8) -> None:
        super().__init__()
        self.thr = validate_number("IoUFilter's thr", thr, 0, 1)

    def forward(self, step: Step, boxes: Boxes) -> Tensor:
        return boxes.extras['ious'] > self.thr
