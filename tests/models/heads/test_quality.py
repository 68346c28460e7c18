import pytest
import torch

from mmssod.models.heads import EdgeOffsetCoder
from tests.models.helpers import ReferenceRoIExtractor, build_perturbed_model, make_step
from tests.tiny import make_tiny_config, make_tiny_model

ROI = torch.tensor([[10.0, 20, 30, 60]])


def test_edge_offset_coder_uses_tenths_of_roi_side():
    coder, box = EdgeOffsetCoder(), torch.tensor([[12.0, 16, 36, 60]])
    offsets = coder.encode(ROI, box)
    torch.testing.assert_close(offsets, torch.tensor([[1.0, -1, 3, 0]]))
    torch.testing.assert_close(coder.decode(ROI, offsets), box)
    assert coder.decode(ROI, offsets, max_shape=(50, 33)).tolist() == [[12, 16, 33, 50]]


def test_edge_offset_coder_clamps_crossed_edges():
    decoded = EdgeOffsetCoder().decode(ROI, torch.tensor([[8.0, 0, -8, 0]]))
    assert decoded.tolist() == [[26, 20, 26, 60]]


@pytest.mark.parametrize('init_cfg', [None, dict(type='Xavier', override=dict(name='fc_cls'))])
def test_sigma_is_initialized_to_one(shapes, init_cfg):
    cfg = make_tiny_config(
        'combined', shapes, model__detector__roi_head__bbox_head__init_cfg=init_cfg
    )
    detections = make_step(cfg, make_tiny_model(cfg)).pseudo('weak')
    assert detections.valid.any() and (detections.extras['sigmas'] == 1).all()


@pytest.mark.parametrize('role', ['teacher', 'student'])
def test_predictions_include_four_sigmas_per_box(shapes, role):
    cfg, model = build_perturbed_model('ocl_rupl', shapes, model__semi_test_cfg__predict_on=role)
    detector = getattr(model.eval(), role)
    # With zero deltas a detection equals its RoI, so its sigmas can be recomputed from it.
    for parameter in detector.roi_head.bbox_head.fc_reg.parameters():
        parameter.data.zero_()
    step = make_step(cfg, model)
    view, extract = step.views['weak'], ReferenceRoIExtractor(detector, step.views['weak'])
    for image, sample in enumerate(
        model.predict(view.images, step.teacher(view).make_data_samples())
    ):
        detections = sample.pred_instances
        assert detections.sigmas.shape == (5, 4)
        for box, label, sigmas in zip(detections.bboxes, detections.labels, detections.sigmas):
            variances = extract.head.fc_quality(extract(image, box)).view(3, 4)[label].exp()
            torch.testing.assert_close(sigmas, variances.sqrt(), atol=1e-4, rtol=1e-4)
