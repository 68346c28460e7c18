"""Validation AP against the step, for several experiments: the OCL paper's Figure 4."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from mmssod.analysis.experiments import Experiment
from mmssod.analysis.runs import Run
from mmssod.analysis.table import compute_mean_and_std
from mmssod.errors import UserError
from mmssod.utils.validation import validate_choice
from mmssod.visualization.figures import create_figure


def _select_evaluator(runs: Sequence[Run], evaluator_name: str | None) -> str:
    """Select an evaluator that all `runs` have, since curves on one axis must share it."""
    evaluators_per_run = [
        [entry['evaluator'] for entry in run.validations[-1]['all']] for run in runs
    ]
    common_evaluators = [
        name for name in evaluators_per_run[0] if all(name in names for names in evaluators_per_run)
    ]
    if not common_evaluators:
        names = '; '.join(sorted({name for names in evaluators_per_run for name in names}))
        raise UserError(f'These runs have no evaluator in common ({names}): plot them separately.')
    return (
        validate_choice('--evaluator', evaluator_name, common_evaluators)
        if evaluator_name
        else common_evaluators[0]
    )


def _average_curves(curves: Sequence[dict[int, float]]) -> dict[str, list]:
    # Only steps that all runs have reached: a mean over fewer folds would be discontinuous.
    steps = sorted(set.intersection(*map(set, curves)))
    statistics = [compute_mean_and_std([curve[step] for curve in curves]) for step in steps]
    return dict(
        steps=steps, mean=[mean for mean, _ in statistics], std=[std for _, std in statistics]
    )


def compute_ap_curves(
    experiments: Sequence[Experiment],
    metric: str = 'AP',
    model: str | None = None,
    evaluator: str | None = None,
) -> dict[str, Any]:
    """Return each experiment's mean curve in percent, by default of the model that it reports."""
    all_runs = [run for experiment in experiments for run in experiment.runs]
    evaluator = _select_evaluator(all_runs, evaluator)
    curves = []
    for experiment in experiments:
        runs = experiment.runs
        role = model or runs[0].validations[-1]['all'][0]['model']
        curve = _average_curves([run.get_curve(role, metric, evaluator) for run in runs])
        if not curve['steps']:
            raise UserError(
                f'There is no step at which every run of {experiment.name} scored its {role}: '
                'omit --model, or the run that differs.'
            )
        curves.append({'name': experiment.name, 'model': role, 'runs': len(runs), **curve})
    return {'metric': metric, 'evaluator': evaluator, 'curves': curves}


def draw_curves(result: dict[str, Any]) -> Figure:
    curves = result['curves']
    figure = create_figure(7, 4 + 0.22 * len(curves))
    axes = figure.subplots()
    for index, curve in enumerate(curves):
        mean, std = (np.array(curve[name], float) for name in ('mean', 'std'))
        line_style = ('-', '--', ':')[index // 10 % 3]  # The colors repeat after ten.
        (line,) = axes.plot(curve['steps'], mean, marker='.', linestyle=line_style)
        std_bounds = (mean - std, mean + std)
        axes.fill_between(
            curve['steps'], *std_bounds, color=line.get_color(), alpha=0.2, linewidth=0
        )
    axes.set(xlabel='Step', ylabel=f'{result["metric"]} ({result["evaluator"]})')
    axes.grid(alpha=0.3)
    legend = figure.legend(axes.lines, [''] * len(curves), loc='outside lower left', frameon=False)
    # Set afterwards: matplotlib would hide a name that starts with _, and typeset one with $.
    for text, curve in zip(legend.get_texts(), curves):
        run_count_suffix = f', mean of {curve["runs"]}' if curve['runs'] > 1 else ''
        text.set(text=f'{curve["name"]} ({curve["model"]}{run_count_suffix})', parse_math=False)
    return figure
