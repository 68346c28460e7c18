import numpy as np
import pytest

from mmssod.evaluation import CocoAP
from mmssod.evaluation.error_analysis import analyze_errors
from mmssod.report.error_section import _format_curve, _make_confusion_matrix
from tests.evaluation.reference import make_random_scene
from tests.report.pages import get_text, run_report, set_detections


def test_section_counts_missed_objects_and_ranks_images(runs):
    truth, detections = set_detections('baseline', slice(None, None, 2))
    [section] = run_report('baseline').find_class('error-section')
    missed_images = truth.box_images[1::2]
    assert 'optimistic' in get_text(section) and 'precision 100%' in get_text(section)
    kinds = [get_text(count) for count in section.find_class('kinds')[0].xpath('.//b')]
    assert kinds == ['0', '0', '0', '0', str(len(missed_images))]
    rows = section.find_class('matrix')[0].xpath('.//tbody/tr')
    matrix = np.array([[int(cell.text or 0) for cell in row.xpath('td')] for row in rows])
    assert matrix.diagonal().tolist() == np.bincount(detections.labels, minlength=4).tolist()
    assert matrix[:, -1].tolist() == np.bincount(truth.labels[1::2], minlength=4).tolist()
    counts = [len(image.find_class('unmatched')) for image in section.find_class('thumbnail')]
    assert counts == sorted(np.unique(missed_images, return_counts=True)[1], reverse=True)


def test_area_under_curve_is_ap50():
    truth, detections = make_random_scene(0, images=30)
    matching = CocoAP().match(truth, detections)
    for label, expected in enumerate(matching.compute_average_precision(None)[0, :3, 0]):
        curve = _format_curve(matching, label, (truth.labels[~truth.crowd] == label).sum())
        x, y = np.array([point.split(',') for point in curve.split()], float).T
        assert np.trapezoid(100 - y, x) / 1e4 == pytest.approx(expected, abs=0.01)


def test_large_matrix_merges_classes_without_losing_counts():
    errors = analyze_errors(CocoAP().match(*make_random_scene(0, images=30, classes=40)), 0.3)
    matrix = _make_confusion_matrix(errors)
    assert np.shape(matrix['counts']) == (21, 21) and matrix['names'][-1] == '22 others'
    assert np.sum(matrix['counts']) == errors.compute_confusion_matrix().sum()
