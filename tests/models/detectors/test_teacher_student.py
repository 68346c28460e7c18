"""Every valid combination of modules trains, and an invalid one raises a one-line error."""

from copy import deepcopy
from itertools import product

import pytest
import torch

from mmssod.errors import UserError
from tests.models.helpers import make_step
from tests.tiny import make_tiny_batch, make_tiny_config, make_tiny_model

BBOX_HEAD_KEY = 'model__detector__roi_head__bbox_head'
SMALL_HEAD_OPTIONS = dict(hidden_channels=16, channels=8)
ALIGNMENTS = {
    'none': None,
    'prototypes': dict(type='PrototypeAlignment'),
    'contrastive': dict(type='ContrastiveAlignment', **SMALL_HEAD_OPTIONS),
    'siamese': dict(type='SiameseAlignment', **SMALL_HEAD_OPTIONS),
}
QUALITY_HEADS = {
    'none': {},
    'sigma': {
        f'{BBOX_HEAD_KEY}__type': 'UncertaintyBBoxHead',
        f'{BBOX_HEAD_KEY}__bbox_coder': None,
        f'{BBOX_HEAD_KEY}__loss_bbox': None,
        'model__filters__reg__sigma': dict(type='SigmaFilter', thr=100),
        'model__terms__pseudo__reg': 'reg',
        'model__terms__pseudo__rpn_reg': 'reg',
    },
    'iou': {
        f'{BBOX_HEAD_KEY}__type': 'IoUBBoxHead',
        'model__filters__reg__iou': dict(type='IoUFilter', thr=0),
        'model__terms__pseudo__reg': 'reg',
    },
}
BASELINES = ['soft_teacher', 'unbiased_teacher']
COMBINATIONS = [
    *product(BASELINES, ALIGNMENTS, [False, True], ['none', 'sigma']),
    *product(BASELINES, ['prototypes'], [True], ['iou']),
]


def run_forward_backward(model, batch, dtype=None):
    model.zero_grad()
    with torch.autocast('cpu', dtype, enabled=dtype is not None):
        losses, stats = model.loss(batch)
    for name, loss in losses.items():
        assert loss.dtype == torch.float32 and loss.ndim == 0 and loss.isfinite(), name
    sum(losses.values()).backward()
    for name, parameter in model.named_parameters():
        is_teacher_parameter = name.startswith('teacher.') or '.teacher_' in name
        assert (parameter.grad is None) == is_teacher_parameter, name
        assert is_teacher_parameter or parameter.grad.isfinite().all(), name
    return losses, stats


@pytest.mark.parametrize(('baseline', 'alignment', 'contrast', 'quality'), COMBINATIONS)
def test_module_combination_has_finite_losses_and_gradients(
    shapes, baseline, alignment, contrast, quality
):
    cfg = make_tiny_config(
        baseline,
        shapes,
        model__detector__backbone__zero_init_residual=False,
        model__detector__test_cfg__rcnn__max_per_img=12,
        model__terms__align=ALIGNMENTS[alignment],
        model__terms__contrast=dict(type='ObjectContrast', **SMALL_HEAD_OPTIONS)
        if contrast
        else None,
        **QUALITY_HEADS[quality],
    )
    model = make_tiny_model(cfg)
    batch = make_tiny_batch(cfg, model, labeled=[0])
    losses, _ = run_forward_backward(model, batch)
    assert {name.partition('.')[0] for name in losses} == set(model.terms)
    assert all(loss != 0 for loss in losses.values())
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad)

    assert run_forward_backward(model, batch, torch.bfloat16)[1]['kept/cls.score'] > 0

    model.teacher.roi_head.bbox_head.fc_cls.bias.data[-1] = 50  # Predict only background.
    empty_losses, stats = run_forward_backward(model, batch)
    assert stats['kept/candidates'] == 0 and empty_losses.keys() == losses.keys()
    assert all(empty_losses.get(name, 0) == 0 for name in ('align', 'contrast', 'pseudo.bbox'))


def test_term_weight_scales_only_its_own_losses(shapes):
    cfg = make_tiny_config('combined', shapes)
    weighted, unweighted = make_tiny_model(cfg), make_tiny_model(cfg)
    for term in unweighted.terms.values():
        term.weight = 1
    batch, results = make_tiny_batch(cfg, unweighted), []
    for model in (weighted, unweighted):
        torch.manual_seed(0)
        results.append(model.loss(batch).losses)
    weights = dict(labeled=1, pseudo=4, align=0.8, contrast=0.1)
    expected = {name: weights[name.partition('.')[0]] * loss for name, loss in results[1].items()}
    torch.testing.assert_close(results[0], expected)


@pytest.mark.parametrize('method', ['soft_teacher', 'combined'])
def test_step_does_not_modify_inputs_in_place(shapes, method):
    cfg = make_tiny_config(method, shapes)
    original_config = deepcopy(cfg.to_dict())
    model = make_tiny_model(cfg)
    batch = make_tiny_batch(cfg, model)
    before = deepcopy((batch['views'], model.teacher.state_dict()))
    run_forward_backward(model, batch)
    torch.testing.assert_close((batch['views'], model.teacher.state_dict()), before, rtol=0, atol=0)
    assert cfg.to_dict() == original_config

    step = make_step(cfg, model)
    shared = [*step.views.values(), step.annotations(), step.pseudo('weak')]
    shared += [step.pseudo('strong', name) for name in model.filters]
    tensors = [
        value
        for structure in shared
        for value in vars(structure).values()
        if torch.is_tensor(value)
    ]
    before = [tensor.clone() for tensor in tensors]
    model.run_terms(step)
    torch.testing.assert_close(tensors, before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ('key', 'value', 'message'),
    [
        ('filters.reg.sigma', dict(type='SigmaFilter'), 'needs a head that predicts sigmas'),
        ('filters.reg.iou', dict(type='IoUFilter'), 'needs a head that predicts its IoU'),
        ('detector.roi_head.bbox_head.type', 'UncertaintyBBoxHead', 'bbox_coder=None'),
        ('filters.reg', None, "reads the set 'reg'"),
        ('terms.pseudo.reg', None, 'No term reads model.filters.reg'),
        ('terms.labeled', None, 'No term learns from the label'),
        ('terms.pseudo.cls', None, 'must name a set'),
        ('terms.pseudo.view', 'labeled', 'a view of the unlabeled images'),
        ('terms.x', dict(type='ObjectContrast', pair=('strong', 'labeled')), 'unlabeled images'),
        ('terms.x', dict(type='ObjectContrast', pair='strong'), 'two views'),
        ('terms.x', dict(type='ObjectContrast', channels=0), 'an integer'),
        ('terms.x', dict(type='ObjectContrast', temperature=0), 'temperature must be'),
        ('terms.x', dict(type='PrototypeAlignment', boxes='clss'), "Did you mean 'cls'"),
        ('terms.x', dict(type='PrototypeAlignment', similarity='cos'), "Did you mean 'cosine'"),
        ('terms.x', dict(type='PrototypeAlignment', wieght=1), "Did you mean 'weight'"),
        ('terms.x', dict(type='PrototypeAlign'), "Did you mean 'PrototypeAlignment'"),
        ('terms.x', dict(type='ScoreFilter', thr=0.5), "cannot be of type 'ScoreFilter'"),
        ('terms.psuedo', dict(weight=2), 'check the spelling'),
        ('terms.pseudo.weight', -1, 'at least 0'),
        ('filters.cls.score.thr', 90, 'from 0 to 1'),
        ('filters.cls.score.threshold', 0.9, "Nothing reads the key 'threshold'"),
        ('filters.reg.jitter.copies', 2.5, 'an integer'),
        ('burnin', 5, "Did you mean 'burn_in'"),
        ('semi_test_cfg.predict_on', 'techer', "Did you mean 'teacher'"),
        ('detector.roi_head.bbox_head.loss_cls', dict(type='SoftmaxFocalLoss'), 'use_sigmoid'),
    ],
)
def test_build_rejects_invalid_config(shapes, key, value, message):
    with pytest.raises(UserError, match=message) as error:
        make_tiny_model(make_tiny_config('soft_teacher', shapes, **{f'model.{key}': value}))
    assert '\n' not in str(error.value)
