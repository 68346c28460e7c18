"""Short supervised runs on modified label sets, for the audit and selection benchmarks."""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.gain.rows import CONFIG_DIRECTORY, DATASETS, RECIPE
from mmssod.apis.train import train_detector
from mmssod.config.baseline import convert_to_baseline
from mmssod.config.load import load_config
from mmssod.data.image_set import ImageSet
from mmssod.data.split_files import format_coco_json, get_common_directory
from mmssod.engine.run_directory import RunDirectory


def add_common_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    add = parser.add_argument
    add('--data-root', type=Path, required=True, help='the parent directory of the datasets')
    add('--dataset', choices=DATASETS, default='voc07')
    add('--folds', type=int, nargs='+', default=[1, 2, 3], help='default: 1 2 3')
    add('--tuning', action='store_true', help='use none of the images that results are reported on')
    add('--steps', type=int, default=400, help='per training run; default: 400')
    add('--work-dir', type=Path, default=Path('work_dirs', name), help='finished runs are reused')


def write_source(images: ImageSet, path: Path) -> dict[str, str]:
    """Write `images` as a COCO file, and return its entry for a config's `data` section."""
    image_directory = get_common_directory(images)
    path.write_text(format_coco_json(images, image_directory, labeled=True))
    return dict(path=str(path), images=image_directory)


def train_on_labels(
    labeled: ImageSet,
    val: ImageSet,
    protocol: Mapping[str, Any],
    seed: int,
    steps: int,
    work_dir: Path,
    average_last_half: bool = False,
) -> dict[str, Any]:
    """Train or resume the recipe's supervised baseline, and return its `metrics.json`.

    The teacher averages the student from the first step, or with `average_last_half` over the last
    half, which keeps the untrained weights out of a short run's score.
    """
    work_dir = work_dir.resolve()
    metrics_file = RunDirectory(work_dir).metrics_file
    if not metrics_file.exists():
        work_dir.mkdir(parents=True, exist_ok=True)
        cfg = load_config(CONFIG_DIRECTORY / 'small' / f'{RECIPE}.py')
        convert_to_baseline(cfg)
        cfg.data = dict(
            root=str(work_dir),
            scale=protocol['data']['scale'],
            labeled=write_source(labeled, work_dir / 'labeled.json'),
            val=write_source(val, work_dir / 'val.json'),
        )
        cfg.val_evaluator, cfg.val_cfg.models = protocol['val_evaluator'], None
        cfg.train_cfg = dict(max_iters=steps, val_interval=None)
        cfg.model.burn_in, cfg.randomness.seed = steps if average_last_half else 0, seed
        cfg.default_hooks.checkpoint.max_keep_ckpts = 1
        cfg.work_dir, cfg.resume = str(work_dir), True
        train_detector(cfg)
    return json.loads(metrics_file.read_text())
