import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mmssod.evaluation import CocoAP, VocAP
from mmssod.evaluation.error_analysis import analyze_errors
from mmssod.evaluation.thresholds import compute_threshold_metrics
from tests.evaluation.reference import make_detections, make_image_set, make_random_scene


def make_box(left, width=40):
    return (left, 0, left + width, 40)


def test_classifies_each_kind_of_error():
    boxes = [make_box(left) for left in (0, 100, 200, 300, 400)]
    truth = make_image_set(boxes, [0, 0, 0, 1, 0], [5, 0], crowd=[False] * 4 + [True])
    detections = make_detections(
        (0, 0, 0.9, make_box(0)),
        (0, 0, 0.8, make_box(1)),
        (0, 1, 0.7, make_box(100)),
        (0, 0, 0.6, make_box(200, width=10)),
        (0, 0, 0.55, make_box(400)),
        (1, 1, 0.95, make_box(0)),
        (0, 1, 0.4, make_box(300)),  # below the threshold of its class
    )
    errors = analyze_errors(CocoAP().match(truth, detections), np.array([0.3, 0.5]))
    kinds = ['correct', 'duplicate', 'class', 'localization', 'ignored', 'background']
    assert errors.kinds.tolist() == kinds
    assert errors.gt_rows.tolist() == [0, 0, 1, 2, -1, -1] and errors.ious[3] == 0.25
    assert np.flatnonzero(errors.is_missed).tolist() == [3]
    assert errors.compute_confusion_matrix().tolist() == [[1, 1, 1], [0, 0, 1], [2, 1, 0]]
    assert errors.count_errors()['class'].tolist() == [0, 1]
    assert sum(errors.count_errors(by_image=True).values()).tolist() == [4, 1]


@given(st.integers(0, 10**6), st.sampled_from([CocoAP(), VocAP()]), st.sampled_from([0, 0.5, 2]))
def test_confusion_matrix_agrees_with_precision_and_recall(seed, evaluator, threshold):
    truth, detections = make_random_scene(seed)
    matching = evaluator.match(truth, detections)
    matrix = analyze_errors(matching, threshold).compute_confusion_matrix()
    metrics = compute_threshold_metrics(matching, dict.fromkeys(truth.classes, threshold))
    assert matrix.min() >= 0
    for label, row in enumerate(metrics['per_class'].values()):
        assert matrix[label].sum() == row['boxes']
        assert matrix[label, label] / max(row['boxes'], 1) == (row['recall'] or 0)
        assert matrix[label, label] / max(matrix[:, label].sum(), 1) == (row['precision'] or 0)
