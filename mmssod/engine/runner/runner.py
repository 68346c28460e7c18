"""mmengine's `Runner`, with this project's data, loop and checkpoints."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import torch
from mmdet.registry import DATA_SAMPLERS, HOOKS
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.dist import all_gather_object, broadcast, get_world_size, is_main_process
from mmengine.hooks import Hook
from mmengine.model import revert_sync_batchnorm
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from mmssod.config.builder import build_from_registry
from mmssod.config.data_root import record_data_root
from mmssod.data.config import parse_tiling
from mmssod.data.decoding import IntensityRange
from mmssod.data.load import LoadedData
from mmssod.datasets import ViewDataset
from mmssod.datasets.loader import build_batch_loader
from mmssod.datasets.tiles import tile_data
from mmssod.datasets.views import Views
from mmssod.engine import screening
from mmssod.engine.checkpoint import resume
from mmssod.engine.checkpoint.io import Checkpoint, write_checkpoint
from mmssod.engine.checkpoint.loading import build_model, load_for_fine_tuning
from mmssod.engine.checkpoint.split_record import RunSplit
from mmssod.engine.hooks import EMATeacherHook
from mmssod.engine.labeler import PseudoLabeler
from mmssod.engine.optimizers.builder import (
    build_optimizer,
    get_accumulation_steps,
    get_autocast_dtype,
    get_clip_grad_config,
    get_scheduler_configs,
)
from mmssod.engine.optimizers.updater import Updater
from mmssod.engine.refinement import RefinementRounds
from mmssod.engine.run_directory import RunDirectory
from mmssod.engine.runner.loop import SemiTrainLoop
from mmssod.engine.runner.progress import show_training_progress
from mmssod.engine.validation import Validator, format_metrics
from mmssod.errors import UserError
from mmssod.models import TeacherStudent
from mmssod.models.filters import SelfThresholdFilter
from mmssod.structures.view import is_labeled_view
from mmssod.utils.containers import drop_none_values, to_list
from mmssod.utils.distributed import synchronize_errors
from mmssod.utils.fileio import atomic_write, write_json
from mmssod.utils.validation import validate_integer
from mmssod.version import __version__


class SemiRunner(Runner):
    """A training run. `model` is never wrapped: the `Updater` holds the DDP wrapper.

    Attributes:
        source_data: The whole images, which define the split.
        data: The images that are trained on: with `data.tiling`, the tiles of `source_data`.
    """

    model: TeacherStudent
    updater: Updater
    split: RunSplit

    def __init__(self, cfg: Config, data: LoadedData, intensity_range: IntensityRange) -> None:
        self.tiling = parse_tiling(cfg.data.get('tiling'))
        self.source_data, self.data = data, tile_data(data, self.tiling)
        self.run_directory = RunDirectory(cfg.work_dir)
        self._saved_step = 0
        self.metrics: dict[str, Any] = {}  # of the last validation
        super().__init__(
            model=cfg.model,
            work_dir=cfg.work_dir,
            launcher='pytorch' if get_world_size() > 1 else 'none',
            default_scope='mmdet',
            default_hooks=cfg.get('default_hooks'),
            custom_hooks=cfg.get('custom_hooks'),
            env_cfg=cfg.get('env_cfg', {}),
            log_level=cfg.get('log_level', 'INFO'),
            visualizer=deepcopy(cfg.get('visualizer')),  # mmengine sets its save_dir.
            randomness={'seed': None, **cfg.get('randomness', {})},
            # mmengine keeps one logger per name, and a process may train twice in a second.
            experiment_name=f'{self.run_directory.path.name}_{uuid4().hex[:8]}',
        )
        self.cfg, self.model.intensity_range = cfg, intensity_range
        cfg.setdefault('randomness', {})['seed'] = int(self.seed)  # It may have been generated.
        batch_size = validate_integer(
            'train_dataloader.batch_size', cfg.train_dataloader.get('batch_size')
        )
        self.base_batch_size = cfg.get('auto_scale_lr', {}).get('base_batch_size')
        self.scales_lr = cfg.get('auto_scale_lr', {}).get('enable', False)
        self.accumulation = get_accumulation_steps(
            cfg.optim_wrapper, batch_size * self.world_size, self.base_batch_size
        )
        self.total_batch_size = batch_size * self.world_size * self.accumulation
        validate_integer('train_cfg.max_iters', cfg.train_cfg.get('max_iters'))
        self._train_loop = SemiTrainLoop(self, self._build_loader(self.data), **cfg.train_cfg)
        for module in self.model.get_submodule('filters').modules():
            if self.tiling and isinstance(module, SelfThresholdFilter):
                # Labeled batches omit background tiles, and unlabeled batches do not.
                module.share *= self.train_loop.dataloader.sampler.labeled_epoch_fraction
        self.screened: dict[str, Any] = {}  # see `screen_unlabeled_images`
        self.refinement = RefinementRounds(self, **cfg.get('refinement', {}))
        self.validator = Validator(self.model, data.val, cfg, cfg.get('val_cfg', {}).get('models'))

    def build_model(self, model: Mapping[str, Any]) -> TeacherStudent:
        return build_model(model, self.data.classes)

    def wrap_model(self, model_wrapper_cfg: None, model: TeacherStudent) -> TeacherStudent:
        is_distributed_cuda = self.distributed and torch.cuda.is_available()
        return (model if is_distributed_cuda else revert_sync_batchnorm(model)).to(get_device())

    def register_hooks(self, default_hooks: Any = None, custom_hooks: Any = None) -> None:
        hooks = {
            f'default_hooks.{name}': hook for name, hook in drop_none_values(default_hooks).items()
        }
        hooks.update(
            {f'custom_hooks.{index}': hook for index, hook in enumerate(to_list(custom_hooks))}
        )
        for config_key, hook in deepcopy(hooks).items():
            priority = hook.pop('priority', None) if isinstance(hook, dict) else None
            self.register_hook(build_from_registry(HOOKS, hook, config_key, Hook), priority)
        if not any(isinstance(hook, EMATeacherHook) for hook in self.hooks):
            self.logger.warning('No EMATeacherHook is set, so the teacher may never learn.')

    def _log_env(self, env_cfg: dict) -> None:
        self.logger.info(
            f'mmssod {__version__}, PyTorch {torch.__version__}, seed {self.seed}, '
            f'{self.world_size} x {get_device()}, {torch.get_num_threads()} threads'
        )

    def get_hooks_info(self) -> str:
        return ', '.join(type(hook).__name__ for hook in self.hooks)

    def dump_config(self) -> None:
        """Do nothing: `fit` writes the config, after all startup checks have passed."""

    def _build_loader(self, data: LoadedData) -> DataLoader:
        cfg, views = self.cfg, self.model.views
        max_iters = cfg.train_cfg.max_iters
        is_supervised = all(is_labeled_view(view) for view in views)
        runtime_args = dict(
            labeled=data.labeled,
            unlabeled=data.unlabeled,
            batch_size=cfg.train_dataloader.batch_size,
            max_iters=max_iters,
            labeled_steps=max_iters if is_supervised else self.model.burn_in,
            accumulation=self.accumulation,
            seed=self.seed,
            rank=self.rank,
            world_size=self.world_size,
            **drop_none_values(dict(tiling=self.tiling)),
        )
        configured_args = cfg.train_dataloader.get('sampler', {})
        for key in runtime_args.keys() & configured_args.keys():
            raise UserError(f'train_dataloader.sampler.{key} is set by the run: remove it.')
        sampler = build_from_registry(
            DATA_SAMPLERS, {**configured_args, **runtime_args}, 'train_dataloader.sampler'
        )
        dataset = ViewDataset(
            data, Views(cfg.views, views), cfg.data.scale, self.model.intensity_range
        )
        start_method = cfg.get('env_cfg', {}).get('mp_cfg', {}).get('mp_start_method', 'fork')
        num_workers = cfg.train_dataloader.get('num_workers', 0)
        return build_batch_loader(dataset, sampler, num_workers, start_method)

    def _build_optimization(self) -> None:
        cfg = self.cfg
        self.optim_wrapper = build_optimizer(self.model, cfg.optim_wrapper)
        batch_size_ratio = self.total_batch_size / (self.base_batch_size or self.total_batch_size)
        if self.scales_lr:
            for group in self.optim_wrapper.param_groups:
                group['lr'] *= batch_size_ratio
            self.logger.info(
                f'The learning rate is scaled by {batch_size_ratio:g}, as the batch is.'
            )
        elif batch_size_ratio != 1:
            hint = 'optim_wrapper.accumulative_counts=auto in --cfg-options'
            self.logger.warning(
                f"A step has {self.total_batch_size} images and the recipe's has "
                f'{self.base_batch_size}, so expect another result. To match it, use '
                f'{hint if batch_size_ratio < 1 else "a smaller train_dataloader.batch_size"}.'
            )
        scheduler_cfgs = get_scheduler_configs(cfg.get('param_scheduler'), self.max_iters)
        try:
            self.param_schedulers = self._build_param_scheduler(scheduler_cfgs, self.optim_wrapper)
        except (TypeError, ValueError) as error:
            raise UserError(f'param_scheduler cannot be built: {error}') from error
        # mmengine warns if a scheduler steps before its wrapper has, but the `Updater` does that.
        self.optim_wrapper._global_step = 0
        dtype = get_autocast_dtype(cfg.optim_wrapper, self.model.data_preprocessor.device)
        if cfg.optim_wrapper.get('type') == 'AmpOptimWrapper' and dtype == torch.float32:
            self.logger.info('This CPU has no fast bfloat16, so training uses float32.')
        self.updater = Updater(
            self.model,
            self.optim_wrapper.optimizer,
            dtype,
            self.accumulation,
            get_clip_grad_config(cfg.optim_wrapper),
        )

    def setup(self, resume_from: Checkpoint | None, load_from: Checkpoint | None) -> None:
        """Initialize or load the weights, screen the pool, and build the optimizer."""
        with synchronize_errors():
            self.split = RunSplit(self.source_data, self.cfg.data, resume_from or load_from)
            resume.collect_extra_state(self.model)  # Fail early if it cannot be saved.
            labeler_cfg, device = self.model.pseudo_labeler_cfg, self.model.data_preprocessor.device
            self.refinement.load_networks(
                None
                if labeler_cfg is None
                else PseudoLabeler(labeler_cfg, self.data.classes, device)
            )
            if resume_from is None:
                if load_from is not None:
                    self.model.student.backbone._is_init = True  # Skip the pretrained download.
                self.model.init_weights()
            if load_from is not None:
                load_for_fine_tuning(self.model, load_from, self.cfg.model, self.data.classes)
        if self.cfg.get('screening') and len(self.data.unlabeled):
            self.screened = screening.screen_unlabeled_images(
                self, resume_from, load_from is not None
            )
            pool = screening.apply_screening(self.data.unlabeled, self.screened)
            self.train_loop.dataloader = self._build_loader(replace(self.data, unlabeled=pool))
        self._build_optimization()
        if resume_from is not None:
            resume.restore_training_state(self, resume_from)
            is_in_run_directory = (
                resume_from.path.resolve()
                == self.run_directory.get_checkpoint_path(self.iter).resolve()
            )
            self._saved_step = self.iter if is_in_run_directory else 0

    def fit(self) -> dict[str, Any]:
        """Train to the end, and return the content of `metrics.json`."""
        with synchronize_errors():
            if is_main_process():
                self.run_directory.truncate_history(self.iter)
                resume.rename_corrupt_checkpoints(self)
                screening.record_screening(self)
                write_json(self.run_directory.split_file, self.split.list_paths())
                root = self.cfg.data.get('root') or '.'
                record_data_root(self.run_directory.path, root, self.source_data.labeled.paths)
                for message in self.split.warnings:
                    self.warn(message)
                with atomic_write(self.run_directory.config_file) as file:
                    file.write(resume.format_config_source(self.cfg).encode())
        self.call_hook('before_run')
        with show_training_progress(self):
            self.train_loop.run()
        self.call_hook('after_run')
        return self.metrics

    def save(self) -> Path:
        """Write this step's checkpoint, unless it exists already. Every rank must call this."""
        if self._saved_step != self.iter:
            extra_state = resume.collect_extra_state(self.model)
            other_ranks = all_gather_object({} if is_main_process() else extra_state)[1:]
            with synchronize_errors():  # A launcher kills all ranks when the first one exits.
                self._write_checkpoint(other_ranks)
        return self.run_directory.get_checkpoint_path(self.iter)

    def save_emergency_checkpoint(self) -> None:
        """Try to save the completed steps after an error, without collective operations."""
        if self._saved_step != self.iter:
            with suppress(UserError, RuntimeError, MemoryError):
                self._write_checkpoint(other_ranks=[])

    def _write_checkpoint(self, other_ranks: list[dict[str, Any]]) -> None:
        self._saved_step = self.iter  # A failed write is not retried.
        if is_main_process():
            state = resume.collect_training_state(self, other_ranks)
            image_size = np.median(self.source_data.labeled.sizes, axis=0)
            state['meta']['image_size'] = image_size.astype(int).tolist()
            self.call_hook('before_save_checkpoint', checkpoint=state)
            write_checkpoint(path := self.run_directory.get_checkpoint_path(self.iter), state)
            self.logger.info(f'Saved {path}')

    def validate(self, poll: Callable[[], None]) -> dict[str, Any]:
        self.call_hook('before_val')
        self.call_hook('before_val_epoch')
        for buffer in self.model.buffers():  # Score what the checkpoint holds, which is rank 0's.
            broadcast(buffer)
        self.metrics = {**self.validator.evaluate(poll), 'step': self.iter, **self.split.metrics}
        self.logger.info(f'Step {self.iter}: {format_metrics(self.metrics)}')
        scalars = {
            f'{scores["model"]}/{name}': scores[name]
            for scores in reversed(self.metrics['all'])  # The first evaluator takes priority.
            for name in ('AP', 'AP50')
        }
        self.call_hook('after_val_epoch', metrics=scalars)
        self.call_hook('after_val')
        return self.metrics

    def save_results(self, metrics: Mapping[str, Any]) -> None:
        self.validator.save(self.run_directory.path, metrics)

    def warn(self, message: str, log: bool = True, **details: Any) -> None:
        """Write a warning to the history, which reports read, and with `log` also to the log."""
        if log:
            self.logger.warning(message)
        if is_main_process():
            self.run_directory.append_record('warning', self.iter, message=message, **details)
