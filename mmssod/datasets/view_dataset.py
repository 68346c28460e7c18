"""Training batches: each image decoded once, then augmented into every view that is needed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from mmssod.data.decoding import DEFAULT_INTENSITY_RANGE, IntensityRange
from mmssod.data.images import UnreadableImageError, read_image
from mmssod.data.load import LoadedData
from mmssod.data.tile_paths import parse_tile_path
from mmssod.datasets.sampler import BatchPlan
from mmssod.datasets.transforms.inputs import make_pipeline_input
from mmssod.datasets.views import Views

MAX_READ_FAILURES = 50
MAX_SAMPLING_ATTEMPTS = 2000


class ViewDataset(Dataset):
    """Map a `BatchPlan` to a batch.

    Failures are returned in the batch's `skipped` and `error` entries, because an exception in a
    loader worker would reach the user wrapped in a traceback.
    """

    def __init__(
        self,
        data: LoadedData,
        views: Views,
        scale: Sequence[int],
        intensity_range: IntensityRange = DEFAULT_INTENSITY_RANGE,
    ) -> None:
        self.data, self.views, self.scale = data, views, scale
        self.intensity_range = intensity_range
        self.metainfo = {'classes': data.classes}
        self._is_val_duplicate: dict[str, bool] = {}  # by the source file of tiles

    def __len__(self) -> int:
        return len(self.data.labeled) + len(self.data.unlabeled)

    def __getitem__(self, plan: BatchPlan) -> dict[str, Any]:
        skipped: list[tuple[str, str]] = []
        try:
            labeled = [self.load_labeled(index) for index in plan.labeled]
            generator = np.random.default_rng(plan.seed)
            unlabeled = [
                self._load_unlabeled(index, generator, skipped) for index in plan.unlabeled
            ]
        except UnreadableImageError as error:
            return {'error': str(error)}
        return {
            'views': self.views.generate(labeled, unlabeled, plan.seed),
            'iteration': plan.iteration,
            'is_last_batch': plan.is_last_batch,
            'seed': plan.seed,
            'labeled': [sample['img_path'] for sample in labeled],
            'unlabeled': [sample['img_path'] for sample in unlabeled],
            'skipped': skipped,
        }

    def _load_sample(self, path: str) -> dict[str, Any]:
        return {
            **make_pipeline_input(read_image(path, self.intensity_range), self.scale),
            'img_path': path,
        }

    def load_labeled(self, index: int) -> dict[str, Any]:
        """Return the pipeline input of a labeled image, with `original_boxes` and `labels`."""
        images = self.data.labeled
        sample, rows = self._load_sample(images.paths[index]), images.get_rows(index)
        is_instance = ~images.crowd[rows]
        # The annotations may have been made on a resized copy of the file.
        scale_factors = np.tile(sample['img'].shape[1::-1] / images.sizes[index], 2)
        sample['original_boxes'] = images.boxes[rows][is_instance] * scale_factors
        sample['labels'] = images.labels[rows][is_instance]
        return sample

    def _duplicates_val_image(self, path: str) -> bool:
        if (val_index := self.data.val_index) is None:
            return False
        path, window = parse_tile_path(path)
        if window is None:
            return val_index.find_original(path) is not None
        if path not in self._is_val_duplicate:  # The comparison decodes the whole file.
            self._is_val_duplicate[path] = val_index.find_original(path) is not None
        return self._is_val_duplicate[path]

    def _load_unlabeled(
        self, index: int, generator: np.random.Generator, skipped: list[tuple[str, str]]
    ) -> dict[str, Any]:
        """Load the image, or a random substitute if it is unreadable or a validation image."""
        images, failure_count = self.data.unlabeled, 0
        for _ in range(MAX_SAMPLING_ATTEMPTS):
            path = images.paths[index]
            if not self._duplicates_val_image(path):
                try:
                    return self._load_sample(path)
                except UnreadableImageError as error:
                    skipped.append((error.path, error.reason))
                    if (failure_count := failure_count + 1) == MAX_READ_FAILURES:
                        suffix = (
                            f'and {MAX_READ_FAILURES} unlabeled images in a row were unreadable'
                        )
                        raise UnreadableImageError(path, f'{error.reason}, {suffix}') from error
            index = int(generator.integers(len(images)))
        raise UnreadableImageError(
            path,
            f'{MAX_SAMPLING_ATTEMPTS} unlabeled images in a row duplicate validation images',
        )
