"""The progress bar of a training run."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner
from tqdm import tqdm
from tqdm.contrib import DummyTqdmFile

RATE_SMOOTHING = 0.02  # of the step rate; tqdm's default would make the remaining time fluctuate


class _ProgressHook(Hook):
    def __init__(self, progress_bar: tqdm) -> None:
        self.progress_bar = progress_bar

    def after_step(self, runner: Any) -> None:
        self.progress_bar.update()


@contextmanager
def show_training_progress(runner: Runner) -> Iterator[None]:
    """Show the steps and the remaining time below the log, if standard error is a terminal."""
    progress_bar = tqdm(
        desc='Training',
        total=runner.max_iters,
        initial=runner.iter,
        unit='step',
        leave=False,
        dynamic_ncols=True,
        miniters=1,
        smoothing=RATE_SMOOTHING,
        disable=None if runner.rank == 0 else True,
    )
    with progress_bar, ExitStack() as stack:
        if not progress_bar.disable:
            runner.register_hook(_ProgressHook(progress_bar))
            for handler in runner.logger.handlers:
                if type(handler) is logging.StreamHandler:  # Its lines must not overwrite the bar.
                    stream = handler.setStream(DummyTqdmFile(handler.stream))
                    stack.callback(handler.setStream, stream)
        yield
