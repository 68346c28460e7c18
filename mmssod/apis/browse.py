"""Saving a config's augmented views of labeled images, with their boxes."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config
from PIL import Image

from mmssod.apis._run_setup import load_run_data
from mmssod.data.config import parse_tiling
from mmssod.data.intensity import resolve_intensity_range
from mmssod.data.tile_paths import get_source_path
from mmssod.datasets import ViewDataset
from mmssod.datasets.tiles import TileEpochSampler, tile_data
from mmssod.datasets.views import Views
from mmssod.errors import UserError
from mmssod.structures.boxes import Boxes
from mmssod.utils.containers import drop_none_values
from mmssod.utils.fileio import atomic_write
from mmssod.utils.validation import validate_integer
from mmssod.visualization.drawing import draw_boxes, get_class_color

MIN_LONG_SIDE = 512  # pixels; smaller views are enlarged, so that captions do not hide them


def save_views(
    cfg: Config, output_directory: Path, count: int = 8, seed: int = 0, force: bool = False
) -> list[Path]:
    """Write `NUMBER_IMAGE_VIEW.jpg` for each view of `count` random labeled images or tiles.

    The views of unlabeled images are applied to labeled ones too, which shows how they move boxes.

    Returns:
        The paths of the files.
    """
    validate_integer('--count', count)
    generator = np.random.default_rng(validate_integer('--seed', seed, 0))
    views = Views(cfg.views, drop_none_values(cfg.views))
    tiling = parse_tiling(cfg.data.get('tiling'))
    data = tile_data(load_run_data(cfg, ['labeled'], None), tiling)
    if not len(data.labeled):
        raise UserError('There are no labeled images to show: check data.labeled.')
    epochs = TileEpochSampler(data.labeled, tiling.max_background if tiling else 1)
    indices = epochs.sample_order(generator)[:count].tolist()
    stems = (Path(get_source_path(data.labeled.paths[index])).stem for index in indices)
    paths = [
        {
            name: output_directory / f'{sample_index:03}_{stem[:50]}_{name}.jpg'
            for name in views.names
        }
        for sample_index, stem in enumerate(stems)
    ]
    all_paths = [path for view_paths in paths for path in view_paths.values()]
    if not force and (existing_path := next(filter(os.path.lexists, all_paths), None)):
        raise UserError(
            f'{existing_path} exists: choose another directory with -o, or add --force.'
        )

    output_directory.mkdir(parents=True, exist_ok=True)
    dataset = ViewDataset(data, views, cfg.data.scale, resolve_intensity_range(cfg.data, None))
    for index, view_paths in zip(indices, paths):
        samples = [dataset.load_labeled(index)]
        for name, view in views.generate(samples, samples, (seed, index)).items():
            with atomic_write(view_paths[name]) as file:
                _draw_view(view, data.classes).save(file, 'JPEG', quality=95)
    return all_paths


def _draw_view(view: Mapping[str, Any], classes: Sequence[str]) -> Image.Image:
    """Draw the last image of a `collate_view` batch; with `keep_base`, the first is its base."""
    is_valid = view['labels'] >= 0
    boxes = Boxes(view['boxes'], view['labels'], is_valid.float(), is_valid).transform(
        view['matrices'], view['sizes'], view['min_visible']
    )
    (height, width), labels = view['shapes'][-1], boxes.labels[-1][boxes.valid[-1]].tolist()
    return draw_boxes(
        view['pixels'][-1, :height, :width].numpy(),
        boxes.xyxy[-1][boxes.valid[-1]].numpy(),
        [classes[label] for label in labels],
        [get_class_color(label) for label in labels],
        max(height, width, MIN_LONG_SIDE),
    )
