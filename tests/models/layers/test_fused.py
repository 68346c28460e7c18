from copy import deepcopy

import pytest
import torch
from mmdet.models import ResNet, ResNeXt

from mmssod.models.layers.fused import apply_linear_to_feature_maps, fuse_conv_bn

BACKBONES = {
    'frozen': lambda: ResNet(18, base_channels=8, norm_cfg=dict(type='BN', requires_grad=False)),
    'trainable affine': lambda: ResNet(50, base_channels=8, frozen_stages=1, style='caffe'),
    'batch statistics': lambda: ResNet(18, base_channels=8, norm_eval=False),
    'deep stem': lambda: ResNet(18, base_channels=8, deep_stem=True, avg_down=True),
    'groups': lambda: ResNeXt(depth=50, groups=2, base_width=32, base_channels=8),
}


@pytest.mark.parametrize('recompute_above', [None, 0])
@pytest.mark.parametrize('name', BACKBONES)
def test_fuse_conv_bn_preserves_outputs_and_gradients(name, recompute_above):
    torch.manual_seed(0)
    reference = BACKBONES[name]().double()
    reference.train()
    for norm in (
        module for module in reference.modules() if isinstance(module, torch.nn.BatchNorm2d)
    ):
        for tensor in (norm.running_mean, norm.running_var, norm.weight.data, norm.bias.data):
            tensor.uniform_(0.5, 1.5)
    fused = deepcopy(reference)
    fuse_conv_bn(fused, recompute_above)
    images = torch.randn(2, 3, 64, 96).double().contiguous(memory_format=torch.channels_last)
    results = []
    for backbone in (reference, fused):
        outputs = backbone(images)
        sum(level.square().mean() for level in outputs).backward()
        gradients = [parameter.grad for parameter in backbone.parameters()]
        results.append((outputs, gradients, backbone.state_dict()))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize('copy_first', [False, True])
def test_convert_sync_batchnorm_after_fusing_normalizes_once(copy_first):
    torch.manual_seed(0)
    reference = BACKBONES['frozen']()
    reference.eval()
    for norm in (
        module for module in reference.modules() if isinstance(module, torch.nn.BatchNorm2d)
    ):
        norm.running_var.uniform_(2, 4)
    fused = deepcopy(reference)
    fuse_conv_bn(fused)
    converted = torch.nn.SyncBatchNorm.convert_sync_batchnorm(
        deepcopy(fused) if copy_first else fused
    )
    images = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(converted(images), reference(images))


def test_recomputation_reduces_saved_activations():
    def measure_saved_bytes(recompute_above):
        backbone, sizes = BACKBONES['frozen'](), []
        backbone.train()
        fuse_conv_bn(backbone, recompute_above)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.nbytes), lambda _: None
        ):
            backbone(torch.randn(2, 3, 128, 128))
        return sum(sizes)

    assert measure_saved_bytes(0) < 0.6 * measure_saved_bytes(None)


def test_strided_shortcut_with_few_channels_has_correct_gradient():
    backbone = BACKBONES['frozen']().to(memory_format=torch.channels_last)
    fuse_conv_bn(backbone)
    shortcut = backbone.layer2[0].downsample[0]
    inputs = torch.randn(4, 8, 40, 32).contiguous(memory_format=torch.channels_last)
    shortcut(inputs).sum().backward()
    expected = inputs[:, :, ::2, ::2].sum((0, 2, 3)).expand(16, 8)
    torch.testing.assert_close(shortcut.weight.grad.flatten(1), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize('rows', [0, 1, 40])
def test_apply_linear_to_feature_maps_matches_flattened_linear(rows):
    layer = torch.nn.Linear(16 * 9, 32)
    maps = torch.randn(rows, 3, 3, 16).permute(0, 3, 1, 2).requires_grad_()
    results = [
        (out, torch.autograd.grad(out.square().sum(), [maps, *layer.parameters()]))
        for out in (apply_linear_to_feature_maps(maps, layer), layer(maps.flatten(1)))
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
