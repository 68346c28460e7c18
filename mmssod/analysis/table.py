"""Mean and standard deviation over folds, as Markdown and CSV."""

import csv
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from mmssod.analysis.experiments import Experiment, describe_mismatched_folds, group_runs
from mmssod.analysis.runs import Run, find_runs
from mmssod.config.diff import FOLD_KEY
from mmssod.errors import UserError

METRICS = ('AP', 'AP50', 'AP75')
HEADINGS = ('Experiment', 'Model', 'Evaluator', 'Runs', 'Folds')


class Row(NamedTuple):
    labels: tuple[str, ...]  # one for each of HEADINGS
    statistics: list[tuple[float | None, float | None]]  # each metric's mean and std, in percent


def compute_mean_and_std(scores: Sequence[Any]) -> tuple[float | None, float | None]:
    """Return the mean and the sample standard deviation in percent; the latter needs two runs."""
    if None in scores:
        return None, None
    return 100 * fmean(scores), 100 * stdev(scores) if len(scores) > 1 else None


def _make_rows(experiment: Experiment, models: str | None) -> Iterator[Row]:
    scores_by_key: dict[tuple[str, str], list[tuple[Run, dict]]] = defaultdict(list)
    for run in experiment.runs:
        assert run.scores
        entries = run.scores['all']
        for entry in entries:
            if models == 'both' or entry['model'] == (models or entries[0]['model']):
                scores_by_key[entry['model'], entry['evaluator']].append((run, entry))
    if not scores_by_key:
        raise UserError(f'The {models} was not scored in {experiment.name}: omit --models.')
    for (model, evaluator), results in scores_by_key.items():
        folds = ' '.join(str(run.settings.get(FOLD_KEY, 1)) for run, _ in results)
        statistics = [
            compute_mean_and_std([entry[name] for _, entry in results]) for name in METRICS
        ]
        yield Row((experiment.name, model, evaluator, str(len(results)), folds), statistics)


def build_table(
    paths: Sequence[str], models: str | None = None, ignored: Collection[str] = ()
) -> list[Row]:
    """Return a row for each experiment, model and evaluator of the finished runs in `paths`."""
    runs = find_runs(paths)
    finished_runs = [run for run in runs if run.is_finished]
    if not finished_runs:
        raise UserError(
            f'No run in {", ".join(paths)} has finished: wait for it, or resume it with --resume.'
        )
    experiments = group_runs(finished_runs, ignored)
    messages = [
        f'{run.path} has not finished, and is omitted.' for run in runs if run not in finished_runs
    ]
    for message in (*messages, *describe_mismatched_folds(experiments, ignored)):
        print(message, file=sys.stderr)
    return [row for experiment in experiments for row in _make_rows(experiment, models)]


def _escape_markdown(text: str) -> str:
    # An underscore inside a word is not Markdown syntax, and is common in directory names.
    escape_pattern = r'[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])'
    return re.sub(escape_pattern, r'\\\g<0>', ' '.join(text.splitlines()))


def format_markdown(rows: Sequence[Row]) -> str:
    def format_cell(mean: float | None, std: float | None) -> str:
        return ' ± '.join(f'{value:.2f}' for value in (mean, std) if value is not None)

    lines = [[*HEADINGS, *METRICS]]
    lines += [
        [*map(_escape_markdown, row.labels), *(format_cell(*pair) for pair in row.statistics)]
        for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*lines)]
    lines.insert(1, ['-' * width for width in widths])
    return '\n'.join(f'| {" | ".join(map(str.ljust, line, widths))} |' for line in lines)


def _escape_formula(text: str) -> str:
    """Prefix an apostrophe, so that a spreadsheet does not evaluate `text` as a formula."""
    return f"'{text}" if text.lstrip().startswith(('=', '+', '-', '@')) else text


def write_csv(rows: Sequence[Row], path: Path) -> None:
    if path.suffix.lower() != '.csv':
        raise UserError(f'--csv takes the name of a .csv file to write, not {path}.')
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, 'w', encoding='utf-8-sig', errors='replace', newline='') as file:
        writer = csv.writer(file)
        writer.writerow(
            [
                *HEADINGS,
                *(f'{name} {statistic}' for name in METRICS for statistic in ('mean', 'std')),
            ]
        )
        for row in rows:
            statistics = [value and round(value, 4) for pair in row.statistics for value in pair]
            writer.writerow([*map(_escape_formula, row.labels), *statistics])
