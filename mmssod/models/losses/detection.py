"""The RoI classification losses of SoftTeacher and Unbiased Teacher."""

import torch
import torch.nn.functional as F
from mmdet.models.losses import weight_reduce_loss
from mmdet.registry import MODELS
from torch import Tensor, nn

from mmssod.utils.validation import validate_number


def compute_weighted_mean(losses: Tensor, weights: Tensor | None = None) -> Tensor:
    """Reduce losses as SoftTeacher does: sum(weights * losses) / max(sum(weights), 1).

    Args:
        losses: (N,).
        weights: (N,), or None for the unweighted mean.

    Returns:
        A scalar; 0 if N is 0.
    """
    if weights is None:
        return losses.sum() / max(len(losses), 1)
    return (weights * losses).sum() / weights.sum().clamp(min=1)


def softmax_focal_loss(logits: Tensor, labels: Tensor, gamma: float) -> Tensor:
    """Compute Unbiased Teacher's focal loss, -(1 - p)^gamma * log p.

    Args:
        logits: (N, classes + 1).
        labels: target class indices, (N,).
        gamma: the focusing exponent.

    Returns:
        The loss of each row, (N,).
    """
    cross_entropy = F.cross_entropy(logits, labels, reduction='none')
    # For gamma < 1 the derivative of the power is infinite at 0, so p = 1 would give NaN.
    one_minus_p = (-torch.expm1(-cross_entropy)).clamp(min=1e-12)
    return one_minus_p**gamma * cross_entropy


@MODELS.register_module()
class SoftmaxFocalLoss(nn.Module):
    """`softmax_focal_loss` as a box head's `loss_cls`."""

    def __init__(self, gamma: float = 1.5, loss_weight: float = 1.0) -> None:
        super().__init__()
        self.gamma = validate_number("SoftmaxFocalLoss's gamma", gamma, 0)
        self.loss_weight = validate_number("SoftmaxFocalLoss's loss_weight", loss_weight, 0)

    def forward(
        self,
        logits: Tensor,
        labels: Tensor,
        weight: Tensor | None = None,
        avg_factor: float | None = None,
        reduction_override: str | None = None,
    ) -> Tensor:
        losses = self.loss_weight * softmax_focal_loss(logits, labels, self.gamma)
        return weight_reduce_loss(losses, weight, reduction_override or 'mean', avg_factor)
