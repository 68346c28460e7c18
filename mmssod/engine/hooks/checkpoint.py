"""Periodic checkpointing and checkpoint retention."""

from typing import TYPE_CHECKING

from mmdet.registry import HOOKS
from mmengine.dist import is_main_process, master_only
from mmengine.hooks import Hook

from mmssod.engine.checkpoint.thresholds import write_score_thresholds
from mmssod.utils.distributed import synchronize_errors
from mmssod.utils.validation import validate_integer

if TYPE_CHECKING:
    from mmssod.engine.runner.runner import SemiRunner


@HOOKS.register_module()
class SafeCheckpointHook(Hook):
    """Save every `interval` steps, deleting old checkpoints only after the new one is written.

    The runner also saves before each validation and on interruption. This hook then adds the
    validation's score thresholds to that checkpoint.

    Args:
        max_keep_ckpts: Number of most recent checkpoints to keep besides the best; -1 keeps all.
    """

    priority = 'VERY_LOW'

    def __init__(self, interval: int = 5000, max_keep_ckpts: int = 2) -> None:
        self.interval = validate_integer('default_hooks.checkpoint.interval', interval)
        self.max_keep_ckpts = validate_integer(
            'default_hooks.checkpoint.max_keep_ckpts', max_keep_ckpts, -1
        )

    def after_step(self, runner: 'SemiRunner') -> None:
        if runner.iter % self.interval == 0:
            runner.save()
            self._remove_old_checkpoints(runner)

    def after_val_epoch(self, runner: 'SemiRunner', metrics: dict[str, float]) -> None:
        path = runner.run_directory.get_checkpoint_path(runner.iter)
        with synchronize_errors():
            if is_main_process() and path.exists():
                write_score_thresholds(path, runner.metrics)

    def after_val(self, runner: 'SemiRunner') -> None:
        self._remove_old_checkpoints(runner)

    @master_only
    def _remove_old_checkpoints(self, runner: 'SemiRunner') -> None:
        if self.max_keep_ckpts > 0:
            best_step = runner.run_directory.get_best_step()
            for step in runner.run_directory.list_checkpoint_steps()[: -self.max_keep_ckpts]:
                if step != best_step:
                    runner.run_directory.get_checkpoint_path(step).unlink()
