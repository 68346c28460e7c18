"""The conversion of Transformers' DETR, against that library's outputs."""

import json

import pytest
import torch
from mmdet.structures import DetDataSample

from mmssod.engine.checkpoint.loading import build_model, load_state_dict_strict
from mmssod.engine.checkpoint.sources import read_checkpoint_source
from mmssod.errors import UserError
from tests.tiny_detr import save_tiny_detr


@torch.no_grad()
def test_converted_detr_matches_transformers(tmp_path, monkeypatch):
    reference = save_tiny_detr(tmp_path / 'owner/detr')
    monkeypatch.setattr(
        'huggingface_hub.hf_hub_download', lambda repository, name: tmp_path / repository / name
    )
    checkpoint = read_checkpoint_source('hf://owner/detr')
    assert checkpoint.classes == ('triangle', 'cat', 'Disc')
    terms = dict(labeled=dict(type='LabeledDetection'))
    model_cfg = dict(type='TeacherStudent', detector=checkpoint.meta['cfg']['model'], terms=terms)
    model = build_model(model_cfg, checkpoint.classes).eval()
    load_state_dict_strict(model, checkpoint, model_cfg, checkpoint.classes, detectors_only=True)

    images, shapes = torch.randn(2, 3, 96, 128), [(96, 128), (64, 90)]
    mask = torch.ones(2, 96, 128, dtype=torch.long)
    mask[1, 64:] = mask[1, :, 90:] = 0
    expected = reference(pixel_values=images, pixel_mask=mask)
    samples = [
        DetDataSample(metainfo=dict(img_shape=shape, batch_input_shape=(96, 128)))
        for shape in shapes
    ]
    detector = model.teacher
    features = [level.contiguous() for level in detector.extract_feat(images)]
    logits, boxes = detector.bbox_head(**detector.forward_transformer(features, samples))
    assert expected.logits.std(1).min() > 1e-3  # The queries differ by more than the tolerance.
    torch.testing.assert_close(logits[-1], expected.logits[..., 1:], atol=1e-4, rtol=0)
    torch.testing.assert_close(boxes[-1], expected.pred_boxes, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ('settings', 'message'),
    [
        (dict(model_type='vit'), 'not a DetrForObjectDetection.*model_type is vit'),
        (dict(backbone='convnext_tiny'), "backbone='convnext_tiny'"),
        (dict(dilation=True), 'dilation=True'),
    ],
)
def test_unsupported_model_is_rejected(tmp_path, settings, message):
    supported = dict(
        model_type='detr',
        activation_function='relu',
        position_embedding_type='sine',
        backbone='resnet50',
    )
    (tmp_path / 'config.json').write_text(json.dumps(supported | settings))
    (tmp_path / 'model.safetensors').touch()
    with pytest.raises(UserError, match=message):
        read_checkpoint_source(str(tmp_path))
