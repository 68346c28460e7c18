"""Grouping the runs that are repetitions of one experiment."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from mmssod.analysis.runs import Run
from mmssod.config.diff import FOLD_KEY, SEED_KEY, diff_settings, format_diff
from mmssod.errors import UserError


@dataclass
class Experiment:
    """Runs that differ only in their fold or seed."""

    name: str
    runs: list[Run]


def get_fold_directory(work_dir: str | Path, fold: int) -> Path:
    return Path(work_dir, f'fold_{fold}')


def _get_folds_root(run: Run) -> Path | None:
    """Return the `--work-dir` of the `mmssod folds` command that created `run`, if any."""
    return run.path.parent if re.fullmatch(r'fold_\d+', run.path.name) else None


def group_runs(runs: Sequence[Run], ignored: Collection[str] = ()) -> list[Experiment]:
    """Group runs whose settings are equal except for the fold, the seed and the `ignored` keys."""
    groups: list[list[Run]] = []
    for run in runs:
        for group in groups:
            if not diff_settings(group[0].settings, run.settings, (FOLD_KEY, SEED_KEY, *ignored)):
                _check_not_duplicate(run, group)
                group.append(run)
                break
        else:
            groups.append([run])
    return [Experiment(_get_experiment_name(group, runs), group) for group in groups]


def _check_not_duplicate(run: Run, group: list[Run]) -> None:
    """A duplicate run would be counted twice and reduce the standard deviation."""
    for other_run in group if SEED_KEY in run.settings else ():
        if not diff_settings(other_run.settings, run.settings, ['data.root']):
            raise UserError(
                f'{other_run.path} and {run.path} have the same config, fold and seed, so one '
                'result would count twice: pass only one of them.'
            )


def _get_experiment_name(group: list[Run], all_runs: Sequence[Run]) -> str:
    """Return the folds' parent directory if it contains exactly `group`, else the runs' paths."""
    root = _get_folds_root(group[0])
    if root and group == [run for run in all_runs if _get_folds_root(run) == root]:
        return str(root)
    return ', '.join(str(run.path) for run in group)


def describe_mismatched_folds(
    experiments: Sequence[Experiment], ignored: Collection[str]
) -> Iterator[str]:
    """Yield a message for each two experiments that are folds of the same directory."""
    for first, second in combinations((experiment.runs[0] for experiment in experiments), 2):
        if _get_folds_root(first) and _get_folds_root(first) == _get_folds_root(second):
            keys = diff_settings(first.settings, second.settings, (FOLD_KEY, SEED_KEY, *ignored))
            yield (
                f'{first.path} and {second.path} are not averaged: they differ in '
                f'{format_diff(keys, first.settings, second.settings)}.'
            )
