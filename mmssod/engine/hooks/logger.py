"""Write training metrics to the log, the run history and the visualizer backends."""

import time
from collections import defaultdict
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from mmdet.registry import HOOKS
from mmengine.dist import master_only
from mmengine.hooks import Hook

from mmssod.data.digest import compute_annotation_digest
from mmssod.data.tile_paths import get_source_path
from mmssod.engine.custom_imports import get_import_directories
from mmssod.engine.hooks.backends import BackendWriter
from mmssod.engine.hooks.pseudo_images import PseudoBoxRecorder
from mmssod.engine.optimizers.updater import StepResult
from mmssod.utils.validation import validate_integer

if TYPE_CHECKING:
    from mmssod.engine.runner.runner import SemiRunner


@HOOKS.register_module()
class RunLoggerHook(Hook):
    """Log the mean metrics of rank 0 over the last `interval` steps.

    Only one interval is stored, whereas mmengine's logger copies its whole history at every step.

    Args:
        interval: The steps between two records of the metrics.
        image_interval: The steps between two images of the pseudo boxes; 0 disables them. By
            default a tenth of the steps after burn-in, and at least `interval`.
    """

    priority = 'BELOW_NORMAL'

    def __init__(self, interval: int = 50, image_interval: int | None = None) -> None:
        if image_interval is not None:
            validate_integer('default_hooks.logger.image_interval', image_interval, 0)
        self.image_interval = image_interval
        self._recorder: PseudoBoxRecorder | None = None
        self._results: list[StepResult] = []
        self.interval = validate_integer('default_hooks.logger.interval', interval)
        self._metric_sums: dict[str, Any] = defaultdict(float)
        self._metric_counts: dict[str, int] = defaultdict(int)

    @master_only
    def before_train(self, runner: 'SemiRunner') -> None:
        self._last_timestamp = time.perf_counter()
        self._writer = BackendWriter(runner.visualizer, runner.cfg)
        if self.image_interval is None:
            self.image_interval = max(
                (runner.max_iters - runner.model.burn_in) // 10, self.interval
            )
        data = runner.source_data
        pool = runner.train_loop.dataloader.dataset.data.unlabeled
        runner.run_directory.append_record(
            'start',
            runner.iter,
            classes=data.classes,
            boxes_per_class=np.bincount(data.labeled.labels, minlength=len(data.classes)).tolist(),
            labeled=len(data.labeled),
            unlabeled=len(data.unlabeled),
            unlabeled_used=len(set(map(get_source_path, pool.paths))),
            val=len(data.val),
            labeled_digest=compute_annotation_digest(data.labeled),
            val_digest=compute_annotation_digest(data.val),
            max_iters=runner.max_iters,
            batch_size=runner.total_batch_size,
            burn_in=runner.model.burn_in,
            terms=list(runner.model.terms),
            import_directories=get_import_directories(runner.cfg),
        )

    def _accumulate_metric(self, name: str, value: Any) -> None:
        self._metric_sums[name] += np.asarray(value) if isinstance(value, list) else value
        self._metric_counts[name] += 1

    @master_only
    def before_train_iter(
        self, runner: 'SemiRunner', batch_idx: int, data_batch: Any = None
    ) -> None:
        self._accumulate_metric('data_time', time.perf_counter() - self._last_timestamp)
        self._lr = max(group['lr'] for group in runner.optim_wrapper.optimizer.param_groups)
        should_log_images = self.image_interval and (runner.iter + 1) % self.image_interval == 0
        if should_log_images and (weak_view := data_batch['views'].get('weak')):
            self._recorder = PseudoBoxRecorder(runner.model, weak_view)

    @master_only
    def after_step(self, runner: 'SemiRunner') -> None:
        if self._recorder is not None:
            self._recorder.remove_hooks()
            for name, image in self._recorder.draw_sets(runner.data.classes):
                self._writer.write_image(f'pseudo_labels_{name}', image, runner.iter)
            self._recorder = None
        self._results.append(runner.train_loop.last_result)
        now = time.perf_counter()
        self._accumulate_metric('time', now - self._last_timestamp)
        self._last_timestamp = now
        if runner.iter % self.interval == 0 or runner.iter == runner.max_iters:
            for result in self._results:  # Reading one waits for its step to finish on the device.
                for name, value in result.values.items() if result.is_applied else ():
                    self._accumulate_metric(name, value)
            self._results.clear()
            means = {
                name: total / self._metric_counts[name] for name, total in self._metric_sums.items()
            }
            self._metric_sums.clear()
            self._metric_counts.clear()
            self._write_metrics(runner, {'lr': self._lr, **means})

    def _write_metrics(self, runner: 'SemiRunner', means: dict[str, Any]) -> None:
        scalars = {name: value for name, value in means.items() if np.ndim(value) == 0}
        per_class = {name: value.tolist() for name, value in means.items() if np.ndim(value)}
        runner.run_directory.append_record('train', runner.iter, **scalars, **per_class)
        per_class_scalars = {
            f'{name}/{class_name}': value
            for name, values in per_class.items()
            for class_name, value in zip(runner.data.classes, values)
        }
        self._writer.write_scalars({**scalars, **per_class_scalars}, runner.iter)

        eta = timedelta(seconds=round(scalars['time'] * (runner.max_iters - runner.iter)))
        fields = [f'Iter(train) [{runner.iter}/{runner.max_iters}]', f'lr: {scalars.pop("lr"):.3e}']
        fields.append(f'eta: {eta}')
        if torch.cuda.is_available():
            fields.append(f'memory: {torch.cuda.max_memory_allocated() // 2**20}')
        fields += [f'{name}: {value:.4f}' for name, value in scalars.items()]
        runner.logger.info('  '.join(fields))

    @master_only
    def after_val_epoch(self, runner: 'SemiRunner', metrics: dict[str, float]) -> None:
        scores = runner.metrics
        runner.run_directory.append_record(
            'val', runner.iter, AP=scores['AP'], AP50=scores['AP50'], all=scores['all']
        )
        per_class = {
            f'AP/{name}': class_scores['AP']
            for name, class_scores in scores['per_class'].items()
            if class_scores['AP'] is not None
        }
        self._writer.write_scalars({**metrics, **per_class}, runner.iter)
        self._last_timestamp = time.perf_counter()

    def after_refinement(self, runner: 'SemiRunner') -> None:
        self._last_timestamp = time.perf_counter()  # A round is not part of a step's time.

    @master_only
    def after_run(self, runner: 'SemiRunner') -> None:
        runner.visualizer.close()
