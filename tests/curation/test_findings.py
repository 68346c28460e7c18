import numpy as np
import pytest
import torch

from mmssod.curation.findings import iter_findings
from mmssod.curation.patch_probes import RIDGE_PENALTY, OutOfFoldProbe, PrototypeProbe
from mmssod.data.detections import Detections
from mmssod.data.image_set import ImageSet, PackedPaths

CAT, DOG = (20, 20, 80, 80), (110, 110, 180, 170)


def find_errors(
    boxes, labels, crowd=False, is_class_known=(True, True), detected=(), min_score=0.5
):
    """Return the findings in a 200 x 200 image whose maps show `CAT` and `DOG`."""
    maps, count = torch.zeros(2, 20, 20), len(boxes)
    maps[0, 2:8, 2:8] = maps[1, 11:17, 11:18] = 0.9
    images = ImageSet(
        PackedPaths(['a.jpg']),
        np.array([[200, 200]]),
        np.zeros(1, int),
        np.array([0, count]),
        ('cat', 'dog'),
        np.array(boxes, float).reshape(-1, 4),
        np.array(labels, int),
        crowd=np.full(count, crowd),
        difficult=np.zeros(count, bool),
    )
    zeros = np.zeros(len(detected), int)
    detections = Detections(zeros, np.reshape(detected, (-1, 4)), zeros + 0.95, zeros)
    findings = iter_findings(images, 0, 'labeled', maps, detections, np.array(is_class_known))
    return [finding for finding in findings if finding.score > min_score]


def test_correct_labels_have_no_findings():
    assert find_errors([CAT, DOG], [0, 1]) == []


@pytest.mark.parametrize(
    ('boxes', 'labels', 'kind'),
    [
        ([CAT], [0], 'missing'),
        ([CAT, DOG], [0, 0], 'wrong_class'),
        ([CAT, (90, 90, 200, 195)], [0, 1], 'loose'),
    ],
)
def test_each_kind_of_error_is_found_with_its_correction(boxes, labels, kind):
    (finding,) = find_errors(boxes, labels)
    assert (finding.kind, finding.suggested_name) == (kind, 'dog')
    assert finding.suggested_box == pytest.approx(DOG, abs=10)


def test_image_without_annotations_has_one_finding_per_object():
    assert sorted(finding.suggested_name for finding in find_errors([], [])) == ['cat', 'dog']


def test_object_smaller_than_a_patch_is_found_by_the_detector():
    detected = [CAT, (150, 20, 156, 26)]
    (finding,) = find_errors([CAT, DOG], [0, 1], detected=detected, min_score=0.1)
    assert (finding.kind, finding.suggested_box) == ('missing', detected[1])


def test_crowd_boxes_and_classes_without_other_examples_are_not_audited():
    assert find_errors([(0, 0, 200, 200)], [0], crowd=True) == []
    assert find_errors([CAT, DOG], [0, 0], is_class_known=(False, True)) == []


def test_out_of_fold_probe_equals_least_squares_on_the_other_folds():
    generator, probe = torch.Generator().manual_seed(0), OutOfFoldProbe()
    patches, coverage = (
        torch.rand(shape, generator=generator) for shape in [(3, 4, 5, 6), (3, 2, 4, 5)]
    )
    for fold in range(3):
        probe.add(fold, patches[fold], coverage[fold])
    inputs = np.pad(patches.reshape(60, 6), [(0, 0), (0, 1)], constant_values=1)
    targets = np.pad(coverage[1:].permute(0, 2, 3, 1).reshape(40, 2), [(0, 7), (0, 0)])
    augmented = np.vstack([inputs[20:], (40 * RIDGE_PENALTY) ** 0.5 * np.eye(7)])
    expected = (inputs[:20] @ np.linalg.lstsq(augmented, targets)[0]).clip(0, 1)
    np.testing.assert_allclose(probe.predict(0, patches[0]).flatten(1).T, expected, atol=1e-4)


def test_prototype_probe_finds_a_rare_class_and_never_an_unlabeled_one():
    basis, probe = torch.eye(4), PrototypeProbe()
    grid = torch.tensor([[0] * 20 + [1] + [3] * 9])  # 3 is background, and class 2 has no patch
    probe.add(basis[grid], basis[grid].permute(2, 0, 1)[:3])
    presence = probe.estimate_presence(basis[torch.tensor([[1, 2, 3, 3]])])
    assert presence[1] > 0.99 and presence[2] == 0
