"""Datasets unlike the recipe's tuning data, derived from VOC 2007 as input for `mmssod init`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from mmssod.data.image_set import ImageSet, PackedPaths, compute_offsets
from mmssod.data.images import read_image
from mmssod.data.load import load_data
from mmssod.data.split_files import format_coco_json, format_image_list, get_common_directory
from mmssod.data.splits import get_hash_permutation

MOSAIC_SIZE, TILES_PER_SIDE = np.array([252, 189]), 3
SPLIT_VERSION = 1  # The results in hard_cases.csv are for this version's images.


@dataclass
class DatasetSplits:
    labeled: ImageSet
    unlabeled: ImageSet
    val: ImageSet

    def write_annotations(self, directory: Path) -> list[str]:
        """Write the splits to `directory`, and return the matching `mmssod init` arguments."""
        for name, images in dict(labeled=self.labeled, val=self.val).items():
            (directory / f'{name}.json').write_text(
                format_coco_json(images, get_common_directory(images), True)
            )
        (directory / 'unlabeled.txt').write_text(format_image_list(self.unlabeled))
        return [
            *('--labeled', str(directory / 'labeled.json')),
            *('--images', get_common_directory(self.labeled)),
            *('--val', str(directory / 'val.json')),
            *('--val-images', get_common_directory(self.val)),
            *('--unlabeled', str(directory / 'unlabeled.txt')),
        ]


def _split_voc(
    voc_root: str, classes: tuple[str, ...], subset: str, labeled_count: int, fold: int
) -> DatasetSplits:
    """Split VOC so that every labeled image contains an object, as in a user's selection."""
    source = dict(path='VOC2007/ImageSets/Main/trainval.txt')
    data_cfg = dict(root=voc_root, labeled=source, classes=classes, subset=subset)
    data = load_data(dict(data_cfg, hold_out=dict(share=0.2, seed=0), split_version=SPLIT_VERSION))
    pool = data.labeled
    order = get_hash_permutation(pool, f'fold {fold}')
    labeled_indices = order[np.isin(order, pool.box_images[~pool.difficult])][:labeled_count]
    unlabeled_indices = np.setdiff1d(order, labeled_indices)
    return DatasetSplits(pool.select(labeled_indices), pool.select(unlabeled_indices), data.val)


def write_mosaics(images: ImageSet, repeat_count: int, output_directory: Path) -> ImageSet:
    """Write 3x3 mosaics that use each image up to `repeat_count` times, and return them."""
    output_directory.mkdir(exist_ok=True)
    tile_size, tile_count = MOSAIC_SIZE // TILES_PER_SIDE, TILES_PER_SIDE**2
    tiles = np.array(
        [
            cv2.resize(read_image(path), tile_size, interpolation=cv2.INTER_AREA)
            for path in images.paths
        ]
    )
    rng, usable_count = np.random.default_rng(0), len(images) // tile_count * tile_count
    order = np.concatenate(
        [rng.permutation(len(images))[:usable_count] for _ in range(repeat_count)]
    )
    grids = tiles[order].reshape(-1, TILES_PER_SIDE, TILES_PER_SIDE, *tiles.shape[1:])
    paths = [str(output_directory / f'{index}.png') for index in range(len(grids))]
    for path, grid in zip(paths, grids):
        cv2.imwrite(path, np.vstack([np.hstack(row) for row in grid]))
    sources = images.select(order)
    rows, columns = divmod(sources.box_images % tile_count, TILES_PER_SIDE)
    origins = np.tile(np.stack([columns, rows], axis=1) * tile_size, 2)
    boxes = sources.boxes * np.tile(tile_size / sources.sizes[sources.box_images], 2) + origins
    return replace(
        sources,
        paths=PackedPaths(paths),
        sizes=np.tile(MOSAIC_SIZE, (len(paths), 1)),
        ids=np.arange(len(paths)),
        offsets=compute_offsets(np.diff(sources.offsets).reshape(-1, tile_count).sum(1)),
        boxes=boxes,
        areas=(boxes[:, 2:] - boxes[:, :2]).prod(1),
    )


def _make_single_class_case(
    class_name: str, subset: str, voc_root: str, fold: int, output_directory: Path
) -> DatasetSplits:
    return _split_voc(voc_root, (class_name,), subset, 20, fold)


def _make_mosaic_case(voc_root: str, fold: int, output_directory: Path) -> DatasetSplits:
    splits = _split_voc(voc_root, ('bird', 'bus', 'dog'), 'images', 6 * TILES_PER_SIDE**2, fold)
    return DatasetSplits(
        write_mosaics(splits.labeled, 1, output_directory / 'labeled'),
        write_mosaics(splits.unlabeled, 8, output_directory / 'unlabeled'),
        write_mosaics(splits.val, 4, output_directory / 'val'),
    )


# Each factory takes the VOC root, the fold and an output directory.
CASES: dict[str, Callable[[str, int, Path], DatasetSplits]] = dict(
    mostly_empty=partial(_make_single_class_case, 'car', 'boxes'),
    small_and_dense=_make_mosaic_case,
    one_class=partial(_make_single_class_case, 'person', 'images'),
)
