"""Inference batches: images are only decoded, resized and padded."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch.utils.data import Dataset

from mmssod.data.decoding import DEFAULT_INTENSITY_RANGE, IntensityRange
from mmssod.data.image_set import PackedPaths
from mmssod.data.images import UnreadableImageError, read_image
from mmssod.datasets.transforms import Rescale
from mmssod.datasets.transforms.inputs import make_pipeline_input
from mmssod.datasets.views import collate_view


class InferenceDataset(Dataset):
    """Map a list of image indices to batches whose images share one padded size.

    Padding slightly changes a detector's output. Each image gets the padding that it would get
    alone, so its boxes do not depend on the batch size or on the other images.

    Args:
        paths: Image files.
        scale: The size that images are resized to fit within.
        divisor: The model pads each side to a multiple of this.
        intensity_range: How samples of more than 8 bits map to 0..255.
    """

    def __init__(
        self,
        paths: PackedPaths | Sequence[str],
        scale: Sequence[int],
        divisor: int,
        intensity_range: IntensityRange = DEFAULT_INTENSITY_RANGE,
    ) -> None:
        self.paths, self.scale, self.divisor = paths, scale, divisor
        self.intensity_range, self.rescale = intensity_range, Rescale()

    def __getitem__(self, indices: Sequence[int]) -> dict[str, Any]:
        groups, unreadable = defaultdict(list), []
        for index in indices:
            try:
                pixels = read_image(self.paths[index], self.intensity_range)
            except UnreadableImageError as error:
                unreadable.append((self.paths[index], error.reason))
                continue
            sample = self.rescale(make_pipeline_input(pixels, self.scale))
            padded_size_key = tuple(-(-side // self.divisor) for side in sample['img_shape'])
            groups[padded_size_key].append({**sample, 'index': index})
        batches = [
            {
                **collate_view(samples),
                'indices': [sample['index'] for sample in samples],
                'original_sizes': [sample['ori_shape'][::-1] for sample in samples],
            }
            for samples in groups.values()
        ]
        return {'batches': batches, 'unreadable': unreadable}
