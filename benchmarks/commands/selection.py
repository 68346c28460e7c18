"""Compare the AP after labeling the images of `mmssod select` with that after random ones.

    python -m benchmarks selection --data-root data

Each fold builds a pool from the protocol's training images. Its classes, in random order, shrink
geometrically to 1/20 of the largest. Each scene then appears in a burst of a geometrically
distributed length with mean 2, as randomly cropped and exposed copies. The first round labels one
image of each class and random others. The rows add --count random images, --count / 2 selected
ones and --count selected ones, and each trains the supervised baseline from pretrained weights.

Scores are on the protocol's validation images, which are balanced. --tuning scores on a part of
the training images instead. Finished runs in --work-dir are reused.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from benchmarks.gain.label_sets import add_common_arguments, train_on_labels
from benchmarks.gain.rows import load_protocol, make_tuning_protocol
from mmssod.apis.select import select_images
from mmssod.data.image_set import ImageSet, PackedPaths
from mmssod.data.images import read_image
from mmssod.data.load import load_data
from mmssod.data.split_files import format_image_list
from mmssod.evaluation.matching import compute_box_areas

IMBALANCE_RATIO, MEAN_BURST_LENGTH = 20, 2
MAX_CROP_FRACTION, MAX_EXPOSURE_CHANGE = 0.05, 0.1
ROWS = ('random', 'select_half', 'select', 'random_half')


def sample_scenes(images: ImageSet, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the pool's indices into `images`, with repeats for bursts, and their classes."""
    has_boxes = np.flatnonzero(np.diff(images.offsets))
    first_labels = images.labels[images.offsets[has_boxes]]
    labels, counts = np.unique(first_labels, return_counts=True)
    sizes = counts.min() * np.geomspace(1, 1 / IMBALANCE_RATIO, len(labels))
    scenes = np.concatenate(
        [
            rng.choice(np.flatnonzero(first_labels == label), max(round(size), 1), replace=False)
            for label, size in zip(rng.permutation(labels), sizes)
        ]
    )
    scenes = rng.permutation(scenes.repeat(rng.geometric(1 / MEAN_BURST_LENGTH, len(scenes))))
    return has_boxes[scenes], first_labels[scenes]


def write_pool(images: ImageSet, directory: Path, rng: np.random.Generator) -> ImageSet:
    """Write a randomly cropped and exposed copy of each image, and return the copies."""
    directory.mkdir(parents=True, exist_ok=True)
    margins = rng.uniform(0, MAX_CROP_FRACTION, (len(images), 4)) * np.tile(images.sizes, 2)
    starts, ends = margins[:, :2].astype(int), images.sizes - margins[:, 2:].astype(int)
    gains = 1 + rng.uniform(-MAX_EXPOSURE_CHANGE, MAX_EXPOSURE_CHANGE, len(images))
    paths = [str(directory / f'{index:05d}.jpg') for index in range(len(images))]
    for source, path, (x1, y1), (x2, y2), gain in zip(images.paths, paths, starts, ends, gains):
        cv2.imwrite(path, cv2.convertScaleAbs(read_image(source)[y1:y2, x1:x2], alpha=gain))
    origins, sizes = (np.tile(item[images.box_images], 2) for item in (starts, ends - starts))
    boxes = (images.boxes - origins).clip(0, sizes)
    return replace(
        images,
        paths=PackedPaths(paths),
        sizes=ends - starts,
        ids=np.arange(len(paths)),
        boxes=boxes,
        areas=compute_box_areas(boxes),
    )


def run_fold(args: argparse.Namespace, protocol: dict[str, Any], fold: int) -> dict[str, Any]:
    """Return each row's AP and AP50, and the new scenes and rare-class boxes that it added."""
    name = f'{args.dataset}{"-tuning" * args.tuning}-{args.initial}+{args.count}-{args.steps}'
    directory, rng = (args.work_dir / name / f'fold{fold}').resolve(), np.random.default_rng(fold)
    data = load_data({**protocol['data'], 'split': None}, ['labeled', 'val'])
    scenes, labels = sample_scenes(data.labeled, rng)
    pool = write_pool(data.labeled.select(scenes), directory / 'pool', rng)
    is_first_of_class = np.isin(np.arange(len(pool)), np.unique(labels, return_index=True)[1])
    initial_indices, pool_indices = np.split(
        np.argsort(~is_first_of_class, kind='stable'), [args.initial]
    )

    def train_row(row: str, added_indices: np.ndarray, val: ImageSet) -> dict[str, Any]:
        labeled = pool.select(np.concatenate([initial_indices, added_indices]))
        return train_on_labels(
            labeled, val, protocol, fold, args.steps, directory / row, row in ROWS
        )

    orders = {'random': rng.permutation(pool_indices)}
    if any(row.startswith('select') for row in args.rows):
        if not (file := directory / 'selected.json').exists():
            # `select` compares the pool with the validation images, so it gets few of them.
            train_row('first_round', pool_indices[:0], data.val.select(range(16)))
            (directory / 'pool.txt').write_text(format_image_list(pool))
            selection = select_images(
                directory / 'first_round', directory / 'pool.txt', args.count, directory / 'next'
            )
            file.write_text(json.dumps([int(Path(path).stem) for path in selection.source_paths]))
        # The selection is greedy, so its first half is the selection of half the count.
        orders['select'] = np.array(json.loads(file.read_text()))
    rare_labels, results = np.argsort(np.bincount(labels))[:2], {}
    for row in args.rows:
        method, _, half_suffix = row.partition('_')
        added_indices = orders[method][: args.count // 2 if half_suffix else args.count]
        metrics = train_row(row, added_indices, data.val)
        results[row] = {
            'added images': len(added_indices),
            'new scenes': len(np.setdiff1d(scenes[added_indices], scenes[initial_indices])),
            'boxes of the 2 rarest classes': np.isin(
                pool.select(added_indices).labels, rare_labels
            ).sum(),
            **{key: 100 * metrics[key] for key in ('AP', 'AP50')},
        }
    return results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common_arguments(parser, 'selection')
    add = parser.add_argument
    add('--initial', type=int, default=20, help='images labeled in the first round; default: 20')
    add('--count', type=int, default=40, help='images added in the second round; default: 40')
    add('--rows', nargs='+', choices=ROWS, default=ROWS[:3], help='default: the first three')


def run_benchmark(args: argparse.Namespace) -> None:
    protocol = load_protocol(args.dataset, args.data_root)
    if args.tuning:
        protocol = make_tuning_protocol(protocol, args.work_dir / f'{args.dataset}-tuning.json')
    results = [run_fold(args, protocol, fold) for fold in args.folds]
    columns = list(results[0][args.rows[0]])
    print(f'Mean (folds {args.folds})\n| Row | {" | ".join(columns)} |')
    print('|---' * (len(columns) + 1) + '|')
    for row in args.rows:
        values = np.array([list(result[row].values()) for result in results]).T
        cells = [
            f'{item.mean():.1f} ({", ".join(f"{value:.3g}" for value in item)})' for item in values
        ]
        print(f'| {row} | {" | ".join(cells)} |')
