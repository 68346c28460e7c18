"""Compare fused optimizers on channels-last weights with PyTorch's for-loop implementations."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from mmssod.engine.optimizers.builder import build_optimizer


@pytest.mark.parametrize(
    ('name', 'options'), [('AdamW', dict(weight_decay=0.1)), ('SGD', dict(momentum=0.9))]
)
def test_fused_optimizer_matches_reference_without_copies(name, options):
    torch.manual_seed(0)
    reference_model = nn.Sequential(nn.Conv2d(3, 4, (3, 2)), nn.Conv2d(4, 5, 1), nn.Conv2d(5, 2, 3))
    fused_model = deepcopy(reference_model).to(memory_format=torch.channels_last)
    reference = getattr(torch.optim, name)(
        reference_model.parameters(), lr=0.1, foreach=False, **options
    )
    fused = build_optimizer(
        fused_model, dict(optimizer=dict(type=name, lr=0.1, **options))
    ).optimizer
    for layer_count in (2, 3, 2, 3):  # The last layer has no gradient in the first and third steps.
        images = torch.randn(2, 3, 8, 8)
        for model, optimizer in ((reference_model, reference), (fused_model, fused)):
            optimizer.zero_grad()
            model[:layer_count](images).square().mean().backward()
        reference.step()
        with torch.profiler.profile() as profile:
            fused.step()
    assert 'aten::clone' not in {event.name for event in profile.events()}
    torch.testing.assert_close(
        fused_model.state_dict(), reference_model.state_dict(), rtol=1e-3, atol=1e-4
    )
    states = [optimizer.state_dict()['state'] for optimizer in (fused, reference)]
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4)
    assert fused_model[0].weight.is_contiguous(memory_format=torch.channels_last)
