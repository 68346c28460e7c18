"""Each fixed-threshold filter against an unbatched implementation of its definition."""

from dataclasses import replace

import pytest
import torch

from mmssod.models.filters import IoUFilter, JitterFilter, ScoreFilter, SigmaFilter, SizeFilter
from tests.models.helpers import (
    SCENES,
    ReferenceRoIExtractor,
    build_perturbed_model,
    get_valid_indices,
    make_step,
)


@pytest.fixture(scope='module')
def config_and_model(shapes):
    return build_perturbed_model('soft_teacher', shapes)


@pytest.mark.parametrize('scene', SCENES)
def test_jitter_filter_matches_reference(config_and_model, scene, monkeypatch):
    step = make_step(*config_and_model, scene)
    boxes, extract = (
        step.pseudo('weak'),
        ReferenceRoIExtractor(config_and_model[1].teacher, step.views['weak']),
    )
    objects = get_valid_indices(boxes)
    noise = torch.randn(10, len(objects), 4, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(torch, 'randn_like', lambda like: noise.flatten(0, 1))
    expected = torch.full_like(boxes.scores, torch.inf)
    for index, (image, row) in enumerate(objects):
        box, refined = boxes.xyxy[image, row], []
        for copy in box + noise[:, index] * 0.06 * (box[2:] - box[:2]).tile(2):
            deltas = extract.head.fc_reg(extract(image, copy)).view(3, 4)[boxes.labels[image, row]]
            shape = step.views['weak'].shapes[image]
            refined.append(extract.head.bbox_coder.decode(copy[None], deltas[None], shape)[0])
        mean, std = torch.stack(refined).mean(0), torch.stack(refined).std(0)
        expected[image, row] = (std / (mean[2:] - mean[:2]).tile(2)).mean()
    uncertainty = JitterFilter().compute_uncertainty(step.teacher('weak'), boxes)
    torch.testing.assert_close(uncertainty, expected, atol=1e-5, rtol=1e-4)
    threshold = expected[boxes.valid].mean().item() + 1e-4 if objects else 0.02
    assert torch.equal(JitterFilter(threshold)(step, boxes), expected < threshold)


def test_thresholds_use_strict_inequality(config_and_model):
    step = make_step(
        *config_and_model, [[((0, 0, 1, 1), 0, score) for score in (0.75, 0.5, 0.25)]] * 2
    )
    sigmas = torch.tensor([[0.125, 0.125, 0.125, 1.5], [0.25, 0.75, 0.5, 0.5], [2, 0, 0, 0.5]])
    extras = dict(sigmas=sigmas.expand(2, 3, 4), ious=torch.tensor([0.75, 0.5, 0.25]).expand(2, 3))
    boxes = replace(step.pseudo('weak'), extras=extras)
    for box_filter in (ScoreFilter(0.5), SigmaFilter(0.5), IoUFilter(0.5)):
        assert box_filter(step, boxes).tolist() == [[True, False, False]] * 2


def test_size_filter_measures_in_original_image_pixels(config_and_model):
    step = make_step(*config_and_model, 'many')
    original = torch.tensor(
        [[10.0, 10, 31, 31], [10, 10, 29, 50], [10, 10, 50, 29], [0, 0, 60, 60]]
    )
    boxes = replace(step.pseudo('weak'), xyxy=original.expand(2, 4, 4))
    weak = step.views['weak']
    assert (weak.matrices[:, 1, 1] - 1).abs().min() > 0.06
    kept = SizeFilter(20)(step, boxes.transform(weak.matrices, weak.sizes))
    assert kept.tolist() == [[True, False, False, True]] * 2


def test_rupl_regression_set_matches_eq_8(shapes):
    cfg, model = build_perturbed_model(
        'ocl_rupl', shapes, model__detector__test_cfg__rcnn__max_per_img=30
    )
    detections = make_step(cfg, model).pseudo('weak')
    scores, sigmas = (
        detections.scores[detections.valid],
        detections.extras['sigmas'].sum(-1)[detections.valid] / 4,
    )
    filter_set = model.filters['reg']
    filter_set['score'].thr, filter_set['sigma'].thr = scores.mean().item(), sigmas.mean().item()
    expected = (scores > scores.mean()) & (sigmas < sigmas.mean())
    assert 0 < expected.sum() < (scores > scores.mean()).sum()
    kept = make_step(cfg, model).pseudo('weak', 'reg')
    assert torch.equal(kept.scores[kept.valid], scores[expected])
