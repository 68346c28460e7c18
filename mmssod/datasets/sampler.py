"""Stateless sampler of labeled and unlabeled image indices.

A batch is a pure function of the seed, the step and the rank, so there is no state to save and a
run resumes at any step in constant time.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from mmdet.registry import DATA_SAMPLERS

from mmssod.data.image_set import ImageSet
from mmssod.data.images import UnreadableImageError, read_size
from mmssod.data.tiling import Tiling
from mmssod.datasets.tiles import TileEpochSampler
from mmssod.errors import UserError
from mmssod.utils.validation import validate_integer


class BatchPlan(NamedTuple):
    """Image indices and augmentation seed of one batch."""

    iteration: int
    is_last_batch: bool  # of its optimizer step
    seed: tuple[int, ...]
    labeled: list[int]
    unlabeled: list[int]


class _IndexStream:
    """Infinite stream of shuffled epochs over one source, sharded by rank and micro-batch.

    `count_consumed(step)` returns the number of images that each shard consumes before `step`.
    """

    def __init__(
        self,
        images: ImageSet,
        count_consumed: Callable[[int], int],
        shard_count: int,
        window_size: int,
        seed: tuple[int, int],
        tile_epochs: TileEpochSampler | None,
    ) -> None:
        self.tile_epochs = tile_epochs
        self.images, self.count_consumed, self.seed = images, count_consumed, seed
        self.shard_count, self.window_size = shard_count, window_size
        self._epoch, self._order = -1, np.zeros(0, int)
        self._first_step = -1
        self._batches: dict[int, list[list[int]]] = {}

    def get_batch(self, step: int, shard: int) -> list[int]:
        first_step = step - step % self.window_size
        if first_step != self._first_step:
            self._first_step, self._batches = first_step, {}
        if shard not in self._batches:
            self._batches[shard] = self._build_window_batches(first_step, shard)
        return self._batches[shard][step - first_step]

    def _get_image_index(self, position: int) -> int:
        epoch, offset = divmod(position, len(self.tile_epochs or self.images))
        if epoch != self._epoch:
            generator = np.random.default_rng([*self.seed, 0, epoch])
            self._epoch = epoch
            if self.tile_epochs is None:
                self._order = generator.permutation(len(self.images))
            else:
                self._order = self.tile_epochs.sample_order(generator)
        return int(self._order[offset])

    def _get_aspect_ratio(self, index: int) -> float:
        width, height = self.images.sizes[index]
        if not height:
            with suppress(UnreadableImageError):  # The data loader reports the error.
                width, height = read_size(self.images.paths[index])
        return width / height if height else 1.0

    def _build_window_batches(self, first_step: int, shard: int) -> list[list[int]]:
        """Sort a window's images by aspect ratio, split them into batches, and shuffle those."""
        bounds = [
            self.count_consumed(first_step + offset) for offset in range(self.window_size + 1)
        ]
        batch_sizes = np.diff(bounds)
        image_indices = [
            self._get_image_index(sample_index * self.shard_count + shard)
            for sample_index in range(bounds[0], bounds[-1])
        ]
        if self.window_size > 1 and batch_sizes.max() > 1:
            image_indices.sort(key=self._get_aspect_ratio)
        batches: list[list[int]] = [[] for _ in batch_sizes]
        generator = np.random.default_rng([*self.seed, 1 + shard, first_step])
        for step in generator.permutation(self.window_size):
            batches[step], image_indices = (
                image_indices[: batch_sizes[step]],
                image_indices[batch_sizes[step] :],
            )
        return batches


@DATA_SAMPLERS.register_module()
class TwoSourceSampler:
    """Yield this rank's `BatchPlan`s from step `start` to `max_iters`.

    Args:
        batch_size: Labeled plus unlabeled images per batch on one rank.
        source_ratio: Ratio of labeled to unlabeled images. If it does not divide `batch_size`, the
            counts alternate so that the ratio holds on average.
        group_window: Number of steps over which images are grouped by aspect ratio, to reduce
            padding.
        labeled_steps: Number of initial steps with labeled images only (at least one per batch).
        accumulation: Batches per optimizer step. Two on one rank equal one on each of two ranks.
        tiling: Set if the images are tiles; see `TileEpochSampler`.
    """

    def __init__(
        self,
        labeled: ImageSet,
        unlabeled: ImageSet,
        batch_size: int,
        max_iters: int,
        source_ratio: Sequence[float] = (1, 1),
        group_window: int = 16,
        labeled_steps: int = 0,
        accumulation: int = 1,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        tiling: Tiling | None = None,
    ) -> None:
        validate_integer('train_dataloader.batch_size', batch_size)
        validate_integer('train_dataloader.sampler.group_window', group_window)
        needs_unlabeled = labeled_steps < max_iters
        is_pair = isinstance(source_ratio, list | tuple) and len(source_ratio) == 2
        is_pair = is_pair and all(type(part) in (int, float) for part in source_ratio)
        if not is_pair or source_ratio[0] <= 0 or source_ratio[1] < 0:
            raise UserError(f'source_ratio must be two numbers such as (1, 4), not {source_ratio}.')
        if needs_unlabeled and source_ratio[1] == 0:
            raise UserError(
                f'train_dataloader.sampler.source_ratio={source_ratio} samples no unlabeled '
                'images, but the model requires them: set it to two positive numbers.'
            )
        if not len(labeled):
            raise UserError('There are no labeled images to train on: check data.labeled.')
        if needs_unlabeled and not len(unlabeled):
            raise UserError(
                'There are no unlabeled images: set data.unlabeled, or train with --baseline.'
            )
        labeled_weight, unlabeled_weight = (Fraction(str(part)) for part in source_ratio)
        self.labeled_per_batch = batch_size * labeled_weight / (labeled_weight + unlabeled_weight)
        self.batch_size, self.labeled_steps = batch_size, labeled_steps
        self.start, self.max_iters = 0, max_iters
        self.accumulation, self.seed, self.rank = accumulation, seed, rank

        shard_count = world_size * accumulation
        sources = [
            (labeled, self._count_labeled_before, self.labeled_per_batch),
            (unlabeled, self._count_unlabeled_before, batch_size - self.labeled_per_batch),
        ]
        self._streams = []
        for source_index, (images, count_consumed, images_per_batch) in enumerate(sources):
            tile_epochs = TileEpochSampler(images, tiling.max_background) if tiling else None
            epoch_size = len(tile_epochs or images)
            # A window longer than an epoch would sort an image's repeats into one batch.
            steps_per_epoch = epoch_size // (shard_count * max(math.ceil(images_per_batch), 1))
            window_size = max(min(group_window, steps_per_epoch), 1)
            self._streams.append(
                _IndexStream(
                    images,
                    count_consumed if len(images) else lambda step: 0,
                    shard_count,
                    window_size,
                    (seed, source_index),
                    tile_epochs,
                )
            )

    def _count_labeled_before(self, step: int) -> int:
        labeled_only_steps = min(step, self.labeled_steps)
        return labeled_only_steps * math.ceil(self.labeled_per_batch) + math.ceil(
            (step - labeled_only_steps) * self.labeled_per_batch
        )

    def _count_unlabeled_before(self, step: int) -> int:
        mixed_steps = max(step - self.labeled_steps, 0)
        return mixed_steps * self.batch_size - math.ceil(mixed_steps * self.labeled_per_batch)

    @property
    def unlabeled_sample_count(self) -> int:
        """Number of unlabeled samples in the whole run, over all ranks and including repeats."""
        return self._count_unlabeled_before(self.max_iters) * self._streams[1].shard_count

    @property
    def labeled_epoch_fraction(self) -> float:
        """Fraction of the labeled images in an epoch. The others are tiles without objects."""
        stream = self._streams[0]
        return len(stream.tile_epochs or stream.images) / len(stream.images)

    def __len__(self) -> int:
        """Return the total number of steps, as mmengine's hooks expect."""
        return self.max_iters

    def __iter__(self) -> Iterator[BatchPlan]:
        for step in range(self.start, self.max_iters):
            for micro_batch in range(self.accumulation):
                shard = self.rank * self.accumulation + micro_batch
                labeled, unlabeled = (stream.get_batch(step, shard) for stream in self._streams)
                is_last = micro_batch == self.accumulation - 1
                yield BatchPlan(step, is_last, (self.seed, step, shard), labeled, unlabeled)
