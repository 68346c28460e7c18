"""Single-stage detectors with a dense head, such as FCOS and RetinaNet."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import torch
from mmdet.models import (
    AutoAssignHead,
    BaseDetector,
    FCOSHead,
    FreeAnchorRetinaHead,
    SingleStageDetector,
)
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.utils import unpack_gt_instances
from torch import Tensor

from mmssod.models.adapters.base import Adapter, Targets
from mmssod.models.adapters.rpn import is_standard_nms
from mmssod.models.heads.fcos import UncertaintyFCOSHead
from mmssod.models.layers.pyramid import FeaturePyramid
from mmssod.models.losses.uncertainty import log_variance_to_sigma
from mmssod.models.task_modules.nms import compute_nms_mask
from mmssod.structures import box_ops
from mmssod.structures.boxes import Boxes
from mmssod.utils.device import make_device_tensor

# The mean of a 7x7 RoIAlign with 2x2 samples per bin equals one bin with 14x14 samples.
EMBEDDING_SAMPLING_RATIO = 14
# Heads whose losses combine classification and localization.
JOINT_LOSS_HEADS = (AutoAssignHead, FreeAnchorRetinaHead)


def _inherits_methods(module: object, parent: type, *methods: str) -> bool:
    return all(getattr(type(module), name, None) is getattr(parent, name) for name in methods)


def _has_standard_decoding(head: BaseDenseHead) -> bool:
    """Return whether `head` decodes like FCOS and RetinaNet, which `detect` does in batches."""
    method_names = ('predict_by_feat', '_predict_by_feat_single', '_bbox_post_process')
    return (
        _inherits_methods(head, BaseDenseHead, *method_names)
        and head.use_sigmoid_cls
        and not getattr(head.loss_cls, 'custom_cls_channels', False)
        and head.bbox_coder.encode_size == 4
        and is_standard_nms(head.test_cfg)
    )


def _get_pyramid_strides(head: BaseDenseHead) -> list[int]:
    """Return the strides if all levels have equal channels and each stride doubles, else []."""
    if not hasattr(head, 'prior_generator') or not isinstance(head.in_channels, int):
        return []
    strides = [stride for stride, _ in head.prior_generator.strides]
    return (
        strides
        if all(coarse_stride == 2 * fine_stride for fine_stride, coarse_stride in pairwise(strides))
        else []
    )


def _flatten_levels(levels: Sequence[Tensor], outputs_per_prior: int) -> Tensor:
    """Flatten (images, C, H, W) maps to (images, priors, outputs_per_prior)."""
    return torch.cat(
        [level.permute(0, 2, 3, 1).reshape(len(level), -1, outputs_per_prior) for level in levels],
        dim=1,
    )


def _rank_within_groups(scores: Tensor, groups: Tensor) -> Tensor:
    """Return the rank of each of the (N,) scores within its group, 0 for the highest."""
    order = scores.argsort(descending=True, stable=True)
    sorted_groups, group_order = groups[order].sort(stable=True)
    ranks = torch.arange(len(scores), device=scores.device) - torch.searchsorted(
        sorted_groups, sorted_groups
    )
    return torch.empty_like(ranks).index_copy_(0, order[group_order], ranks)


class DenseAdapter(Adapter):
    """Runs a dense head once, and passes its outputs to `loss_by_feat` for each set of boxes."""

    @classmethod
    def supports_detector(cls, detector: BaseDetector) -> bool:
        is_standard = _inherits_methods(detector, SingleStageDetector, 'loss', 'predict')
        return is_standard and _inherits_methods(
            detector.bbox_head, BaseDenseHead, 'loss', 'predict'
        )

    @classmethod
    def get_capabilities(cls, detector: BaseDetector) -> set[str]:
        head = detector.bbox_head
        capabilities = {
            'embeddings': bool(_get_pyramid_strides(head)),
            'separate_sets': not isinstance(head, JOINT_LOSS_HEADS),
            'sigmas': isinstance(head, UncertaintyFCOSHead) and _has_standard_decoding(head),
        }
        return {name for name, is_supported in capabilities.items() if is_supported}

    @classmethod
    def get_embedding_size(cls, detector: BaseDetector) -> int:
        return detector.bbox_head.in_channels

    @property
    def head(self) -> BaseDenseHead:
        return self.detector.bbox_head

    @cached_property
    def _levels(self) -> tuple[Tensor, ...]:
        return self.extract_features()

    @cached_property
    def features(self) -> tuple[Tensor, ...]:
        return tuple(level.float() for level in self._levels)

    @cached_property
    def pyramid(self) -> FeaturePyramid:
        return FeaturePyramid(self._levels)

    @cached_property
    def _head_outputs(self) -> tuple[list[list[Tensor]], list[Tensor]]:
        """The head's outputs, each a list of levels, and the inputs of `conv_sigma` if any."""
        levels = self._levels
        with self.autocast():
            if isinstance(self.head, UncertaintyFCOSHead):
                outputs, regression_features = self.head.forward_with_regression_features(levels)
            else:
                outputs, regression_features = self.head(levels), []
        if not _has_standard_decoding(self.head):
            # The head may call `view` on its outputs, which fails for channels-last tensors.
            outputs = tuple([level.contiguous() for level in output] for output in outputs)
        # A head creates priors in its outputs' dtype, and bfloat16 integers are exact only to 256.
        return [[level.float() for level in output] for output in outputs], regression_features

    @cached_property
    def _log_variances(self) -> list[Tensor]:
        with self.autocast():
            return [self.head.conv_sigma(level).float() for level in self._head_outputs[1]]

    def _embed(self, image_indices: Tensor, xyxy: Tensor) -> Tensor:
        strides = _get_pyramid_strides(self.head)
        # As in Faster R-CNN, a box is pooled from the level where it spans 14 to 28 cells.
        return self.pyramid.roi_align(
            image_indices, xyxy, strides, 1, EMBEDDING_SAMPLING_RATIO, 14 * strides[0]
        ).flatten(1)

    def compute_native_losses(self, boxes: Boxes) -> dict[str, Tensor]:
        annotations, ignored, metas = unpack_gt_instances(self.make_data_samples(boxes))
        return self.reduce_losses(
            self.head.loss_by_feat(*self._head_outputs[0], annotations, metas, ignored)
        )

    def losses(self, targets: Targets) -> dict[str, Tensor]:
        losses = super().losses(targets)
        if targets.is_labeled and isinstance(self.head, UncertaintyFCOSHead):
            annotations = unpack_gt_instances(self.make_data_samples(targets.reg))[0]
            distances = self._head_outputs[0][1]
            losses['sigma'] = self.head.compute_sigma_loss(
                distances, self._log_variances, annotations
            )
        return losses

    def detect(self, min_score: float = 0.0) -> Boxes:
        head, cfg = self.head, self.head.test_cfg
        # Computed outside no_grad, because the losses share the cached outputs and their graph.
        outputs, regression_features = self._head_outputs
        if not _has_standard_decoding(head):
            metas = [sample.metainfo for sample in self.make_data_samples()]
            with torch.no_grad():
                predictions = head.predict_by_feat(*outputs, batch_img_metas=metas, rescale=False)
            return self.instances_to_boxes(predictions, min_score)
        logits, deltas, *centerness = outputs
        log_variances = self._log_variances if regression_features else []
        with torch.no_grad():
            # Centerness only lowers a score, so the class probability must exceed `min_score`.
            image_indices, prior_indices, labels, scores = self._select_candidates(
                logits, min_score
            )
            if centerness:
                scores = (
                    scores
                    * _flatten_levels(centerness[0], 1)[image_indices, prior_indices, 0].sigmoid()
                )
            xyxy = self._decode_boxes(deltas, image_indices, prior_indices)
            has_min_size = (box_ops.get_box_sizes(xyxy) > cfg.get('min_bbox_size', -1)).all(1)
            (keep,) = ((scores > min_score) & has_min_size).nonzero(as_tuple=True)
            groups = (image_indices * head.num_classes + labels)[keep]
            keep = keep[compute_nms_mask(xyxy[keep], scores[keep], groups, cfg.nms.iou_threshold)]

            ranks = _rank_within_groups(scores[keep], image_indices[keep])
            max_detections = min(int(ranks.max()) + 1, cfg.max_per_img) if len(ranks) else 1

            def pad_per_image(column: Tensor) -> Tensor:
                # Detections beyond `max_detections` go to one extra row, which is dropped.
                padded = column.new_zeros(len(self.view), max_detections + 1, *column.shape[1:])
                padded[image_indices[keep], ranks.clamp(max=max_detections)] = column[keep]
                return padded[:, :max_detections].contiguous()

            extras = {}
            if log_variances:
                extras['sigmas'] = pad_per_image(
                    log_variance_to_sigma(
                        _flatten_levels(log_variances, 4)[image_indices, prior_indices]
                    )
                )
            scores = pad_per_image(scores)
            return Boxes(pad_per_image(xyxy), pad_per_image(labels), scores, scores > 0, extras)

    def _select_candidates(self, logits: Sequence[Tensor], min_score: float) -> list[Tensor]:
        """Select the top `nms_pre` (prior, class) pairs per image and level.

        Returns:
            Their image indices, prior indices, labels and probabilities, each (candidates,).
        """
        cfg, num_classes = self.head.test_cfg, self.head.num_classes
        min_logit = torch.tensor(max(min_score, cfg.get('score_thr', 0.0))).logit().item()
        flat_logits = _flatten_levels(logits, num_classes)
        image_indices, prior_indices, labels = (flat_logits > min_logit).nonzero(as_tuple=True)
        columns = [
            image_indices,
            prior_indices,
            labels,
            flat_logits[image_indices, prior_indices, labels].sigmoid(),
        ]
        if not 0 < cfg.get('nms_pre', -1) < len(image_indices):
            return columns
        level_ends = make_device_tensor(
            [level[0].numel() // num_classes for level in logits], prior_indices
        ).cumsum(0)
        groups = image_indices * len(logits) + torch.bucketize(
            prior_indices.contiguous(), level_ends, right=True
        )
        (top_indices,) = (_rank_within_groups(columns[-1], groups) < cfg.nms_pre).nonzero(
            as_tuple=True
        )
        return [column[top_indices] for column in columns]

    def _decode_boxes(
        self, deltas: Sequence[Tensor], image_indices: Tensor, prior_indices: Tensor
    ) -> Tensor:
        head = self.head
        if isinstance(head, FCOSHead) and head.norm_on_bbox and head.training:
            # In training mode, the distances are in units of strides instead of pixels.
            deltas = [level * stride for level, stride in zip(deltas, head.strides)]
        featmap_sizes = [level.shape[2:] for level in deltas]
        priors = torch.cat(
            head.prior_generator.grid_priors(featmap_sizes, device=prior_indices.device)
        )
        xyxy = head.bbox_coder.decode(
            priors[prior_indices], _flatten_levels(deltas, 4)[image_indices, prior_indices]
        )
        return box_ops.clip_boxes(xyxy.nan_to_num(0), self.view.sizes[image_indices])
