"""The page's section on a run's validation errors: kinds, confusions, curves and examples."""

from contextlib import suppress
from typing import Any

import numpy as np

from mmssod.data.images import UnreadableImageError
from mmssod.data.problems import format_truncated_list
from mmssod.evaluation.error_analysis import ErrorAnalysis, analyze_errors
from mmssod.evaluation.matching import IGNORED, IOU_50_INDEX, TRUE_POSITIVE, Matching
from mmssod.evaluation.scoring import get_tuned_thresholds
from mmssod.evaluation.thresholds import compute_threshold_metrics, get_threshold_array
from mmssod.report.artifacts import RunArtifacts
from mmssod.report.gallery import Thumbnail, make_error_thumbnail

MAX_MATRIX_CLASSES, MAX_ERROR_THUMBNAILS, MAX_CURVE_POINTS = 20, 8, 40
ERROR_TYPE_DESCRIPTIONS = {
    'class': 'on an object of another class',
    'localization': 'the right class, but IoU 0.1 to 0.5',
    'duplicate': 'a second box on an object',
    'background': 'on no object, or misplaced and of another class',
    'missed': 'an object without any of these boxes',
}
HINT_BY_ERROR_TYPE = {
    'class': 'Check that these classes are annotated consistently, and label more of them.',
    'localization': 'Check that the annotations follow one rule for where an object ends, and '
    'label more images; if the objects are small, raise data.scale.',
    'duplicate': 'Lower the iou_threshold of the final NMS in model.detector.test_cfg.',
    'background': 'If the worst images show real objects there, annotate them; otherwise add '
    'labeled images with such backgrounds.',
    'missed': 'Label more images of these classes; if the objects are small, raise data.scale.',
}


def _format_curve(matching: Matching, label: int, box_count: int) -> str:
    """Return the SVG points, in a 100 x 100 box, of a class's interpolated curve at IoU 0.5."""
    rows = slice(*np.searchsorted(matching.detections.labels, [label, label + 1]))
    statuses = matching.statuses[IOU_50_INDEX, rows]
    ranks = np.flatnonzero(statuses[statuses != IGNORED] == TRUE_POSITIVE) + 1
    if not len(ranks):
        return ''
    correct_counts = np.arange(1, len(ranks) + 1)
    precisions = np.maximum.accumulate((correct_counts / ranks)[::-1])[::-1]
    sample_indices = np.unique(np.linspace(0, len(ranks) - 1, MAX_CURVE_POINTS).round().astype(int))
    x = np.append(0, 100 * correct_counts[sample_indices] / box_count)
    y = 100 - 100 * precisions[sample_indices]
    segments = (
        f'{start:.0f},{top:.0f} {end:.0f},{top:.0f}' for start, end, top in zip(x, x[1:], y)
    )
    return f'{" ".join(segments)} {x[-1]:.0f},100'


def _make_confusion_matrix(errors: ErrorAnalysis) -> dict[str, Any]:
    """Return the confusion matrix, with all but the most confused classes merged if it is large."""
    counts, names = errors.compute_confusion_matrix(), list(errors.truth.classes)
    if len(names) > MAX_MATRIX_CLASSES:
        confusions = counts[:-1, :-1] * ~np.eye(len(names), dtype=bool)
        order = np.lexsort((-counts[:-1].sum(1), -confusions.sum(0) - confusions.sum(1)))
        displayed_labels = np.sort(order[: MAX_MATRIX_CLASSES - 1])
        groups = np.full(len(counts), len(displayed_labels))
        groups[displayed_labels], groups[-1] = (
            np.arange(len(displayed_labels)),
            len(displayed_labels) + 1,
        )
        merged_counts = np.zeros((len(displayed_labels) + 2,) * 2, int)
        np.add.at(merged_counts, (groups[:, None], groups), counts)
        counts, names = (
            merged_counts,
            [*(names[i] for i in displayed_labels), f'{len(names) - len(displayed_labels)} others'],
        )
    fractions = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    return dict(names=names, counts=counts.tolist(), fractions=fractions.tolist())


def _describe_most_frequent_error(counts: dict[str, np.ndarray], classes: tuple[str, ...]) -> str:
    kind = max(counts, key=lambda kind: counts[kind].sum())
    if not counts[kind].any():
        return 'There are no errors at these thresholds.'
    order = np.argsort(-counts[kind], kind='stable')[:2]
    names = [classes[label] for label in order if counts[kind][label]]
    suffix = f', most often for {format_truncated_list(names)}' if len(classes) > 1 else ''
    return f'The most frequent kind is “{kind}”{suffix}. {HINT_BY_ERROR_TYPE[kind]}'


def _make_error_thumbnails(errors: ErrorAnalysis) -> list[Thumbnail]:
    counts = np.sum(list(errors.count_errors(by_image=True).values()), axis=0)
    thumbnails = []
    for index in np.argsort(-counts, kind='stable')[
        : min(MAX_ERROR_THUMBNAILS, (counts > 0).sum())
    ]:
        with suppress(UnreadableImageError):
            thumbnails.append(make_error_thumbnail(errors, int(index)))
    return thumbnails


def make_error_section(artifacts: RunArtifacts) -> dict[str, Any]:
    """Return the template's values for a finished run that has `artifacts.matching`."""
    run, matching = artifacts.run, artifacts.matching
    assert matching is not None and run.scores
    thresholds = get_tuned_thresholds(run.scores)
    metrics = compute_threshold_metrics(matching, thresholds)
    errors = analyze_errors(matching, get_threshold_array(thresholds, run.classes))
    counts = errors.count_errors()
    return dict(
        run=run,
        metrics=metrics,
        kinds=[
            dict(name=kind, description=ERROR_TYPE_DESCRIPTIONS[kind], count=int(column.sum()))
            for kind, column in counts.items()
        ],
        hint=_describe_most_frequent_error(counts, run.classes),
        classes=[
            dict(
                row,
                name=name,
                AP50=run.scores['per_class'][name]['AP50'],
                error_counts=[column[label] for column in counts.values()],
                curve=_format_curve(matching, label, row['boxes']),
            )
            for label, (name, row) in enumerate(metrics['per_class'].items())
        ],
        matrix=_make_confusion_matrix(errors),
        thumbnails=_make_error_thumbnails(errors),
    )
