from dataclasses import replace
from multiprocessing.pool import ThreadPool

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmssod.evaluation import CocoAP, VocAP
from tests.evaluation.reference import (
    compute_reference_voc_ap,
    make_detections,
    make_image_set,
    make_random_scene,
)


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.sampled_from(['11point', 'area']))
def test_voc_ap_matches_reference_implementation(seed, interpolation):
    truth, detections = make_random_scene(seed, objects=10, detections_per_image=15, classes=2)
    scores = VocAP(interpolation)(truth, detections)
    table = []
    for label, name in enumerate(truth.classes):
        row = [
            compute_reference_voc_ap(truth, detections, label, percent / 100, interpolation)
            for percent in range(50, 100, 5)
        ]
        if row[0] is None:
            assert scores['per_class'][name] == {'AP': None, 'AP50': None}
        else:
            assert scores['per_class'][name] == pytest.approx({'AP': np.mean(row), 'AP50': row[0]})
            table.append(row)
    means = np.mean(table, axis=0)
    expected = (means.mean(), means[0], means[5])
    assert (scores['AP'], scores['AP50'], scores['AP75']) == pytest.approx(expected)


@pytest.mark.parametrize('interpolation, mode', [('11point', '11points'), ('area', 'area')])
def test_voc_ap_matches_mmdet_eval_map(interpolation, mode, monkeypatch):
    import mmssod.compat  # noqa: F401, I001
    from mmdet.evaluation import eval_map

    # Under forkserver, the pool's workers import mmdet without mmssod.compat, and it hangs.
    monkeypatch.setattr('mmdet.evaluation.functional.mean_ap.Pool', ThreadPool)
    truth, detections = make_random_scene(0, images=40)
    # Jitter the boxes: MMDetection accepts an IoU of exactly 0.5, and Detectron2 does not.
    detections = replace(
        detections, boxes=detections.boxes + np.random.RandomState(0).rand(len(detections), 4) / 2
    )
    table, ignored = np.c_[detections.boxes, detections.scores], truth.crowd | truth.difficult
    results, annotations = [], []
    for image in range(len(truth)):
        results.append(
            [table[(detections.images == image) & (detections.labels == n)] for n in range(4)]
        )
        in_image = truth.box_images == image
        annotations.append(
            dict(
                bboxes=truth.boxes[in_image & ~ignored],
                labels=truth.labels[in_image & ~ignored],
                bboxes_ignore=truth.boxes[in_image & ignored],
                labels_ignore=truth.labels[in_image & ignored],
            )
        )
    expected, _ = eval_map(results, annotations, eval_mode=mode, logger='silent', nproc=1)
    assert VocAP(interpolation)(truth, detections)['AP50'] == pytest.approx(expected, abs=1e-6)


def test_duplicate_is_false_positive_in_voc_but_rematched_in_coco():
    truth = make_image_set([(0, 0, 100, 100), (0, 10, 100, 110)], [0, 0], [2])
    detections = make_detections((0, 0, 0.9, (0, 0, 100, 100)), (0, 0, 0.8, (0, 1, 100, 101)))
    assert VocAP('area')(truth, detections)['AP50'] == 0.5
    assert VocAP('11point')(truth, detections)['AP50'] == pytest.approx(6 / 11)
    assert CocoAP()(truth, detections)['AP50'] == pytest.approx(1)


def test_missed_difficult_box_lowers_only_default_coco_ap():
    truth = make_image_set([(0, 0, 9, 9), (20, 20, 29, 29)], [0, 0], [2], difficult=[False, True])
    detections = make_detections((0, 0, 0.9, (0, 0, 9, 9)))
    assert VocAP()(truth, detections)['AP'] == 1
    assert CocoAP(ignore_difficult=True)(truth, detections)['AP'] == 1
    assert CocoAP()(truth, detections)['AP'] == pytest.approx(51 / 101)
