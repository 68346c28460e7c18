"""The page's charts and tables. The templates escape all user-supplied text."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from mmssod.analysis.runs import PER_CLASS_PREFIX, Run
from mmssod.data.problems import format_count
from mmssod.evaluation.table import format_score
from mmssod.report.artifacts import RunArtifacts
from mmssod.report.charts import COLORS, GRAY, Chart, Line, format_sparkline, get_color
from mmssod.report.comparison import get_incompatibility_reason
from mmssod.report.error_section import make_error_section
from mmssod.report.gallery import MAX_REJECTED_BOXES, make_thumbnail
from mmssod.report.summary import RunSummary
from mmssod.report.teacher import MIN_DISPLAYED_SCORE
from mmssod.version import __version__

THRESHOLDS = np.arange(5, 100) / 100


def _get_burn_in_lines(runs: Sequence[Run]) -> dict[str, float]:
    steps = {run.start['burn_in'] for run in runs if not run.is_baseline}
    return {'burn-in ends': steps.pop()} if len(steps) == 1 else {}


def _make_training_charts(runs: Sequence[Run], colors: dict[str, str]) -> list[Chart]:
    charts, vertical_lines, last_step = (
        [],
        _get_burn_in_lines(runs),
        max(run.last_step for run in runs),
    )
    for metric in ('AP', 'AP50'):
        lines = []
        for run in runs:
            for role in ('teacher', 'student'):
                curve = run.get_curve(role, metric)
                steps, scores = np.array(list(curve)), 100 * np.array(list(curve.values()))
                label = f'{run.name}: {role}' if len(runs) > 1 else role
                lines.append(Line(label, steps, scores, colors[run.name], role == 'student'))
        charts.append(Chart(metric, lines, vertical_lines=vertical_lines, x_max=last_step))
    losses = [Line(run.name, *run.get_series('loss'), colors[run.name]) for run in runs]
    charts.append(
        Chart("The student's total loss", losses, vertical_lines=vertical_lines, x_max=last_step)
    )
    return [chart for chart in charts if chart.lines]


def _group_comparable_runs(runs: Sequence[RunArtifacts]) -> list[list[Run]]:
    """Group the runs that may share a chart or table: those scored on the same images."""
    groups: list[list[RunArtifacts]] = []
    for run in runs:
        group = next(
            (
                candidate_group
                for candidate_group in groups
                if not any(
                    get_incompatibility_reason(run_artifacts, run)
                    for run_artifacts in candidate_group
                )
            ),
            None,
        )
        if group is None:
            groups.append(group := [])
        group.append(run)
    return [[run_artifacts.run for run_artifacts in group] for group in groups]


def _make_set_chart(run: Run, name: str) -> Chart:
    """Plot one line for each of the most frequent classes, and the mean of the others."""
    steps, kept_counts = run.get_series(PER_CLASS_PREFIX + name)
    class_totals = sum(
        run.get_series(PER_CLASS_PREFIX + set_name)[1].sum(0) for set_name in run.set_names
    )
    order = np.argsort(-np.asarray(class_totals), kind='stable')
    line_count = len(order) if len(order) <= len(COLORS) else len(COLORS) - 1
    lines = [
        Line(run.classes[label], steps, kept_counts[:, label], get_color(index))
        for index, label in enumerate(sorted(order[:line_count]))
    ]
    if len(remaining_labels := order[line_count:]):
        lines.append(
            Line(
                f'mean of the other {len(remaining_labels)}',
                steps,
                kept_counts[:, remaining_labels].mean(1),
                GRAY,
                True,
            )
        )
    return Chart(
        f'Boxes kept per image in the set “{name}”', lines, vertical_lines=_get_burn_in_lines([run])
    )


def _make_precision_recall_chart(artifacts: RunArtifacts) -> Chart | None:
    if artifacts.teacher_matching is None:
        return None
    precision, recall = artifacts.teacher_matching.precision_recall(THRESHOLDS)
    lines = [
        Line(
            'precision: the fraction of the boxes that are correct',
            THRESHOLDS,
            100 * precision,
            get_color(0),
        ),
        Line(
            'recall: the fraction of the objects that are found',
            THRESHOLDS,
            100 * recall,
            get_color(1),
        ),
    ]
    vertical_lines = {f'{name} {value:g}': value for name, value in artifacts.thresholds.items()}
    return Chart(
        'Precision and recall, in percent', lines, 'score threshold', vertical_lines, 1, 100
    )


def _make_set_row(artifacts: RunArtifacts, name: str, label: int | None = None) -> dict[str, Any]:
    """Return a set's statistics for the class `label`, or for all classes if it is None."""
    run, key = artifacts.run, PER_CLASS_PREFIX + name
    columns = slice(None) if label is None else [label]
    precision = recall = np.array([np.nan])
    if artifacts.teacher_matching is not None and name in artifacts.thresholds:
        threshold = np.array([artifacts.thresholds[name]])
        precision, recall = artifacts.teacher_matching.precision_recall(threshold, label)
    return dict(
        name='All' if label is None else run.classes[label],
        labeled=np.array(run.start['boxes_per_class'])[columns].sum() / run.start['labeled'],
        kept=run.get_recent_mean(key)[columns].sum(),
        trend=format_sparkline(run.get_series(key)[1][:, columns].sum(1)),
        precision=precision[0],
        recall=recall[0],
    )


def _make_pseudo_label_section(artifacts: RunArtifacts) -> dict[str, Any]:
    run, sets = artifacts.run, []
    for name in run.set_names:
        labels = [None, *range(len(run.classes))] if len(run.classes) > 1 else [0]
        sets.append(
            dict(
                name=name,
                chart=_make_set_chart(run, name),
                threshold=artifacts.thresholds.get(name),
                kept_per_filter=run.get_kept_per_filter(name),
                rows=[_make_set_row(artifacts, name, label) for label in labels],
            )
        )
    return dict(
        artifacts=artifacts,
        sets=sets,
        quality=_make_precision_recall_chart(artifacts),
        thumbnails=[make_thumbnail(image, run.classes) for image in artifacts.gallery],
    )


def render_page(summaries: Sequence[RunSummary]) -> str:
    runs = [summary.artifacts for summary in summaries]
    colors = {run_artifacts.run.name: get_color(index) for index, run_artifacts in enumerate(runs)}
    environment = Environment(
        loader=PackageLoader('mmssod.report', ''),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        format_score=format_score,
        format_count=format_count,
        format_percent=lambda value: '-' if value is None or np.isnan(value) else f'{value:.0%}',
        format_rate=lambda value: f'{value:.2f}' if value >= 0.01 else f'{value:.1g}',
        format_tick=lambda value: f'{value / 1000:g}k' if value >= 1000 else f'{value:g}',
    )
    return environment.get_template('report.html').render(
        version=__version__,
        summaries=summaries,
        colors=colors,
        groups=[
            dict(runs=group, charts=_make_training_charts(group, colors))
            for group in _group_comparable_runs(runs)
        ],
        error_sections=[
            make_error_section(run_artifacts) for run_artifacts in runs if run_artifacts.matching
        ],
        pseudo_labels=[
            _make_pseudo_label_section(run_artifacts)
            for run_artifacts in runs
            if run_artifacts.run.set_names
        ],
        min_displayed_score=MIN_DISPLAYED_SCORE,
        max_rejected_boxes=MAX_REJECTED_BOXES,
    )
