"""Faster R-CNN, batched over images and with each forward pass run once."""

from functools import cached_property

import torch
from mmcv.ops import RoIAlign
from mmdet.models import (
    BaseDetector,
    ConvFCBBoxHead,
    SingleRoIExtractor,
    StandardRoIHead,
    TwoStageDetector,
)
from torch import Tensor

from mmssod.models.adapters.base import Adapter, Targets
from mmssod.models.adapters.rpn import BatchedRPN, is_standard_nms
from mmssod.models.heads.quality import QualityBBoxHead, select_class_outputs
from mmssod.models.layers.fused import apply_linear_to_feature_maps
from mmssod.models.layers.pyramid import FeaturePyramid
from mmssod.models.losses.detection import compute_weighted_mean
from mmssod.models.task_modules import assignment, box_coding
from mmssod.models.task_modules.nms import compute_nms_mask, compute_padded_nms_mask
from mmssod.structures import box_ops
from mmssod.structures.boxes import AnyRegions, Boxes, Regions, RoISample
from mmssod.structures.view import View
from mmssod.utils import device


def _is_standard_extractor(extractor: SingleRoIExtractor) -> bool:
    if type(extractor) is not SingleRoIExtractor:
        return False
    layer = extractor.roi_layers[0]
    is_average = type(layer) is RoIAlign and layer.aligned and layer.pool_mode == 'avg'
    return is_average and layer.output_size[0] == layer.output_size[1]


def _is_standard_head(head: ConvFCBBoxHead) -> bool:
    method_names = ('forward', 'loss', 'get_targets', '_predict_by_feat_single')
    return (
        all(getattr(type(head), name) is getattr(ConvFCBBoxHead, name) for name in method_names)
        and head.num_shared_fcs > 0
        and head.num_cls_fcs == head.num_reg_fcs == 0
        and head.with_cls
        and head.with_reg
        and not (head.with_avg_pool or head.custom_cls_channels)
        and not getattr(head.loss_cls, 'use_sigmoid', False)
    )


class TwoStageAdapter(Adapter):
    """Reimplements Faster R-CNN's standard RPN and RoI head with batched operations."""

    def __init__(self, detector: BaseDetector, view: View, dtype: torch.dtype) -> None:
        super().__init__(detector, view, dtype)
        self.head: ConvFCBBoxHead = detector.roi_head.bbox_head
        self._use_triton: bool = getattr(detector, 'use_triton', False)
        self._samples: dict[Boxes, RoISample] = {}
        self._unpadded_samples: dict[Boxes, RoISample] = {}
        # For each unpadded sample, the padded one that contains it and its indices there.
        self._subsets: dict[Regions, tuple[RoISample, Tensor]] = {}
        self._positive_samples: dict[Boxes, tuple[RoISample, Tensor]] = {}

    @classmethod
    def supports_detector(cls, detector: BaseDetector) -> bool:
        if type(detector).loss is not TwoStageDetector.loss or not detector.with_rpn:
            return False
        roi_head, train_cfg, test_cfg = detector.roi_head, detector.train_cfg, detector.test_cfg
        return (
            type(roi_head) is StandardRoIHead
            and not roi_head.with_shared_head
            and BatchedRPN.supports_head(detector.rpn_head)
            and _is_standard_extractor(roi_head.bbox_roi_extractor)
            and _is_standard_head(roi_head.bbox_head)
            and assignment.supports_assigner_and_sampler(
                roi_head.bbox_assigner, roi_head.bbox_sampler
            )
            and train_cfg.rcnn.pos_weight <= 0
            and is_standard_nms(train_cfg.get('rpn_proposal', test_cfg.rpn))
            and is_standard_nms(test_cfg.rpn)
            and is_standard_nms(test_cfg.rcnn)
        )

    @classmethod
    def get_capabilities(cls, detector: BaseDetector) -> set[str]:
        head = detector.roi_head.bbox_head
        quality = {head.quality_name} if isinstance(head, QualityBBoxHead) else set()
        return {'embeddings', 'rois', 'separate_sets'} | quality

    @classmethod
    def get_embedding_size(cls, detector: BaseDetector) -> int:
        return detector.roi_head.bbox_head.fc_out_channels

    @cached_property
    def pyramid(self) -> FeaturePyramid:
        return FeaturePyramid(self.extract_features(), self._use_triton)

    @cached_property
    def features(self) -> tuple[Tensor, ...]:
        return tuple(level.float() for level in self.pyramid.get_levels())

    @cached_property
    def rpn(self) -> BatchedRPN:
        divisor = self.detector.data_preprocessor.pad_size_divisor
        return BatchedRPN(self.detector.rpn_head, self.pyramid, self.view, divisor)

    @cached_property
    def _training_proposals(self) -> tuple[Tensor, Tensor]:
        cfg = self.detector.train_cfg.get('rpn_proposal', self.detector.test_cfg.rpn)
        rpn = self.rpn  # Built outside no_grad, so that the cached features keep their graph.
        with self.autocast():
            return rpn.generate_proposals(cfg)

    def reserve(self, regions: AnyRegions) -> AnyRegions:
        return regions if regions in self._subsets else super().reserve(regions)

    def embed(self, regions: Regions) -> Tensor:
        if regions in self._subsets:
            sample, indices = self._subsets[regions]
            return super().embed(sample).index_select(0, indices)
        return super().embed(regions)

    def _embed(self, image_indices: Tensor, xyxy: Tensor) -> Tensor:
        extractor = self.detector.roi_head.bbox_roi_extractor
        layer = extractor.roi_layers[0]
        pooling_args = (layer.output_size[0], layer.sampling_ratio, extractor.finest_scale)
        pooled = self.pyramid.roi_align(
            image_indices, xyxy, extractor.featmap_strides, *pooling_args
        )
        first_fc, *other_fcs = self.head.shared_fcs
        with self.autocast():
            pooled = pooled.permute(0, 3, 1, 2)
            for conv in self.head.shared_convs:
                pooled = conv(pooled)
            hidden = apply_linear_to_feature_maps(pooled, first_fc).relu()
            for layer in other_fcs:
                hidden = layer(hidden).relu_()
        return hidden.float()

    def classify(self, regions: Regions) -> Tensor:
        return self.head.fc_cls(self.embed(regions)).softmax(1)

    def refine(self, regions: Regions) -> Tensor:
        deltas = self._predict_deltas(self.embed(regions), regions.labels)
        return self._decode_boxes(regions, deltas)

    def _predict_deltas(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        return select_class_outputs(self.head.fc_reg(embeddings), labels, 4)

    def _decode_boxes(self, regions: Regions, deltas: Tensor) -> Tensor:
        xyxy = box_coding.decode_boxes(self.head.bbox_coder, regions.xyxy, deltas)
        return box_ops.clip_boxes(xyxy, self.view.sizes[regions.images])

    def detect(self, min_score: float = 0.0) -> Boxes:
        rpn, cfg = self.rpn, self.detector.test_cfg.rcnn
        with torch.no_grad():
            with self.autocast():
                proposals, proposal_mask = rpn.generate_proposals(self.detector.test_cfg.rpn)
            batch_size, num_proposals = proposal_mask.shape
            proposal_image_indices = (
                torch.arange(batch_size * num_proposals, device=proposal_mask.device)
                // num_proposals
            )
            embeddings = self._embed(proposal_image_indices, proposals.view(-1, 4))
            scores = self.head.fc_cls(embeddings).softmax(1)[:, :-1] * proposal_mask.view(-1, 1)

            is_candidate = scores > max(min_score, cfg.score_thr)
            apply_nms = (
                self._decode_and_nms_sparse
                if device.is_on_cpu(scores)
                else self._decode_and_nms_dense
            )
            xyxy, pair_indices, scores = apply_nms(proposals, embeddings, scores * is_candidate)

            # Worth a host synchronization, as all later work is proportional to the row count.
            row_count = max(int((scores > 0).sum(1).max()), 1)
            scores, top_indices = scores.topk(
                min(row_count, cfg.max_per_img) if cfg.max_per_img > 0 else row_count
            )
            xyxy = xyxy.take_along_dim(top_indices[..., None], dim=1)
            pair_indices = pair_indices.gather(1, top_indices)
            labels, extras = pair_indices % self.head.num_classes, {}
            if isinstance(self.head, QualityBBoxHead):
                roi_indices = pair_indices.flatten() // self.head.num_classes
                quality = self.head.predict_quality(embeddings[roi_indices], labels.flatten())
                extras[self.head.quality_name] = quality.unflatten(0, labels.shape)
        return Boxes(xyxy, labels, scores, scores > 0, extras)

    def _decode_and_nms_sparse(
        self, proposals: Tensor, embeddings: Tensor, scores: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Decode the (proposal, class) pairs that have a score, and apply class-wise NMS.

        Args:
            proposals: (images, proposals, 4).
            embeddings: (images * proposals, channels).
            scores: (images * proposals, classes), with 0 for rejected pairs.

        Returns:
            For each image and pair: the box, (images, pairs, 4); the pair's flat index into
            `scores`, (images, pairs); and its score, or 0 if it is not a detection of that image.
        """
        (batch_size, proposal_count), class_count = proposals.shape[:2], scores.shape[1]
        pair_indices = (scores.flatten() > 0).nonzero()[:, 0]
        if len(pair_indices) == 0:
            pair_indices = pair_indices.new_zeros(1)
        roi_indices, labels = pair_indices // class_count, pair_indices % class_count
        image_indices, scores = roi_indices // proposal_count, scores.flatten()[pair_indices]
        candidates = Regions(image_indices, roi_indices, proposals.view(-1, 4)[roi_indices], labels)
        # Regressing each proposal once is cheaper than once for each of its classes.
        used_indices, inverse = roi_indices.unique_consecutive(return_inverse=True)
        deltas = self.head.fc_reg(embeddings[used_indices])[inverse]
        xyxy = self._decode_boxes(candidates, select_class_outputs(deltas, labels, 4))
        xyxy = xyxy.nan_to_num(0, 0, 0)
        threshold = self.detector.test_cfg.rcnn.nms.iou_threshold
        is_kept = compute_nms_mask(xyxy, scores, image_indices * class_count + labels, threshold)
        is_kept = is_kept & (image_indices == torch.arange(batch_size)[:, None])
        return (
            xyxy.expand(batch_size, -1, -1),
            pair_indices.expand(batch_size, -1),
            torch.where(is_kept, scores, 0),
        )

    def _decode_and_nms_dense(
        self, proposals: Tensor, embeddings: Tensor, scores: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Compute `_decode_and_nms_sparse` on all pairs, so that no shape depends on the scores."""
        cfg, (batch_size, proposal_count) = self.detector.test_cfg.rcnn, proposals.shape[:2]

        def group_by_class(values: Tensor) -> Tensor:
            return values.unflatten(0, (batch_size, proposal_count)).transpose(1, 2)

        pair_indices = torch.arange(scores.numel(), device=scores.device).view_as(scores)
        pair_indices, scores = group_by_class(pair_indices), group_by_class(scores)
        deltas = group_by_class(self.head.fc_reg(embeddings).unflatten(1, (-1, 4)))
        priors, deltas = (
            values.expand(*scores.shape, 4).contiguous() for values in (proposals[:, None], deltas)
        )
        xyxy = box_coding.decode_boxes(self.head.bbox_coder, priors, deltas)
        xyxy = box_ops.clip_boxes(xyxy, self.view.sizes[:, None, None]).nan_to_num(0, 0, 0)
        is_kept = compute_padded_nms_mask(
            xyxy,
            torch.where(scores > 0, scores, -torch.inf),
            cfg.nms.iou_threshold,
            cfg.max_per_img if cfg.max_per_img > 0 else proposal_count,
            self._use_triton,
        )
        scores = torch.where(is_kept, scores, 0)
        return xyxy.flatten(1, 2), pair_indices.flatten(1), scores.flatten(1)

    def _sample_rois(self, boxes: Boxes, positives_only: bool) -> tuple[RoISample, Tensor]:
        """Sample RoIs for `boxes`, and reserve them.

        Returns:
            The RoIs (only positives are valid if `positives_only`), and the sample size including
            negatives. The RoIs are padded on an accelerator.
        """
        roi_head = self.detector.roi_head
        priors, prior_mask = self._training_proposals
        box_indices, ious = assignment.assign_priors(
            roi_head.bbox_assigner, priors, prior_mask, boxes
        )
        num_added_boxes = boxes.valid.shape[1] if roi_head.bbox_sampler.add_gt_as_proposals else 0
        if num_added_boxes:
            added_indices = torch.arange(num_added_boxes, device=box_indices.device)
            box_indices = torch.cat(
                [torch.where(boxes.valid, added_indices, assignment.IGNORED), box_indices], dim=1
            )
            ious = torch.cat([boxes.valid.float(), ious], dim=1)
            priors = torch.cat([boxes.xyxy, priors], dim=1)
        sampled = assignment.sample_priors(roi_head.bbox_sampler, box_indices, ious)
        sample_size = (sampled.box_indices != assignment.IGNORED).sum()
        prior_indices, box_indices, ious = sampled
        if positives_only:
            max_positives = int(roi_head.bbox_sampler.num * roi_head.bbox_sampler.pos_fraction)
            prior_indices, box_indices, ious = (column[:, :max_positives] for column in sampled)
        valid = box_indices >= 0 if positives_only else box_indices != assignment.IGNORED
        labels = boxes.labels.gather(1, box_indices.clamp(min=0))
        # Padding is a unit box, as an empty one would have non-finite regression targets.
        xyxy = torch.where(
            valid[..., None],
            priors.take_along_dim(prior_indices[..., None], dim=1),
            device.make_device_tensor([0, 0, 1, 1], priors),
        )
        columns = (
            torch.arange(len(valid), device=valid.device)[:, None].expand_as(valid),
            box_indices,
            xyxy,
            labels.masked_fill_(box_indices < 0, self.head.num_classes),
            ious,
            prior_indices < num_added_boxes,
            valid,
        )
        sample = RoISample(*(column.flatten(0, 1) for column in columns))
        if not self._uses_padding:
            sample = sample.select(sample.valid.nonzero()[:, 0])
        return self.reserve(sample), sample_size

    @property
    def _uses_padding(self) -> bool:
        """Padding is slower on a CPU, and would enter the statistics of a head's batch norm."""
        return not device.is_on_cpu(self.view.images) and self.head.norm_cfg is None

    def sample(self, boxes: Boxes, allow_padding: bool = False) -> RoISample:
        if boxes not in self._samples:
            self._samples[boxes] = self._sample_rois(boxes, positives_only=False)[0]
        sample = self._samples[boxes]
        if allow_padding or not self._uses_padding:
            return sample
        if boxes not in self._unpadded_samples:
            indices = sample.valid.nonzero()[:, 0]
            unpadded = self._unpadded_samples[boxes] = sample.select(indices)
            self._subsets[unpadded] = sample, indices
        return self._unpadded_samples[boxes]

    def _get_regression_sample(self, targets: Targets) -> tuple[RoISample, Tensor]:
        """Return the RoIs that train box regression, and the divisor of their summed loss."""
        assert targets.reg is not None
        if targets.reg is targets.cls:
            sample = self.sample(targets.cls, allow_padding=True)
            return sample, sample.valid.sum().clamp(min=1)
        # A separate assignment. Its negatives count in the divisor but need no forward pass.
        if targets.reg not in self._positive_samples:
            sample, avg_factor = self._sample_rois(targets.reg, positives_only=True)
            self._positive_samples[targets.reg] = sample, avg_factor.clamp(min=1)
        return self._positive_samples[targets.reg]

    def prepare(self, targets: Targets) -> None:
        self.sample(targets.cls, allow_padding=True)
        if targets.reg is not None:
            self._get_regression_sample(targets)

    def losses(self, targets: Targets) -> dict[str, Tensor]:
        self.prepare(targets)
        losses = self.rpn.compute_losses(targets.cls, targets.rpn_reg)
        sample = self.sample(targets.cls, allow_padding=True)
        logits = self.head.fc_cls(self.embed(sample))
        roi_loss = self.head.loss_cls(logits, sample.labels, reduction_override='none')
        weights = sample.valid.float()
        if targets.roi_weights is not None:
            if len(targets.roi_weights) == len(sample):
                weights = weights * targets.roi_weights
            else:
                weights = weights.masked_scatter(sample.valid, targets.roi_weights)
        losses['cls'] = compute_weighted_mean(roi_loss, weights)
        if targets.reg is not None:
            sample, avg_factor = self._get_regression_sample(targets)
            is_positive = (sample.rows >= 0)[:, None]
            for name, roi_loss in self._compute_box_losses(
                sample, targets.reg, targets.is_labeled
            ).items():
                losses[name] = (roi_loss * is_positive).sum() / avg_factor
        return losses

    def _compute_box_losses(
        self, sample: RoISample, boxes: Boxes, is_labeled: bool
    ) -> dict[str, Tensor]:
        """Return unreduced regression losses, (RoIs, 4) or (RoIs, 1). Callers mask negatives."""
        head, embeddings = self.head, self.embed(sample)
        labels = sample.labels.clamp(max=head.num_classes - 1)
        matched = boxes.xyxy[sample.images, sample.rows.clamp(min=0)]
        box_targets = torch.where((sample.rows >= 0)[:, None], matched, sample.xyxy)
        predicted = self._predict_deltas(embeddings, labels)
        if head.reg_decoded_bbox:
            predicted = box_coding.decode_boxes(head.bbox_coder, sample.xyxy, predicted)
        else:
            box_targets = box_coding.encode_boxes(head.bbox_coder, sample.xyxy, box_targets)
        roi_losses = head.loss_bbox(predicted, box_targets, reduction_override='none')
        # IoU losses return one value per box, and every loss returns a scalar for empty input.
        if roi_losses.ndim < 2:
            roi_losses = roi_losses.expand(len(sample))[:, None]
        if is_labeled and isinstance(head, QualityBBoxHead):
            return head.compute_labeled_losses(embeddings, labels, roi_losses, sample.ious)
        return {'bbox': roi_losses}
