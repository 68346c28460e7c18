"""Compare tiled training and prediction with separate images, and tiled prediction with SAHI.

    python -m benchmarks tiling --data-root data/bccd --work-dir work_dirs/tiling

A dataset's images are pasted into large mosaics, at offsets unrelated to the tiles. One supervised
model trains on the separate images and one on tiles of their mosaics, with the same recipe,
magnification and pixels per step. Finished runs in --work-dir are reused.

SAHI runs its `mmdet` back end on the exported weights of the tiled model, with the same tiles and
score threshold. Each of its post-processing settings is scored. The predictors alternate on
the same files, decoding included, and each one's fastest round is reported.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import batched
from pathlib import Path

os.environ.setdefault('THP_MEM_ALLOC_ENABLE', '1')  # As the CLI does; applies to both predictors.

import cv2
import numpy as np
import torch
from mmengine import Config

from benchmarks.profiling import Timer
from mmssod.apis.export import export_model
from mmssod.apis.train import train_detector
from mmssod.compat.configs import get_config_directory
from mmssod.config.baseline import convert_to_baseline
from mmssod.config.load import load_config
from mmssod.data.detections import Detections
from mmssod.data.image_set import ImageSet, PackedPaths
from mmssod.data.images import read_image
from mmssod.data.load import load_data
from mmssod.data.split_files import format_coco_json
from mmssod.data.tiling import Tiling
from mmssod.engine.base_detector import BaseDetector
from mmssod.engine.detector import Detector
from mmssod.engine.onnx_detector import OnnxDetector
from mmssod.evaluation import CocoAP
from mmssod.export import CONFIG, WEIGHTS, export_detector
from mmssod.utils.memory import enable_memory_tuning

DATASETS = ('bccd', 'neu-det', 'voc07-small')
GRID_SIDE = 4  # images in a row of a mosaic, and rows
MAX_DETECTIONS = 100 * GRID_SIDE**2
SAHI_SETTINGS = (('NMS', 'IOU'), ('NMS', 'IOS'), ('GREEDYNMM', 'IOS'), ('GREEDYNMM', 'IOU'))
SAHI_REFERENCE = 'Mosaics, tiled model, SAHI NMS IOU'


def assemble_mosaics(images: ImageSet, directory: Path, seed: int = 0) -> ImageSet:
    """Paste `images` in random order into gray JPEG files in `directory`, and return those."""
    generator, cell = np.random.default_rng(seed), images.sizes.max(0)
    images = images.select(generator.permutation(len(images)))
    directory.mkdir(parents=True, exist_ok=True)
    paths, sizes, offsets, boxes = [], [], [0], images.boxes.copy()
    for indices in batched(range(len(images)), GRID_SIDE**2):
        rows = list(batched(indices, GRID_SIDE))
        size = cell * (GRID_SIDE, len(rows)) + cell // 4
        canvas = np.full((*size[::-1], 3), 128, np.uint8)
        y = generator.integers(cell[1] // 4)
        for row in rows:
            x = generator.integers(cell[0] // 4)
            for index in row:
                width, height = images.sizes[index]
                pixels = cv2.resize(read_image(images.paths[index]), (width, height))
                canvas[y : y + height, x : x + width] = pixels
                boxes[images.get_rows(index)] += (x, y, x, y)
                x += width
            y += images.sizes[list(row), 1].max()
        paths.append(str(directory / f'{len(paths)}.jpg'))
        cv2.imwrite(paths[-1], canvas, [cv2.IMWRITE_JPEG_QUALITY, 98])
        sizes.append(size)
        offsets.append(images.offsets[indices[-1] + 1])
    return replace(
        images,
        paths=PackedPaths(paths),
        sizes=np.array(sizes),
        ids=np.arange(len(paths)),
        offsets=np.array(offsets),
        boxes=boxes,
    )


def train_model(
    directory: Path, labeled: ImageSet, val: ImageSet, steps: int, **data_options: object
) -> Detector:
    """Train or resume the supervised recipe in `directory`, and load the result."""
    directory.mkdir(parents=True, exist_ok=True)
    sources = {}
    for part, images in dict(labeled=labeled, val=val).items():
        path = directory / f'{part}.json'
        path.write_text(format_coco_json(images, os.sep, labeled=True))
        sources[part] = dict(path=str(path), images=os.sep)
    cfg = load_config('mmssod::small/recommended.py')
    convert_to_baseline(cfg)
    cfg.data = dict(classes=labeled.classes, **sources, **data_options)
    cfg.train_cfg = dict(max_iters=steps)
    cfg.val_cfg.models = 'teacher'
    cfg.val_evaluator = dict(type='CocoAP', max_detections=MAX_DETECTIONS)
    cfg.work_dir, cfg.resume = str(directory / 'run'), True
    if not Path(cfg.work_dir, 'metrics.json').exists():
        train_detector(cfg)
    return Detector(cfg.work_dir)


def predict_with_mmssod(
    detector: BaseDetector, paths: PackedPaths, tiling: Tiling | None
) -> Detections:
    detector.tiling, detector.warn_on_oversized_images = tiling, False
    return Detections.concatenate([detections for _, _, detections in detector.detect_files(paths)])


def build_sahi_predictor(detector: Detector, tiling: Tiling) -> Callable[..., Detections]:
    """Return a function of the paths, and of SAHI's post-processing type and match metric."""
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    with tempfile.TemporaryDirectory() as directory:
        export_detector(detector, Path(directory))
        with open(config_path := os.path.join(directory, CONFIG), 'a') as file:
            file.write('\ntrain_dataloader = test_dataloader\n')  # SAHI looks for masks there.
        model = AutoDetectionModel.from_pretrained(
            'mmdet',
            model_path=os.path.join(directory, WEIGHTS),
            config_path=config_path,
            confidence_threshold=0,  # The detector's own threshold applies, as for mmssod.
            device=str(detector.model.data_preprocessor.device),
        )

    def predict_with_sahi(paths: PackedPaths, postprocess_type: str, metric: str) -> Detections:
        rows = [
            (index, *prediction.bbox.to_xyxy(), prediction.score.value, prediction.category.id)
            for index, path in enumerate(paths)
            for prediction in get_sliced_prediction(
                path,
                model,
                slice_width=tiling.size[0],
                slice_height=tiling.size[1],
                overlap_width_ratio=tiling.overlap,
                overlap_height_ratio=tiling.overlap,
                perform_standard_pred=tiling.pyramid,
                postprocess_type=postprocess_type,
                postprocess_match_metric=metric,
                force_postprocess_type=True,
                batch_size=8,
                verbose=0,
            ).object_prediction_list
        ]
        table = np.reshape(rows, (-1, 7))
        return Detections(
            table[:, 0].astype(int), table[:, 1:5], table[:, 5], table[:, 6].astype(int)
        )

    return predict_with_sahi


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--data-root', required=True, help='the directory of --dataset')
    parser.add_argument('--dataset', choices=DATASETS, default=DATASETS[0])
    parser.add_argument('--work-dir', type=Path, default=Path('work_dirs/tiling'))
    parser.add_argument('--steps', type=int, default=600)
    parser.add_argument('--max-images', type=int, default=320, help='for training, and validation')
    parser.add_argument('--rounds', type=int, default=3, help='of the timing, on two mosaics')
    parser.add_argument(
        '--cpu-time', action='store_true', help='measure CPU time, for one thread on a busy machine'
    )


def run_benchmark(args: argparse.Namespace) -> None:
    enable_memory_tuning()  # As the CLI does.
    dataset_cfg = Config.fromfile(
        get_config_directory() / f'_base_/datasets/{args.dataset}.py'
    ).data
    dataset_cfg.update(root=args.data_root, split=None)
    data = load_data(dataset_cfg, ['labeled', 'val'])
    directory = args.work_dir.resolve() / f'{args.dataset}-{args.max_images}-{args.steps}'
    labeled, val = (
        images.select(np.random.default_rng(0).permutation(len(images))[: args.max_images])
        for images in (data.labeled, data.val)
    )
    labeled_mosaics = assemble_mosaics(labeled, directory / 'labeled')
    val_mosaics = assemble_mosaics(val, directory / 'val')
    # No object is larger than a tile, so `mmssod init` too would disable the pyramid.
    section = dict(size=tuple(labeled.sizes.max(0).tolist()), pyramid=False)
    tiling, train = (
        Tiling(**section),
        partial(train_model, steps=args.steps, scale=dataset_cfg.scale),
    )
    untiled_detector = train(directory / 'separate', labeled, val)
    tiled_detector = train(directory / 'tiled', labeled_mosaics, val_mosaics, tiling=section)

    evaluator = CocoAP(ignore_difficult=True, max_detections=MAX_DETECTIONS)
    reference_ap = evaluator(val, predict_with_mmssod(untiled_detector, val.paths, None))['AP']
    print(f'\n{len(labeled)} training and {len(val)} validation images; tiles of {tiling.size}')
    print(f'{"Separate images":50} AP {reference_ap:.4f}')
    if not (export_directory := directory / 'graphs').exists():
        print(export_model(tiled_detector, export_directory, int8=True).int8_scores)
    own_detectors = {'Mosaics, tiled model, tiles': tiled_detector} | {
        f'Mosaics, tiled model, tiles, {path.name}': OnnxDetector(path, tiled_detector.device)
        for path in sorted(export_directory.glob('*.onnx'))
    }
    predict_with_sahi = build_sahi_predictor(tiled_detector, tiling)
    predictors = {
        'Mosaics, separate-image model, no tiles': partial(
            predict_with_mmssod, untiled_detector, tiling=None
        ),
        'Mosaics, separate-image model, tiles': partial(
            predict_with_mmssod, untiled_detector, tiling=tiling
        ),
        **{
            name: partial(predict_with_mmssod, detector, tiling=tiling)
            for name, detector in own_detectors.items()
        },
        **{
            f'Mosaics, tiled model, SAHI {name} {metric}': partial(
                predict_with_sahi, postprocess_type=name, metric=metric
            )
            for name, metric in SAHI_SETTINGS
        },
    }
    for name, predict in predictors.items():
        scores = evaluator(val_mosaics, predict(val_mosaics.paths))
        ratio = scores['AP'] / reference_ap if reference_ap else np.nan
        print(f'{name:50} AP {scores["AP"]:.4f}, {ratio:.0%}')

    paths = PackedPaths(list(val_mosaics.paths)[:2])
    clock = time.process_time if args.cpu_time else time.perf_counter
    timers = {name: Timer(clock) for name in (SAHI_REFERENCE, *own_detectors)}
    for _ in range(args.rounds):
        for name, timer in timers.items():
            with timer:
                predictors[name](paths)
    seconds = {name: min(timer.durations) / len(paths) for name, timer in timers.items()}
    print(f'Seconds per mosaic with {torch.get_num_threads()} threads, and speed relative to SAHI')
    for name, value in seconds.items():
        print(f'{name:50} {value:.2f} s, {seconds[SAHI_REFERENCE] / value:.2f}x')
