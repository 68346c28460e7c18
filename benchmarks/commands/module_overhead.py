"""Measure the time that MA-GCP, RUPL and OCL add to their baseline's forward and backward pass.

    python -m benchmarks module-overhead --data-root data/coco

The variants of a baseline are interleaved on identical batches. The last output line is JSON.
"""

import argparse
import json
import statistics

import torch
from mmdet.registry import MODELS
from mmengine.config import Config

from benchmarks.speed.step_timing import make_timed_step, time_interleaved
from benchmarks.speed.workload import (
    SOFT_TEACHER_CONFIG,
    UNBIASED_TEACHER_CONFIG,
    Workload,
    add_workload_arguments,
    create_workload,
)
from mmssod.models import Output, Step, Term
from mmssod.utils.memory import use_huge_pages

OCL_RUPL_CONFIG = 'ocl_rupl/ocl-rupl_faster-rcnn_r50_coco-10p.py'
MA_GCP_CONFIG = 'ma_gcp/ma-gcp_faster-rcnn_r50_coco-10p.py'


@MODELS.register_module()
class FeaturePassesOnly(Term):
    """A lower bound on OCL's cost: one student and two teacher feature extractions."""

    views = ('weak', 'strong', 'strong#2')

    def forward(self, step: Step) -> Output:
        for view in self.views[1:]:
            step.teacher(view).extract_features()
        # RoIs are pooled from the first four levels.
        roi_levels = step.student('strong#2').extract_features()[:4]
        return Output({'': sum(level.mean() for level in roi_levels)})


def make_config_groups(workload: Workload) -> list[dict[str, Config]]:
    """Return groups of configs by name. The first config of each group is its baseline."""
    make_config, thresholds = workload.make_mmssod_config, workload.thresholds
    rupl = make_config(OCL_RUPL_CONFIG)
    baseline, ocl, passes_only = (make_config(UNBIASED_TEACHER_CONFIG) for _ in range(3))
    contrast = rupl.model.terms.pop('contrast')
    ocl.model.terms.contrast = dict(contrast, min_score=thresholds.candidate)
    passes_only.model.terms.passes = dict(type='FeaturePassesOnly')
    # An untrained head predicts sigma = 1, so every confident box passes into the regression set.
    rupl.model.filters.reg.sigma.thr = 2
    rupl.model.filters.reg.score.thr = thresholds.pseudo_box
    return [
        dict(soft_teacher=make_config(SOFT_TEACHER_CONFIG), ma_gcp=make_config(MA_GCP_CONFIG)),
        dict(unbiased_teacher=baseline, rupl=rupl, passes_only=passes_only, ocl=ocl),
    ]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(parser)
    parser.add_argument('--steps', type=int, default=30 if torch.cuda.is_available() else 5)


def run_benchmark(args: argparse.Namespace) -> None:
    use_huge_pages()
    durations: dict[str, list[float]] = {}
    ratios = {}
    with create_workload(args) as workload:
        workload.calibrate_thresholds()
        for configs in make_config_groups(workload):
            durations |= time_interleaved(
                {name: make_timed_step(cfg, workload) for name, cfg in configs.items()}, args.steps
            )
            baseline_name, *variant_names = configs
            for name in variant_names:
                ratios[f'{name}/{baseline_name}'] = statistics.median(
                    variant / baseline
                    for variant, baseline in zip(durations[name], durations[baseline_name])
                )
    ratios['added by ocl/added by passes_only'] = statistics.median(
        (ocl - baseline) / (passes_only - baseline)
        for ocl, passes_only, baseline in zip(
            durations['ocl'], durations['passes_only'], durations['unbiased_teacher']
        )
    )
    print(json.dumps({name: round(ratio, 3) for name, ratio in ratios.items()}))
