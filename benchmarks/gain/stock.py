"""MMDetection's SoftTeacher in mmssod's training loop: the `stock` row."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from mmdet.models import BaseDetector, SoftTeacher
from mmdet.registry import MODELS
from mmdet.structures import SampleList
from mmengine import ConfigDict

from mmssod.models import Output, Step, TeacherStudent
from mmssod.models.detectors.detector_config import set_num_classes
from mmssod.structures import box_ops

BRANCH_VIEWS = dict(sup='labeled', unsup_teacher='weak', unsup_student='strong')


def _patch_extract_feat(autocast: Callable, detector: BaseDetector) -> AbstractContextManager:
    """Run the backbone and neck of `detector` under `autocast`, as mmssod does with --amp."""
    extract_feat = autocast()(detector.extract_feat)
    return mock.patch.object(
        detector,
        'extract_feat',
        lambda images: tuple(level.float() for level in extract_feat(images)),
    )


@MODELS.register_module()
class StockSoftTeacher(TeacherStudent):
    """After burn-in, every loss comes from `mmdet.models.SoftTeacher.loss`.

    The burn-in, data loader, EMA and fused convolutions are mmssod's, so this model starts from
    the `soft_teacher` row's weights and is at least as fast as MMDetection alone.
    """

    def __init__(self, detector: Mapping[str, Any], **kwargs: Any) -> None:
        super().__init__(detector, **kwargs)
        filters: Any = self.filters
        cls, reg = filters['cls'], filters['reg']
        semi_train_cfg = ConfigDict(
            unsup_weight=self.terms['pseudo'].weight,
            pseudo_label_initial_score_thr=reg['score'].thr,
            rpn_pseudo_thr=cls['score'].thr,
            cls_pseudo_thr=cls['score'].thr,
            reg_pseudo_thr=reg['jitter'].thr,
            jitter_times=reg['jitter'].copies,
            jitter_scale=reg['jitter'].noise,
        )
        with torch.random.fork_rng(devices=[]):  # The detectors built here are replaced below.
            detector_cfg = set_num_classes(detector, self.num_classes)[0]
            mmdet_model = SoftTeacher(detector_cfg, semi_train_cfg, ConfigDict())
        mmdet_model.student, mmdet_model.teacher = self.student, self.teacher
        mmdet_model.data_preprocessor = self.data_preprocessor
        # Wrapped in a tuple, so that the detectors are not registered as submodules twice.
        self._mmdet_model = (mmdet_model,)

    def _make_data_samples(self, step: Step, name: str) -> SampleList:
        view = step.views[name]
        samples = step.student(name).make_data_samples(view.boxes)
        image_boxes = torch.cat([torch.zeros_like(view.sizes), view.sizes], dim=1)
        sizes = box_ops.transform_boxes(image_boxes, view.inverses)[:, 2:].round().int().tolist()
        for sample, matrix, (width, height) in zip(samples, view.matrices.cpu(), sizes):
            sample.set_metainfo(dict(homography_matrix=matrix.numpy(), ori_shape=(height, width)))
        return samples

    def run_terms(self, step: Step) -> Output:
        if 'weak' not in step.views:
            return super().run_terms(step)
        images = {branch: step.views[name].images for branch, name in BRANCH_VIEWS.items()}
        samples = {
            branch: self._make_data_samples(step, name) for branch, name in BRANCH_VIEWS.items()
        }
        autocast = step.student('labeled').autocast
        with (
            _patch_extract_feat(autocast, self.student),
            _patch_extract_feat(autocast, self.teacher),
        ):
            return Output(self.adapter.reduce_losses(self._mmdet_model[0].loss(images, samples)))
