import pytest
import torch

from mmssod.models import Refiner
from mmssod.models.component import DetectorInfo
from mmssod.models.refiners.calibration import (
    CalibrationImage,
    calibrate_refiner,
    compute_iou_distance,
)
from tests.tiny_refiners import make_instances

TRUE_BOXES = torch.tensor([[0.1, 0.1, 0.4, 0.4], [0.6, 0.6, 0.9, 0.9]])


def add_noise(deviations):
    return TRUE_BOXES + torch.randn(2, 4) * 0.3 * torch.tensor(deviations)[:, None]


class NoisyRefiner(Refiner):
    """Exact on the images that it was fitted to, and noisy on all others."""

    def __init__(self, deviations):
        super().__init__()
        self.deviations = deviations
        self.setup(DetectorInfo(3, None))

    def fit(self, examples):
        self.fitted = {path for path, _ in examples}

    def forward(self, path, detections):
        boxes = TRUE_BOXES if path in self.fitted else add_noise(self.deviations)
        return make_instances(boxes.tolist(), [0, 1])


@pytest.mark.parametrize(
    ('teacher', 'refiner', 'expected'),
    [
        ((0.15, 0.15), (0.03, 0.03), [True, True, False]),
        ((0.02, 0.02), (0.12, 0.12), [False, False, False]),
        ((2.0, 2.0), (0.35, 0.35), [False, False, False]),
        ((0.15, 0.02), (0.03, 0.12), [True, False, False]),
    ],
)
def test_class_is_enabled_if_refiner_outperforms_teacher(teacher, refiner, expected):
    torch.manual_seed(0)
    truth = make_instances(TRUE_BOXES.tolist(), [0, 1])
    annotations = truth.clone()
    annotations.is_difficult = torch.zeros(2, dtype=torch.bool)
    labeled = [CalibrationImage(f'labeled{index}', truth, annotations) for index in range(30)]
    unlabeled = [
        CalibrationImage(f'{index}', make_instances(add_noise(teacher).tolist(), [0, 1]), None)
        for index in range(60)
    ]
    module = NoisyRefiner(refiner)
    calibrate_refiner(module, labeled, unlabeled, lambda path: path)
    assert module.enabled_classes.tolist() == expected


def test_image_weight_is_independent_of_box_count():
    single, crowded = (make_instances([[0, 0, 1, 1]] * count, [0] * count) for count in (1, 9))
    distance = compute_iou_distance([single, crowded], [single, make_instances([], [])], 1)
    assert distance.tolist() == pytest.approx([0.5])


def test_disabled_class_keeps_the_teachers_boxes():
    refiner = NoisyRefiner((0, 0))
    refiner.fit([])
    refiner.enabled_classes[1] = False
    refined = refiner.refine('image', make_instances([[0, 0, 1, 1]] * 2, [0, 1], [0.5, 0.4]))
    torch.testing.assert_close(refined.bboxes, torch.tensor([[0.1, 0.1, 0.4, 0.4], [0, 0, 1, 1]]))
