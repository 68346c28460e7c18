"""The detector's native losses, on annotations and on pseudo boxes."""

from typing import Any

import torch
from mmdet.registry import MODELS
from torch import Tensor

from mmssod.models.adapters import Targets
from mmssod.models.detectors.step import Step
from mmssod.models.terms.base import Output, Term, require_filter_set, require_unlabeled_view
from mmssod.structures.boxes import RoISample, get_covering_indices


@MODELS.register_module()
class LabeledDetection(Term):
    """The supervised loss."""

    views = ('labeled',)

    def prepare(self, step: Step) -> dict[str, Any]:
        boxes = step.annotations()
        targets = Targets(boxes, boxes, boxes, is_labeled=True)
        step.student('labeled').prepare(targets)
        return {'targets': targets}

    def forward(self, step: Step, targets: Targets) -> Output:
        return Output(step.student('labeled').losses(targets))


@MODELS.register_module()
class PseudoDetection(Term):
    """The detector's losses on a strong view, with the teacher's pseudo boxes as targets.

    Args:
        weight: lambda_unsup.
        cls: the filter set that trains classification, in the RPN too.
        reg: the filter set that trains box regression, or None to disable it.
        rpn_reg: the filter set that trains the RPN's regression, or None to disable it.
        soft_background: use SoftTeacher's RoI loss, which weights each background RoI by the
            teacher's background probability.
        view: the student's input view.
    """

    def __init__(
        self,
        weight: float = 1.0,
        cls: str = 'cls',
        reg: str | None = 'cls',
        rpn_reg: str | None = 'cls',
        soft_background: bool = False,
        view: str = 'strong',
    ) -> None:
        super().__init__(weight)
        self.cls = require_filter_set("PseudoDetection's cls", cls)
        self.reg, self.rpn_reg = reg, rpn_reg
        self.soft_background = soft_background
        self.view = require_unlabeled_view("PseudoDetection's view", view)
        self.views = ('weak', view)
        self.sets = tuple(name for name in (cls, reg, rpn_reg) if name is not None)
        if soft_background:
            self.needs += ('rois',)
        if len(set(self.sets)) > 1:
            self.needs += ('separate_sets',)

    def prepare(self, step: Step) -> dict[str, Any]:
        cls = step.pseudo(self.view, self.cls)
        reg, rpn_reg = (
            None if name is None else step.pseudo(self.view, name)
            for name in (self.reg, self.rpn_reg)
        )
        student = step.student(self.view)
        weights = None
        if self.soft_background:
            weights = self._compute_roi_weights(step, student.sample(cls, allow_padding=True))
        targets = Targets(cls, reg, rpn_reg, is_labeled=False, roi_weights=weights)
        student.prepare(targets)
        return {'targets': targets}

    def _compute_roi_weights(self, step: Step, sample: RoISample) -> Tensor:
        """Return (RoIs,) weights: 1 if positive, else the teacher's background probability."""
        is_negative = sample.rows < 0
        indices = get_covering_indices(is_negative)
        weak_view_rois = step.carry(sample.select(indices), self.view, 'weak')
        background_scores = step.teacher('weak').classify(weak_view_rois)[:, -1]
        weights = torch.ones_like(sample.ious).index_copy_(0, indices, background_scores)
        return torch.where(is_negative, weights, 1)

    def forward(self, step: Step, targets: Targets) -> Output:
        return Output(step.student(self.view).losses(targets))
