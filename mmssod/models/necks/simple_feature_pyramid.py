"""A feature pyramid built from features of a single stride, such as a plain ViT's."""

import math
from collections.abc import Sequence

import torch
from mmdet.registry import MODELS
from mmengine.model import BaseModule
from torch import Tensor, nn

from mmssod.errors import UserError
from mmssod.utils.validation import validate_integer

BASE_STRIDE = 4  # of level 0, as in an FPN on a ResNet
NORM_GROUP_COUNT = 8
MIN_HIDDEN_CHANNELS = 128


@MODELS.register_module()
class SimpleFeaturePyramid(BaseModule):
    """Fuses its inputs, and resamples the result to each output stride.

    The design follows ViTDet (Li et al., 2022), except that it reads several blocks.

    Args:
        in_channels: the channels of each input. All inputs have the same height and width.
        out_channels: the channels of each output.
        num_outs: the number of outputs, each with twice the stride of the one before.
        start_level: the first output has the stride `4 * 2**start_level`.
        in_stride: the stride of the inputs, a power of two.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        out_channels: int,
        num_outs: int,
        start_level: int = 0,
        in_stride: int = 16,
    ) -> None:
        super().__init__()
        validate_integer('neck.num_outs', num_outs)
        validate_integer('neck.start_level', start_level, 0)
        if validate_integer('neck.in_stride', in_stride).bit_count() != 1:
            raise UserError(f'neck.in_stride must be a power of two, not {in_stride}.')
        channels = max(out_channels, MIN_HIDDEN_CHANNELS)

        def make_block(layer: nn.Module) -> nn.Module:
            norm = nn.GroupNorm(math.gcd(NORM_GROUP_COUNT, channels), channels)
            return nn.Sequential(layer, norm, nn.GELU())

        # Levels relative to the input's: negative ones have a higher resolution.
        first_level = start_level - int(math.log2(in_stride / BASE_STRIDE))
        self.levels = range(first_level, first_level + num_outs)
        self.fusion = make_block(nn.Conv2d(sum(in_channels), channels, 1))
        self.upsampling = nn.ModuleList(
            make_block(nn.ConvTranspose2d(channels, channels, 2, 2)) for _ in range(-first_level)
        )
        self.downsampling = nn.ModuleList(
            make_block(nn.Conv2d(channels, channels, 3, 2, 1)) for _ in range(self.levels[-1])
        )
        self.output_convs = nn.ModuleList(
            nn.Conv2d(channels, out_channels, 3, padding=1) for _ in self.levels
        )

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Map (images, in_channels[i], H, W) tensors to `num_outs` levels, finest first."""
        feature_maps = {0: self.fusion(torch.cat(list(inputs), dim=1))}
        for index, block in enumerate(self.upsampling):
            feature_maps[-index - 1] = block(feature_maps[-index])
        for index, block in enumerate(self.downsampling):
            feature_maps[index + 1] = block(feature_maps[index])
        return tuple(
            conv(feature_maps[level]) for level, conv in zip(self.levels, self.output_convs)
        )
