import sys

import cv2
import numpy as np
import pytest
import torch
from torchvision.ops import box_iou, masks_to_boxes

from mmssod.errors import UserError
from mmssod.models.refiners.patch_classifier import compute_coverage, score_boxes
from mmssod.models.refiners.sam import compute_mask_bounds
from tests.tiny_refiners import build_refiner, make_instances, save_tiny_networks


@pytest.fixture(scope='module')
def configs(tmp_path_factory):
    return save_tiny_networks(tmp_path_factory.mktemp('networks'))


def test_mask_bounds_match_torchvision_except_for_small_components():
    mask = np.zeros((30, 40), bool)
    assert not compute_mask_bounds(mask).any()
    mask[5:20, 10:30] = mask[22:26, 3:6] = True
    expected = masks_to_boxes(torch.from_numpy(mask)[None])[0].numpy() + [0, 0, 1, 1]
    mask[0, 39] = True
    np.testing.assert_allclose(compute_mask_bounds(mask) * [40, 30, 40, 30], expected)


def test_patch_classifier_does_not_support_small_objects(configs):
    annotations = make_instances([[0, 0, 0.1, 0.1]] * 2 + [[0, 0, 0.2, 0.2]] * 2, [0, 0, 0, 1])
    supported = build_refiner(configs['patches'], 3).get_supported_classes(annotations)
    assert supported.tolist() == [False, True, False]


def test_coverage_matches_a_rasterized_box():
    raster = torch.zeros(40, 60)
    raster[7:31, 12:25] = 1
    coverage = compute_coverage(torch.tensor([[12 / 60, 7 / 40, 25 / 60, 31 / 40]]), 4, 6)
    torch.testing.assert_close(coverage, torch.nn.functional.avg_pool2d(raster[None], 10))


def test_tight_box_scores_higher_than_partial_and_loose_boxes():
    probabilities = torch.zeros(2, 10, 10)
    probabilities[1, 2:6, 2:6] = 1
    boxes = torch.tensor([[0.2, 0.2, 0.6, 0.6], [0.2, 0.2, 0.4, 0.6], [0.2, 0.2, 1.0, 0.6]])
    scored = score_boxes(probabilities, boxes)
    assert scored.labels.tolist() == [1, 1, 1]
    assert scored.scores.tolist() == pytest.approx([1, (2 / 3) ** 3, 0.5], abs=1e-5)


def test_patch_classifier_proposes_a_missed_object_and_corrects_a_label(configs):
    def make_features(label, row, column):
        patches = torch.eye(3)[2].repeat(10, 10, 1)
        patches[row : row + 4, column : column + 4] = torch.eye(3)[label]
        return {'patches': 8 * patches}

    refiner = build_refiner(configs['patches'])
    box = [0.0, 0.1, 0.4, 0.5]
    refiner.fit((make_features(label, 1, 0), make_instances(box, [label])) for label in (0, 1))
    for detections in (make_instances([], []), make_instances([0.5, 0.3, 0.7, 0.7], [0])):
        refined = refiner.refine(make_features(1, 3, 5), detections)
        assert set(refined.labels.tolist()) == {1}
        assert refined.bboxes[0].tolist() == pytest.approx([0.5, 0.3, 0.9, 0.7], abs=0.03)


@pytest.mark.slow
def test_pretrained_sam_tightens_a_loose_box():
    image = np.full((120, 160, 3), 60, np.uint8)
    cv2.ellipse(image, (100, 50), (30, 20), 0, 0, 360, (40, 90, 230), -1)
    scale = torch.tensor([160, 120, 160, 120])
    expected, loose = torch.tensor([[70, 30, 131, 71], [64, 26, 138, 78]]) / scale
    refiner = build_refiner(dict(type='SamRefiner'))
    try:
        refiner.load_network()
    except UserError as error:
        if 'download failed' not in str(error):
            raise
        pytest.skip('the model hub is unreachable')
    detections = make_instances([loose.tolist()] * 2, [0, 1], [0.9, 0.1])
    refined = refiner.refine(refiner.encode(image), detections).bboxes
    assert box_iou(loose[None], expected[None]) < 0.7 < 0.9 < box_iou(refined[:1], expected[None])
    assert torch.equal(refined[1], loose)  # below min_score


@pytest.mark.parametrize('name', ['patches', 'sam'])
def test_network_is_excluded_from_state_dict(configs, name):
    refiner = build_refiner(configs[name])
    features = refiner.encode(np.zeros((1, 600, 3), np.uint8))
    assert all(value.isfinite().all() for value in features.values())
    assert not list(refiner.parameters())
    assert refiner.state_dict().keys() <= {'enabled_classes', '_extra_state'}


def test_load_errors_name_the_cause_and_the_remedy(configs, tmp_path, monkeypatch):
    def expect_error(checkpoint, cause):
        refiner = build_refiner(dict(configs['sam'], checkpoint=checkpoint))
        with pytest.raises(UserError, match=f'{cause}.*model.refiners=None'):
            refiner.load_network()

    expect_error(str(tmp_path), 'config.json does not exist')
    expect_error(configs['patches']['checkpoint'], 'cannot load')
    monkeypatch.setitem(sys.modules, 'transformers', None)
    expect_error(configs['sam']['checkpoint'], 'pip install transformers')
