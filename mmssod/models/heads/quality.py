"""Box heads that also predict the localization quality of each box."""

from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models import Shared2FCBBoxHead
from mmdet.models.task_modules import BaseBBoxCoder
from mmdet.registry import MODELS, TASK_UTILS
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor, nn

from mmssod.errors import UserError
from mmssod.models.losses.uncertainty import log_variance_to_sigma, uncertainty_loss
from mmssod.structures import box_ops
from mmssod.utils.device import make_device_tensor
from mmssod.utils.validation import validate_number


def select_class_outputs(outputs: Tensor, labels: Tensor, outputs_per_class: int) -> Tensor:
    """Select each row's outputs for its label.

    Args:
        outputs: (N, classes * outputs_per_class), or (N, outputs_per_class) if class-agnostic.
        labels: class indices, (N,).
        outputs_per_class: the number of outputs per class.

    Returns:
        (N, outputs_per_class).
    """
    if outputs.shape[1] == outputs_per_class:
        return outputs
    return outputs.gather(
        1,
        labels[:, None] * outputs_per_class + torch.arange(outputs_per_class, device=labels.device),
    )


@TASK_UTILS.register_module()
class EdgeOffsetCoder(BaseBBoxCoder):
    """Encodes a box as its left, top, right and bottom offsets, in tenths of the RoI's side."""

    SCALE = 10.0

    def encode(self, bboxes: Tensor, gt_bboxes: Tensor) -> Tensor:
        """Return the offsets, (..., 4), from the RoIs `bboxes` to `gt_bboxes`, both (..., 4)."""
        bboxes = get_box_tensor(bboxes)
        return (
            (get_box_tensor(gt_bboxes) - bboxes)
            / box_ops.get_coordinate_scales(bboxes)
            * self.SCALE
        )

    def decode(
        self, bboxes: Tensor, bboxes_pred: Tensor, max_shape: tuple[int, int] | None = None
    ) -> Tensor:
        """Apply (..., 4) offsets to (..., 4) RoIs, and clip to `max_shape` (height, width)."""
        bboxes = get_box_tensor(bboxes)
        xyxy = bboxes + bboxes_pred / self.SCALE * box_ops.get_coordinate_scales(bboxes)
        # Edges are regressed independently, so x2 >= x1 and y2 >= y1 must be enforced.
        xyxy = torch.cat([xyxy[..., :2], torch.maximum(xyxy[..., :2], xyxy[..., 2:])], dim=-1)
        return (
            xyxy
            if max_shape is None
            else box_ops.clip_boxes(xyxy, make_device_tensor(max_shape[1::-1], xyxy))
        )


class QualityBBoxHead(Shared2FCBBoxHead):
    """A box head with a class-specific quality layer, trained on labeled images only.

    Args:
        outputs_per_class: the number of outputs of `fc_quality` per class.
    """

    quality_name: str  # its key in `Boxes.extras` and in predictions

    def __init__(self, outputs_per_class: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.outputs_per_class = outputs_per_class
        self.fc_quality = nn.Linear(self.reg_last_dim, outputs_per_class * self.num_classes)
        nn.init.zeros_(self.fc_quality.weight)
        nn.init.zeros_(self.fc_quality.bias)

    def predict_raw_quality(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Return the output of `fc_quality` for each RoI's label, (RoIs, outputs_per_class)."""
        return select_class_outputs(self.fc_quality(embeddings), labels, self.outputs_per_class)

    def predict_quality(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Predict the localization quality of each RoI.

        Args:
            embeddings: the output of the shared layers, (RoIs, channels).
            labels: class indices, (RoIs,).

        Returns:
            Sigmas, (RoIs, 4), or IoUs, (RoIs,), depending on the subclass.
        """
        raise NotImplementedError

    def compute_labeled_losses(
        self, embeddings: Tensor, labels: Tensor, box_losses: Tensor, ious: Tensor
    ) -> dict[str, Tensor]:
        """Compute the unreduced regression and quality losses on labeled images.

        Args:
            embeddings: the output of the shared layers, (RoIs, channels).
            labels: class indices, (RoIs,).
            box_losses: the unreduced `loss_bbox`, (RoIs, 4) or (RoIs, 1).
            ious: each RoI's IoU with its matched box, (RoIs,).

        Returns:
            Losses by name, each (RoIs, 4) or (RoIs, 1).
        """
        raise NotImplementedError


@MODELS.register_module()
class UncertaintyBBoxHead(QualityBBoxHead):
    """RUPL's box head, which predicts a sigma per class and box edge (Eq. 7).

    The scale of sigma depends on the box coder and the regression loss, so the head defines both,
    and `bbox_coder` and `loss_bbox` must be None.

    Args:
        uncertainty_weight: lambda_unc, the weight of the log-variance regularizer.
    """

    quality_name = 'sigmas'

    def __init__(
        self,
        uncertainty_weight: float = 0.25,
        bbox_coder: dict | None = None,
        loss_bbox: dict | None = None,
        **kwargs: Any,
    ) -> None:
        if bbox_coder is not None or loss_bbox is not None or kwargs.get('reg_decoded_bbox'):
            raise UserError(
                'UncertaintyBBoxHead defines its own box coder and loss, which determine the '
                'scale of sigma: set bbox_coder=None, loss_bbox=None and reg_decoded_bbox=False '
                f'in its config. Got bbox_coder={bbox_coder}, loss_bbox={loss_bbox} and '
                f'reg_decoded_bbox={kwargs.get("reg_decoded_bbox", False)}.'
            )
        super().__init__(
            outputs_per_class=4,
            bbox_coder=dict(type='EdgeOffsetCoder'),
            loss_bbox=dict(type='SmoothL1Loss', beta=1.0),
            **kwargs,
        )
        self.uncertainty_weight = validate_number('uncertainty_weight', uncertainty_weight, 0)

    def predict_quality(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        return log_variance_to_sigma(self.predict_raw_quality(embeddings, labels))

    def compute_labeled_losses(
        self, embeddings: Tensor, labels: Tensor, box_losses: Tensor, ious: Tensor
    ) -> dict[str, Tensor]:
        log_variance = self.predict_raw_quality(embeddings, labels)
        return {'bbox': uncertainty_loss(box_losses, log_variance, self.uncertainty_weight)}


@MODELS.register_module()
class IoUBBoxHead(QualityBBoxHead):
    """A box head that predicts each RoI's IoU, with [0.5, 1] mapped to [0, 1].

    The OCL paper's Table 5 compares it with `UncertaintyBBoxHead`.

    Args:
        iou_weight: the weight of the IoU prediction loss.
    """

    quality_name = 'ious'

    def __init__(self, iou_weight: float = 1.0, **kwargs: Any) -> None:
        super().__init__(outputs_per_class=1, **kwargs)
        self.iou_weight = validate_number('iou_weight', iou_weight, 0)

    def predict_quality(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        return self.predict_raw_quality(embeddings, labels)[:, 0].sigmoid()

    def compute_labeled_losses(
        self, embeddings: Tensor, labels: Tensor, box_losses: Tensor, ious: Tensor
    ) -> dict[str, Tensor]:
        targets = (2 * ious - 1).clamp(min=0)
        iou_losses = F.smooth_l1_loss(
            self.predict_quality(embeddings, labels), targets, reduction='none'
        )
        return {'bbox': box_losses, 'iou': self.iou_weight * iou_losses[:, None]}
