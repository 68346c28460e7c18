import torch

from mmssod.models import Boxes, View
from mmssod.models.refiners.table import RefinedBoxTable

DOUBLING = torch.diag(torch.tensor([2.0, 2.0, 1.0])).expand(2, 3, 3)
VIEW = View(torch.zeros(2, 3, 8, 8), [(80, 80)] * 2, torch.full((2, 2), 80.0), DOUBLING, DOUBLING)
ROWS = {7: torch.tensor([[1.0, 2, 11, 12, 0.8, 0]]), 9: torch.zeros(0, 6)}


def detect():
    xyxy = torch.tensor([[40.0, 40, 60, 60], [0, 0, 20, 20]]).expand(2, 2, 4)
    labels, scores = torch.tensor([[1, 0]] * 2), torch.full((2, 2), 0.5)
    return Boxes(xyxy, labels, scores, scores > 0, {'ious': torch.tensor([[0.1, 0.7]] * 2)})


def test_teacher_is_not_run_when_every_class_is_refined():
    state = RefinedBoxTable(ROWS, torch.tensor([True, True])).state_dict()
    batch = RefinedBoxTable.from_state_dicts(state).get_batch([9, 7])
    boxes = batch.get_candidates(VIEW, None, needs_extras=False)
    assert boxes.valid.tolist() == [[False], [True]]
    assert boxes.xyxy[1].tolist() == [[2, 4, 22, 24]]


def test_other_classes_and_other_images_keep_the_teachers_boxes():
    batch = RefinedBoxTable(ROWS, torch.tensor([True, False])).get_batch([7, None])
    boxes = batch.get_candidates(VIEW, detect, needs_extras=True)
    assert boxes.valid.tolist() == [[True, True, False], [False, True, True]]
    torch.testing.assert_close(boxes.extras['ious'][0], torch.tensor([0.7, 0.1, 0.7]))
