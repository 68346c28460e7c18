"""Inference of an MMDetection detector as a module that `torch.export` captures."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models import DETR, BaseDetector, FCOSHead, RetinaHead
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from torch import Tensor, nn

from mmssod.errors import UserError
from mmssod.export import onnx_ops as ops
from mmssod.models.adapters import TwoStageAdapter
from mmssod.models.adapters.rpn import is_standard_nms

DetectionTensors = tuple[Tensor, Tensor, Tensor]  # boxes, scores, labels


def _flatten_level(feature_map: Tensor, channel_count: int) -> Tensor:
    return feature_map.permute(0, 2, 3, 1).reshape(-1, channel_count)


def _clip_boxes(boxes: Tensor, size: Tensor) -> Tensor:
    return torch.minimum(boxes.clamp(min=0), size.repeat(2))


def _has_min_size(boxes: Tensor, cfg: Any) -> Tensor:
    min_size = cfg.get('min_bbox_size', -1)
    min_size = min_size if min_size >= 0 else -torch.inf
    return (boxes[:, 2] - boxes[:, 0] > min_size) & (boxes[:, 3] - boxes[:, 1] > min_size)


def _compute_priors(generator: Any, level: int, width: int, rows: Tensor) -> Tensor:
    """Return the anchors (rows, 4) or points (rows, 2) at `rows` of a level's `grid_priors`."""
    prior_count = generator.num_base_priors[level]
    cells = rows.div(prior_count, rounding_mode='trunc')
    y = cells.div(width, rounding_mode='trunc')
    xy, stride = torch.stack([cells - y * width, y], dim=1), torch.tensor(generator.strides[level])
    if not hasattr(generator, 'base_anchors'):
        return (xy.float() + generator.offset) * stride.float()
    return generator.base_anchors[level][rows - cells * prior_count] + (xy * stride).repeat(1, 2)


class OnnxGraph(nn.Module):
    """The network, box decoding and NMS, with dynamic input sizes."""

    def __init__(self, network: BaseDetector, scale: Sequence[int]) -> None:
        super().__init__()
        self.network, self.scale = network, sorted(scale)
        head: Any = getattr(network, 'bbox_head', None)
        self.is_detr = isinstance(network, DETR)
        self.is_two_stage = TwoStageAdapter.supports_detector(network)
        is_one_stage = type(head) in (RetinaHead, FCOSHead) and head.use_sigmoid_cls
        self.cfg = getattr(network.roi_head if self.is_two_stage else head, 'test_cfg', None) or {}
        has_nms = (self.is_two_stage or is_one_stage) and is_standard_nms(self.cfg)
        if not (self.is_detr or has_nms):
            raise UserError(
                '--onnx covers Faster R-CNN, RetinaNet and FCOS with their default heads and NMS, '
                f'and DETR, but not this {type(network).__name__}: export without it, and use '
                'MMDeploy.'
            )

    def forward(
        self, pixels: Tensor, size: Tensor, original_size: Tensor, min_score: Tensor
    ) -> DetectionTensors:
        """Detect objects in one image.

        Args:
            pixels: the resized, normalized and padded image, (1, 3, rows, D, columns, D) for the
                `pad_size_divisor` D. This form tells `torch.export` that D divides each side.
            size: the width and height of the resized image without padding, (2,).
            original_size: those before resizing, (2,).
            min_score: the score threshold, (1,).

        Returns:
            Boxes in the original's pixels (num_boxes, 4), scores and labels (num_boxes,).
        """
        feature_maps = self.network.extract_feat(pixels.flatten(4, 5).flatten(2, 3))
        if self.is_detr:
            boxes, scores, labels = self._predict_queries(feature_maps, size)
            keep = (scores > min_score).nonzero()[:, 0]
        else:
            predict = self._predict_two_stage if self.is_two_stage else self._predict_one_stage
            boxes, scores, labels = predict(feature_maps, size, min_score)
            keep = ops.batched_nms(boxes, scores, labels, self.scale[1], self.cfg)
        boxes = _clip_boxes(boxes[keep] * (original_size / size).repeat(2), original_size)
        return boxes, scores[keep], labels[keep]

    def _predict_queries(self, feature_maps: Sequence[Tensor], size: Tensor) -> DetectionTensors:
        # Equal shapes disable the padding mask. Padding of less than one stride would mask no cell.
        sample = DetDataSample(metainfo=dict(img_shape=(1, 1), batch_input_shape=(1, 1)))
        head = self.network.bbox_head
        outputs = head(**self.network.forward_transformer(feature_maps, [sample]))
        logits, boxes = (layer_outputs[-1, 0] for layer_outputs in outputs)
        max_count = self.cfg.get('max_per_img', len(logits))
        if head.loss_cls.use_sigmoid:
            scores, indices = logits.sigmoid().flatten().topk(max_count)
            rows, labels = indices // head.num_classes, indices % head.num_classes
        else:
            scores, labels = logits.softmax(1)[:, :-1].max(1)
            scores, rows = scores.topk(max_count)
            labels = labels[rows]
        return bbox_cxcywh_to_xyxy(boxes[rows]) * size.repeat(2), scores, labels

    @staticmethod
    def _decode_dense_head(
        head: Any, feature_maps: Sequence[Tensor], size: Tensor, cfg: Any
    ) -> list[Tensor]:
        """Return the box, score, label, level and centerness of the top-k scores per level."""
        logits, offsets, *centerness = head(feature_maps)
        level_outputs, num_classes = [], head.cls_out_channels
        for level in range(len(logits)):
            flat_logits = _flatten_level(logits[level], 1)[:, 0]
            top_indices = ops.select_top_k(flat_logits, cfg.get('nms_pre', -1))
            rows, scores = (
                top_indices.div(num_classes, rounding_mode='trunc'),
                flat_logits[top_indices].sigmoid(),
            )
            priors = _compute_priors(head.prior_generator, level, logits[level].shape[3], rows)
            boxes = head.bbox_coder.decode(priors, _flatten_level(offsets[level], 4)[rows])
            columns = [
                _clip_boxes(boxes, size),
                scores,
                top_indices - rows * num_classes,
                rows * 0 + level,
            ]
            level_outputs.append(
                columns
                + [
                    _flatten_level(level_maps[level], 1)[rows, 0].sigmoid()
                    for level_maps in centerness
                ]
            )
        return [torch.cat(column) for column in zip(*level_outputs)]

    def _predict_one_stage(
        self, feature_maps: Sequence[Tensor], size: Tensor, min_score: Tensor
    ) -> DetectionTensors:
        head = self.network.bbox_head
        boxes, scores, labels, _, *centerness = self._decode_dense_head(
            head, feature_maps, size, self.cfg
        )
        keep = ((scores > min_score) & _has_min_size(boxes, self.cfg)).nonzero()[:, 0]
        scores = scores * centerness[0] if centerness else scores
        return boxes[keep], scores[keep], labels[keep]

    def _predict_proposals(
        self, feature_maps: Sequence[Tensor], size: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return proposals (num_proposals, 4), never empty, and a float mask of the valid ones."""
        cfg = self.network.rpn_head.test_cfg
        boxes, scores, _, level_ids = self._decode_dense_head(
            self.network.rpn_head, feature_maps, size, cfg
        )
        valid_mask = _has_min_size(boxes, cfg).float()
        boxes = boxes * valid_mask[:, None]
        keep = ops.batched_nms(boxes, scores * valid_mask, level_ids, self.scale[1], cfg)
        return boxes[keep], valid_mask[keep]

    def _predict_two_stage(
        self, feature_maps: Sequence[Tensor], size: Tensor, min_score: Tensor
    ) -> DetectionTensors:
        proposals, valid_mask = self._predict_proposals(feature_maps, size)
        extractor, head = self.network.roi_head.bbox_roi_extractor, self.network.roi_head.bbox_head
        layers = extractor.roi_layers
        roi_levels = extractor.map_roi_levels(F.pad(proposals, [1, 0]), len(layers))
        level_indices = [(roi_levels == level).nonzero()[:, 0] for level in range(len(layers))]
        roi_features = [
            ops.roi_align(feature_map, proposals[roi_indices], layer)
            for feature_map, roi_indices, layer in zip(feature_maps, level_indices, layers)
        ]
        order, num_classes = torch.cat(level_indices), head.num_classes
        logits, offsets = head(torch.cat(roi_features))
        scores = (logits.softmax(1)[:, :num_classes] * valid_mask[order][:, None]).reshape(-1)
        if head.reg_class_agnostic:
            offsets = offsets.repeat(1, num_classes)
        priors = proposals[order].repeat(1, num_classes).reshape(-1, 4)
        torch._check(priors.shape[0] != 0)  # The box coder branches on it.
        boxes = _clip_boxes(head.bbox_coder.decode(priors, offsets.reshape(-1, 4)), size)
        keep = (scores > min_score).nonzero()[:, 0]
        return boxes[keep], scores[keep], keep % num_classes
