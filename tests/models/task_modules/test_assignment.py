import pytest
import torch
from mmdet.models.task_modules import MaxIoUAssigner
from mmdet.models.task_modules.samplers import RandomSampler
from mmengine.structures import InstanceData

from mmssod.models import Boxes
from mmssod.models.task_modules import assignment


def make_random_boxes(count):
    corners = torch.randint(0, 12, (count, 2)) * 4.0  # On a grid, so that there are ties.
    return torch.cat([corners, corners + torch.randint(1, 6, (count, 2)) * 4], dim=1)


@pytest.mark.parametrize('max_matrix_size', [2**25, 1])
@pytest.mark.parametrize(
    'thresholds', [(0.7, 0.3, 0.3, True), (0.5, 0.5, 0.5, False), (0.5, 0.4, 0.0, True)]
)
def test_assign_priors_matches_mmdetection(thresholds, max_matrix_size, monkeypatch):
    monkeypatch.setattr(assignment, 'MAX_IOU_MATRIX_SIZE', max_matrix_size)
    torch.manual_seed(0)
    assigner = MaxIoUAssigner(*thresholds[:3], match_low_quality=thresholds[3])
    gt_boxes, priors = [make_random_boxes(count) for count in (0, 1, 12)], make_random_boxes(500)
    labels = [torch.zeros(len(image_boxes), dtype=torch.long) for image_boxes in gt_boxes]
    prior_mask = torch.rand(3, 500) < 0.8
    box_indices, _ = assignment.assign_priors(
        assigner, priors[None], prior_mask, Boxes.from_lists(gt_boxes, labels, labels)
    )
    for image, image_boxes in enumerate(gt_boxes):
        expected = assigner.assign(
            InstanceData(priors=priors[prior_mask[image]]),
            InstanceData(bboxes=image_boxes, labels=labels[image]),
        )
        assert box_indices[image, prior_mask[image]].tolist() == (expected.gt_inds - 1).tolist()
    assert (box_indices[~prior_mask] == assignment.IGNORED).all()


@pytest.mark.parametrize(
    ('positives', 'negatives', 'expected'),
    [(0, 30, (0, 8)), (1, 30, (1, 7)), (10, 30, (2, 6)), (10, 3, (2, 3)), (0, 0, (0, 0))],
)
def test_sample_priors_fills_quotas_uniformly(positives, negatives, expected):
    torch.manual_seed(0)
    image_box_indices = (
        [0] * positives + [assignment.BACKGROUND] * negatives + [assignment.IGNORED] * 5
    )
    box_indices = torch.tensor(image_box_indices).expand(4000, -1)
    sampled = assignment.sample_priors(
        RandomSampler(num=8, pos_fraction=0.25), box_indices, box_indices.float()
    )
    for box_index, available, count in zip(
        (0, assignment.BACKGROUND), (positives, negatives), expected
    ):
        assert ((sampled.box_indices == box_index).sum(1) == count).all()
        frequencies = (
            sampled.prior_indices[sampled.box_indices == box_index].bincount(
                minlength=len(image_box_indices)
            )[box_indices[0] == box_index]
            / 4000
        )
        assert ((frequencies - count / max(available, 1)).abs() < 0.03).all()
