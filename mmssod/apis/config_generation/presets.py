"""Map a method and a preset to a packaged config, and rescale its schedule."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mmssod.compat.configs import get_config_directory
from mmssod.utils.validation import validate_choice

DEFAULT_METHOD = 'recommended'
SUPERVISED = 'supervised'

DEFAULT_EPOCHS = 20  # over the labeled images, within a preset's bounds
VALIDATION_COUNT = 4
MAX_EMA_HORIZON = 1000
MAX_BURN_IN_FRACTION = 2 / 3
PRETRAINED_STEP_FRACTION = 0.375  # of a preset's minimum, for a detector with pretrained heads


@dataclass(frozen=True)
class Preset:
    """Hardware-specific overrides of a packaged config. A None field keeps the config's value."""

    description: str
    config_glob: str  # relative to the packaged config directory
    max_pixels: int | None = None  # of a resized image
    step_range: tuple[int | None, int] | None = None  # bounds of the default step count
    burn_in_fraction: float | None = None  # of the step count
    ema_horizon_count: float | None = 6  # per run, so that the first steps' weights decay
    overrides: Mapping[str, Any] = field(default_factory=dict)
    # For recipes whose teacher is undertrained; see `get_short_run_overrides`.
    adjusts_short_runs: bool = False
    uses_mixed_precision: bool = True


_PAPER_SUFFIX = '_faster-rcnn_r50_coco-10p'
_PAPER_CONFIG_GLOB = f'*/*{_PAPER_SUFFIX}.py'
PRESETS = {
    'cpu': Preset(
        'small images and batches for a CPU',
        'small/*.py',
        max_pixels=512 * 384,
        step_range=(None, 6000),
        ema_horizon_count=None,
        adjusts_short_runs=True,
    ),
    'gpu': Preset(
        'for one GPU. Its batch and learning rate are common values, not measured ones',
        _PAPER_CONFIG_GLOB,
        max_pixels=1600 * 960,
        step_range=(6000, 90000),
        burn_in_fraction=0.2,
        overrides=dict(
            train_dataloader=dict(batch_size=4, sampler=dict(source_ratio=(1, 1))),
            auto_scale_lr=dict(base_batch_size=4),
            optim_wrapper=dict(
                optimizer=dict(_delete_=True, type='AdamW', lr=5e-5, weight_decay=0.05)
            ),
        ),
    ),
    'paper': Preset(
        'a published image size, batch and schedule, for 8 GPUs',
        _PAPER_CONFIG_GLOB,
        uses_mixed_precision=False,
    ),
}


def get_default_preset() -> str:
    """Return `gpu` if CUDA is available, and `cpu` otherwise."""
    import torch

    return 'gpu' if torch.cuda.is_available() else 'cpu'


def resolve_base_config(method: str, preset: str) -> str:
    """Return the `_base_` reference of the packaged config for `method` and `preset`."""
    config_directory = get_config_directory()
    recipes = {
        file.stem.removesuffix(_PAPER_SUFFIX).replace('-', '_'): file.relative_to(config_directory)
        for file in config_directory.glob(PRESETS[preset].config_glob)
    }
    validate_choice(f'With --preset {preset}, --method', method, recipes)
    if method == SUPERVISED and preset != 'paper':
        # Its views and optimizer are also the best for supervised training.
        method = DEFAULT_METHOD
    return f'mmssod::{recipes[method].as_posix()}'


def compute_default_steps(
    recipe: Any, preset: Preset, labeled_images: int, is_pretrained: bool = False
) -> int:
    """Return the step count for `DEFAULT_EPOCHS` labeled epochs, clamped to the preset's range."""
    if preset.step_range is None:
        return recipe.train_cfg.max_iters
    loader = preset.overrides.get('train_dataloader', recipe.train_dataloader)
    ratio = loader['sampler']['source_ratio']
    steps = DEFAULT_EPOCHS * labeled_images / (loader['batch_size'] * ratio[0] / sum(ratio))
    min_steps, max_steps = preset.step_range
    min_steps = min_steps or recipe.train_cfg.max_iters
    if is_pretrained:
        min_steps = round(min_steps * PRETRAINED_STEP_FRACTION)
    return min(max(int(round(steps, -2)), min_steps), max_steps)


def get_schedule_overrides(
    recipe: Any, preset: Preset, steps: int, has_burn_in: bool = True
) -> dict[str, Any]:
    """Return overrides that rescale burn-in, EMA, LR schedule and intervals to `steps` steps."""
    scale_factor, hooks = steps / recipe.train_cfg.max_iters, recipe.default_hooks
    burn_in = (
        recipe.model.burn_in * scale_factor
        if preset.burn_in_fraction is None
        else preset.burn_in_fraction * steps
    )
    if preset.adjusts_short_runs:
        burn_in = max(burn_in, min(recipe.model.burn_in, MAX_BURN_IN_FRACTION * steps))
    if not has_burn_in:
        burn_in = 0
    max_horizon = max(1 / (1 - hooks.ema.keep), MAX_EMA_HORIZON)
    horizon_count = preset.ema_horizon_count or recipe.train_cfg.max_iters * (1 - hooks.ema.keep)
    horizon = min(max(steps / horizon_count, 1), max_horizon)
    # Validating at the end of burn-in keeps the supervised model if no later one is better.
    interval = min(math.ceil(steps / VALIDATION_COUNT), 5000)
    if burn_in > interval / 2:
        interval = math.ceil(round(burn_in) / math.ceil(round(burn_in) / interval))
        burn_in = interval * round(burn_in / interval)
    return dict(
        model=dict(burn_in=round(burn_in)),
        train_cfg=dict(max_iters=steps, val_interval=interval),
        param_scheduler=_rescale_schedulers(recipe.param_scheduler, scale_factor, steps),
        default_hooks=dict(
            ema=dict(keep=round(1 - 1 / horizon, 4)),
            logger=dict(interval=min(hooks.logger.interval, math.ceil(steps / 12))),
            checkpoint=dict(interval=min(hooks.checkpoint.interval, interval)),
        ),
    )


def get_short_run_overrides(recipe: Any, preset: Preset, steps: int) -> dict[str, Any]:
    """Return overrides that enlarge the labeled batch, up to 2x, for a shortened schedule.

    The teacher of a short run is also less confident, and objects missing from its pseudo-labels
    are trained as background. So the loss weight per unlabeled image is capped at that per labeled
    image.
    """
    loader = recipe.train_dataloader
    batch_size, ratio = loader.batch_size, loader.sampler.source_ratio
    base_labeled_count = round(batch_size * ratio[0] / sum(ratio))
    labeled_count = min(
        base_labeled_count * recipe.train_cfg.max_iters // steps, 2 * base_labeled_count
    )
    unlabeled_count = batch_size - base_labeled_count
    if not preset.adjusts_short_runs or labeled_count <= base_labeled_count:
        return {}
    pseudo_term = recipe.model.terms.get('pseudo')
    weight = pseudo_term and min(
        pseudo_term.get('weight', 1.0), round(unlabeled_count / labeled_count, 2)
    )
    return dict(
        model=dict(terms=dict(pseudo=dict(weight=weight)) if pseudo_term else {}),
        train_dataloader=dict(
            batch_size=labeled_count + unlabeled_count,
            sampler=dict(source_ratio=(labeled_count, unlabeled_count)),
        ),
        optim_wrapper=dict(
            optimizer=dict(
                lr=round(recipe.optim_wrapper.optimizer.lr * labeled_count / base_labeled_count, 8)
            )
        ),
    )


def _rescale_schedulers(
    schedulers: list[Mapping[str, Any]], scale_factor: float, steps: int
) -> list[dict]:
    """Rescale scheduler phases. The first, the warmup, is only capped at a tenth of `steps`."""
    warmup_end = schedulers[0].get('end', 0)

    def rescale_step(step: Any) -> Any:
        if isinstance(step, list):
            return [rescale_step(milestone) for milestone in step]
        return (
            min(step, max(steps // 10, 2))
            if step <= warmup_end
            else max(round(step * scale_factor), 3)
        )

    step_keys = ('begin', 'end', 'milestones', 'T_max')
    return [
        {
            key: rescale_step(value) if key in step_keys else value
            for key, value in scheduler.items()
        }
        for scheduler in schedulers
    ]
