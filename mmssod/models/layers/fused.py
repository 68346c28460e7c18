"""Faster equivalents of a detector's convolutions, frozen norms and linear layers.

They keep every parameter's name, shape and value, so checkpoints do not depend on them.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from mmdet.models.backbones.resnet import BasicBlock, Bottleneck, ResNet
from mmdet.models.layers import ResLayer
from mmengine.model import Sequential
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mmssod.models.layers import winograd
from mmssod.utils import device

CPU_RECOMPUTE_THRESHOLD_MB = 32


def apply_linear_to_feature_maps(feature_maps: Tensor, layer: nn.Linear) -> Tensor:
    """Compute `layer(feature_maps.flatten(1))`, reordering the smaller of input and weight.

    Args:
        feature_maps: (N, C, H, W), in channels-last memory format.
        layer: a layer with C * H * W input features.

    Returns:
        (N, layer.out_features).
    """
    if len(feature_maps) < layer.out_features:
        return layer(feature_maps.flatten(1))
    weight = layer.weight.view(-1, *feature_maps.shape[1:])
    feature_maps, weight = (
        tensor.permute(0, 2, 3, 1).flatten(1) for tensor in (feature_maps, weight)
    )
    return F.linear(feature_maps, weight, layer.bias)


class FusedBatchNorm2d(nn.BatchNorm2d):
    """The identity in eval mode, in which the preceding `FusedConv2d` applies the normalization."""

    @classmethod
    def from_batch_norm(cls, norm: nn.BatchNorm2d) -> 'FusedBatchNorm2d':
        """Return a module that shares the parameters and buffers of `norm`."""
        fused = cls(norm.num_features, norm.eps, norm.momentum, device='meta')
        for name, tensor in norm.state_dict(keep_vars=True).items():
            setattr(fused, name, tensor)
        return fused.train(norm.training)

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs) if self.training else inputs

    def get_affine(self) -> tuple[Tensor, Tensor]:
        """Return the per-channel scale and shift of eval mode, each of shape (C,)."""
        assert self.running_var is not None and self.running_mean is not None
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        return scale, torch.addcmul(self.bias, self.running_mean, scale, value=-1)


class FusedConv2d(nn.Conv2d):
    """A convolution that folds the following `FusedBatchNorm2d` into its weights in eval mode.

    Attributes:
        norm_location: the children of the module that owns the norm, and the norm's key among
            them. The norm is looked up at each call, so that a conversion which replaces it, such
            as `convert_sync_batchnorm`, also ends the folding.
        folded: the weight and the bias, within `precompute_folded_weights`.
    """

    norm_location: tuple[Mapping[str, nn.Module | None], str] | None = None
    folded: tuple[Tensor, Tensor] | None = None

    @classmethod
    def from_conv(cls, conv: nn.Conv2d) -> 'FusedConv2d':
        """Return a module that shares the parameters of `conv`."""
        names = ('in_channels', 'out_channels', 'kernel_size', 'stride', 'padding', 'dilation')
        fused = cls(
            **{name: getattr(conv, name) for name in names}, groups=conv.groups, device='meta'
        )
        fused.weight, fused.bias = conv.weight, conv.bias
        return fused.train(conv.training)

    def get_folded_norm(self) -> FusedBatchNorm2d | None:
        """Return the norm that this convolution applies in its current mode, if any."""
        if self.norm_location is None:
            return None
        norm = self.norm_location[0][self.norm_location[1]]
        return norm if isinstance(norm, FusedBatchNorm2d) and not norm.training else None

    def forward(self, inputs: Tensor) -> Tensor:
        if self.folded is not None:
            return self._convolve(inputs, *self.folded)
        if (norm := self.get_folded_norm()) is None:
            return self._convolve(inputs, self.weight, self.bias)
        scale, shift = norm.get_affine()
        # A comparison of sizes would make a compiled graph specific to them.
        if device.is_on_cpu(inputs) and not torch.compiler.is_compiling():
            pixel_count = inputs.numel() // self.in_channels // (self.stride[0] * self.stride[1])
            if pixel_count < self.weight.numel() // self.out_channels:
                # The output has fewer elements than the weights, so it is cheaper to scale.
                outputs = self._convolve(inputs, self.weight, None)
                return outputs.mul_(scale.view(-1, 1, 1)).add_(shift.view(-1, 1, 1))
        return self._convolve(inputs, self.weight * scale.view(-1, 1, 1, 1), shift)

    def _convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        stride, dilation = self.stride, self.dilation
        geometry = self.kernel_size, self.padding, stride, dilation, self.groups
        if geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and winograd.is_supported(inputs):
            return winograd.convolve(inputs, weight, bias)
        if inputs.is_cpu and self.kernel_size == (1, 1) and self.padding == (0, 0):
            # Dilation does not affect a 1x1 kernel, but keeps a one-thread process on oneDNN.
            dilation = (2, 2)
            if self.in_channels < 16:
                # With a stride and so few channels, oneDNN's backward pass corrupts memory.
                inputs, stride = inputs[:, :, :: stride[0], :: stride[1]], (1, 1)
        return F.conv2d(inputs, weight, bias, stride, self.padding, dilation, self.groups)


@contextmanager
def precompute_folded_weights(detector: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """On an accelerator, fold all norms at once, for all forward passes within the context.

    Args:
        detector: a module converted by `fuse_conv_bn`, whose weights are constant in this context.
        dtype: the autocast dtype.
    """
    groups: dict[tuple, dict[FusedConv2d, FusedBatchNorm2d]] = defaultdict(dict)
    # A head is excluded, because the generic adapter runs it in float32 whatever `dtype` is.
    parts = [part for name, part in detector.named_children() if not name.endswith('_head')]
    is_on_cpu = device.is_on_cpu(next(detector.parameters()))
    modules = [] if is_on_cpu else [module for part in parts for module in part.modules()]
    # Activation checkpointing repeats the forward pass after the context has ended.
    if not any(map(_may_recompute, modules)):
        for conv in modules:
            if isinstance(conv, FusedConv2d) and (norm := conv.get_folded_norm()):
                groups[norm.eps, norm.weight.requires_grad, norm.bias.requires_grad][conv] = norm
    try:
        for (eps, *_), norms in groups.items():
            weight, bias, mean, variance = (
                torch.cat([getattr(norm, name) for norm in norms.values()])
                for name in ('weight', 'bias', 'running_mean', 'running_var')
            )
            scales, sizes = weight * (variance + eps).rsqrt(), [conv.out_channels for conv in norms]
            shifts = torch.addcmul(bias, mean, scales, value=-1).to(dtype).split(sizes)
            for conv, scale, shift in zip(norms, scales.view(-1, 1, 1, 1).split(sizes), shifts):
                conv.folded = (conv.weight * scale).to(dtype), shift
        yield
    finally:
        for norms in groups.values():
            for conv in norms:
                conv.folded = None


def _may_recompute(module: nn.Module) -> bool:
    attributes = vars(module)
    return bool(attributes.get('with_cp')) or attributes.get('threshold_mb') is not None


class CheckpointedStage(Sequential):
    """A ResNet stage that uses activation checkpointing for large inputs only.

    Args:
        stage: the stage whose blocks it takes over.
        threshold_mb: the input size above which activations are recomputed. None means
            `CPU_RECOMPUTE_THRESHOLD_MB` on a CPU, and never on a GPU.
    """

    def __init__(self, stage: ResLayer, threshold_mb: float | None) -> None:
        super().__init__(*stage, init_cfg=stage.init_cfg)
        self.training = stage.training
        self.threshold_mb = threshold_mb

    def forward(self, inputs: Tensor) -> Tensor:
        threshold = self.threshold_mb
        if threshold is None and device.is_on_cpu(inputs):
            threshold = CPU_RECOMPUTE_THRESHOLD_MB
        if (
            threshold is not None
            and inputs.numel() * inputs.element_size() > threshold * 2**20
            and torch.is_grad_enabled()
            and self._can_recompute()
        ):
            return checkpoint(super().forward, inputs, use_reentrant=False)
        return super().forward(inputs)

    def _can_recompute(self) -> bool:
        """Whether it is trainable, and a second forward pass would update no running statistics."""
        has_state = any(module.training and module._buffers for module in self.modules())
        return not has_state and any(parameter.requires_grad for parameter in self.parameters())


def _find_conv_norm_pairs(detector: nn.Module) -> Iterator[tuple[nn.Module, nn.Module, str]]:
    """Yield each convolution whose only consumer is a norm, with that norm's owner and name."""
    known_forwards = (ResNet.forward, BasicBlock.forward, Bottleneck.forward)
    for module in list(detector.modules()):
        if type(module).forward not in known_forwards:
            continue
        for layer_index in (1, 2, 3):
            if hasattr(module, f'conv{layer_index}') and hasattr(module, f'norm{layer_index}_name'):
                conv = getattr(module, f'conv{layer_index}')
                yield conv, module, getattr(module, f'norm{layer_index}_name')
        if isinstance(shortcut := getattr(module, 'downsample', None), nn.Sequential):
            yield shortcut[-2], shortcut, list(shortcut._modules)[-1]


def fuse_conv_bn(detector: nn.Module, recompute_above: float | None = None) -> None:
    """Replace a detector's plain convolutions and its ResNet's norms and stages, in place.

    Args:
        detector: any module. Its state-dict keys and its parameter objects do not change.
        recompute_above: see `CheckpointedStage`'s `threshold_mb`.
    """
    converted: dict[nn.Module, nn.Module] = {}  # Heads may share a layer.
    for parent in reversed(list(detector.modules())):  # Children before their parents.
        for name, child in parent._modules.items():
            if child is None:
                continue
            if child not in converted:
                if type(child) is nn.Conv2d and child.padding_mode == 'zeros':
                    converted[child] = FusedConv2d.from_conv(child)
                elif type(child) is ResLayer:
                    converted[child] = CheckpointedStage(child, recompute_above)
                else:
                    continue
            parent._modules[name] = converted[child]  # type: ignore[index]
    for conv, parent_module, name in _find_conv_norm_pairs(detector):
        norm = getattr(parent_module, name)
        is_standard_norm = type(norm) is nn.BatchNorm2d and norm.affine and norm.track_running_stats
        if type(conv) is FusedConv2d and conv.bias is None and is_standard_norm:
            setattr(parent_module, name, FusedBatchNorm2d.from_batch_norm(norm))
            conv.norm_location = (parent_module._modules, name)
