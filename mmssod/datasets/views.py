"""Views: named augmentation pipelines that track their geometry in a homography matrix."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import mmdet.datasets  # noqa: F401  (registers MMDetection's transforms)
import numpy as np
import torch

from mmssod.datasets.transforms.builder import build_transform
from mmssod.errors import UserError
from mmssod.structures.view import is_labeled_view
from mmssod.utils.containers import drop_none_values
from mmssod.utils.seeding import seed_cpu_generators
from mmssod.utils.validation import format_suggestion, validate_keys, validate_number


def collate_view(samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Pad and stack the B samples of one view into the input of `View.from_batch`.

    Returns:
        `pixels` (B, H, W, 3) uint8; `shapes`, a list of [height, width]; `sizes` (B, 2) as (width,
        height); `matrices` and `inverses` (B, 3, 3). Annotated samples add `boxes` (B, N, 4) in
        original image coordinates and `labels` (B, N), padded with -1.
    """
    shapes = np.array([sample['img'].shape[:2] for sample in samples])
    pixels = np.zeros((len(samples), *shapes.max(0), 3), np.uint8)
    for padded, sample, (height, width) in zip(pixels, samples, shapes):
        padded[:height, :width] = sample['img']
    matrices = np.array([sample['homography_matrix'] for sample in samples], np.float64)
    batch = dict(
        pixels=torch.from_numpy(pixels),
        shapes=shapes.tolist(),
        sizes=torch.from_numpy(shapes[:, ::-1].astype(np.float32)),
        matrices=torch.from_numpy(matrices).float(),
        inverses=torch.from_numpy(np.linalg.inv(matrices)).float(),
    )
    if 'original_boxes' in samples[0]:
        max_box_count = max(1, *(len(sample['labels']) for sample in samples))
        boxes = np.zeros((len(samples), max_box_count, 4), np.float32)
        labels = np.full((len(samples), max_box_count), -1, np.int64)
        for index, sample in enumerate(samples):
            boxes[index, : len(sample['labels'])] = sample['original_boxes']
            labels[index, : len(sample['labels'])] = sample['labels']
        batch.update(boxes=torch.from_numpy(boxes), labels=torch.from_numpy(labels))
    return batch


class ViewPipeline:
    """Transform pipeline built from one entry of a config's `views`, which has these keys.

    Args:
        pipeline: Transform configs, applied in order.
        base: Name of the view whose output is the input, instead of the original image.
        keep_base: Whether to prepend the base view's images to this view's batch.
        min_visible: Boxes whose visible area fraction does not exceed this are dropped.
    """

    def __init__(self, name: str, cfg: Mapping[str, Any]) -> None:
        if not isinstance(cfg, Mapping):
            raise UserError(f'views.{name} must be dict(pipeline=[...]), not {cfg!r}.')
        validate_keys(f'views.{name}', cfg, ['pipeline', 'base', 'keep_base', 'min_visible'])
        self.min_visible = validate_number(
            f'views.{name}.min_visible', cfg.get('min_visible', 0), 0, 0.99
        )
        self.base: str | None = cfg.get('base')
        self.keep_base = bool(cfg.get('keep_base'))
        if self.keep_base and not (self.base and is_labeled_view(name)):
            raise UserError(
                f'views.{name}.keep_base requires a labeled view that has a base: remove it.'
            )
        self.transforms = [
            build_transform(transform_cfg, f'views.{name}.pipeline.{index}')
            for index, transform_cfg in enumerate(cfg.get('pipeline') or ())
        ]

    def __call__(self, sample: Mapping[str, Any], batch_draw: float) -> dict[str, Any]:
        # Other views share the input sample, and a transform may modify it in place.
        copies = {key: sample[key].copy() for key in ('img', 'homography_matrix')}
        results = {**sample, **copies, 'batch_draw': batch_draw}
        for transform in self.transforms:
            results = transform(results)
        return results


class Views:
    """Generate the named views of a batch, each with an independent seed."""

    def __init__(self, cfgs: Mapping[str, Any], names: Iterable[str]) -> None:
        self.names = list(names)
        self._pipelines: dict[str, ViewPipeline] = {}
        for name in self.names:
            self._register_view(name, drop_none_values(cfgs), dependents=[])
        used_names = {name.partition('#')[0] for name in self._pipelines}
        for unused_name in drop_none_values(cfgs).keys() - used_names:
            # A baseline does not use its method's views, so only probable typos are rejected.
            candidates = [
                name
                for name in used_names
                if not (unused_name.startswith(name) or name.startswith(unused_name))
            ]
            if (hint := format_suggestion(unused_name, candidates, cutoff=0.75)).startswith('Did'):
                raise UserError(f'Nothing reads views.{unused_name}. {hint}')

    def _register_view(self, name: str, cfgs: Mapping[str, Any], dependents: list[str]) -> None:
        key = name.partition('#')[0]
        if key not in cfgs:
            raise UserError(
                f"The view '{key}' is required, but missing from `views`. "
                f'{format_suggestion(key, cfgs)}'
            )
        if name in dependents or any(
            is_labeled_view(name) != is_labeled_view(other) for other in dependents
        ):
            raise UserError(
                f"views.{dependents[-1]} cannot have base='{name}': a base must read the same "
                'images (labeled or unlabeled), and must not form a cycle.'
            )
        pipeline = self._pipelines[name] = ViewPipeline(key, cfgs[key])
        if pipeline.base:
            self._register_view(pipeline.base, cfgs, [*dependents, name])

    def generate(
        self, labeled: list[dict], unlabeled: list[dict], seed: Sequence[int]
    ) -> dict[str, dict[str, Any]]:
        """Return the collated batch of each view whose source has samples, by view name."""
        cache: dict[str, list[dict]] = {}
        views = {}
        for name in self.names:
            if originals := labeled if is_labeled_view(name) else unlabeled:
                samples, pipeline = (
                    self._get_samples(name, originals, seed, cache),
                    self._pipelines[name],
                )
                base = cache[pipeline.base] if pipeline.base and pipeline.keep_base else []
                views[name] = dict(collate_view(base + samples), min_visible=pipeline.min_visible)
        return views

    def _get_samples(
        self, name: str, originals: list[dict], seed: Sequence[int], cache: dict[str, list[dict]]
    ) -> list[dict]:
        if name not in cache:
            pipeline = self._pipelines[name]
            inputs = (
                self._get_samples(pipeline.base, originals, seed, cache)
                if pipeline.base
                else originals
            )
            seed_cpu_generators([*seed, zlib.crc32(name.encode())])
            batch_draw = np.random.rand()
            cache[name] = [pipeline(sample, batch_draw) for sample in inputs]
        return cache[name]
