"""Tests for every detector in configs/detectors, regardless of its adapter."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mmssod.apis.train import train_detector
from mmssod.errors import UserError
from mmssod.models.adapters import Adapter, DenseAdapter, Targets
from tests.tiny import make_tiny_batch, make_tiny_model
from tests.tiny_detectors import (
    DETECTOR_CONFIGS,
    make_detector_config,
    make_mmdet_detector,
    make_randomized_model,
    make_student_adapter,
)

DENSE_DETECTORS = ('fcos', 'fcos_ocl_rupl', 'retinanet')
parametrize_detector = pytest.mark.parametrize('name', DETECTOR_CONFIGS)


def call_with_seed(function, *args):
    torch.manual_seed(0)
    np.random.seed(0)
    return function(*args)


@parametrize_detector
def test_losses_and_gradients_match_mmdetection(name, shapes):
    """The reference detector uses neither fused layers nor channels-last tensors."""
    cfg = make_detector_config(name, shapes)
    model = make_randomized_model(cfg)
    assert model.adapter is (DenseAdapter if name in DENSE_DETECTORS else Adapter)
    adapter, reference = make_student_adapter(cfg, model), make_mmdet_detector(cfg, model)
    boxes = adapter.view.boxes
    adapter.detect()  # It shares cached outputs with the losses, and must keep their graph.
    losses = call_with_seed(adapter.losses, Targets(boxes, boxes, boxes, is_labeled=False))
    expected = call_with_seed(
        reference.loss, adapter.view.images.contiguous(), adapter.make_data_samples(boxes)
    )
    total, parts = reference.parse_losses(expected)
    parts = {key.replace('loss_', ''): part for key, part in parts.items() if 'loss_' in key}
    torch.testing.assert_close(losses, parts, rtol=1e-3, atol=1e-5)

    sum(losses.values()).backward()
    total.backward()
    parameters = dict(model.student.named_parameters())
    for key, reference_parameter in reference.named_parameters():
        if reference_parameter.grad is not None:
            assert (
                parameters[key].grad - reference_parameter.grad
            ).norm() <= 1e-2 * reference_parameter.grad.norm() + 1e-5, key


@parametrize_detector
def test_detections_match_mmdetection(name, shapes):
    cfg = make_detector_config(name, shapes)
    model = make_randomized_model(cfg).eval()
    adapter, reference = make_student_adapter(cfg, model), make_mmdet_detector(cfg, model).eval()
    with torch.no_grad():
        samples = reference.predict(
            adapter.view.images.contiguous(), adapter.make_data_samples(), False
        )
    scores = torch.cat([sample.pred_instances.scores for sample in samples]).sort().values
    middle = len(scores) // 2
    for min_score in (0.0, scores[middle : middle + 2].mean().item()):
        detections = adapter.detect(min_score)
        assert detections.valid.any()
        for image, sample in enumerate(samples):
            expected = sample.pred_instances[sample.pred_instances.scores > min_score]
            valid = detections.valid[image]
            torch.testing.assert_close(
                detections.scores[image, valid], expected.scores, rtol=0, atol=1e-4
            )
            # Near ties may be reordered, so each box is compared with its closest match.
            actual = torch.cat([detections.xyxy, detections.labels[..., None]], 2)[image, valid]
            for box in torch.cat([expected.bboxes, expected.labels[:, None]], 1):
                assert (actual - box).abs().amax(1).min() < 0.02


@parametrize_detector
def test_trains_past_burn_in_and_tests_in_bfloat16(name, shapes, tmp_path):
    options = dict(train_cfg__max_iters=3, default_hooks__logger__interval=1)
    cfg = make_detector_config(name, shapes, tmp_path, **options)
    cfg.optim_wrapper.update(type='AmpOptimWrapper', dtype='bfloat16')
    cfg.param_scheduler = [dict(type='ConstantLR', factor=0.01, end=9)]
    train_detector(cfg)
    lines = (tmp_path / 'history.jsonl').read_text().splitlines()
    (last_record,) = [row for row in map(json.loads, lines) if 'kept/cls.score' in row]
    assert last_record['kept/cls.score'] > 0
    assert np.isfinite([last_record['loss'], last_record['grad_norm']]).all()
    assert 'AP50' in (tmp_path / 'metrics.json').read_text()


@parametrize_detector
def test_rank_without_pseudo_boxes_runs_same_collectives(name, shapes, monkeypatch):
    calls = []
    group = SimpleNamespace(
        **dict.fromkeys(('is_available', 'is_initialized', 'get_world_size'), lambda: 1),
        all_reduce=lambda tensor, op: calls[-1].append(tensor.shape),
        ReduceOp=torch.distributed.ReduceOp,
    )
    monkeypatch.setattr('mmdet.utils.dist_utils.dist', group)
    for thr in (0.001, 1.0):
        cfg = make_detector_config(name, shapes, thr=thr)
        model = make_randomized_model(cfg)
        calls.append([])
        losses, stats = model.loss(make_tiny_batch(cfg, model))
        assert (stats['kept/cls.score'] > 0) == (thr < 1)
        sum(losses.values()).backward()
        assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)
        assert all(loss > 0 for key, loss in losses.items() if key.endswith('cls'))
    assert calls[0] == calls[1]
    assert bool(calls[0]) == (name in ('fcos', 'fcos_ocl_rupl', 'detr'))


@pytest.mark.parametrize(
    ('name', 'reg', 'rpn_reg', 'expected'),
    [
        ('fcos', False, True, 'cls'),
        ('detr', False, False, 'cls d0.cls'),
        ('cascade', False, False, 'rpn_cls s0.cls s1.cls s2.cls'),
        ('ohem', True, False, 'rpn_cls cls bbox'),
        ('ohem', False, True, 'rpn_cls rpn_bbox cls'),
    ],
)
def test_rpn_and_roi_regression_are_disabled_independently(name, reg, rpn_reg, expected, shapes):
    cfg = make_detector_config(name, shapes)
    adapter = make_student_adapter(cfg, make_tiny_model(cfg))
    boxes = adapter.view.boxes
    targets = Targets(boxes, boxes if reg else None, boxes if rpn_reg else None, False)
    assert set(adapter.losses(targets)) == set(expected.split())


@pytest.mark.parametrize(
    ('name', 'key', 'entry', 'requirement'),
    [
        ('fcos', 'terms__align', dict(type='PrototypeAlignment'), 'RoI sampler'),
        ('fcos', 'filters__cls__jitter', dict(type='JitterFilter'), 'RoI sampler'),
        ('fcos', 'filters__cls__sigma', dict(type='SigmaFilter'), 'UncertaintyFCOSHead'),
        ('retinanet', 'terms__pseudo__soft_background', True, 'RoI sampler'),
        ('cascade', 'terms__contrast', dict(type='ObjectContrast'), 'feature vector'),
        ('detr', 'terms__contrast', dict(type='ObjectContrast'), 'feature vector'),
        ('ohem', 'terms__pseudo__reg', 'reg', 'different pseudo boxes'),
    ],
)
def test_build_rejects_unsupported_capability(name, key, entry, requirement, shapes):
    with pytest.raises(UserError, match=f'model.{key.split("__")[0]}.* needs .*{requirement}'):
        make_tiny_model(make_detector_config(name, shapes, **{f'model__{key}': entry}))
