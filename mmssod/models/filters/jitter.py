"""SoftTeacher's box jitter, which estimates localization uncertainty from perturbed boxes."""

from dataclasses import replace

import torch
from mmdet.registry import MODELS
from torch import Tensor

from mmssod.models.adapters import Adapter
from mmssod.models.detectors.step import Step
from mmssod.models.filters.base import Filter
from mmssod.structures import box_ops
from mmssod.structures.boxes import Boxes
from mmssod.utils.validation import validate_integer, validate_number


@MODELS.register_module()
class JitterFilter(Filter):
    """Keeps boxes whose jittered copies the teacher regresses to consistent coordinates.

    Args:
        thr: the upper bound on standard deviation / side, averaged over the four coordinates.
        copies: the number of jittered copies per box.
        noise: the standard deviation of the jitter, as a fraction of the box's side.
    """

    needs = ('rois',)

    def __init__(self, thr: float = 0.02, copies: int = 10, noise: float = 0.06) -> None:
        super().__init__()
        self.thr = validate_number("JitterFilter's thr", thr, 0)
        self.copies = validate_integer("JitterFilter's copies", copies, 2)
        self.noise = validate_number("JitterFilter's noise", noise, 0, 1)

    def compute_uncertainty(self, teacher: Adapter, boxes: Boxes) -> Tensor:
        """Compute the localization uncertainty of each box.

        Args:
            teacher: the adapter that refines the jittered copies.
            boxes: boxes in the adapter's view.

        Returns:
            The value that is compared with `thr`, (images, rows); infinite in invalid rows.
        """
        uncertainties = torch.full_like(boxes.scores, torch.inf)
        regions = boxes.get_covering_regions()
        if len(regions) == 0:
            return uncertainties
        jittered = regions.select(
            torch.arange(len(regions), device=uncertainties.device).tile(self.copies)
        )
        scale = self.noise * box_ops.get_coordinate_scales(jittered.xyxy).clamp(min=1)
        jittered = replace(jittered, xyxy=jittered.xyxy + torch.randn_like(jittered.xyxy) * scale)
        std, mean = torch.std_mean(teacher.refine(jittered).view(self.copies, -1, 4), dim=0)
        relative_std = (std / box_ops.get_coordinate_scales(mean).clamp(min=1)).mean(1)
        uncertainties.index_put_((regions.images, regions.rows), relative_std)
        return uncertainties.masked_fill_(~boxes.valid, torch.inf)

    def forward(self, step: Step, boxes: Boxes) -> Tensor:
        return self.compute_uncertainty(step.teacher('weak'), boxes) < self.thr
