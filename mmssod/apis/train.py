"""Training a detector from a config."""

import logging
from collections.abc import Sequence
from typing import Any

from mmengine.config import Config
from mmengine.dist import all_gather_object
from mmengine.logging import print_log

from mmssod.apis._run_setup import enter_run_context, load_run_data, lock_work_dir
from mmssod.config.baseline import is_baseline
from mmssod.data.intensity import resolve_intensity_range
from mmssod.data.load import LoadedData
from mmssod.data.problems import DataIssue
from mmssod.engine.checkpoint.loading import require_classes
from mmssod.engine.checkpoint.resume import find_resume_checkpoint
from mmssod.engine.checkpoint.sources import read_checkpoint_source
from mmssod.engine.run_directory import RunDirectory
from mmssod.engine.runner.runner import SemiRunner
from mmssod.errors import UserError
from mmssod.utils.distributed import synchronize_errors

MAX_LOGGED_PROBLEMS = 10


def _log_data_summary(data: LoadedData) -> None:
    print_log(
        f'{len(data.labeled)} labeled images with {len(data.labeled.labels)} boxes, '
        f'{len(data.unlabeled)} unlabeled, {len(data.val)} for validation; '
        f'classes: {len(data.classes)}; {data.dropped} empty boxes dropped.',
        'current',
    )
    for problem in data.problems[:MAX_LOGGED_PROBLEMS]:
        print_log(str(problem), 'current', logging.WARNING)
    if len(data.problems) > MAX_LOGGED_PROBLEMS:
        print_log(f'`mmssod check CONFIG` lists all {len(data.problems)} problems.', 'current')


def build_runner(cfg: Config, problems: Sequence[DataIssue] = ()) -> SemiRunner:
    """Build a runner, resumed if `cfg.resume` is set. The caller must lock `cfg.work_dir`.

    Args:
        problems: Warnings from generating `cfg`, which are logged with those of the data.
    """
    resume = cfg.get('resume') or False
    with synchronize_errors():
        resume_from = find_resume_checkpoint(RunDirectory(cfg.work_dir), resume)
        load_from = None
        if resume_from is None and cfg.get('load_from'):
            load_from = read_checkpoint_source(str(cfg.load_from))
    if len(set(all_gather_object(resume_from and resume_from.meta['iter']))) > 1:
        raise UserError(
            f'The ranks see different checkpoints in {cfg.work_dir}: choose a --work-dir that '
            'all the machines share.'
        )
    parts = ['labeled', 'val'] if is_baseline(cfg.model) else ['labeled', 'unlabeled', 'val']
    data = load_run_data(cfg, parts, resume_from or load_from)
    if resume_from is not None:
        require_classes(resume_from, data.classes)
        if cfg.setdefault('randomness', {}).get('seed') is None:
            cfg.randomness['seed'] = resume_from.meta['seed']
    intensity_range = resolve_intensity_range(cfg.data, resume_from.meta if resume_from else None)
    runner = SemiRunner(cfg, data, intensity_range)
    data.problems[:0] = [problem for problem in problems if problem not in data.problems]
    _log_data_summary(data)
    runner.setup(resume_from, load_from)
    return runner


def train_detector(
    cfg: Config, launcher: str = 'none', problems: Sequence[DataIssue] = ()
) -> dict[str, Any]:
    """Train into `cfg.work_dir`, evaluate, and return the content of `metrics.json`."""
    with enter_run_context(cfg, launcher), lock_work_dir(cfg.work_dir):
        return build_runner(cfg, problems).fit()
