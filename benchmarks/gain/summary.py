"""A result table aggregated over folds, and plots of AP against training time."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gain.jobs import Job
from benchmarks.gain.results import RowKey
from benchmarks.gain.rows import BASELINE
from mmssod.engine.run_directory import RunDirectory
from mmssod.errors import UserError
from mmssod.visualization.figures import create_figure

HEADER = ('Data', 'Row', 'Folds', 'AP', 'AP50', 'Gain in AP', 'Minimum gain', 'Steps', 'Seconds')


def _format_mean_std(values: Sequence[float], sign: str = '') -> str:
    mean = f'{statistics.mean(values):{sign}.1f}'
    return f'{mean} ± {statistics.stdev(values):.1f}' if len(values) > 1 else mean


def format_table(results: Mapping[RowKey, Mapping[str, Any]], reference: str = BASELINE) -> str:
    """Return a Markdown table in AP points. Gains are relative to the same fold's `reference`."""
    groups: dict[tuple[str, str], dict[int, Mapping[str, Any]]] = defaultdict(dict)
    for (dataset, method, fold), row in results.items():
        groups[dataset, method][fold] = row
    lines = [HEADER, ('---',) * len(HEADER)]
    for dataset, method in sorted(
        groups, key=lambda key: (key[0], key[1].split()[0] != reference, key)
    ):
        rows = groups[dataset, method]
        aps, ap50s, steps, seconds = (
            [factor * float(row[column]) for row in rows.values()]
            for column, factor in dict(AP=100, AP50=100, steps=1, seconds=1).items()
        )
        # A row is compared with the reference row that has the same config overrides.
        reference_method = ' '.join([reference, *method.split()[1:]])
        references = groups.get((dataset, reference_method), {})
        gains = [
            ap - 100 * float(references[fold]['AP'])
            for fold, ap in zip(rows, aps)
            if fold in references and method != reference_method
        ]
        key_cells = dataset, f'`{method}`', str(len(rows))
        ap_cells = _format_mean_std(aps), _format_mean_std(ap50s)
        gain_cells = (_format_mean_std(gains, '+'), f'{min(gains):+.1f}') if gains else ('', '')
        cost_cells = (f'{statistics.mean(values):,.0f}' for values in (steps, seconds))
        lines.append((*key_cells, *ap_cells, *gain_cells, *cost_cells))
    return '\n'.join(f'| {" | ".join(line)} |' for line in lines)


def read_ap_curve(run: RunDirectory) -> list[tuple[float, float]]:
    """Return the training seconds and the AP, in points, at each validation."""
    seconds = {record['step']: record['seconds'] for record in run.read_history('clock')}
    return [(seconds[record['step']], 100 * record['AP']) for record in run.read_history('val')]


def plot_ap_curves(jobs: Iterable[Job], output_path: Path) -> None:
    """Save a figure with one subplot per dataset, and each row's mean curve over its folds."""
    curves: dict[str, dict[str, list]] = defaultdict(lambda: defaultdict(list))
    for job in jobs:
        if not (run := RunDirectory(job.work_dir)).metrics_file.exists():
            raise UserError(
                f'--plot {output_path} needs a finished run in {job.work_dir}, but there is none. '
                'To retrain rows that are already in the table, pass a new --csv.'
            )
        curves[job.key.dataset][job.key.method].append(np.array(read_ap_curve(run)))
    methods = list(dict.fromkeys(method for rows in curves.values() for method in rows))
    figure = create_figure(4.5 * len(curves), 3.4)
    for subplot_index, (dataset, rows) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(1, len(curves), subplot_index)
        for method, fold_curves in rows.items():
            # Time-limited runs differ in length: average the common points and the last one.
            indices = [*range(min(map(len, fold_curves)) - 1), -1]
            mean = np.mean([curve[indices] for curve in fold_curves], axis=0)
            axes.plot(*mean.T, 'o-', markersize=3, color=f'C{methods.index(method)}', label=method)
        axes.set(title=dataset, xlabel='seconds of training', ylabel='AP')
        axes.grid(alpha=0.3)
        axes.legend(fontsize='small')
    figure.savefig(output_path)
