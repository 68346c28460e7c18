"""A checkpoint cache, so that rows with an identical burn-in train it only once."""

from pathlib import Path
from typing import Any

from mmdet.registry import HOOKS
from mmengine.config import Config
from mmengine.hooks import Hook

from benchmarks.gain.clock import TrainingClock
from mmssod.engine.checkpoint import resume
from mmssod.engine.checkpoint.io import Checkpoint, write_checkpoint
from mmssod.engine.optimizers.builder import load_optimizer_state
from mmssod.engine.runner.runner import SemiRunner
from mmssod.structures.view import is_labeled_view
from mmssod.utils.containers import drop_none_values


def extract_burn_in_config(cfg: Config) -> Config | None:
    """Return the part of `cfg` that determines the state after burn-in.

    Returns:
        None if the burn-in cannot be shared: there is none, a term other than `LabeledDetection`
        may train during it, or a scheduler depends on `max_iters`.
    """
    terms = [
        term
        for term in drop_none_values(cfg.model.terms).values()
        if term.type != 'PseudoDetection'
    ]
    is_supervised = all(term.type == 'LabeledDetection' for term in terms)
    has_fixed_schedule = all('end' in scheduler for scheduler in cfg.param_scheduler)
    if not (cfg.model.burn_in and is_supervised and has_fixed_schedule):
        return None
    settings = cfg.to_dict()
    settings['model'].update(type=None, terms=terms, filters=None, refiners=None)
    settings['views'] = {
        name: view for name, view in settings['views'].items() if is_labeled_view(name)
    }
    settings.pop('screening', None)
    settings.pop('refinement', None)
    settings['train_cfg']['max_iters'] = None
    settings['custom_hooks'] = [
        hook for hook in cfg.custom_hooks if hook['type'] != 'PseudoLabelQuality'
    ]
    return Config(settings)


@HOOKS.register_module()
class SharedBurnIn(Hook):
    """Skips the burn-in if its checkpoint exists, and otherwise writes it when the burn-in ends.

    Args:
        file: the checkpoint path. It also stores the validation and training time history.
    """

    priority = 'HIGHEST'  # The other hooks read the state that this one loads.

    def __init__(self, file: str) -> None:
        self.path = Path(file)

    def before_train(self, runner: SemiRunner) -> None:
        if runner.iter or runner.max_iters <= runner.model.burn_in or not self.path.exists():
            return
        checkpoint = Checkpoint.read(self.path).content
        # Filters and refiners differ between rows, and still have their initial state.
        shared_state = {
            key: value
            for key, value in checkpoint['state_dict'].items()
            if not key.startswith(('filters.', 'refiners.'))
        }
        runner.model.load_state_dict({**runner.model.state_dict(), **shared_state})
        load_optimizer_state(runner.optim_wrapper, checkpoint['optimizer'])
        for scheduler, state in zip(runner.param_schedulers, checkpoint['param_schedulers']):
            scheduler.load_state_dict(state)
        for record in checkpoint['history']:
            runner.run_directory.append_record(**record)
        loop = runner.train_loop
        loop.iter = loop.dataloader.sampler.start = runner.model.burn_in

    def before_train_iter(self, runner: SemiRunner, *args: Any, **kwargs: Any) -> None:
        if runner.iter == runner.model.burn_in and not self.path.exists():
            (clock,) = (hook for hook in runner.hooks if isinstance(hook, TrainingClock))
            history = [
                *runner.run_directory.read_history('val'),
                *runner.run_directory.read_history('clock'),
            ]
            history.append(dict(kind='clock', step=runner.iter, seconds=clock.seconds))
            # Write in this run's directory and rename: another row may be writing the same file.
            temp_path = runner.run_directory.path / self.path.name
            write_checkpoint(
                temp_path, dict(resume.collect_training_state(runner, []), history=history)
            )
            temp_path.replace(self.path)
