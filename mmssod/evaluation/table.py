"""The result of a test, and its text: what was evaluated, and a table per class."""

from collections.abc import Mapping
from typing import Any

from mmssod.data.problems import format_count

HEADER = ('Class', 'Images', 'Boxes', 'AP', 'AP50', 'Threshold', 'Precision', 'Recall')
SPLIT_DESCRIPTIONS = {
    'all': 'all images',
    'train': 'training part',
    'val': 'validation part',
    'test': 'test part',
}


def format_score(score: float | None, sign: str = '') -> str:
    """Format a score in [0, 1] on the scale of 0 to 100."""
    return '-' if score is None else f'{round(100 * score, 1) + 0:{sign}.1f}'


def _format_row(name: str, row: Mapping[str, Any]) -> tuple[str, ...]:
    return (
        name,
        *(f'{row[key]:,}' for key in ('images', 'boxes')),
        *(format_score(row.get(key)) for key in ('AP', 'AP50')),
        f'{row["threshold"]:.2f}' if 'threshold' in row else '',
        *(format_score(row[key]) for key in ('precision', 'recall')),
    )


def _format_table(scores: Mapping[str, Any], image_count: int) -> list[str]:
    box_count = sum(row['boxes'] for row in scores['per_class'].values())
    rows = [
        HEADER,
        _format_row('all', {**scores, 'images': image_count, 'boxes': box_count}),
        *(_format_row(name, row) for name, row in scores['per_class'].items()),
    ]
    name_width, *widths = (max(map(len, column)) for column in zip(*rows))
    return [
        '  '.join([name.ljust(name_width), *map(str.rjust, cells, widths)]) for name, *cells in rows
    ]


def _describe_thresholds(scores: Mapping[str, Any], overlap_count: int | None) -> str:
    if scores['threshold_source'] == 'default':
        return 'The model has no stored thresholds, so the default applies.'
    if overlap_count is None:
        return 'They are optimistic if the thresholds were chosen on these same images.'
    if overlap_count:
        return (
            f'They are optimistic: the thresholds were chosen on {overlap_count:,} of these images.'
        )
    return "The thresholds were chosen on other images, the run's validation set."


class Metrics(dict[str, Any]):
    """The content of a test's `metrics.json`. It prints and displays as a table per class."""

    def __str__(self) -> str:
        image_count = format_count(self['images'], 'image')
        fields = {
            'Dataset': self['dataset'],
            'Split': f'{SPLIT_DESCRIPTIONS[self["split"]]}, {image_count}',
            'Checkpoint': self.get('checkpoint'),
            'Inference': self.get('inference'),
        }
        lines = [f'{name + ":":12}{value}' for name, value in fields.items() if value]
        for scores in (scores for scores in self['all'] if 'threshold_source' in scores):
            lines += [
                '',
                f'Scores of the {scores.get("model", "model")}, out of 100 '
                f'(evaluator: {scores["evaluator"]})',
                *_format_table(scores, self['images']),
                "Precision and recall are at IoU 0.5 and each class's score threshold.",
                _describe_thresholds(scores, self.get('thresholds_chosen_on_images')),
            ]
        return '\n'.join(lines)

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        """IPython's display protocol."""
        printer.text(str(self))
