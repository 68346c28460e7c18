import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmssod.evaluation import CocoAP
from mmssod.evaluation.thresholds import compute_threshold_metrics, tune_score_thresholds
from tests.evaluation.reference import make_detections, make_image_set, make_random_scene

BOX, OTHER_BOX = (10, 10, 50, 50), (200, 200, 240, 240)


def count_outcomes(truth, detections, label, threshold):
    """Return the true positives, false positives and boxes of a class, by matching again."""
    kept = detections[(detections.labels == label) & (detections.scores >= threshold)]
    statuses = CocoAP().match(truth, kept).statuses[0]
    return (statuses == 1).sum(), (statuses == 0).sum(), (truth.labels[~truth.crowd] == label).sum()


@given(st.integers(0, 10**6), st.booleans())
def test_unshrunk_threshold_has_best_f1_of_exhaustive_search(seed, tied_scores):
    truth, detections = make_random_scene(seed, detections_per_image=6, tied_scores=tied_scores)
    thresholds = tune_score_thresholds(CocoAP().match(truth, detections), prior_image_count=0)

    def compute_f1(threshold):
        true_count, false_count, box_count = count_outcomes(truth, detections, 0, threshold)
        return 2 * true_count / max(true_count + false_count + box_count, 1)

    best = max(map(compute_f1, detections.scores[detections.labels == 0]), default=0)
    assert compute_f1(thresholds['class 0'] if thresholds else 0) == pytest.approx(best)


def test_rare_class_is_shrunk_towards_global_threshold():
    truth = make_image_set([BOX] * 31, [0] * 30 + [1], [1] * 31, ('common', 'rare', 'absent'))
    rows = [(index, 0, 0.9, BOX) for index in range(30)]
    rows += [(index, 0, 0.7, OTHER_BOX) for index in range(30)]
    rows += [(30, 1, 0.3, BOX), (30, 1, 0.1, OTHER_BOX)]
    thresholds = tune_score_thresholds(CocoAP().match(truth, make_detections(*rows)))
    expected = dict(common=0.8, rare=(0.2 + 10 * 0.8) / 11, absent=0.8)
    assert thresholds == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize('rows', [[], [(0, 0, 0.9, OTHER_BOX)]])
def test_no_correct_detection_gives_default_thresholds(rows):
    matching = CocoAP().match(make_image_set([BOX], [0], [1]), make_detections(*rows))
    assert tune_score_thresholds(matching) is None
    metrics = compute_threshold_metrics(matching, None)
    assert (metrics['threshold_source'], metrics['recall']) == ('default', 0)
    assert metrics['per_class']['b'] == dict(
        images=0, boxes=0, threshold=0.3, precision=None, recall=None
    )


@given(st.integers(0, 10**6))
def test_precision_and_recall_equal_those_of_thresholded_detections(seed):
    truth, detections = make_random_scene(seed)
    thresholds = dict(zip(truth.classes, [0.2, 0.4, 0.6, 0.8]))
    metrics = compute_threshold_metrics(CocoAP().match(truth, detections), thresholds)
    counts = [count_outcomes(truth, detections, *pair) for pair in enumerate(thresholds.values())]
    rows = [*metrics['per_class'].values(), metrics]
    for row, (true_count, false_count, box_count) in zip(rows, [*counts, np.sum(counts, 0)]):
        kept_count = true_count + false_count
        assert row['precision'] == (true_count / kept_count if kept_count else None)
        assert row['recall'] == (true_count / box_count if box_count else None)
