"""Measure the held-out F1 of the stored score thresholds, against simpler choices.

    python -m benchmarks score-thresholds work_dirs/accuracy/voc07/recommended/fold*

For each finished run, thresholds are chosen on random subsets of its validation images and scored
on the others, from its detections.npz. Each output line is JSON: the mean class F1, in percent.
"""

import argparse
import json
from collections import defaultdict
from dataclasses import replace

import numpy as np

from mmssod.analysis.runs import Run
from mmssod.data.classes import remap_classes
from mmssod.data.detections import Detections
from mmssod.data.image_set import ImageSet
from mmssod.data.load import load_data
from mmssod.evaluation import build_evaluator
from mmssod.evaluation.matching import Matching
from mmssod.evaluation.thresholds import (
    PRIOR_IMAGE_COUNT,
    compute_threshold_metrics,
    tune_score_thresholds,
)
from mmssod.utils.containers import to_list

PRIOR_IMAGE_COUNTS = dict(one_global=1e9, per_class=0, shrunk=PRIOR_IMAGE_COUNT)


def select_images(
    truth: ImageSet, detections: Detections, indices: np.ndarray
) -> tuple[ImageSet, Detections]:
    positions = np.full(len(truth), -1)
    positions[indices] = np.arange(len(indices))
    images = positions[detections.images]
    return truth.select(indices), replace(detections, images=images)[images >= 0]


def compute_mean_f1(matching: Matching, thresholds: dict[str, float] | None) -> float:
    rows = compute_threshold_metrics(matching, thresholds)['per_class'].values()
    pairs = [(row['precision'], row['recall']) for row in rows if row['boxes']]
    return float(np.mean([2 * p * r / (p + r) if r else 0 for p, r in pairs]))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('runs', nargs='+', metavar='RUN')
    parser.add_argument('--data-root', help="overrides the runs' data.root")
    parser.add_argument('--images', type=int, nargs='+', default=[15, 50], help='subset sizes')
    parser.add_argument('--repeats', type=int, default=20)


def run_benchmark(args: argparse.Namespace) -> None:
    for run in map(Run, args.runs):
        data = run.config['data'] | (dict(root=args.data_root) if args.data_root else {})
        truth = remap_classes(load_data(data, ['val']).val, run.classes)
        detections = Detections(**np.load(run.directory.detections_file))
        evaluator = build_evaluator(to_list(run.config['val_evaluator'])[0])
        for count in (count for count in args.images if count < len(truth)):
            scores = defaultdict(list)
            for seed in range(args.repeats):
                parts = np.split(np.random.RandomState(seed).permutation(len(truth)), [count])
                tuning, held_out = (
                    evaluator.match(*select_images(truth, detections, part)) for part in parts
                )
                scores['default'].append(compute_mean_f1(held_out, None))
                for name, prior_count in PRIOR_IMAGE_COUNTS.items():
                    thresholds = tune_score_thresholds(tuning, prior_count)
                    scores[name].append(compute_mean_f1(held_out, thresholds))
            means = {name: round(100 * np.mean(values), 1) for name, values in scores.items()}
            print(json.dumps(dict(run=run.name, images=count, **means)))
