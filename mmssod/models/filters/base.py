"""The base class of pseudo-box filters."""

from torch import Tensor

from mmssod.models.component import Component
from mmssod.models.detectors.step import Step
from mmssod.structures.boxes import Boxes


class Filter(Component):
    """Maps pseudo boxes to a mask. A filter set is the AND of its filters, in config order."""

    @property
    def min_score(self) -> float:
        """Boxes with a score at or below this value never pass, so the teacher can drop them."""
        return 0.0

    def forward(self, step: Step, boxes: Boxes) -> Tensor:
        """Select the pseudo boxes to keep.

        Args:
            step: the current training step.
            boxes: pseudo boxes in the weak view. `boxes.valid` reflects the preceding filters.

        Returns:
            A boolean mask of the boxes to keep, (images, rows).
        """
        raise NotImplementedError
