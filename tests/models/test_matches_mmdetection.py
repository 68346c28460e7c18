"""With equal weights, batch and sampled boxes, the batched code matches MMDetection."""

import numpy as np
import pytest
import torch
from mmdet.registry import MODELS
from mmengine import ConfigDict

from mmssod.models import Step, View
from mmssod.models.detectors.detector_config import set_num_classes
from mmssod.models.task_modules import assignment
from mmssod.utils import device
from tests.models.helpers import make_descending_keys
from tests.tiny import make_tiny_batch, make_tiny_config, make_tiny_model

SCORE_THRESHOLD, CANDIDATE_THRESHOLD = 0.4, 0.3


@pytest.fixture
def deterministic_sampling(monkeypatch):
    """Make both models sample the first candidates, and jitter each box's n-th copy equally."""
    from mmdet.models.task_modules.samplers import RandomSampler

    noise = torch.randn(10, 1, 4, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(assignment, 'generate_random_keys', make_descending_keys)
    monkeypatch.setattr(RandomSampler, 'random_choice', lambda self, gallery, num: gallery[:num])
    monkeypatch.setattr(torch, 'randn', lambda *shape, device: noise.expand(shape))
    monkeypatch.setattr(
        torch, 'randn_like', lambda x: noise.expand(10, len(x) // 10, 4).reshape(-1, 4)
    )


def build_model_and_reference(shapes, **options):
    cfg = make_tiny_config(
        'soft_teacher',
        shapes,
        model__detector__backbone__norm_eval=True,
        model__detector__backbone__base_channels=16,
        model__detector__neck__in_channels=[32, 64],
        model__detector__backbone__zero_init_residual=False,
        model__detector__test_cfg__rcnn__max_per_img=12,
        model__detector__roi_head__bbox_roi_extractor__featmap_strides=[8, 16],
        model__detector__roi_head__bbox_roi_extractor__finest_scale=14,
        model__filters__cls__score__thr=SCORE_THRESHOLD,
        model__filters__reg__score__thr=CANDIDATE_THRESHOLD,
        model__filters__reg__jitter__thr=0.06,
        **options,
    )
    model = make_tiny_model(cfg)
    with torch.no_grad():
        for detector in (model.student, model.teacher):  # Randomize each one independently.
            for norm in (m for m in detector.modules() if isinstance(m, torch.nn.BatchNorm2d)):
                norm.running_mean.normal_(0, 0.1)
                norm.running_var.uniform_(0.5, 2)
            detector.roi_head.bbox_head.fc_cls.weight.normal_(0, 0.3)
            detector.roi_head.bbox_head.fc_reg.weight.normal_(0, 0.1)
            detector.rpn_head.rpn_cls.weight.normal_(0, 1)
            detector.rpn_head.rpn_reg.weight.normal_(0, 0.3)
    semi_train_cfg = ConfigDict(
        unsup_weight=4.0,
        pseudo_label_initial_score_thr=CANDIDATE_THRESHOLD,
        rpn_pseudo_thr=SCORE_THRESHOLD,
        cls_pseudo_thr=SCORE_THRESHOLD,
        reg_pseudo_thr=0.06,
        jitter_times=10,
        jitter_scale=0.06,
    )
    detector, _ = set_num_classes(cfg.model.detector, 3)
    with MODELS.switch_scope_and_registry('mmdet'):
        reference = MODELS.build(
            dict(
                type='SoftTeacher',
                detector=detector,
                semi_train_cfg=semi_train_cfg,
                semi_test_cfg={},
            )
        )
    reference.load_state_dict({k: v for k, v in model.state_dict().items() if k != 'teacher_age'})
    return cfg, model, reference.train()


def make_mmdetection_inputs(model, batch, name):
    """Pass one view of `batch` through MMDetection's data preprocessor."""
    arrays = batch['views'][name]
    view = View.from_batch(arrays, model.data_preprocessor)
    samples = model.adapter(model.student, view, torch.float32).make_data_samples(view.boxes)
    images = []
    for sample, pixels, (height, width), matrix in zip(
        samples, arrays['pixels'], view.shapes, view.matrices
    ):
        images.append(pixels[:height, :width].permute(2, 0, 1))
        sample.set_metainfo(dict(homography_matrix=matrix.numpy(), ori_shape=(999, 999)))
    data = model.student.data_preprocessor(dict(inputs=images, data_samples=samples), True)
    return data['inputs'], data['data_samples']


@pytest.fixture(params=['cpu', 'accelerator'])
def device_code_path(request, monkeypatch):
    if request.param == 'accelerator':
        monkeypatch.setattr(device, 'is_on_cpu', lambda tensor: False)


@pytest.mark.parametrize('seed', [0, 1])
def test_soft_teacher_losses_and_gradients_match_mmdetection(
    shapes, request, device_code_path, seed
):
    cfg, model, reference = build_model_and_reference(shapes)
    batch = make_tiny_batch(cfg, model, seed, labeled=(0, 1, 2), unlabeled=(0, 1, 2, 3))
    request.getfixturevalue('deterministic_sampling')
    branches = dict(sup='labeled', unsup_teacher='weak', unsup_student='strong')
    packed = {
        branch: make_mmdetection_inputs(model, batch, view) for branch, view in branches.items()
    }
    expected = reference.loss(
        *({branch: pair[i] for branch, pair in packed.items()} for i in (0, 1))
    )
    expected = model.adapter.reduce_losses(expected)
    losses, stats = model.loss(batch)

    # Every filter must remove some boxes, or the comparison would not cover it.
    assert 0 < stats['kept/reg.jitter'] < stats['kept/reg.score']
    assert 0 < stats['kept/cls.score'] < stats['kept/candidates'] or stats['kept/cls.score'] == 12
    renamed = {
        k.replace('unsup_', 'pseudo.').replace('sup_', 'labeled.'): v for k, v in expected.items()
    }
    assert all(loss > 0 for loss in losses.values())
    torch.testing.assert_close(dict(losses), renamed, rtol=1e-4, atol=1e-5)

    sum(losses.values()).backward()
    sum(expected.values()).backward()
    for (name, parameter), reference_parameter in zip(
        model.student.named_parameters(), reference.student.parameters()
    ):
        assert (
            parameter.grad - reference_parameter.grad
        ).norm() <= 1e-3 * reference_parameter.grad.norm() + 1e-7, name


def test_predictions_match_mmdetection(shapes, device_code_path):
    cfg, model, reference = build_model_and_reference(shapes)
    images, samples = make_mmdetection_inputs(
        model, make_tiny_batch(cfg, model, unlabeled=(0, 1, 2)), 'weak'
    )
    for sample in samples:
        sample.set_metainfo(dict(scale_factor=(0.5, 0.8)))
    with torch.no_grad():
        expected = [s.pred_instances.clone() for s in reference.eval().predict(images, samples)]
    for sample, instances in zip(model.eval().predict(images, samples), expected):
        assert len(instances) > 0
        np.testing.assert_array_equal(sample.pred_instances.labels, instances.labels)
        np.testing.assert_allclose(sample.pred_instances.scores, instances.scores, atol=1e-4)
        np.testing.assert_allclose(sample.pred_instances.bboxes, instances.bboxes, atol=1e-2)


def test_view_normalization_matches_data_preprocessor(shapes):
    cfg, model, _ = build_model_and_reference(shapes)
    batch = make_tiny_batch(cfg, model, unlabeled=range(6))
    view = View.from_batch(batch['views']['strong'], model.data_preprocessor)
    assert len(set(view.shapes)) > 1
    torch.testing.assert_close(view.images, make_mmdetection_inputs(model, batch, 'strong')[0])


def test_each_network_runs_once_per_view(shapes):
    cfg = make_tiny_config('combined', shapes)
    model = make_tiny_model(cfg)
    calls = []
    for role in ('student', 'teacher'):
        getattr(model, role).backbone.register_forward_hook(
            lambda *_, role=role: calls.append(role)
        )
    batch = make_tiny_batch(cfg, model)
    views = {k: View.from_batch(v, model.data_preprocessor) for k, v in batch['views'].items()}
    step = Step(model, views)
    pooled = []
    for name in ('labeled', 'strong', 'strong#2'):
        adapter = step.student(name)
        adapter._embed = lambda *a, run=adapter._embed, name=name: pooled.append(name) or run(*a)
    model.run_terms(step)
    assert sorted(calls) == ['student'] * 3 + ['teacher'] * 3
    assert sorted(pooled) == ['labeled', 'strong', 'strong#2']
