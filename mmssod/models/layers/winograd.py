"""3x3 convolutions on a CPU by Winograd's minimal filtering (Lavin and Gray, CVPR 2016).

An m x m tile of the output takes (m + 2)^2 multiplications per pair of channels instead of 9 m^2.
The transforms of the activations are sparse, so each is one `embedding_bag` over pixels.
"""

import math
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from mmssod.utils import device

# The finite interpolation points by tile size. The last point is infinity.
INTERPOLATION_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -2)}
# The cost model counts multiplications in a matrix product, and was fitted on an AVX2 CPU.
WEIGHT_TRANSFORM_TILES = 45  # Transforming the weights costs as much as this many tiles.
TILE_TRANSFORM_CHANNELS = 50  # Transforming a tile costs as much as this many more channels.
DIRECT_COST, DIRECT_WEIGHT_GRADIENT_COST = 0.9, 1.4  # of one multiplication in oneDNN
MIN_CHANNELS = 64
# Activations are processed in strips of about this size, which stay in the cache.
TILES_PER_STRIP = 320

Transform = Literal['input', 'output', 'output_gradient']


class Strip(NamedTuple):
    """The shape of consecutive pixel rows of one image, or of whole images."""

    image_count: int
    height: int
    width: int
    rows_above: int = 0  # 1 if the image continues above the strip, else 0
    rows_below: int = 0

    def count_tiles(self, tile_size: int) -> int:
        row_count, column_count = (math.ceil(n / tile_size) for n in (self.height, self.width))
        return self.image_count * row_count * column_count


def is_supported(inputs: Tensor) -> bool:
    """Return whether `convolve` is faster than oneDNN for this device, dtype and mode."""
    return (
        device.is_on_cpu(inputs)
        and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        and inputs.dtype == torch.float32
        and not torch.is_autocast_enabled('cpu')
        and inputs.ndim == 4
        and inputs.shape[1] >= MIN_CHANNELS
        and inputs.is_contiguous(memory_format=torch.channels_last)
        # The gain is measured for AVX2 only. With AVX-512, oneDNN is twice as fast.
        and torch.backends.cpu.get_cpu_capability() == 'AVX2'
    )


@cache
def _get_matrices(tile_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the 2D transforms of the input, the weights and the output, by Toom-Cook.

    With n = (tile_size + 2)^2, their shapes are (n, n), (n, 9) and (tile_size^2, n).
    """
    points = torch.tensor(INTERPOLATION_POINTS[tile_size], dtype=torch.float64)

    def evaluate_powers(count: int) -> Tensor:
        vandermonde = torch.linalg.vander(points, N=count)
        return torch.cat([vandermonde, torch.eye(count, dtype=torch.float64)[-1:]])

    interpolation = evaluate_powers(tile_size + 2).inverse().T
    # Scaling moves all fractions into the weights' transform.
    scales = F.pad((points[:, None] - points).fill_diagonal_(1).prod(1), (0, 1), value=1)[:, None]
    matrices = (
        (interpolation * scales).round(),
        evaluate_powers(3) / scales,
        evaluate_powers(tile_size).T,
    )
    input_matrix, weight_matrix, output_matrix = (
        torch.kron(m.contiguous(), m.contiguous()).float() for m in matrices
    )
    return input_matrix, weight_matrix, output_matrix


@lru_cache(maxsize=24)
def _get_bags(transform: Transform, strip: Strip, tile_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `embedding_bag` indices, offsets and weights of a transform.

    'input' and 'output_gradient' map pixels to (tile, point) rows, and 'output' maps (point, tile)
    rows to (tile, pixel) rows. Only 'input' reads the rows above and below the strip.
    """
    input_matrix, _, output_matrix = _get_matrices(tile_size)
    matrices = dict(input=input_matrix, output=output_matrix, output_gradient=output_matrix.T)
    matrix, tile_count = matrices[transform], strip.count_tiles(tile_size)
    rows, columns = matrix.nonzero().int().unbind(1)
    weights, tiles = matrix[rows, columns], torch.arange(tile_count, dtype=torch.int32)[:, None]
    row_sizes = matrix.count_nonzero(dim=1)
    offsets = (tiles * len(rows) + (row_sizes.cumsum(0) - row_sizes).int()).flatten()
    if transform == 'output':
        return (columns * tile_count + tiles).flatten(), offsets, weights.repeat(tile_count)
    border = int(transform == 'input')
    top_border, bottom_border = border * strip.rows_above, border * strip.rows_below
    shape = strip.image_count, top_border + strip.height + bottom_border, strip.width
    right, bottom = (border + -length % tile_size for length in (strip.width, strip.height))
    pixels = torch.arange(math.prod(shape), dtype=torch.int32).view(shape)
    pixels = F.pad(pixels, (border, right, border - top_border, bottom - bottom_border), value=-1)
    side = tile_size + 2 * border
    windows = pixels.unfold(1, side, tile_size).unfold(2, side, tile_size).reshape(tile_count, -1)
    indices = windows.index_select(1, columns)
    weights = (indices >= 0) * weights
    return indices.clamp_(min=0).flatten(), offsets, weights.flatten()


def _apply_transform(transform: Transform, values: Tensor, strip: Strip, tile_size: int) -> Tensor:
    """Transform (..., channels) `values` to (tiles, points or pixels, channels)."""
    indices, offsets, weights = _get_bags(transform, strip, tile_size)
    rows = F.embedding_bag(
        indices, values.flatten(0, -2), offsets, mode='sum', per_sample_weights=weights
    )
    return rows.unflatten(0, (strip.count_tiles(tile_size), -1))


def _iter_strips(
    inputs: Tensor, paired_tensor: Tensor, tile_size: int
) -> Iterator[tuple[Strip, Tensor, Tensor]]:
    """Split two (images, channels, height, width) tensors into strips.

    Yields:
        Each strip, its pixels of `inputs` transformed to (points, tiles, channels), and its
        (images, height, width, channels) view of `paired_tensor`.
    """
    image_count, _, height, width = inputs.shape
    inputs, paired_tensor = (
        tensor.detach().permute(0, 2, 3, 1) for tensor in (inputs, paired_tensor)
    )
    tiles_per_image = Strip(1, height, width).count_tiles(tile_size)
    images_per_strip = max(TILES_PER_STRIP // tiles_per_image, 1)
    strips_per_image = math.ceil(tiles_per_image / TILES_PER_STRIP)
    strip_height = math.ceil(height / tile_size / strips_per_image) * tile_size
    for image_start in range(0, image_count, images_per_strip):
        images = slice(image_start, image_start + images_per_strip)
        for top in range(0, height, strip_height):
            bottom = min(top + strip_height, height)
            paired_strip = paired_tensor[images, top:bottom]
            strip = Strip(
                len(paired_strip), bottom - top, width, int(top > 0), int(bottom < height)
            )
            pixels = inputs[images, top - strip.rows_above : bottom + strip.rows_below]
            yield (
                strip,
                _apply_transform('input', pixels, strip, tile_size).transpose(0, 1),
                paired_strip,
            )


def _select_tile_size(inputs: Tensor, weight: Tensor, direct_cost: float) -> int | None:
    """Return the cheapest tile size, or None if a direct convolution is cheaper."""
    batch = Strip(len(inputs), *inputs.shape[2:])
    tile_cost = 1 + TILE_TRANSFORM_CHANNELS * (1 / weight.shape[0] + 1 / weight.shape[1]) / 2
    costs: dict[int | None, float] = {None: direct_cost * 9 * batch.count_tiles(1)}
    for size in INTERPOLATION_POINTS:
        costs[size] = (size + 2) ** 2 * (
            batch.count_tiles(size) * tile_cost + WEIGHT_TRANSFORM_TILES
        )
    return min(costs, key=costs.__getitem__)


def _compute_outputs(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool = False
) -> Tensor:
    """Convolve; if `is_transposed`, map the outputs' gradient to that of the inputs."""
    if (tile_size := _select_tile_size(inputs, weight, DIRECT_COST)) is None:
        return (F.conv_transpose2d if is_transposed else F.conv2d)(inputs, weight, bias, padding=1)
    matrix = _get_matrices(tile_size)[1]
    matrix = matrix.flip(1) if is_transposed else matrix
    taps = weight.permute(0, 2, 3, 1).flatten(1, 2).contiguous()
    filters = torch.bmm(matrix.expand(len(taps), -1, -1), taps).transpose(0, 1)
    filters = filters if is_transposed else filters.mT
    shape = len(inputs), filters.shape[2], *inputs.shape[2:]
    outputs = torch.empty(shape, dtype=inputs.dtype, memory_format=torch.channels_last)
    for strip, points, target in _iter_strips(inputs, outputs, tile_size):
        tiles = _apply_transform('output', torch.bmm(points, filters), strip, tile_size)
        column_count = math.ceil(strip.width / tile_size)
        pixels = tiles.view(-1, column_count, tile_size, tile_size * shape[1]).transpose(1, 2)
        pixels = pixels.reshape(strip.image_count, -1, column_count * tile_size, shape[1])
        pixels = pixels[:, : strip.height, : strip.width]
        if bias is None:
            target.copy_(pixels)
        else:
            torch.add(pixels, bias, out=target)
    return outputs


def _compute_weight_gradient(
    inputs: Tensor, weight: Tensor, gradient: Tensor, tile_size: int
) -> Tensor:
    sums = inputs.new_empty((tile_size + 2) ** 2, *weight.shape[:2])
    for index, (strip, points, pixels) in enumerate(_iter_strips(inputs, gradient, tile_size)):
        point_gradients = _apply_transform('output_gradient', pixels, strip, tile_size)
        sums.baddbmm_(point_gradients.permute(1, 2, 0), points, beta=min(index, 1))
    matrix = _get_matrices(tile_size)[1].T.contiguous().expand(len(weight), -1, -1)
    return torch.bmm(matrix, sums.transpose(0, 1)).unflatten(1, (3, 3)).permute(0, 3, 1, 2)


class _Convolution(torch.autograd.Function):
    """Saves only its arguments, as a direct convolution does."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, tile_size: int
    ) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.tile_size = tile_size
        return _compute_outputs(inputs, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), needs_grad = ctx.saved_tensors, ctx.needs_input_grad
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        return (
            _compute_outputs(gradient, weight, None, is_transposed=True) if needs_grad[0] else None,
            _compute_weight_gradient(inputs, weight, gradient, ctx.tile_size)
            if needs_grad[1]
            else None,
            gradient.sum((0, 2, 3)) if needs_grad[2] else None,
            None,
        )


def convolve(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.conv2d(inputs, weight, bias, padding=1)`, with a relative error of about 1e-6.

    Args:
        inputs: (images, channels, height, width), for which `is_supported` holds.
        weight: (output channels, channels, 3, 3).
        bias: (output channels,), or None.
    """
    # The weights' gradient gains the most, so a layer that it does not help stays with oneDNN.
    tile_size = _select_tile_size(inputs, weight, DIRECT_WEIGHT_GRADIENT_COST)
    if tile_size is None or len(weight) < MIN_CHANNELS:
        return F.conv2d(inputs, weight, bias, padding=1)
    return _Convolution.apply(inputs, weight, bias, tile_size)
