"""Reading a run directory's config, history and scores, without its weights or data."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mmssod.config.baseline import is_baseline
from mmssod.config.data_root import resolve_data_root
from mmssod.config.diff import flatten_config, parse_config
from mmssod.engine.run_directory import CONFIG_FILE_NAME, RunDirectory
from mmssod.errors import UserError
from mmssod.utils.containers import drop_none_values

PER_CLASS_PREFIX = 'per_class/'
BATCH_SIZE_KEY = 'images per step'
RECENT_FRACTION = 0.25


class Run:
    """A read-only view of a training run, finished or not.

    Attributes:
        starts: the history's 'start' records: one, plus one for each resume.
        start: the last of `starts`, or an empty dict.
        validations: the last 'val' record of each step.
        last_step: the highest step of any record or checkpoint.
    """

    def __init__(self, path: str | Path, name: str | None = None) -> None:
        self.directory, self.path, self.name = RunDirectory(path), Path(path), name or str(path)
        history = self.directory.read_history() if self.path.is_dir() else []
        self.starts, self.train_records, validations, self.warnings = (
            [record for record in history if record['kind'] == kind]
            for kind in ('start', 'train', 'val', 'warning')
        )
        self.start = self.starts[-1] if self.starts else {}
        self.classes: tuple[str, ...] = tuple(self.start.get('classes', ()))
        self.validations = list({record['step']: record for record in validations}.values())
        self.last_step = max(
            [0, *(record['step'] for record in history), *self.directory.list_checkpoint_steps()]
        )

    @cached_property
    def config(self) -> dict[str, Any]:
        """The dumped config, which is parsed and never executed."""
        file = self.directory.config_file
        try:
            config = parse_config(file.read_bytes())
        except (OSError, SyntaxError, ValueError) as error:
            raise UserError(
                f'{file} cannot be parsed ({error}): restore it, or omit this run.'
            ) from error
        if isinstance(config.get('data'), dict):
            resolve_data_root(config['data'], self.path)
        return config

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The flattened config, plus the sizes that depend on the GPU count and on the data."""
        sizes = {
            BATCH_SIZE_KEY: self.start.get('batch_size'),
            'validation images': self.start.get('val'),
        }
        return {**flatten_config(self.config), **sizes}

    @property
    def is_baseline(self) -> bool:
        return is_baseline(self.config['model'])

    @property
    def replaces_teacher_boxes(self) -> bool:
        """Whether box refiners or an external labeler supply pseudo-labels."""
        model = self.config['model']
        return bool(drop_none_values(model.get('refiners')) or model.get('pseudo_labeler'))

    @cached_property
    def _metrics(self) -> dict[str, Any] | None:
        file = self.directory.metrics_file
        if not file.exists():
            return None
        try:
            metrics = json.loads(file.read_bytes())
            return {key: metrics[key] for key in ('step', 'all')}
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(
                f'{file} cannot be parsed ({error}): delete it, and validate the run again with '
                'mmssod train --resume.'
            ) from error

    @property
    def has_overwritten_metrics(self) -> bool:
        """Whether `metrics.json` and `detections.npz` are not from the run's last validation.

        In version 0.1.0, `mmssod test --work-dir RUN` overwrote both.
        """
        if self._metrics is None or not self.starts:
            return False
        last_validation = self.validations[-1] if self.validations else {}
        return any(last_validation.get(key) != value for key, value in self._metrics.items())

    @property
    def is_finished(self) -> bool:
        if self._metrics is None or not self.starts:  # Without a logger hook there is no history.
            return self._metrics is not None
        # A hook may stop training before max_iters.
        is_complete = self.last_step >= self.start['max_iters'] or not self.has_overwritten_metrics
        return is_complete and any(record['step'] == self.last_step for record in self.validations)

    @cached_property
    def scores(self) -> dict[str, Any] | None:
        """The last validation's scores of the reported model, with `step` and `all`, or None."""
        if self.validations:
            record = self.validations[-1]
        elif self._metrics is not None and self.is_finished:
            record = self._metrics
        else:
            return None
        return {**record['all'][0], 'all': record['all'], 'step': record['step']}

    @property
    def set_names(self) -> list[str]:
        """The names of the pseudo-box sets that the run has logged."""
        return self._get_key_suffixes(PER_CLASS_PREFIX)

    def _get_key_suffixes(self, prefix: str) -> list[str]:
        keys = dict.fromkeys(key for record in self.train_records for key in record)
        return [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]

    def get_series(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the steps at which the training metric `key` was logged, and its values."""
        records = [record for record in self.train_records if key in record]
        return np.array([record['step'] for record in records]), np.array(
            [record[key] for record in records], float
        )

    def get_recent_mean(self, key: str) -> np.ndarray:
        """Return a training metric's mean over the last quarter of its records."""
        _, values = self.get_series(key)
        return values[int(len(values) * (1 - RECENT_FRACTION)) :].mean(0)

    def get_kept_per_filter(self, set_name: str) -> dict[str, float]:
        """Return the recent mean of the boxes per image that remain after each filter of a set."""
        prefix = f'kept/{set_name}.'
        names = self._get_key_suffixes(prefix)
        return {name: float(self.get_recent_mean(prefix + name)) for name in names}

    def get_curve(self, role: str, metric: str, evaluator: str | None = None) -> dict[int, Any]:
        """Return the teacher's or student's `metric` by step, by default of the first evaluator."""
        return {
            record['step']: scores[metric] or 0
            for record in self.validations
            for scores in reversed(record['all'])
            if scores['model'] == role and evaluator in (None, scores['evaluator'])
        }


def open_runs(directories: Sequence[str | Path]) -> list[Run]:
    """Open each run directory once, baselines last, named by its base name if that is unique."""
    paths = list({os.path.realpath(path): path for path in directories}.values())
    names = [os.path.basename(os.path.abspath(path)) for path in paths]
    name_counts = Counter(names)
    runs = [Run(path, name if name_counts[name] == 1 else None) for path, name in zip(paths, names)]
    for run in (run for run in runs if not run.starts):
        raise UserError(
            f'{run.path} has no history.jsonl of a training run: pass the --work-dir of '
            'mmssod train.'
        )
    return sorted(runs, key=lambda run: run.is_baseline)


def _walk_run_directories(root: str) -> Iterator[Path]:
    visited_paths = set()
    for directory, subdirectories, files in os.walk(root, followlinks=True):
        real_path = os.path.realpath(directory)
        if real_path in visited_paths:
            subdirectories.clear()
        elif CONFIG_FILE_NAME in files:
            yield Path(directory)
        visited_paths.add(real_path)
        subdirectories.sort(key=_get_natural_sort_key)


def _get_natural_sort_key(name: str) -> list[Any]:
    """Sort fold_2 before fold_10."""
    parts = re.split(r'(\d+(?:\.\d+)?)', name)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def find_runs(roots: Sequence[str]) -> list[Run]:
    """Return the runs in the directories `roots` and their subdirectories, each once."""
    directories_by_real_path: dict[Path, Path] = {}
    for root in roots:
        if not (directories := list(_walk_run_directories(root))):
            raise UserError(
                f'{root} contains no training run: pass the --work-dir of mmssod train or folds.'
            )
        for directory in directories:
            directories_by_real_path.setdefault(directory.resolve(), directory)
    return [Run(directory) for directory in directories_by_real_path.values()]
