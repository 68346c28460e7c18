"""Training on generated shapes, with and without the unlabeled images."""

from pathlib import Path
from typing import Any

import numpy as np

from mmssod.apis.train import train_detector
from mmssod.config.baseline import convert_to_baseline
from mmssod.config.load import load_config
from mmssod.data.detections import Detections
from mmssod.data.formats import read_labeled
from mmssod.data.images import read_image
from mmssod.data.shapes import generate_shapes_dataset
from mmssod.engine.run_directory import RunDirectory
from mmssod.utils.fileio import write_json
from mmssod.visualization.drawing import draw_detections, make_image_grid

LABELED_COUNT, UNLABELED_COUNT, VAL_COUNT, VISUALIZATION_COUNT = 8, 300, 100, 4


def run_demo(work_dir: Path, steps: int | None = None) -> dict[str, dict[str, Any]]:
    """Train the runs `baseline` and `semi` in `work_dir`, and draw `detections.png` there.

    Returns:
        The metrics of each run, by its title.
    """
    root, metrics, detections = work_dir / 'shapes', {}, []
    generate_shapes_dataset(root, LABELED_COUNT, UNLABELED_COUNT, VAL_COUNT)
    titles = dict(
        baseline=f'{LABELED_COUNT} labeled images', semi=f'with {UNLABELED_COUNT} unlabeled ones'
    )
    for name, title in titles.items():
        print(f'Training {"on " if name == "baseline" else ""}{title}', flush=True)
        overrides = {'train_cfg.max_iters': steps} if steps else {}
        cfg = load_config('mmssod::demo.py', overrides, root.resolve())
        # A second call resumes an unfinished run, and only evaluates a finished one.
        cfg.update(work_dir=str(work_dir / name), resume=True)
        if name == 'baseline':
            convert_to_baseline(cfg)
        metrics[title] = train_detector(cfg)
        detections.append(Detections(**np.load(RunDirectory(cfg.work_dir).detections_file)))
    write_json(work_dir / 'metrics.json', metrics[titles['semi']])

    images = read_labeled(root / 'val.json', root / 'val').images
    rows = [
        [
            draw_detections(
                read_image(images.paths[index]),
                boxes[boxes.images == index],
                images.classes,
                0.5,
                384,
            )
            for boxes in detections
        ]
        for index in range(VISUALIZATION_COUNT)
    ]
    make_image_grid(rows, list(metrics)).save(work_dir / 'detections.png')
    return metrics
