"""RUPL's head for FCOS."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models import FCOSHead
from mmdet.registry import MODELS
from mmdet.utils import reduce_mean
from mmengine.structures import InstanceData
from torch import Tensor, nn

from mmssod.models.heads.quality import EdgeOffsetCoder
from mmssod.models.losses.uncertainty import uncertainty_loss
from mmssod.utils.validation import validate_number


def _flatten_levels(levels: Sequence[Tensor]) -> Tensor:
    """Flatten (images, 4, H, W) maps to (locations, 4) in FCOS's order: level, image, y, x."""
    return torch.cat([level.permute(0, 2, 3, 1).reshape(-1, 4) for level in levels])


@MODELS.register_module()
class UncertaintyFCOSHead(FCOSHead):
    """An FCOS head that also predicts a sigma for the left, top, right and bottom box edge.

    `forward` is inherited, so the weights without `conv_sigma` load into an `FCOSHead`.

    Args:
        uncertainty_weight: lambda_unc, the weight of the log-variance regularizer.
    """

    quality_name = 'sigmas'

    def __init__(self, uncertainty_weight: float = 0.25, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.uncertainty_weight = validate_number('uncertainty_weight', uncertainty_weight, 0)
        self.conv_sigma = nn.Conv2d(self.feat_channels, 4, 3, padding=1)

    def init_weights(self) -> None:
        super().init_weights()
        for parameter in self.conv_sigma.parameters():
            nn.init.zeros_(parameter)

    def forward_with_regression_features(
        self, levels: Sequence[Tensor]
    ) -> tuple[tuple, list[Tensor]]:
        """Run `forward`, and capture the input of `conv_reg`, which `conv_sigma` shares.

        Args:
            levels: the neck's outputs, each (images, in_channels, H, W).

        Returns:
            The outputs of `forward`, and one (images, feat_channels, H, W) tensor per level.
        """
        regression_features: list[Tensor] = []
        with self.conv_reg.register_forward_pre_hook(
            lambda _, inputs: regression_features.append(inputs[0])
        ):
            return self(levels), regression_features

    def compute_sigma_loss(
        self,
        distances: Sequence[Tensor],
        log_variances: Sequence[Tensor],
        annotations: Sequence[InstanceData],
    ) -> Tensor:
        """Compute RUPL's Eq. 7, averaged over the edges of the positive locations.

        The regression errors are detached: only FCOS's IoU loss trains the boxes.

        Args:
            distances: the predicted edge distances of each level, (images, 4, H, W).
            log_variances: the outputs of `conv_sigma`, with the same shapes.
            annotations: the ground truth of each image.

        Returns:
            A scalar loss.
        """
        featmap_sizes = [level.shape[2:] for level in distances]
        points = self.prior_generator.grid_priors(featmap_sizes, device=distances[0].device)
        labels, targets = (
            torch.cat(per_level) for per_level in self.get_targets(points, annotations)
        )
        (positive_indices,) = (labels < self.num_classes).nonzero(as_tuple=True)
        targets, predicted = (
            targets[positive_indices],
            _flatten_levels(distances).detach()[positive_indices],
        )
        # The unit is a tenth of the box's side, as in the two-stage head, so that one sigma
        # threshold applies to both.
        unit = (targets[:, :2] + targets[:, 2:]).tile(2) / EdgeOffsetCoder.SCALE
        errors = F.smooth_l1_loss(predicted / unit, targets / unit, reduction='none')
        losses = uncertainty_loss(
            errors, _flatten_levels(log_variances)[positive_indices], self.uncertainty_weight
        )
        num_positives = reduce_mean(errors.new_full((), len(positive_indices))).clamp(min=1)
        return losses.sum() / (4 * num_positives)
