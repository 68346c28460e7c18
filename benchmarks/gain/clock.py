"""Cumulative training time across resumes, with an optional time limit."""

import math
import time

import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook

from mmssod.engine.runner.runner import SemiRunner


@HOOKS.register_module()
class TrainingClock(Hook):
    """Accumulates the time of training steps, including data loading but not startup or validation.

    A single-threaded CPU run is measured in CPU time, which equals wall time on an idle machine
    and changes little under load. Other runs are measured in wall time. Each checkpoint adds a
    'clock' record to the history.

    Args:
        limit: training stops after the step that reaches this many seconds.
    """

    def __init__(self, limit: float | None = None) -> None:
        self.limit = limit or math.inf

    def before_train(self, runner: SemiRunner) -> None:
        records = runner.run_directory.read_history('clock')
        self.seconds = records[-1]['seconds'] if records else 0.0
        use_cpu_time = (
            torch.get_num_threads() == 1
            and not runner.train_loop.dataloader.num_workers
            and runner.updater.device.type == 'cpu'
        )
        self._get_time = time.process_time if use_cpu_time else time.perf_counter
        self._last_time = self._get_time()
        runner.train_loop.stop_training = self.seconds >= self.limit

    def after_step(self, runner: SemiRunner) -> None:
        current_time = self._get_time()
        self.seconds += current_time - self._last_time
        self._last_time = current_time
        runner.train_loop.stop_training |= self.seconds >= self.limit

    def after_val(self, runner: SemiRunner) -> None:
        self._last_time = self._get_time()

    def before_save_checkpoint(self, runner: SemiRunner, checkpoint: dict) -> None:
        runner.run_directory.append_record('clock', runner.iter, seconds=self.seconds)
