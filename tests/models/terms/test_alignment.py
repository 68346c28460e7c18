"""MA-GCP's terms, from the images to the loss, against the paper's equations."""

from copy import deepcopy

import pytest
import torch
from torch.distributions import Categorical, kl_divergence
from torchvision.ops import box_iou

from mmssod.models.task_modules import assignment
from mmssod.models.terms.prototypes import Prototypes
from mmssod.utils import device
from tests.models.helpers import (
    SCENES,
    ReferenceRoIExtractor,
    apply_reference_head,
    assert_loss_and_gradients_close,
    build_perturbed_model,
    cosine_similarity,
    get_valid_indices,
    make_descending_keys,
    make_step,
    run_term,
)

parametrize_scene = pytest.mark.parametrize('scene', SCENES)


def build_alignment_step(shapes, scene, **term):
    """Move the scene's boxes next to the student's RoIs, so that each has a matched RoI."""
    cfg, model = build_perturbed_model('unbiased_teacher', shapes, model__terms__align=term)
    empty_step = make_step(cfg, model, 'none')
    rois = empty_step.student('strong').sample(empty_step.pseudo('strong', 'cls'))
    relative_boxes = (0.96 * rois.xyxy + 1) / empty_step.views['strong'].sizes[rois.images].tile(2)
    moved = [
        [
            (box.tolist(), *rest)
            for box, (_, *rest) in zip(relative_boxes[rois.images == image], objects)
        ]
        for image, objects in enumerate(SCENES[scene])
    ]
    return model, model.terms['align'], make_step(cfg, model, moved)


def compute_reference_features(model, step, min_iou=0.5):
    """Return the box indices, the box features, and (box index, feature) per matched RoI."""
    boxes, extract = (
        step.pseudo('strong', 'cls'),
        ReferenceRoIExtractor(model.student, step.views['strong']),
    )
    objects, sample = get_valid_indices(boxes), step.student('strong').sample(boxes)
    pairs = []
    for image, roi in zip(sample.images.tolist(), sample.xyxy):
        box_indices = [j for j, (i, _) in enumerate(objects) if i == image]
        ious = {
            j: box_iou(roi[None], boxes.xyxy[tuple(objects[j])][None]).item() for j in box_indices
        }
        if ious and min_iou <= max(ious.values()) < 1:
            pairs.append((max(ious, key=ious.get), extract(image, roi)))
    return objects, [extract(i, boxes.xyxy[i, row]) for i, row in objects], pairs


@pytest.mark.parametrize(
    ('scene', 'options'),
    [
        *((scene, {}) for scene in SCENES),
        ('many', dict(temperature=0.1, reduction='pair', detach_target=False, keep=0.5)),
        ('many', dict(similarity='l2', decay_absent=False, min_iou=0.7)),
    ],
)
def test_prototype_alignment_matches_equations(shapes, scene, options):
    model, term, step = build_alignment_step(shapes, scene, type='PrototypeAlignment', **options)
    g = term.prototypes.vectors.clone()
    loss = run_term(term, step).losses['']

    annotations, extract = (
        step.annotations(),
        ReferenceRoIExtractor(model.student, step.views['labeled']),
    )
    alpha, classes = options.get('keep', 0.99), []
    for k in range(3):
        class_features = [
            extract(i, annotations.xyxy[i, j])
            for i, j in get_valid_indices(annotations)
            if annotations.labels[i, j] == k
        ]
        v = sum(class_features).detach() / len(class_features) if class_features else 0  # Eq. 2
        if options.get('decay_absent', True):
            g[k] = alpha * g[k] + (1 - alpha) * v  # Eq. 3
            classes.append(k)
        elif class_features:
            g[k] = v
            classes.append(k)
    torch.testing.assert_close(term.prototypes.vectors, g, atol=1e-4, rtol=1e-4)

    def p(f):  # Eq. 4
        sims = [
            -(f - g[k]).norm() if 'similarity' in options else cosine_similarity(f, g[k])
            for k in classes
        ]
        return (torch.stack(sims) / options.get('temperature', 1)).softmax(0)

    _, boxes, pairs = compute_reference_features(model, step, options.get('min_iou', 0.5))
    assert bool(pairs) == (scene != 'none')
    targets = [p(f.detach() if options.get('detach_target', True) else f) for f in boxes]
    total = sum(-(targets[j] * p(f).log()).sum() for j, f in pairs)  # Eq. 5
    expected = total / (len(pairs) if 'reduction' in options else 2)
    assert_loss_and_gradients_close(loss, expected, model.parameters())


@parametrize_scene
def test_contrastive_alignment_matches_eq_7(shapes, scene):
    model, term, step = build_alignment_step(
        shapes, scene, type='ContrastiveAlignment', hidden_channels=16
    )
    loss = run_term(term, step).losses['']
    objects, boxes, pairs = compute_reference_features(model, step)
    projected = apply_reference_head(term.projector, boxes + [f for _, f in pairs]) if boxes else []
    candidates = [(j, f) for (j, _), f in zip(pairs, projected[len(boxes) :])]
    expected = 0
    for j, f in candidates:  # Eq. 7
        if negatives := [g for k, g in candidates if k != j and objects[k][0] == objects[j][0]]:
            denominator = sum(cosine_similarity(g, projected[j]).exp() for g in negatives)
            expected -= (cosine_similarity(f, projected[j]).exp() / denominator).log()
    assert (expected != 0) == (scene == 'many')
    assert_loss_and_gradients_close(loss, expected / 2, model.parameters())


@parametrize_scene
def test_siamese_alignment_matches_eq_8(shapes, scene):
    model, term, step = build_alignment_step(
        shapes, scene, type='SiameseAlignment', hidden_channels=16
    )
    loss = run_term(term, step).losses['']
    _, boxes, pairs = compute_reference_features(model, step)
    expected = 0
    if pairs:
        projected = apply_reference_head(
            term.projector, [f.detach() for f in boxes] + [f for _, f in pairs]
        )
        predicted = apply_reference_head(term.predictor, projected[len(boxes) :])
        expected = -sum(
            cosine_similarity(f, projected[j].detach()) for (j, _), f in zip(pairs, predicted)
        )
    # Eq. 8. The gradient of a batch norm over two rows loses most of float32's precision.
    assert_loss_and_gradients_close(
        loss, expected / 2, model.parameters(), 1e-2 if scene == 'one' else 2e-3
    )


def test_prototypes_are_updated_during_burn_in(shapes):
    cfg, model = build_perturbed_model('ma_gcp', shapes)
    losses, _ = model.run_terms(make_step(cfg, model, unlabeled=()))
    assert 'align' not in losses and model.terms['align'].prototypes.seen.any()


@pytest.mark.parametrize('decay_absent', [True, False])
def test_prototypes_update_once_per_optimizer_step(decay_absent):
    prototypes = Prototypes(3, 2, keep=0.9, decay_absent=decay_absent)
    prototypes.vectors.fill_(10)
    prototypes.seen[0] = True
    prototypes.update(torch.tensor([[1.0, 2], [4, 4]]), torch.tensor([0, 1]), commit=False)
    assert (prototypes.vectors == 10).all()
    prototypes.update(torch.tensor([[3.0, 6]]), torch.tensor([0]))
    rest = [[9.4, 9.4], [9, 9]] if decay_absent else [[4, 4], [10, 10]]
    torch.testing.assert_close(prototypes.vectors, torch.tensor([[9.2, 9.4], *rest]))
    assert not prototypes.totals.any()


@pytest.mark.parametrize('noise', [0, 2])
def test_logged_divergence_matches_kl_div(shapes, noise):
    _, term, step = build_alignment_step(shapes, 'many', type='PrototypeAlignment', temperature=0.2)
    assert run_term(term, step).stats['divergence'] >= 0
    vectors = term.prototypes.vectors.normal_()
    boxes, box_indices = torch.randn(2, vectors.shape[1]), torch.tensor([0, 1, 1])
    rois = boxes[box_indices] + noise * torch.randn(3, vectors.shape[1])
    losses = term.compute_pair_losses(boxes, rois, box_indices, None)
    box_distributions, roi_distributions = (
        Categorical(logits=torch.cosine_similarity(features[:, None], vectors, dim=2) / 0.2)
        for features in (boxes[box_indices], rois)
    )
    expected = kl_divergence(box_distributions, roi_distributions).mean()
    actual = term.compute_stats(losses, boxes, box_indices, None)['divergence']
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    assert (actual > 1e-5) == bool(noise)


@pytest.mark.parametrize('method', ['ma_gcp', 'soft_teacher'])
def test_padded_rois_give_the_same_losses_and_gradients(shapes, monkeypatch, method):
    """An accelerator pads the RoI samples, and terms must not see the padding."""
    monkeypatch.setattr(assignment, 'generate_random_keys', make_descending_keys)
    options = dict(model__detector__train_cfg__rcnn__sampler__num=500)
    if method == 'soft_teacher':
        options['model__filters__reg__jitter'] = None  # Its noise depends on the row count.
    cfg, model = build_perturbed_model(method, shapes, **options)
    results = []
    for is_on_cpu in (True, False):
        monkeypatch.setattr(device, 'is_on_cpu', lambda tensor, result=is_on_cpu: result)
        step = make_step(cfg, copy := deepcopy(model), 'many')
        losses = dict(copy.run_terms(step).losses)
        student, boxes = step.student('strong'), step.pseudo('strong', 'cls')
        assert student.sample(boxes).valid.all()
        assert student.sample(boxes, allow_padding=True).valid.all() == is_on_cpu
        sum(losses.values()).backward()
        results.append((losses, [parameter.grad for parameter in copy.student.parameters()]))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)
