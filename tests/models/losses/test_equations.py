"""Each loss against its equation, written out with loops, in float64."""

import math

import pytest
import torch

from mmssod.models.losses.alignment import (
    contrastive_alignment_loss,
    prototype_alignment_loss,
    siamese_alignment_loss,
)
from mmssod.models.losses.contrast import compute_pair_weights
from mmssod.models.losses.detection import (
    SoftmaxFocalLoss,
    compute_weighted_mean,
    softmax_focal_loss,
)
from mmssod.models.losses.uncertainty import log_variance_to_sigma, uncertainty_loss
from tests.models.helpers import assert_loss_and_gradients_close, cosine_similarity

parametrize_count = pytest.mark.parametrize('count', [0, 1, 7])
TOLERANCE = 1e-8


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def make_vectors(count, size=5):
    return torch.randn(count, size, dtype=torch.float64, requires_grad=True)


def compute_probability(logits, label):
    return logits[label].exp() / logits.exp().sum()


@parametrize_count
@pytest.mark.parametrize('scale', [0.01, 1])
def test_weighted_mean_matches_equation(count, scale):
    errors, weights = make_vectors(count, 1), torch.rand(count, dtype=torch.float64) * scale
    expected = sum(w * e[0] for w, e in zip(weights, errors)) / max(sum(weights), 1)
    assert_loss_and_gradients_close(
        compute_weighted_mean(errors[:, 0], weights), expected, [errors], TOLERANCE
    )


@parametrize_count
@pytest.mark.parametrize('gamma', [0, 0.5, 1.5])
def test_focal_loss_matches_equation(count, gamma):
    logits, labels = make_vectors(count), torch.randint(5, (count,))
    probabilities = [compute_probability(row, label) for row, label in zip(logits, labels)]
    expected = 2 * sum(-((1 - p) ** gamma) * p.log() for p in probabilities) / max(count, 1)
    errors = SoftmaxFocalLoss(gamma, 2)(logits, labels, reduction_override='none')
    assert_loss_and_gradients_close(compute_weighted_mean(errors), expected, [logits], TOLERANCE)


def test_focal_loss_has_finite_gradient_at_probability_one():
    logits = torch.tensor([[200.0, 0]], requires_grad=True)
    softmax_focal_loss(logits, torch.tensor([0]), 0.5).sum().backward()
    assert logits.grad.isfinite().all()


@parametrize_count
@pytest.mark.parametrize('similarity', ['cosine', 'l2'])
@pytest.mark.parametrize('class_mask', [None, [True, False, True, True], [False] * 4])
def test_prototype_alignment_loss_matches_equation(count, similarity, class_mask):
    boxes, rois, prototypes = make_vectors(count), make_vectors(5 * count), make_vectors(4).detach()
    box_indices = torch.randint(max(count, 1), (5 * count,))
    sim = (
        cosine_similarity if similarity == 'cosine' else lambda f, g: -(f - g).norm()
    )  # Eq. 9 and 10
    classes = [k for k in range(4) if class_mask is None or class_mask[k]]

    def p(k, f):  # Eq. 4
        return (sim(f, prototypes[k]) / 0.5).exp() / sum(
            (sim(f, prototypes[c]) / 0.5).exp() for c in classes
        )

    expected = sum(  # Eq. 5
        -p(k, boxes[j]) * p(k, f).log() for j, f in zip(box_indices, rois) for k in classes
    )
    mask = class_mask and torch.tensor(class_mask)
    loss = prototype_alignment_loss(boxes, rois, box_indices, prototypes, similarity, 0.5, mask)
    assert_loss_and_gradients_close(loss.sum(), expected, [boxes, rois], TOLERANCE)


@parametrize_count
@pytest.mark.parametrize('include_positive', [False, True])
def test_contrastive_alignment_loss_matches_equation(count, include_positive):
    boxes, rois = make_vectors(count), make_vectors(3 * count)
    box_indices = torch.arange(3 * count) % max(count, 1)
    images = torch.tensor([0, 0, 0, 1, 2, 2, 2])[:count]  # Box 3 has no negatives.
    expected = 0
    for j, f in zip(box_indices, rois):  # Eq. 7
        negatives = [g for k, g in zip(box_indices, rois) if k != j and images[k] == images[j]]
        if negatives:
            denominator = sum(
                (cosine_similarity(g, boxes[j]) / 0.2).exp()
                for g in negatives + [f] * include_positive
            )
            expected -= ((cosine_similarity(f, boxes[j]) / 0.2).exp() / denominator).log()
    loss = contrastive_alignment_loss(boxes, rois, box_indices, 0.2, include_positive, images)
    assert_loss_and_gradients_close(loss.sum(), expected, [boxes, rois], TOLERANCE)


@parametrize_count
def test_siamese_alignment_loss_matches_equation(count):
    boxes, rois = make_vectors(count), make_vectors(3 * count)
    box_indices = torch.randint(max(count, 1), (3 * count,))
    expected = -sum(
        cosine_similarity(f, boxes[j].detach()) for j, f in zip(box_indices, rois)
    )  # Eq. 8
    loss = siamese_alignment_loss(boxes, rois, box_indices)
    assert_loss_and_gradients_close(loss.sum(), expected, [boxes, rois], TOLERANCE)


def test_pair_weights_use_matching_key_indices_of_nonzero_rank():
    labels, scores = torch.tensor([0, 0, 1, 0, 0]), torch.tensor([0.9, 0.7, 0.9, 0.8, 0.2])
    weights = compute_pair_weights(labels, scores, torch.tensor([3, 4]), 0.7)
    torch.testing.assert_close(weights, torch.tensor([[0.72, 0, 0, 1, 0], [0, 0, 0, 0, 1]]))


@pytest.mark.parametrize('log_variance', [-1e4, 1e4])
def test_sigma_is_bounded(log_variance):
    value = torch.tensor([log_variance], dtype=torch.bfloat16)
    assert log_variance_to_sigma(value).item() == pytest.approx(
        math.exp(math.copysign(5, log_variance))
    )
    assert uncertainty_loss(torch.ones(1), value, 0.25).isfinite().all()
