import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmssod.data.detections import Detections
from mmssod.data.formats import read_labeled
from mmssod.errors import UserError
from mmssod.evaluation import CocoAP, VocAP, build_evaluator, matching
from tests.evaluation.reference import (
    evaluate_with_pycocotools,
    make_detections,
    make_image_set,
    make_random_scene,
)

BOX = (10, 10, 50, 50)


def approx_valid_mean(values):
    return pytest.approx(values[values > -1].mean(), abs=1e-12) if (values > -1).any() else None


@given(st.integers(0, 10**6), st.booleans(), st.booleans(), st.sampled_from([2, 100]))
def test_coco_ap_matches_pycocotools(seed, tied_scores, ignore_difficult, max_detections):
    truth, detections = make_random_scene(seed, tied_scores=tied_scores)
    crowd = truth.crowd | truth.difficult if ignore_difficult else truth.crowd
    precision, recall = evaluate_with_pycocotools(truth, detections, crowd, max_detections)
    scores = CocoAP(ignore_difficult, max_detections)(truth, detections)
    for area, size in enumerate(['', 's', 'm', 'l']):
        assert scores[f'AP{size}'] == approx_valid_mean(precision[..., area])
        assert scores[f'AR{size}'] == approx_valid_mean(recall[..., area])
    assert scores['AP50'] == approx_valid_mean(precision[0, ..., 0])
    assert scores['AP75'] == approx_valid_mean(precision[5, ..., 0])
    for label, name in enumerate(truth.classes):
        expected = {
            'AP': approx_valid_mean(precision[:, :, label, 0]),
            'AP50': approx_valid_mean(precision[0, :, label, 0]),
        }
        assert scores['per_class'][name] == expected


def test_coco_ap_matches_pycocotools_on_real_annotations(shared_data):
    truth = read_labeled(shared_data / 'coco-tiny/annotations/instances_val2017.json').images
    rng = np.random.RandomState(0)
    rows = rng.randint(len(truth.boxes), size=1500)
    boxes = truth.boxes[rows]
    boxes += np.tile(boxes[:, 2:] - boxes[:, :2], 2) * rng.uniform(-0.2, 0.2, boxes.shape)
    detections = Detections(truth.box_images[rows], boxes, rng.rand(len(rows)), truth.labels[rows])
    precision, _ = evaluate_with_pycocotools(truth, detections, truth.crowd)
    scores = CocoAP()(truth, detections)
    actual = [scores[name] for name in ('AP', 'APs', 'APm', 'APl')]
    assert actual == [approx_valid_mean(precision[..., area]) for area in range(4)]


def test_batched_matching_matches_pycocotools(monkeypatch):
    monkeypatch.setattr(matching, 'MAX_PAIRS_PER_BATCH', 20)
    truth, detections = make_random_scene(
        1, images=2, objects=60, detections_per_image=200, classes=1
    )
    precision, _ = evaluate_with_pycocotools(truth, detections, truth.crowd)
    assert CocoAP()(truth, detections)['AP'] == approx_valid_mean(precision[..., 0])


@pytest.mark.parametrize('evaluator', [CocoAP(), VocAP(), VocAP('area')])
def test_ap_is_zero_for_empty_and_one_for_perfect_detections(evaluator):
    truth = make_image_set([BOX], [0], [1, 0])
    scores = evaluator(truth, make_detections())
    assert (scores['AP'], scores['AP50'], scores['AP75']) == (0, 0, 0)
    assert scores['per_class'] == {'a': {'AP': 0, 'AP50': 0}, 'b': {'AP': None, 'AP50': None}}
    assert json.loads(json.dumps(scores, allow_nan=False)) == scores
    assert evaluator(truth, make_detections((0, 0, 0.9, BOX)))['AP'] == 1
    assert evaluator(make_image_set([], [], [0]), make_detections((0, 0, 0.9, BOX)))['AP'] is None


def test_evaluator_rejects_out_of_range_label():
    with pytest.raises(ValueError, match='labels'):
        CocoAP()(make_image_set([BOX], [0], [1, 0]), make_detections((0, 2, 0.9, BOX)))


def test_precision_recall_varies_with_score_threshold():
    other = (100, 100, 150, 150)
    truth = make_image_set(
        [BOX, other, BOX, BOX], [0, 0, 1, 0], [2, 1, 1], crowd=[False] * 3 + [True]
    )
    detections = make_detections(
        (0, 0, 0.6, BOX), (0, 0, 0.9, BOX), (1, 1, 0.3, BOX), (2, 0, 0.8, BOX)
    )
    matched = CocoAP().match(truth, detections)
    assert matched.rows.tolist() == [1, 3, 0, 2]
    thresholds = np.array([0.1, 0.3, 0.7, 0.95])
    np.testing.assert_allclose(
        matched.precision_recall(thresholds), [[2 / 3, 1 / 2, 1, np.nan], [2 / 3, 1 / 3, 1 / 3, 0]]
    )
    np.testing.assert_allclose(
        matched.precision_recall(thresholds, label=0), [[0.5, 0.5, 1, np.nan], [0.5, 0.5, 0.5, 0]]
    )


def test_evaluator_variants_have_unique_names():
    configs = [
        dict(type='CocoAP'),
        dict(type='CocoAP', ignore_difficult=True),
        dict(type='CocoAP', max_detections=300),
        dict(type='VocAP'),
        dict(type='VocAP', interpolation='area'),
    ]
    truth, detections = make_random_scene(0)
    assert len({build_evaluator(config)(truth, detections)['evaluator'] for config in configs}) == 5


@pytest.mark.parametrize(
    'config, message',
    [
        (dict(type='CocoAp'), "Did you mean 'CocoAP'"),
        (dict(), 'val_evaluator.type is missing'),
        (dict(type='VocAP', interpolaton='area'), "Did you mean 'interpolation'"),
        (dict(type='VocAP', interpolation='11points'), "Did you mean '11point'"),
        (dict(type='CocoAP', max_detections=0), 'max_detections must be an integer'),
        (dict(type='CocoAP', ignore_difficult='no'), 'True or False'),
    ],
)
def test_build_evaluator_rejects_invalid_config(config, message):
    with pytest.raises(UserError, match=message):
        build_evaluator(config)
