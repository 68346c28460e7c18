"""Figures for finished runs. Those that need a detector import PyTorch when they are called."""

import sys
from collections.abc import Sequence
from typing import Any

from mmssod.analysis.curves import compute_ap_curves, draw_curves
from mmssod.analysis.experiments import group_runs
from mmssod.analysis.runs import find_runs
from mmssod.errors import UserError
from mmssod.utils.validation import validate_number
from mmssod.visualization.figures import prepare_output_path


def plot_uncertainty(
    checkpoint: str,
    output: str,
    *,
    config: str | None = None,
    model: str | None = None,
    data_root: str | None = None,
    min_score: float = 0.3,
    count: int | None = None,
) -> dict[str, Any]:
    """Plot box uncertainty against the true IoU, and return the settings and rank correlations."""
    from mmssod.analysis import uncertainty
    from mmssod.analysis.detector import AnalysisDetector

    path, role = prepare_output_path(output), model or 'teacher'
    detector = AnalysisDetector(checkpoint, config, role, data_root)
    columns = uncertainty.measure_uncertainty(
        detector, validate_number('--min-score', min_score, 0, 1), count
    )
    summary = uncertainty.summarize_uncertainty(columns)
    uncertainty.draw_uncertainty(columns, summary).savefig(path)
    return dict(checkpoint=str(detector.checkpoint), model=role, min_score=min_score) | summary


def plot_curves(
    runs: Sequence[str],
    output: str,
    *,
    metric: str = 'AP',
    model: str | None = None,
    evaluator: str | None = None,
    ignore: Sequence[str] = (),
) -> dict[str, Any]:
    """Plot the validation `metric` against the step, and return the plotted values."""
    path, all_runs = prepare_output_path(output), find_runs(runs)
    if not (validated_runs := [run for run in all_runs if run.validations]):
        raise UserError('No run has been validated yet: wait for train_cfg.val_interval steps.')
    for run in (run for run in all_runs if run not in validated_runs):
        print(f'{run.path} has not been validated yet, and is omitted.', file=sys.stderr)
    curves = compute_ap_curves(group_runs(validated_runs, ignore), metric, model, evaluator)
    draw_curves(curves).savefig(path)
    return curves


def plot_comparison(
    checkpoints: Sequence[str],
    output: str,
    *,
    config: str | None = None,
    model: str | None = None,
    data_root: str | None = None,
    images: str | None = None,
    min_score: float = 0.3,
    count: int = 6,
) -> None:
    """Draw the detections of each checkpoint on the same `count` images, in a grid."""
    from mmssod.analysis.compare import make_comparison_grid
    from mmssod.analysis.detector import AnalysisDetector

    path = prepare_output_path(output, ('.png', '.jpg'))
    validate_number('--min-score', min_score, 0, 1)
    detectors = [AnalysisDetector(run, config, model, data_root) for run in checkpoints]
    make_comparison_grid(detectors, images, count, min_score).save(path)
