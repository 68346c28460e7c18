import pytest
import torch
import torch.nn.functional as F
import torchvision

from mmssod.models.layers.pyramid import FeaturePyramid

STRIDES = (4, 8, 16)


def make_random_levels():
    torch.manual_seed(0)
    return [torch.randn(2, 5, 96 // s, 128 // s, requires_grad=True) for s in STRIDES]


def assert_outputs_and_gradients_close(actual, expected, levels):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    upstream = torch.randn_like(expected)
    gradients = (
        torch.autograd.grad(out, levels, upstream, materialize_grads=True)
        for out in (actual, expected)
    )
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize('sampling_ratio', [0, 1, 2])
@pytest.mark.parametrize('count', [1, 300])
def test_roi_align_matches_torchvision(count, sampling_ratio):
    levels = make_random_levels()
    corner = torch.rand(count, 2) * 150 - 20  # Some lie partly, or wholly, outside the image.
    xyxy = torch.cat([corner, corner + torch.rand(count, 2) ** 3 * 140], dim=1)
    if count > 1:
        xyxy[:3] = torch.tensor([[0, 0, 128, 96], [5, 5, 5, 5], [0, 40, 128, 40.5]])
    image_indices = torch.randint(2, (count,))
    actual = FeaturePyramid(levels).roi_align(
        image_indices, xyxy, STRIDES, 7, sampling_ratio, finest_scale=12
    )

    expected = []
    for image, box in zip(image_indices, xyxy):
        size = ((box[2] - box[0]) * (box[3] - box[1])).sqrt()
        level = 0 if size < 24 else 1 if size < 48 else 2
        roi = torch.cat([image[None], box])[None]
        scale = 1 / STRIDES[level]
        expected.append(
            torchvision.ops.roi_align(levels[level], roi, 7, scale, sampling_ratio, True)
        )
    assert_outputs_and_gradients_close(actual.permute(0, 3, 1, 2), torch.cat(expected), levels)


def test_roi_align_handles_empty_and_invalid_boxes():
    pyramid = FeaturePyramid(make_random_levels())
    empty_output = pyramid.roi_align(torch.zeros(0, dtype=torch.long), torch.zeros(0, 4), STRIDES)
    assert empty_output.shape == (0, 7, 7, 5) and empty_output.requires_grad
    invalid_boxes = torch.tensor([[torch.nan, 0, torch.inf, 0], [30, 30, 20, 20]])
    assert not pyramid.roi_align(torch.zeros(2, dtype=torch.long), invalid_boxes, STRIDES).any()


def test_gather_patches_matches_unfold():
    levels = make_random_levels()
    unfolded = [F.unfold(level, 3, padding=1).view(2, 5, 9, -1) for level in levels]
    expected = torch.cat(unfolded, dim=3).permute(0, 3, 2, 1).flatten(2)
    cell_indices = torch.arange(expected.shape[1]).expand(2, -1)
    actual = FeaturePyramid(levels).gather_patches(torch.arange(2)[:, None], cell_indices)
    assert_outputs_and_gradients_close(actual, expected, levels)
