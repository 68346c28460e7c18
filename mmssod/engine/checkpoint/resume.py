"""Finding the checkpoint to resume from, and saving and restoring the training state."""

import os
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmengine.config import Config
from mmengine.logging import print_log
from torch import nn

from mmssod.compat.weights import CorruptWeightsError
from mmssod.config.baseline import is_baseline
from mmssod.config.diff import find_changed_keys, flatten_config
from mmssod.config.serialization import format_assignment
from mmssod.engine.checkpoint.io import (
    Checkpoint,
    is_extra_state,
    to_serializable,
    validate_serializable,
)
from mmssod.engine.checkpoint.loading import load_state_dict_strict
from mmssod.engine.optimizers.builder import load_optimizer_state
from mmssod.engine.run_directory import RunDirectory
from mmssod.errors import UserError

if TYPE_CHECKING:
    from mmssod.engine.runner.runner import SemiRunner

SCHEDULE_KEYS = ('optim_wrapper.', 'param_scheduler', 'train_cfg.max_iters', 'auto_scale_lr')
IGNORED_CONFIG_KEYS = ('work_dir', 'resume', 'load_from', 'data.root')


def find_resume_checkpoint(run_directory: RunDirectory, resume: bool | str) -> Checkpoint | None:
    """Return the checkpoint to resume from, if any. Never overwrites a run or its scores."""
    steps = run_directory.list_checkpoint_steps()
    if not steps and run_directory.has_results():
        raise UserError(
            f'{run_directory.path} holds the scores of an earlier run but no checkpoint to resume '
            'from, and training would delete them: choose another --work-dir, or remove this one.'
        )
    if resume is True:
        return _read_newest_valid_checkpoint(run_directory, steps)
    resume = resume and os.path.expanduser(str(resume))
    is_newest = (
        resume
        and steps
        and Path(resume).resolve() == run_directory.get_checkpoint_path(steps[-1]).resolve()
    )
    if steps and not is_newest:
        raise UserError(
            f'{run_directory.path} already holds a run, up to '
            f'{run_directory.get_checkpoint_path(steps[-1]).name}: '
            'continue it with a bare --resume, or choose another --work-dir.'
        )
    return _require_resumable(Checkpoint.read(resume)) if resume else None


def _require_resumable(checkpoint: Checkpoint) -> Checkpoint:
    if not checkpoint.is_native or 'optimizer' not in checkpoint.content:
        raise UserError(
            f'{checkpoint.path} is not from mmssod train, so it cannot be resumed: start from its '
            'weights with --cfg-options load_from=FILE in a new --work-dir.'
        )
    return checkpoint


def _read_newest_valid_checkpoint(
    run_directory: RunDirectory, steps: list[int]
) -> Checkpoint | None:
    for step in reversed(steps):
        try:
            return _require_resumable(Checkpoint.read(run_directory.get_checkpoint_path(step)))
        except CorruptWeightsError:
            if step == steps[0]:
                raise UserError(
                    f'Every checkpoint in {run_directory.path} is damaged: restore one from a '
                    'copy, or start again in another --work-dir.'
                ) from None
    print_log(
        f'{run_directory.path} holds no checkpoint yet, so training starts at step 0.', 'current'
    )
    return None


def rename_corrupt_checkpoints(runner: 'SemiRunner') -> None:
    """Rename the checkpoints that `find_resume_checkpoint` skipped, so they are ignored."""
    for step in (
        step for step in runner.run_directory.list_checkpoint_steps() if step > runner.iter
    ):
        file = runner.run_directory.get_checkpoint_path(step)
        file.rename(file.with_suffix('.pth.damaged'))
        runner.warn(f'{file.name} is damaged, so the run continues from step {runner.iter}.')


def format_config_source(cfg: Config) -> str:
    """Serialize `cfg` in order. `Config.dump` sorts keys, which reorders filters and terms."""
    return ''.join(
        format_assignment(key, value) for key, value in to_serializable(cfg.to_dict()).items()
    )


def collect_extra_state(model: nn.Module) -> dict[str, Any]:
    """Return the modules' `get_extra_state`, which unlike buffers differs between ranks."""
    state = {name: value for name, value in model.state_dict().items() if is_extra_state(name)}
    for name, value in state.items():
        validate_serializable(value, name)
    return to_serializable(state)


def collect_training_state(
    runner: 'SemiRunner', other_ranks: list[dict[str, Any]]
) -> dict[str, Any]:
    """Return the content of a checkpoint, given the `collect_extra_state` of ranks 1 and up."""
    return {
        'state_dict': runner.model.state_dict(),
        'other_ranks': other_ranks,
        'screened': runner.screened,
        'refinement': runner.refinement.state_dict(),
        'split': runner.split.record,
        'meta': {
            'iter': runner.iter,
            'dataset_meta': {'classes': runner.data.classes},
            'seed': runner.seed,
            'intensity_range': runner.model.intensity_range,
            'world_size': runner.world_size,
            'batch_size': runner.total_batch_size,
            'config': runner.cfg.to_dict(),
        },
        'optimizer': runner.optim_wrapper.state_dict(),
        'param_schedulers': [
            # OneCycleLR has a bound method in its state, which its constructor recreates.
            {key: value for key, value in scheduler.state_dict().items() if not callable(value)}
            for scheduler in runner.param_schedulers
        ],
        'loss_scaler': runner.updater.scaler.state_dict(),
    }


def _describe_config_changes(
    stored: Mapping[str, Any], current: Mapping[str, Any]
) -> dict[str, str]:
    old, new = (flatten_config(to_serializable(cfg)) for cfg in (stored, current))
    return {
        key: f'{key} from {old.get(key)} to {new.get(key)}'
        for key in find_changed_keys(old, new, IGNORED_CONFIG_KEYS)
    }


def _require_same_supervision(checkpoint: Checkpoint, model_cfg: Mapping[str, Any]) -> None:
    """Reject resuming a supervised baseline as a semi-supervised run, and the reverse."""
    was_baseline = is_baseline(checkpoint.meta['config']['model'])
    if was_baseline != is_baseline(model_cfg):
        raise UserError(
            f'{checkpoint.path} was trained {"without" if was_baseline else "with"} unlabeled '
            f'images: {"add" if was_baseline else "remove"} --baseline, or resume with its own '
            'config.'
        )


def restore_training_state(runner: 'SemiRunner', checkpoint: Checkpoint) -> None:
    meta, saved_state, wrapper = checkpoint.meta, checkpoint.content, runner.optim_wrapper
    _require_same_supervision(checkpoint, runner.cfg.model)
    load_state_dict_strict(runner.model, checkpoint, runner.cfg.model, runner.data.classes)
    if 0 < runner.rank <= len(saved_state.get('other_ranks', ())):
        for name, state in saved_state['other_ranks'][runner.rank - 1].items():
            runner.model.get_submodule(name.rpartition('.')[0]).set_extra_state(state)
    runner.train_loop.iter = meta['iter']
    if runner.iter > runner.max_iters:
        raise UserError(
            f'{checkpoint.path} is at step {runner.iter}, past train_cfg.max_iters='
            f'{runner.max_iters}: increase it.'
        )
    print_log(f'Resuming from {checkpoint.path} at step {runner.iter}.', 'current')
    changes = _describe_config_changes(meta['config'], runner.cfg.to_dict())
    if not any(key.startswith('model.refiners') for key in changes):
        runner.refinement.load_state_dict(saved_state.get('refinement'))
    if 'optim_wrapper.optimizer.type' in changes:
        raise UserError(
            f'A resumed run cannot change {changes["optim_wrapper.optimizer.type"]}: start from '
            'its weights with --cfg-options load_from=FILE in a new --work-dir.'
        )

    initial_groups = [{**group} for group in wrapper.optimizer.param_groups]
    initial_base_settings = deepcopy(wrapper.base_param_settings)
    load_optimizer_state(wrapper, saved_state['optimizer'])
    if saved_state['loss_scaler']:
        runner.updater.scaler.load_state_dict(saved_state['loss_scaler'])
    is_rescaled = runner.scales_lr and meta['batch_size'] != runner.total_batch_size
    if is_rescaled or any(key.startswith(SCHEDULE_KEYS) for key in changes):
        # The saved rates are for the old config: replay the new schedule up to this step.
        wrapper.optimizer.param_groups, wrapper.base_param_settings = (
            initial_groups,
            initial_base_settings,
        )
        for _ in range(runner.iter):
            for scheduler in runner.param_schedulers:
                scheduler.step()
    else:
        for scheduler, state in zip(runner.param_schedulers, saved_state['param_schedulers']):
            scheduler.load_state_dict(state)

    if changes:
        runner.logger.warning(f'Changed since the checkpoint: {"; ".join(changes.values())}.')
    if meta['world_size'] != runner.world_size:
        details = f'A step had {meta["batch_size"]} images and now has {runner.total_batch_size}'
        if meta['batch_size'] != runner.total_batch_size:
            details += ', so the order of the images changes too'
        runner.logger.warning(
            f'The run moves from {meta["world_size"]} to {runner.world_size} ranks. {details}.'
        )
