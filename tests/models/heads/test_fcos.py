import math

import pytest
import torch
from mmengine.structures import InstanceData

from mmssod.models.heads import UncertaintyFCOSHead
from tests.tiny import make_tiny_batch, make_tiny_model
from tests.tiny_detectors import make_detector_config, make_randomized_model, make_student_adapter


@pytest.mark.parametrize('norm_on_bbox', [False, True])
def test_sigma_loss_matches_precomputed_value(norm_on_bbox):
    head = UncertaintyFCOSHead(
        num_classes=2,
        in_channels=32,
        feat_channels=32,
        strides=[8],
        regress_ranges=[(-1, 99)],
        norm_on_bbox=norm_on_bbox,
    )
    # The second image's points are (4, 4), (12, 4), (4, 12) and (12, 12); the box contains (12, 4).
    box = InstanceData(bboxes=torch.tensor([[9.0, 2, 19, 7]]), labels=torch.tensor([1]))
    distances, log_variances = torch.rand(2, 2, 4, 2, 2)
    distances[1, :, 0, 1] = torch.tensor([3 + 0.5, 2 - 1, 7 + 3, 3]) / (8 if norm_on_bbox else 1)
    log_variances[1, :, 0, 1] = torch.tensor([0.0, 1, -1, 2])
    distances.requires_grad_()
    # Errors of 0.5, 2, 3 and 0 tenths of the side.
    expected = (0.125 + 1.5 / math.e + 2.5 * math.e + 0 + 0.25 * 2) / 4
    loss = head.compute_sigma_loss([distances], [log_variances], [box[:0], box])
    assert loss.item() == pytest.approx(expected, rel=1e-5)
    assert not loss.requires_grad
    assert head.compute_sigma_loss([distances], [log_variances], [box[:0], box[:0]]) == 0


def test_sigma_is_initialized_to_one_and_trained_on_labeled_images_only(shapes):
    cfg = make_detector_config('fcos_ocl_rupl', shapes)
    model = make_tiny_model(cfg)
    detections = make_student_adapter(cfg, model).detect()
    assert detections.extras['sigmas'][detections.valid].unique().tolist() == [1]
    losses, stats = model.loss(make_tiny_batch(cfg, model))
    assert stats['kept/reg.sigma'] > 0
    weight = model.student.bbox_head.conv_sigma.weight
    dependent_losses = [
        name
        for name, loss in losses.items()
        if torch.autograd.grad(loss, weight, retain_graph=True, allow_unused=True)[0] is not None
    ]
    assert dependent_losses == ['labeled.sigma']


def test_detections_have_sigmas_of_matching_location_and_edge(shapes):
    """With the weights of `conv_reg` in `conv_sigma`, log variances are distances in strides."""
    cfg = make_detector_config('fcos_ocl_rupl', shapes)
    model = make_randomized_model(cfg).eval()
    head = model.student.bbox_head
    with torch.no_grad():
        head.conv_reg.weight *= 0.2
    head.conv_sigma.load_state_dict(head.conv_reg.state_dict())
    adapter = make_student_adapter(cfg, model)
    detections = adapter.detect()
    is_inside = (detections.xyxy > 0) & (detections.xyxy < adapter.view.sizes.tile(2)[:, None])
    mask = detections.valid & is_inside.all(2)
    xyxy, distances = detections.xyxy[mask], 2 * detections.extras['sigmas'][mask].log()
    assert len(xyxy) > 10
    strides = (xyxy[:, 2:] - xyxy[:, :2]) / (distances[:, :2] + distances[:, 2:])
    assert (strides[..., None] - torch.tensor(head.strides)).abs().amin(2).max() < 0.01
    cells = xyxy[:, :2] / strides + distances[:, :2]
    torch.testing.assert_close(cells % 1, torch.full_like(cells, 0.5), rtol=0, atol=0.01)
