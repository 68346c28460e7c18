"""Single training steps of mmssod and MMDetection, each with its own runner, loader and hooks."""

from collections import Counter
from collections.abc import Iterator

import torch
from mmengine.runner import Runner

from benchmarks.speed.workload import Workload
from mmssod.apis.train import build_runner
from mmssod.datasets.loader import iter_batches
from mmssod.engine.optimizers.step_result import StepResult


class MMSSODTrainer:
    def __init__(
        self, workload: Workload, compile_cfg: dict | None = None, use_triton: bool = False
    ) -> None:
        cfg = workload.make_mmssod_config()
        cfg.model.triton_kernels = use_triton
        if compile_cfg is not None:
            cfg.compile = compile_cfg
        self.runner = build_runner(cfg)
        self.runner.call_hook('before_train')
        self.batches = iter_batches(self.runner.train_loop.dataloader)
        self.totals: Counter[str] = Counter()
        self._results: list[StepResult] = []

    def run_step(self) -> None:
        batch = next(self.batches)
        loop = self.runner.train_loop
        loop.run_iter(iter([batch]))
        self._results.append(loop.last_result)
        for view in batch['views'].values():
            self.totals['megapixels'] += (
                sum(height * width for height, width in view['shapes']) / 1e6
            )

    def pop_totals(self) -> dict[str, float]:
        """Return the pseudo boxes per image and the megapixels, summed since the last call."""
        results, self._results = self._results, []
        assert all(result.is_applied for result in results), (
            'A skipped optimizer step would understate the step time.'
        )
        pseudo_boxes = sum(result.values['kept/cls.score'] for result in results)
        return {'pseudo_boxes': pseudo_boxes, 'megapixels': self.totals.pop('megapixels', 0)}

    def close(self) -> None:
        self.batches.close()


class MMDetTrainer:
    def __init__(self, workload: Workload) -> None:
        self.runner = runner = Runner.from_cfg(workload.make_mmdet_config())
        state_dict = torch.load(workload.checkpoint_path)['state_dict']
        for detector in (runner.model.student, runner.model.teacher):
            detector.load_state_dict(state_dict)
        self.loop = runner.train_loop
        runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
        runner.param_schedulers = runner.build_param_scheduler(runner.param_schedulers)
        for stage in ('before_run', 'before_train', 'before_train_epoch'):
            runner.call_hook(stage)
        self.batches: Iterator = self.loop.dataloader_iterator
        self.totals: Counter[str] = Counter()
        self._install_pseudo_box_counter(workload.thresholds.pseudo_box)

    def _install_pseudo_box_counter(self, score_threshold: float) -> None:
        get_pseudo_instances = self.runner.model.get_pseudo_instances

        def count_pseudo_boxes(*args: object) -> tuple:
            samples, batch_info = get_pseudo_instances(*args)
            scores = torch.cat([sample.gt_instances.scores for sample in samples])
            self.totals['pseudo_boxes'] += (scores > score_threshold).sum() / len(samples)
            return samples, batch_info

        self.runner.model.get_pseudo_instances = count_pseudo_boxes

    def run_step(self) -> None:
        batch = next(self.batches)
        images = [image for view in batch['inputs'].values() for image in view if image is not None]
        self.totals['megapixels'] += sum(image[0].numel() for image in images) / 1e6
        self.runner.model.train()
        self.loop.run_iter(batch)

    def pop_totals(self) -> dict[str, float]:
        """See `MMSSODTrainer.pop_totals`."""
        return {key: float(self.totals.pop(key, 0)) for key in ('pseudo_boxes', 'megapixels')}

    def close(self) -> None:
        del self.batches, self.loop
