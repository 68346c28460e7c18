"""Cross-validation: one config trained on several folds, each in its own directory."""

import gc
from collections.abc import Collection, Sequence
from copy import deepcopy
from pathlib import Path

from mmengine.config import Config
from mmengine.dist import is_main_process

from mmssod.analysis.experiments import get_fold_directory
from mmssod.analysis.runs import Run
from mmssod.analysis.table import build_table, format_markdown
from mmssod.apis.train import train_detector
from mmssod.config.diff import SEED_KEY, diff_settings, flatten_config, format_diff, parse_config
from mmssod.data.config import DataConfig
from mmssod.data.splits import Coco35k
from mmssod.engine.runner.process_group import init_process_group
from mmssod.errors import Interrupted, UserError


def make_fold_config(cfg: Config, fold: int) -> Config:
    """Return a copy of `cfg` that trains or resumes `fold` in its own work directory."""
    fold_cfg = deepcopy(cfg)
    fold_cfg.data.fold, fold_cfg.work_dir, fold_cfg.resume = (
        fold,
        str(get_fold_directory(cfg.work_dir, fold)),
        True,
    )
    split = DataConfig(fold_cfg.data).split
    if split is None or isinstance(split, Coco35k):
        raise UserError(
            'This config labels the same images in every fold: set a data.split that samples them, '
            'or train it once with mmssod train.'
        )
    return fold_cfg


def _check_existing_run(cfg: Config, ignored: Collection[str]) -> None:
    """Raise `UserError` if `cfg.work_dir` has a run, finished or not, with other settings."""
    run = Run(cfg.work_dir)
    if not (run.directory.metrics_file.exists() or run.directory.list_checkpoint_steps()):
        return
    stored_settings, requested_settings = (
        flatten_config(run.config),
        flatten_config(parse_config(cfg.pretty_text)),
    )
    # If the config omits these, a resumed run takes them from its checkpoint.
    inherited_keys = [
        key for key in (SEED_KEY, 'data.split_version') if key not in requested_settings
    ]
    if keys := diff_settings(stored_settings, requested_settings, [*ignored, *inherited_keys]):
        diff_text = format_diff(keys, stored_settings, requested_settings)
        raise UserError(
            f'{run.path} was trained with another {diff_text}: choose '
            f'another --work-dir, or accept the change with --ignore {keys[0]}.'
        )


def run_folds(
    cfg: Config, folds: Sequence[int], launcher: str = 'none', ignored: Collection[str] = ()
) -> str | None:
    """Train the unfinished folds, each from its newest checkpoint.

    Args:
        ignored: config keys in which an existing run may differ from `cfg`.

    Returns:
        The Markdown table of all folds on the main process, and None on the other ranks.
    """
    load_from = Path(cfg.get('load_from') or '')
    if len(set(folds)) > 1 and (load_from.match('fold_*') or load_from.match('fold_*/*.pth')):
        raise UserError(
            f"{load_from} was trained on one fold's labels, which would leak: run one "
            "fold at a time, each with its own fold's load_from."
        )
    configs = {fold: make_fold_config(cfg, fold) for fold in folds}
    for fold_cfg in configs.values():
        _check_existing_run(fold_cfg, ignored)
    # Decided before any rank trains, so that all of them agree.
    finished_folds = {
        fold for fold, fold_cfg in configs.items() if Run(fold_cfg.work_dir).is_finished
    }
    with init_process_group(launcher, cfg.get('env_cfg', {}).get('dist_cfg', {})):
        for ordinal, (fold, fold_cfg) in enumerate(configs.items(), 1):
            if is_main_process():
                status = 'already finished' if fold in finished_folds else 'training'
                print(f'Fold {fold} ({ordinal} of {len(configs)}): {status}', flush=True)
            if fold not in finished_folds:
                _train_fold(fold_cfg, launcher)
        work_dirs = [fold_cfg.work_dir for fold_cfg in configs.values()]
        return (
            format_markdown(build_table(work_dirs, ignored=ignored)) if is_main_process() else None
        )


def _train_fold(cfg: Config, launcher: str) -> None:
    try:
        train_detector(cfg, launcher)
    except Interrupted as interruption:
        message = f'Stopped in {cfg.work_dir}, which is saved: repeat the command to continue.'
        raise Interrupted(message, interruption.status) from interruption
    gc.collect()  # A runner and its hooks form a reference cycle that retains GPU memory.
