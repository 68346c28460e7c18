"""A feature pyramid flattened into one matrix, so that every lookup is a single gather."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from mmssod.models.layers.kernel_loader import get_kernels
from mmssod.structures.box_ops import get_box_sizes
from mmssod.utils.device import make_device_tensor


def _concat_ranges(starts: Tensor, range_indices: Tensor, offsets: Tensor) -> Tensor:
    """Return concatenated integer ranges, with the shape of `range_indices`.

    Range `i` counts up from `starts[i]` and begins at output position `offsets[i]`. `range_indices`
    holds the range of each output position.
    """
    positions = torch.arange(len(range_indices), device=range_indices.device, dtype=starts.dtype)
    return positions.add_((starts - offsets).index_select(0, range_indices))


def _exclusive_cumsum(counts: Tensor) -> Tensor:
    return counts.cumsum(0, dtype=counts.dtype) - counts


class FeaturePyramid:
    """Feature maps stored as one (cells, channels) matrix, ordered by level, image, y and x.

    Args:
        levels: one (images, channels, height, width) tensor per level.
        use_triton: whether to run the Triton kernels on a CUDA device.
    """

    def __init__(self, levels: Sequence[Tensor], use_triton: bool = False) -> None:
        self.use_triton = use_triton
        self.batch_size, self.channels = levels[0].shape[:2]
        self.shapes = [tuple(level.shape[2:]) for level in levels]
        self.flat_features = torch.cat(
            [level.permute(0, 2, 3, 1).flatten(0, 2) for level in levels]
        )
        self._areas = [height * width for height, width in self.shapes]
        # Per level: the index of its first cell within one image, its height and its width.
        starts = [0, *accumulate(self._areas)]
        layout = [[start, *shape] for start, shape in zip(starts, self.shapes)]
        self._layout = make_device_tensor(layout, self.flat_features, torch.long)

    def get_levels(self) -> list[Tensor]:
        """Return each level as a channels-last (images, channels, height, width) view."""
        parts = self.flat_features.split([self.batch_size * area for area in self._areas])
        return [
            part.view(self.batch_size, *shape, -1).permute(0, 3, 1, 2)
            for part, shape in zip(parts, self.shapes)
        ]

    def gather_patches(self, image_indices: Tensor, cell_indices: Tensor) -> Tensor:
        """Gather the zero-padded 3x3 neighborhood of each cell.

        Args:
            image_indices: the image of each cell, broadcastable to `cell_indices`.
            cell_indices: (...), counted across all levels of one image.

        Returns:
            (..., 9 * channels), ordered by row, column and channel.
        """
        level = (cell_indices[..., None] >= self._layout[1:, 0]).sum(-1)
        start, height, width = self._layout[level][..., None, None, :].unbind(-1)
        cell_indices, image_indices = (
            cell_indices[..., None, None] - start,
            image_indices[..., None, None],
        )
        offsets = torch.arange(-1, 2, device=cell_indices.device)
        y, x = cell_indices // width + offsets[:, None], cell_indices % width + offsets
        is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        row_indices = (
            start * self.batch_size + (image_indices * height + y) * width + x
        ) * is_inside
        patches = self.flat_features.index_select(0, row_indices.flatten()) * is_inside.view(-1, 1)
        return patches.view(*row_indices.shape[:-2], 9 * self.channels)

    def roi_align(
        self,
        image_indices: Tensor,
        xyxy: Tensor,
        strides: Sequence[int],
        output_size: int = 7,
        sampling_ratio: int = 0,
        finest_scale: float = 56,
    ) -> Tensor:
        """Apply aligned, average-pooling RoIAlign, with each box on the level for its scale.

        Args:
            image_indices: the image of each box, (boxes,).
            xyxy: boxes in image pixels, (boxes, 4).
            strides: the stride of each level to pool from.
            output_size: the output height and width.
            sampling_ratio: samples per bin along each axis; 0 for ceil(bin size).
            finest_scale: boxes with sqrt(area) below twice this value map to level 0.

        Returns:
            Features, (boxes, output_size, output_size, channels), in float32 or the cells' dtype.
        """
        if len(xyxy) == 0:
            return self.flat_features[:0].float().view(0, output_size, output_size, self.channels)
        # A diverging model predicts non-finite boxes, which must not be used as indices.
        xyxy = xyxy.detach().nan_to_num(0, 0, 0)
        level = torch.log2(get_box_sizes(xyxy).prod(1).clamp(min=0).sqrt() / finest_scale + 1e-6)
        level = level.floor().clamp(0, len(strides) - 1).long()
        start, height, width = self._layout[level].unbind(1)
        map_offset = start * self.batch_size + image_indices * height * width
        map_layouts = torch.stack([map_offset, height, width], dim=1).int()
        rois = (
            xyxy * make_device_tensor([1 / stride for stride in strides], xyxy)[level, None] - 0.5
        )
        # The kernel's backward pass adds in an arbitrary order.
        if (
            self.use_triton
            and not torch.are_deterministic_algorithms_enabled()
            and (kernels := get_kernels(xyxy.device))
        ):
            return kernels.RoIAlign.apply(
                self.flat_features, rois, map_layouts, output_size, sampling_ratio
            )
        return self.pool_with_embedding_bag(rois, map_layouts, output_size, sampling_ratio)

    def pool_with_embedding_bag(
        self, rois: Tensor, map_layouts: Tensor, output_size: int, sampling_ratio: int
    ) -> Tensor:
        """Compute `roi_align` on any device, with one host synchronization.

        A bin is a weighted sum of a small block of cells, and the weights are separable by axis.
        All bins of all levels are therefore one `embedding_bag`, which reads each cell once per
        bin; the standard kernel reads it four times, one channel at a time.

        Args:
            rois: the boxes in the cell coordinates of their feature maps, (boxes, 4).
            map_layouts: the offset, the height and the width of the feature map of each box,
                (boxes, 3) int32.
            output_size: see `roi_align`.
            sampling_ratio: see `roi_align`.

        Returns:
            Float32 features, (boxes, output_size, output_size, channels).
        """
        map_offset, height, width = map_layouts.unbind(1)
        # Below, dimension 1 is the axis (x, y), 2 the bin, and 3 the sample within the bin.
        level_size = torch.stack([width, height], dim=1)[..., None, None]
        bin_size = (get_box_sizes(rois) / output_size)[..., None, None]
        sample_counts = (
            bin_size.ceil() if sampling_ratio <= 0 else torch.full_like(bin_size, sampling_ratio)
        )
        spacing = bin_size.clamp(min=0) / sample_counts.clamp(min=1)
        bin_starts = (
            rois[:, :2, None, None]
            + bin_size * torch.arange(output_size, device=rois.device)[:, None]
        )

        def compute_sample_positions(sample_index: Tensor | int) -> tuple[Tensor, Tensor]:
            position = bin_starts + (sample_index + 0.5) * spacing
            return position, torch.minimum(position.clamp(min=0), level_size - 1)

        first_cell = compute_sample_positions(0)[1].int()
        last_cell = torch.minimum(
            compute_sample_positions((sample_counts - 1).clamp(min=0))[1].int() + 1, level_size - 1
        )
        cell_counts = (last_cell - first_cell + 1)[..., 0]
        cells_per_axis = cell_counts.sum(2)
        totals = [
            cells_per_axis[:, 1].sum() * output_size,
            cells_per_axis.prod(1).sum(),
            cell_counts.max(),
            sample_counts.max(),
        ]
        num_lines, num_taps, max_cells, max_samples = torch.stack(
            [total.long() for total in totals]
        ).tolist()

        sample_index = torch.arange(max(max_samples, 1), device=rois.device)
        position, clamped = compute_sample_positions(sample_index)
        sample_weights = (
            (sample_index < sample_counts) & (position >= -1) & (position <= level_size)
        ) / sample_counts.clamp(min=1)
        lower_cell = (clamped.long() - first_cell).clamp_(max=max_cells - 1)
        upper_weights = sample_weights * clamped.frac()
        weights = rois.new_zeros(*cell_counts.shape, max_cells + 1)
        weights.scatter_add_(3, lower_cell, sample_weights - upper_weights).scatter_add_(
            3, lower_cell + 1, upper_weights
        )

        # A bag is one bin. It consists of lines (horizontal runs of adjacent cells), and a tap is
        # one weighted cell of a line.
        def expand_to_bags(values: Tensor, axis: int) -> Tensor:
            return (
                values[:, axis].unsqueeze(1 + axis).expand(-1, output_size, output_size).flatten()
            )

        weight_offsets = torch.arange(
            0, weights.numel(), max_cells + 1, device=rois.device, dtype=torch.int32
        )
        weight_offsets, first_cell = weight_offsets.view_as(cell_counts), first_cell[..., 0]
        bag_height, bag_width = expand_to_bags(cell_counts, 1), expand_to_bags(cell_counts, 0)
        bag_indices = torch.repeat_interleave(bag_height, output_size=num_lines)
        bag_offsets = _exclusive_cumsum(bag_height)
        line_y = _concat_ranges(expand_to_bags(first_cell, 1), bag_indices, bag_offsets)
        line_weight = weights.view(-1).index_select(
            0, _concat_ranges(expand_to_bags(weight_offsets, 1), bag_indices, bag_offsets)
        )
        line_row = expand_to_bags(first_cell + map_offset[:, None, None], 0).index_select(
            0, bag_indices
        )
        line_row += line_y * width.index_select(0, bag_indices // output_size**2)

        line_width = bag_width.index_select(0, bag_indices)
        line_indices = torch.repeat_interleave(line_width, output_size=num_taps)
        line_offsets = _exclusive_cumsum(line_width)
        tap_weight_indices = _concat_ranges(
            expand_to_bags(weight_offsets, 0).index_select(0, bag_indices),
            line_indices,
            line_offsets,
        )
        tap_weights = weights.view(-1).index_select(0, tap_weight_indices)
        pooled = F.embedding_bag(
            _concat_ranges(line_row, line_indices, line_offsets),
            self.flat_features.float(),
            _exclusive_cumsum(bag_height * bag_width),
            mode='sum',
            per_sample_weights=tap_weights.mul_(line_weight.index_select(0, line_indices)),
        )
        return pooled.view(-1, output_size, output_size, self.channels)
