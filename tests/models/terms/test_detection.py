"""The RoI losses of each method, from the images, against their definitions."""

import pytest
import torch
import torch.nn.functional as F
from torchvision.ops import box_iou

from tests.models.helpers import (
    SCENES,
    ReferenceRoIExtractor,
    assert_loss_and_gradients_close,
    build_perturbed_model,
    make_step,
    run_term,
)

parametrize_scene = pytest.mark.parametrize('scene', SCENES)


def iter_sampled_rois(step, view, boxes):
    """Yield (image, RoI, matched box or None, label) per sampled RoI, matched at IoU 0.5."""
    sample = step.student(view).sample(boxes)
    for image, roi in zip(sample.images.tolist(), sample.xyxy):
        iou, row = (box_iou(roi[None], boxes.xyxy[image])[0] * boxes.valid[image]).max(0)
        label = int(boxes.labels[image, row]) if iou >= 0.5 else 3
        yield image, roi, boxes.xyxy[image, row] if iou >= 0.5 else None, label


def compute_edge_losses(head, feature, roi, box, label):
    """Smooth-L1 of the four edge offsets, in tenths of the RoI's side."""
    target = 10 * (box - roi) / (roi[2:] - roi[:2]).tile(2)
    difference = (head.fc_reg(feature).view(3, 4)[label] - target).abs()
    return torch.where(difference < 1, difference**2 / 2, difference - 0.5)


@parametrize_scene
def test_soft_teacher_weights_negatives_by_teacher_background_score(shapes, scene):
    cfg, model = build_perturbed_model('soft_teacher', shapes)
    step = make_step(cfg, model, scene)
    loss = run_term(model.terms['pseudo'], step).losses['cls']

    weak, strong = step.views['weak'], step.views['strong']
    student, teacher = (
        ReferenceRoIExtractor(model.student, strong),
        ReferenceRoIExtractor(model.teacher, weak),
    )
    total = weights = 0
    for image, roi, box, label in iter_sampled_rois(step, 'strong', step.pseudo('strong', 'cls')):
        weight = 1
        if box is None:
            corners = torch.tensor([(x, y, 1) for x in roi[::2] for y in roi[1::2]])
            corners = (corners @ (weak.matrices[image] @ strong.matrices[image].inverse()).T)[:, :2]
            weak_view_roi = (
                torch.cat(corners.aminmax(dim=0)).clamp(min=0).minimum(weak.sizes[image].tile(2))
            )
            weight = teacher.head.fc_cls(teacher(image, weak_view_roi)).softmax(0)[3]
        total -= weight * student.head.fc_cls(student(image, roi)).log_softmax(0)[label]
        weights += weight
    assert_loss_and_gradients_close(loss, total / max(weights, 1), model.parameters())


@parametrize_scene
def test_unbiased_teacher_has_focal_loss_and_no_regression(shapes, scene):
    cfg, model = build_perturbed_model('unbiased_teacher', shapes)
    step = make_step(cfg, model, scene)
    losses = run_term(model.terms['pseudo'], step).losses
    assert set(losses) == {'rpn_cls', 'cls'}
    extract = ReferenceRoIExtractor(model.student, step.views['strong'])
    probabilities = [
        extract.head.fc_cls(extract(image, roi)).softmax(0)[label]
        for image, roi, _, label in iter_sampled_rois(step, 'strong', step.pseudo('strong', 'cls'))
    ]
    expected = sum(-((1 - p) ** 1.5) * p.log() for p in probabilities) / len(probabilities)
    assert_loss_and_gradients_close(losses['cls'], expected, model.parameters())


def make_labeled_step(cfg, model, count):
    step = make_step(cfg, model, unlabeled=())
    valid = step.annotations().valid
    valid &= valid.flatten().cumsum(0).view_as(valid) <= count
    return step


@pytest.mark.parametrize('count', [0, 1, 99])
def test_rupl_loss_on_labeled_images_matches_eq_7(shapes, count):
    cfg, model = build_perturbed_model('ocl_rupl', shapes)
    step = make_labeled_step(cfg, model, count)
    loss = run_term(model.terms['labeled'], step).losses['bbox']
    extract = ReferenceRoIExtractor(model.student, step.views['labeled'])
    rois, total = list(iter_sampled_rois(step, 'labeled', step.annotations())), 0
    for image, roi, box, label in (item for item in rois if item[2] is not None):
        feature = extract(image, roi)
        variance = extract.head.fc_quality(feature).view(3, 4)[label].exp()
        errors = compute_edge_losses(extract.head, feature, roi, box, label)
        total += (errors / variance + 0.25 * variance.log()).sum()
    assert (total != 0) == (count > 0)
    assert_loss_and_gradients_close(loss, total / len(rois), model.parameters())


@parametrize_scene
def test_rupl_loss_on_pseudo_boxes_is_smooth_l1(shapes, scene):
    options = dict(model__filters__reg=None, model__terms__pseudo__reg='cls')
    cfg, model = build_perturbed_model(
        'ocl_rupl', shapes, model__terms__pseudo__rpn_reg='cls', **options
    )
    step = make_step(cfg, model, scene)
    loss = run_term(model.terms['pseudo'], step).losses['bbox']
    extract = ReferenceRoIExtractor(model.student, step.views['strong'])
    rois = list(iter_sampled_rois(step, 'strong', step.pseudo('strong', 'cls')))
    total = sum(
        compute_edge_losses(extract.head, extract(image, roi), roi, box, label).sum()
        for image, roi, box, label in rois
        if box is not None
    )
    assert_loss_and_gradients_close(loss, total / len(rois), model.parameters())


@pytest.mark.parametrize('count', [0, 1, 99])
def test_iou_head_loss_matches_reference(shapes, count):
    cfg, model = build_perturbed_model(
        'unbiased_teacher', shapes, model__detector__roi_head__bbox_head__type='IoUBBoxHead'
    )
    step = make_labeled_step(cfg, model, count)
    loss = run_term(model.terms['labeled'], step).losses['iou']
    extract = ReferenceRoIExtractor(model.student, step.views['labeled'])
    rois = list(iter_sampled_rois(step, 'labeled', step.annotations()))
    total = sum(
        F.smooth_l1_loss(
            extract.head.fc_quality(extract(image, roi))[label].sigmoid(),
            (box_iou(roi[None], box[None])[0, 0] - 0.5) / 0.5,
        )
        for image, roi, box, label in rois
        if box is not None
    )
    assert_loss_and_gradients_close(loss, total / len(rois), model.parameters())
