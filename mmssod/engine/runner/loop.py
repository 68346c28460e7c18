"""The training loop. One iteration is one optimizer step, including gradient accumulation."""

from collections import UserDict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

from mmengine.dist import all_gather_object
from mmengine.runner import BaseLoop
from torch.utils.data import DataLoader

from mmssod.datasets.loader import iter_batches
from mmssod.engine.optimizers.step_result import StepResult
from mmssod.engine.runner.runtime_errors import RANK_FAILURE_MESSAGE, describe_runtime_error
from mmssod.engine.runner.signals import StopRequest
from mmssod.engine.runner.unreadable_images import SkippedImages
from mmssod.errors import UserError
from mmssod.models.detectors.compilation import CompiledFeatures
from mmssod.utils.validation import validate_integer

if TYPE_CHECKING:
    from mmssod.engine.runner.runner import SemiRunner

MAX_CONSECUTIVE_NON_FINITE = 3
MAX_NON_FINITE_IN_WINDOW, NON_FINITE_WINDOW_SIZE = 10, 100
MAX_REPORTED_IMAGES = 12


class _LazyScalars(UserDict):
    """A step's scalar metrics, read from the device only if a hook accesses them."""

    def __init__(self, result: StepResult) -> None:
        self._result = result

    @cached_property
    def data(self) -> dict[str, float]:  # type: ignore[override]
        values = self._result.values if self._result.is_applied else {}
        return {name: value for name, value in values.items() if not isinstance(value, list)}


class SemiTrainLoop(BaseLoop):
    """Iteration-based loop that adds an `after_step` hook point, after `iter` is incremented.

    The status of a deferred step (see `StepResult`) is read after the next step has been queued, so
    warnings, signals and the error for repeated non-finite steps come one step later.
    """

    runner: 'SemiRunner'
    last_result: StepResult  # of the last step, for hooks
    epoch, max_epochs = 0, 1  # mmengine's hooks read them.

    def __init__(
        self,
        runner: 'SemiRunner',
        dataloader: DataLoader,
        max_iters: int,
        val_interval: int | None = None,
    ) -> None:
        super().__init__(runner, dataloader)
        self.iter = 0
        self.max_iters = max_iters
        self.val_interval = validate_integer('train_cfg.val_interval', val_interval or max_iters)
        self.stop_training = False  # mmengine's EarlyStoppingHook sets it.
        self.stop_request = StopRequest()
        self._non_finite_steps: deque[bool] = deque(maxlen=NON_FINITE_WINDOW_SIZE)
        self._is_between_steps = True  # True while the state is consistent and can be saved.
        self._unchecked_results: deque[tuple[int, StepResult]] = deque()  # with their step numbers
        self._signal, self._has_skipped_images = 0, False  # of the checked results
        if (compile_cfg := runner.cfg.get('compile')) not in (None, False):
            runner.model.compiled_features = CompiledFeatures.from_config(
                compile_cfg, runner.cfg.data.scale, runner.model.data_preprocessor.pad_size_divisor
            )

    def run(self) -> None:
        runner = self.runner
        self.dataloader.sampler.start = self.iter
        runner.call_hook('before_train')
        runner.call_hook('before_train_epoch')
        with self.stop_request.install_handlers():
            try:
                self._train()
            except Exception as error:
                is_known_error = isinstance(error, UserError) or describe_runtime_error(error)
                if is_known_error and (self._is_between_steps or runner.updater.was_rolled_back):
                    runner.save_emergency_checkpoint()
                raise
            is_validated = runner.metrics.get('step') == self.iter
            runner.save_results(
                runner.metrics if is_validated else self._run_interruptible(runner.validate)
            )
        runner.call_hook('after_train_epoch')
        runner.call_hook('after_train')

    def _train(self) -> None:
        runner, skipped_images = self.runner, SkippedImages(self.runner)
        # A resumed run may have been interrupted before it validated its last step.
        validated_steps = [record['step'] for record in runner.run_directory.read_history('val')]
        validated_steps = all_gather_object([0, *validated_steps])[0]
        with closing(iter_batches(self.dataloader)) as raw_batches:
            batches = map(
                runner.refinement.attach_boxes, map(skipped_images.record_batch, raw_batches)
            )
            while self.iter < self.max_iters:
                if self.iter % self.val_interval == 0 and self.iter not in validated_steps:
                    self._check_step_results()
                    self._handle_signals_and_skipped_images(skipped_images)
                    self._run_interruptible(runner.validate)
                if self.stop_training:
                    break
                if runner.refinement.is_due():
                    self._run_interruptible(runner.refinement.start_round)
                self.run_iter(batches)
                self._handle_signals_and_skipped_images(skipped_images)
            self._check_step_results()
            self._handle_signals_and_skipped_images(skipped_images)

    def _check_step_results(self, lag: int = 0) -> None:
        """Read the status of all steps except the last `lag`."""
        while len(self._unchecked_results) > lag:
            step_number, result = self._unchecked_results.popleft()
            self._check_non_finite_steps(step_number, result)
            self._signal = self._signal or result.signal
            self._has_skipped_images |= result.has_skipped_images

    def _handle_signals_and_skipped_images(self, skipped_images: SkippedImages) -> None:
        """Act on the signals and the unreadable images that any rank has reported."""
        if self._signal:
            self._check_step_results()
            raise self.stop_request.make_interrupted_error(self.runner.save(), self._signal)
        if self._has_skipped_images:
            self._has_skipped_images = False
            skipped_images.synchronize()

    def run_iter(self, batches: Iterator[Mapping[str, Any]]) -> None:
        """Run one optimizer step and its hooks."""
        runner, first_batch = self.runner, next(batches)
        self._is_between_steps = False
        runner.call_hook('before_train_iter', batch_idx=self.iter, data_batch=first_batch)
        result = runner.updater.step(chain([first_batch], batches), self.stop_request)
        self.last_result = result
        self._unchecked_results.append((self.iter + 1, result))
        self._check_step_results(lag=int(result.is_deferred))
        scalars = _LazyScalars(result) if result.is_deferred else _LazyScalars(result).data
        runner.call_hook(
            'after_train_iter', batch_idx=self.iter, data_batch=first_batch, outputs=scalars
        )
        self.iter += 1
        runner.call_hook('after_step')
        self._is_between_steps = True

    def _run_interruptible[Result](self, task: Callable[[Callable[[], None]], Result]) -> Result:
        """Run a long task, which polls its argument. Saving first lets a signal exit at once."""
        checkpoint_path = self.runner.save()

        def raise_if_interrupted() -> None:
            if self.stop_request.signal:
                raise self.stop_request.make_interrupted_error(checkpoint_path)

        try:
            return task(raise_if_interrupted)
        except RuntimeError as error:
            # A disconnected rank may have exited on the same signal.
            if describe_runtime_error(error) == RANK_FAILURE_MESSAGE:
                raise_if_interrupted()
            raise

    def _check_non_finite_steps(self, step_number: int, result: StepResult) -> None:
        """Warn about a skipped step, and raise `UserError` if non-finite steps recur."""
        self._non_finite_steps.append(not result.is_applied and not result.is_overflow)
        if not self._non_finite_steps[-1]:
            return
        description, recent_steps = _describe_non_finite_step(result), list(self._non_finite_steps)
        if (
            sum(recent_steps[-MAX_CONSECUTIVE_NON_FINITE:]) == MAX_CONSECUTIVE_NON_FINITE
            or sum(recent_steps) >= MAX_NON_FINITE_IN_WINDOW
        ):
            message = (
                f'Training stopped at step {step_number} after repeated non-finite values, last '
                f'{description}; none reached a checkpoint: lower optim_wrapper.optimizer.lr or '
                'set optim_wrapper.clip_grad.max_norm.'
            )
            self.runner.warn(message, log=False)
            raise UserError(message)
        self.runner.warn(f'Step {step_number} is skipped: {description}.')


def _describe_non_finite_step(result: StepResult) -> str:
    rank_reports = all_gather_object(
        (result.get_non_finite_losses(), result.non_finite_buffers, result.image_paths)
    )
    terms = sorted({name for names, _, _ in rank_reports for name in names})
    buffers = [name for _, names, _ in rank_reports for name in names]
    source = f'loss ({", ".join(terms)})' if terms else buffers[0] if buffers else 'gradient'
    images = [path for losses, _, paths in rank_reports if losses or not terms for path in paths]
    image_list = ', '.join(images[:MAX_REPORTED_IMAGES]) + (
        ', ...' if len(images) > MAX_REPORTED_IMAGES else ''
    )
    return f'a non-finite {source} on the images {image_list}'
