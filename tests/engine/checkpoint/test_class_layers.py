"""Class rows after `load_from`, checked by the outputs of MMDetection's own heads."""

from pathlib import Path

import pytest
import torch

from mmssod.engine.checkpoint.class_layers import find_source_classes, transfer_class_rows
from mmssod.engine.checkpoint.io import Checkpoint
from mmssod.engine.checkpoint.loading import build_model, load_for_fine_tuning
from tests.tiny_detectors import make_detector_config

SOURCE_CLASSES, CLASSES = ('a', 'b', 'c', 'd'), ('D', 'new', 'b')


def load_with_different_classes(name, shapes, classes=CLASSES):
    cfg = make_detector_config(name, shapes).model
    source, model = build_model(cfg, SOURCE_CLASSES).student, build_model(cfg, classes)
    for parameter in source.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    meta = dict(dataset_meta=dict(classes=SOURCE_CLASSES))
    checkpoint = Checkpoint(Path('source.pth'), dict(state_dict=source.state_dict(), meta=meta))
    load_for_fine_tuning(model, checkpoint, cfg, classes)
    return source, model.teacher


def test_roi_head_keeps_known_classes_and_background(shapes):
    features = torch.randn(5, 16, 7, 7)
    (old_logits, old_deltas), (logits, deltas) = (
        detector.roi_head.bbox_head(features)
        for detector in load_with_different_classes('ohem', shapes)
    )
    torch.testing.assert_close(logits[:, [0, 2, 3]], old_logits[:, [3, 1, 4]])
    old_deltas, deltas = old_deltas.view(5, 4, 4), deltas.view(5, 3, 4)
    torch.testing.assert_close(deltas[:, [0, 2]], old_deltas[:, [3, 1]])
    torch.testing.assert_close(deltas[:, 1], old_deltas.mean(1))
    expected_margin = 0.3 * (old_logits[:, :4].mean(1) - old_logits[:, 4])
    torch.testing.assert_close(logits[:, 1] - logits[:, 3], expected_margin)


@pytest.mark.parametrize('name', ['retinanet', 'fcos'])
def test_dense_head_keeps_known_classes_for_each_anchor(shapes, name):
    features = [torch.randn(1, 16, 4, 4)]
    old_logits, logits = (
        head(features)[0][0].permute(0, 2, 3, 1).reshape(-1, head.cls_out_channels)
        for head in (detector.bbox_head for detector in load_with_different_classes(name, shapes))
    )
    torch.testing.assert_close(logits[:, [0, 2]], old_logits[:, [3, 1]])
    torch.testing.assert_close(logits[:, 1], old_logits.mean(1))


def test_reordered_classes_are_permuted(shapes):
    source, loaded = load_with_different_classes('ohem', shapes, ('b', 'a', 'c', 'd'))
    expected = source.roi_head.bbox_head.fc_cls.bias[[1, 0, 2, 3, 4]]
    assert torch.equal(loaded.roi_head.bbox_head.fc_cls.bias, expected)


def test_yolov3_keeps_box_and_objectness_rows():
    indices = find_source_classes(['b'], ['a', 'b'])
    rows = transfer_class_rows(
        'student.bbox_head.convs_pred.0.bias', torch.arange(14), indices, 2, 2
    )
    assert rows.tolist() == [0, 1, 2, 3, 4, 6, 7, 8, 9, 10, 11, 13]


def test_class_names_match_without_separators_and_by_synonym():
    source = ['airplane', 'dining table', 'couch', 'traffic_light']
    classes = ['Aeroplane', 'diningtable', 'traffic light', 'couch', 'sofa', 'ship']
    assert find_source_classes(classes, source).tolist() == [0, 1, 3, 2, -1, -1]
