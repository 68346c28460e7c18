import pytest
import torch
import torch.nn.functional as F

from mmssod.models.layers import winograd
from mmssod.models.layers.fused import FusedConv2d


@pytest.mark.parametrize('tile_size', [2, 4])
@pytest.mark.parametrize('tiles_per_strip', [1, 5, 30])
@pytest.mark.parametrize('shape', [(3, 13, 10), (1, 8, 16), (2, 1, 3)])
def test_outputs_and_gradients_match_conv2d(monkeypatch, shape, tiles_per_strip, tile_size):
    monkeypatch.setattr(winograd, 'MIN_CHANNELS', 1)
    monkeypatch.setattr(winograd, 'TILES_PER_STRIP', tiles_per_strip)
    monkeypatch.setattr(winograd, '_select_tile_size', lambda *args: tile_size)
    torch.manual_seed(0)
    inputs = torch.randn(*shape, 5).permute(0, 3, 1, 2)
    leaves = [t.requires_grad_() for t in (inputs, torch.randn(7, 5, 3, 3), torch.randn(7))]
    upstream = torch.randn(shape[0], 7, *shape[1:])
    outputs = winograd.convolve(*leaves), F.conv2d(*leaves, padding=1)
    results = [(output, torch.autograd.grad(output, leaves, upstream)) for output in outputs]
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize('side', [2, 11, 40])
def test_layer_matches_conv2d_with_each_algorithm(monkeypatch, side):
    """oneDNN computes everything at the first size, all but the weights' gradient at the second."""
    monkeypatch.setattr(torch.backends.cpu, 'get_cpu_capability', lambda: 'AVX2')
    torch.manual_seed(0)
    reference = torch.nn.Conv2d(64, 96, 3, padding=1).to(memory_format=torch.channels_last)
    inputs = torch.randn(2, side, side, 64).permute(0, 3, 1, 2).requires_grad_()
    actual, expected = FusedConv2d.from_conv(reference)(inputs), reference(inputs)
    assert (type(actual.grad_fn) is type(expected.grad_fn)) == (side == 2)
    leaves = [inputs, *reference.parameters()]
    results = [
        (y, torch.autograd.grad(y.mul_(2).square().mean(), leaves)) for y in (actual, expected)
    ]
    torch.testing.assert_close(*results, atol=3e-5, rtol=1e-4)
