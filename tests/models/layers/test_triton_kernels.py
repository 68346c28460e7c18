"""The Triton kernels against torchvision: on a GPU, or else in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch
import torchvision

from mmssod.models.layers import pyramid
from mmssod.models.task_modules import nms

kernels = pytest.importorskip('mmssod.models.layers.triton_kernels')

DEVICE = 'cuda' if torch.cuda.is_available() else 'cpu'
STRIDES = (4, 8)
CAN_RUN_KERNELS = DEVICE == 'cuda' or 'TRITON_INTERPRET' in os.environ


@pytest.mark.slow
@pytest.mark.skipif(CAN_RUN_KERNELS, reason='the kernels run in this process')
def test_kernels_in_interpreter():
    """Triton reads TRITON_INTERPRET on import, so this file runs again in a new process."""
    command = [sys.executable, '-m', 'pytest', '-q', '--tb=short', __file__]
    environment = {**os.environ, 'TRITON_INTERPRET': '1'}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and '4 passed' in result.stdout, result.stdout


@pytest.fixture
def use_kernels(monkeypatch):
    if not CAN_RUN_KERNELS:
        pytest.skip('test_kernels_in_interpreter runs this test')
    for module in (nms, pyramid):
        monkeypatch.setattr(module, 'get_kernels', lambda device: kernels)
    torch.manual_seed(0)


@pytest.mark.parametrize('max_kept', [3, 100])
def test_nms_matches_torchvision(use_kernels, max_kept):
    corners = torch.rand(4, 60, 2) * 30
    xyxy = torch.cat([corners, corners + 10 + torch.rand(4, 60, 2) * 30], dim=2)
    xyxy[0, :2] = 5  # two empty boxes
    scores = torch.randn(4, 60)
    scores[1, ::2], scores[2], scores[3, 7] = -torch.inf, -torch.inf, torch.nan
    actual = nms.compute_padded_nms_mask(
        xyxy.to(DEVICE), scores.to(DEVICE), 0.5, max_kept, use_triton=True
    )
    for keep_mask, boxes, group_scores in zip(actual, xyxy, scores):
        (indices,) = group_scores.isfinite().nonzero(as_tuple=True)
        expected = indices[torchvision.ops.nms(boxes[indices], group_scores[indices], 0.5)]
        assert keep_mask.nonzero()[:, 0].tolist() == sorted(expected[:max_kept].tolist())
    assert 3 <= actual[0].sum() < 50


@pytest.mark.parametrize('sampling_ratio', [0, 2])
def test_roi_align_matches_torchvision(use_kernels, sampling_ratio):
    levels = [torch.randn(2, 5, 48 // s, 64 // s, device=DEVICE).requires_grad_() for s in STRIDES]
    rois_and_levels = [
        ([0, 0, 0, 64, 48], 1),
        ([1, 5, 5, 5, 5], 0),
        ([1, 3.3, 40, 60, 41.5], 0),
        ([0, -14, -9, 7, 11], 0),
        ([1, 41, 22.2, 90, 70], 1),
    ]
    rois = torch.tensor([roi for roi, _ in rois_and_levels], device=DEVICE)
    actual = pyramid.FeaturePyramid(levels, use_triton=True).roi_align(
        rois[:, 0].long(), rois[:, 1:], STRIDES, 2, sampling_ratio, finest_scale=12
    )
    expected = [
        torchvision.ops.roi_align(levels[i], roi[None], 2, 1 / STRIDES[i], sampling_ratio, True)
        for roi, (_, i) in zip(rois, rois_and_levels)
    ]
    outputs, upstream = (actual, torch.cat(expected).permute(0, 2, 3, 1)), torch.randn_like(actual)
    results = [(output, torch.autograd.grad(output, levels, upstream)) for output in outputs]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
