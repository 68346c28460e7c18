import pytest
import torch
from torchvision.ops import roi_align

from mmssod.errors import UserError
from mmssod.models import Regions
from mmssod.models.adapters import DenseAdapter, Targets
from tests.tiny import make_tiny_batch, make_tiny_model
from tests.tiny_detectors import (
    make_detector_config,
    make_mmdet_detector,
    make_randomized_model,
    make_student_adapter,
)


def build_config_and_model(name, shapes, **options):
    cfg = make_detector_config(name, shapes, **options)
    return cfg, make_randomized_model(cfg)


@pytest.mark.parametrize('name', ['fcos', 'retinanet'])
def test_classification_and_regression_use_separate_targets(name, shapes):
    cfg, model = build_config_and_model(name, shapes)
    adapter, reference = make_student_adapter(cfg, model), make_mmdet_detector(cfg, model)
    cls = adapter.view.boxes
    reg = cls.where(torch.arange(cls.valid.shape[1]) == 0)
    cls_losses, reg_losses = (
        adapter.reduce_losses(reference.loss(adapter.view.images, adapter.make_data_samples(boxes)))
        for boxes in (cls, reg)
    )
    assert all(abs(cls_losses[key] - reg_losses[key]) > 1e-4 for key in cls_losses)
    losses = adapter.losses(Targets(cls, reg, None, is_labeled=False))
    torch.testing.assert_close(losses, {**reg_losses, 'cls': cls_losses['cls']}, rtol=0, atol=2e-5)


def test_head_runs_at_most_once_per_view(shapes):
    cfg, model = build_config_and_model('fcos_ocl_rupl', shapes)
    calls = []
    for name, module in model.named_modules():
        if name.endswith(('.backbone', '.bbox_head')):
            module.register_forward_hook(lambda *_, name=name: calls.append(name))
    model.loss(make_tiny_batch(cfg, model))
    expected = {'backbone': (3, 3), 'bbox_head': (2, 1)}
    for part, counts in expected.items():
        assert (calls.count(f'student.{part}'), calls.count(f'teacher.{part}')) == counts


def test_embedding_matches_mean_of_roi_align(shapes):
    cfg, model = build_config_and_model('retinanet', shapes)
    adapter = make_student_adapter(cfg, model)
    xyxy = torch.tensor([[3.5, 8, 40, 31], [20, 1, 99, 90], [-70, -80, 170, 160]])
    image_indices = torch.tensor([2, 0, 1])
    embeddings = adapter.embed(Regions(image_indices, image_indices, xyxy, image_indices))
    for vector, roi, level in zip(
        embeddings, torch.cat([image_indices[:, None], xyxy], 1), (0, 0, 1)
    ):
        pooled = roi_align(adapter.features[level], roi[None], 7, 1 / (8 << level), 2, True)
        torch.testing.assert_close(vector, pooled.mean((0, 2, 3)), rtol=1e-4, atol=1e-5)
    assert embeddings.requires_grad and embeddings.shape[1] == model.adapter.get_embedding_size(
        model.student
    )


def test_min_score_applies_with_centerness_before_nms(shapes, monkeypatch):
    cfg, model = build_config_and_model('fcos', shapes)
    head, nms_scores = model.student.bbox_head, []
    with torch.no_grad():
        head.conv_centerness.weight.zero_()  # Every location's centerness is now 0.5.

    def keep_all(xyxy, scores, *_):
        nms_scores.append(scores)
        return torch.ones_like(scores, dtype=torch.bool)

    monkeypatch.setattr('mmssod.models.adapters.dense.compute_nms_mask', keep_all)
    adapter = make_student_adapter(cfg, model)
    max_score = max(level.max() for level in head(adapter.features)[0]).sigmoid().item()
    assert adapter.detect(0.4).scores.max().item() == pytest.approx(max_score / 2, abs=1e-5)
    assert nms_scores[0].min() > 0.4
    empty_detections = adapter.detect(0.5)
    assert (
        empty_detections.valid.shape == (len(adapter.view), 1) and not empty_detections.valid.any()
    )


def test_fcos_detections_are_equal_in_train_and_eval_mode(shapes):
    cfg, model = build_config_and_model('fcos', shapes)
    train_detections, eval_detections = (
        make_student_adapter(cfg, model.train(mode)).detect() for mode in (True, False)
    )
    torch.testing.assert_close(train_detections.xyxy, eval_detections.xyxy)


def test_geometry_stays_float32_under_bfloat16(shapes):
    """With constant distances, a box's edges are exact only if points and sums are float32."""
    cfg, model = build_config_and_model('fcos_ocl_rupl', shapes, data__scale=(600, 600))
    head = model.eval().student.bbox_head
    with torch.no_grad():
        head.conv_reg.weight.zero_()
        head.conv_reg.bias.fill_(1 / 64)
    dtypes = []
    head.conv_cls.register_forward_hook(lambda _, inputs, output: dtypes.append(output.dtype))
    detections = make_student_adapter(cfg, model, torch.bfloat16).detect()
    assert set(dtypes) == {torch.bfloat16}
    assert {t.dtype for t in (detections.xyxy, detections.scores, detections.extras['sigmas'])} == {
        torch.float32
    }
    left, _, right, _ = detections.xyxy[detections.valid].T
    assert left.max() > 256
    assert set((right - left).tolist()) <= {stride / 32 for stride in head.strides}


def test_head_with_custom_decoding_matches_mmdetection(shapes):
    """CenterNet's head also calls `view` in ways that fail for channels-last tensors."""
    cfg = make_detector_config('retinanet', shapes)
    cfg.model.detector.test_cfg = dict(topk=10, local_maximum_kernel=3, max_per_img=10)
    cfg.model.detector.bbox_head = dict(type='CenterNetHead', in_channels=16, feat_channels=16)
    cfg.model.detector.neck = dict(
        type='ChannelMapper', in_channels=[32], out_channels=16, num_outs=1
    )
    cfg.model.detector.backbone.out_indices = (3,)
    model = make_randomized_model(cfg).eval()
    adapter, reference = make_student_adapter(cfg, model), make_mmdet_detector(cfg, model).eval()
    assert isinstance(adapter, DenseAdapter)
    images = adapter.view.images.contiguous()
    expected = reference.predict(images, adapter.make_data_samples(), False)[0].pred_instances
    detections = adapter.detect()
    expected = expected[expected.scores > 0]
    assert len(expected) > 0
    torch.testing.assert_close(
        detections.xyxy[0, detections.valid[0]], expected.bboxes, rtol=0, atol=0.01
    )


def test_joint_loss_head_rejects_separate_targets(shapes):
    cfg = make_detector_config('retinanet', shapes)
    cfg.model.detector.bbox_head.type = 'FreeAnchorRetinaHead'
    model = make_tiny_model(cfg)
    with pytest.raises(UserError, match='regression cannot be disabled'):
        model.loss(make_tiny_batch(cfg, model))
    cfg.model.terms.pseudo.reg = 'reg'
    with pytest.raises(UserError, match='different pseudo boxes'):
        make_tiny_model(cfg)
