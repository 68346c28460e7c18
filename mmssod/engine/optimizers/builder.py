"""Build the optimizer, and parse the precision and accumulation settings of `optim_wrapper`."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from mmdet.registry import OPTIMIZERS, PARAM_SCHEDULERS
from mmengine.logging import MMLogger, print_log
from mmengine.optim import OptimWrapper, _ParamScheduler, build_optim_wrapper
from torch import nn

from mmssod.config.builder import validate_build_config
from mmssod.errors import UserError
from mmssod.utils.containers import drop_none_values, to_list
from mmssod.utils.validation import (
    format_suggestion,
    validate_choice,
    validate_integer,
    validate_keys,
    validate_number,
    validate_positive,
)

FUSED_OPTIMIZERS = ('SGD', 'Adam', 'AdamW')
PARAMWISE_KEYS = (
    *('custom_keys', 'bypass_duplicate', 'bias_lr_mult', 'dcn_offset_lr_mult'),
    *('bias_decay_mult', 'norm_decay_mult', 'dwconv_decay_mult', 'flat_decay_mult'),
    'layer_decay',
)


def _get_default_amp_dtype(device: torch.device) -> torch.dtype:
    if device.type == 'cuda' and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    if device.type == 'cpu' and not torch.cpu._is_avx512_bf16_supported():
        return torch.float32  # Other CPUs emulate bfloat16 training slowly, or raise an error.
    return torch.bfloat16


def get_autocast_dtype(cfg: Mapping[str, Any], device: torch.device) -> torch.dtype:
    """Return float32, or for `AmpOptimWrapper` its `dtype`, which defaults by device."""
    wrapper_type = cfg.get('type', 'OptimWrapper')
    validate_choice('optim_wrapper.type', wrapper_type, ['OptimWrapper', 'AmpOptimWrapper'])
    if wrapper_type == 'OptimWrapper':
        if cfg.get('dtype'):
            raise UserError(
                f'optim_wrapper.dtype={cfg["dtype"]!r} has no effect without --amp: add --amp.'
            )
        return torch.float32
    if not (name := cfg.get('dtype')):
        return _get_default_amp_dtype(device)
    return getattr(torch, validate_choice('optim_wrapper.dtype', name, ['bfloat16', 'float16']))


def get_accumulation_steps(
    cfg: Mapping[str, Any], batch_size: int, base_batch_size: int | None
) -> int:
    """Return the batches per optimizer step; 'auto' best approximates `base_batch_size`."""
    accumulation_steps = cfg.get('accumulative_counts', 1)
    if accumulation_steps != 'auto':
        return validate_integer('optim_wrapper.accumulative_counts', accumulation_steps)
    if not base_batch_size:
        raise UserError("accumulative_counts='auto' needs auto_scale_lr.base_batch_size: set it.")
    return max(round(base_batch_size / batch_size), 1)


def get_clip_grad_config(cfg: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the validated `clip_grad` section of `cfg`, or an empty dict."""
    clip_cfg = cfg.get('clip_grad') or {}
    if clip_cfg:
        validate_number('optim_wrapper.clip_grad.max_norm', clip_cfg.get('max_norm', 0), 1e-12)
    return clip_cfg


def get_scheduler_configs(cfg: Any, max_iters: int) -> list[dict[str, Any]]:
    """Return iteration-based scheduler configs, without those that begin after `max_iters`."""
    schedulers = to_list(cfg)
    for index, scheduler in enumerate(schedulers):
        config_key = f'param_scheduler.{index}'
        validate_build_config(PARAM_SCHEDULERS, scheduler, config_key, _ParamScheduler)
        validate_integer(f'{config_key}.begin', scheduler.get('begin', 0), 0)
        if scheduler.get('by_epoch'):
            raise UserError(
                f'{config_key} has by_epoch=True, but training is iteration-based: remove it.'
            )
    return [
        {**scheduler, 'by_epoch': False}
        for scheduler in schedulers
        if scheduler.get('begin', 0) < max_iters
    ]


def _check_custom_keys(model: nn.Module, keys: Mapping[str, Any]) -> None:
    config_key, names = 'optim_wrapper.paramwise_cfg.custom_keys', dict(model.named_parameters())
    for key, settings in keys.items():
        validate_keys(f'{config_key}.{key}', settings, ['lr_mult', 'decay_mult'])
        if not any(key in name for name in names):
            hint = format_suggestion(
                key, {part for name in names for part in name.split('.')}, cutoff=0.8
            )
            message = f"No parameter name contains the key '{key}' of {config_key}."
            if hint.startswith('Did'):
                raise UserError(f'{message} {hint}')
            print_log(message, 'current', logging.WARNING)  # Configs share keys across backbones.


def _apply_layer_decay(model: nn.Module, optimizer: torch.optim.Optimizer, decay: float) -> None:
    """Multiply the learning rate of a backbone layer by `decay` for each layer above it.

    `optimizer` must have one group per parameter.
    """
    config_key = 'optim_wrapper.paramwise_cfg.layer_decay'
    validate_positive(config_key, decay, 1)
    backbone = model.get_submodule('student.backbone')
    if not hasattr(backbone, 'get_layer_indices'):
        raise UserError(
            f'{config_key} needs a TimmBackbone, or a backbone with its get_layer_indices method, '
            f'not {type(backbone).__name__}: set it to None, and use custom_keys.'
        )
    layer_indices = backbone.get_layer_indices()  # type: ignore[operator]
    last_index = max(layer_indices.values())
    for group in optimizer.param_groups:
        group['lr'] *= decay ** (last_index - layer_indices.get(group['params'][0], last_index))


def _register_layout_hooks(optimizer: torch.optim.Optimizer) -> None:
    """Permute channels-last weights to contiguous views during a fused CPU optimizer step.

    The kernel would otherwise copy each gradient, at ten times the cost of its arithmetic.
    """
    parameters = [p for group in optimizer.param_groups for p in group['params']]
    weights = [p for p in parameters if p.is_cpu and p.ndim == 4 and not p.is_contiguous()]

    def permute_tensors(*axes: int) -> None:
        for weight in weights:
            for tensor in (weight, weight.grad, *optimizer.state.get(weight, {}).values()):
                if tensor is not None and tensor.ndim == 4:
                    tensor.data = tensor.data.permute(axes)

    optimizer.register_step_pre_hook(lambda *_: permute_tensors(0, 2, 3, 1))
    optimizer.register_step_post_hook(lambda *_: permute_tensors(0, 3, 1, 2))


def build_optimizer(model: nn.Module, cfg: Mapping[str, Any]) -> OptimWrapper:
    """Build an `OptimWrapper` over the trainable parameters, fused and with merged groups."""
    validate_build_config(OPTIMIZERS, cfg.get('optimizer'), 'optim_wrapper.optimizer')
    optimizer_cfg = dict(cfg['optimizer'])
    if optimizer_cfg['type'] in FUSED_OPTIMIZERS and not optimizer_cfg.get('foreach'):
        optimizer_cfg.setdefault('fused', True)
    wrapper_cfg = {key: cfg[key] for key in ('paramwise_cfg', 'constructor') if cfg.get(key)}
    layer_decay = None
    if 'paramwise_cfg' in wrapper_cfg and 'constructor' not in wrapper_cfg:
        validate_keys('optim_wrapper.paramwise_cfg', wrapper_cfg['paramwise_cfg'], PARAMWISE_KEYS)
        custom_keys = drop_none_values(wrapper_cfg['paramwise_cfg'].get('custom_keys'))
        _check_custom_keys(model, custom_keys)
        wrapper_cfg['paramwise_cfg'] = {
            'bypass_duplicate': True,  # Heads may share a layer between levels, as RTMDet's does.
            **wrapper_cfg['paramwise_cfg'],
            'custom_keys': custom_keys,
        }
        layer_decay = wrapper_cfg['paramwise_cfg'].pop('layer_decay', None)
    logger = MMLogger.get_current_instance()
    level = logger.level
    logger.setLevel(logging.ERROR)  # mmengine would log three lines for each parameter.
    logger._cache.clear()  # type: ignore[attr-defined]
    try:
        wrapper = build_optim_wrapper(
            model, dict(wrapper_cfg, type='OptimWrapper', optimizer=optimizer_cfg)
        )
    except (TypeError, KeyError, ValueError) as error:
        raise UserError(f'optim_wrapper.optimizer cannot be built: {error}') from error
    finally:
        logger.setLevel(level)
        logger._cache.clear()  # type: ignore[attr-defined]

    if layer_decay is not None:
        _apply_layer_decay(model, wrapper.optimizer, layer_decay)
    # `paramwise_cfg` creates one group, and so one kernel launch, per parameter.
    optimizer, groups = wrapper.optimizer, {}  # type: ignore[var-annotated]
    for group in optimizer.param_groups:
        settings = {key: value for key, value in group.items() if key != 'params'}
        if trainable := [parameter for parameter in group['params'] if parameter.requires_grad]:
            groups.setdefault(repr(settings), {**settings, 'params': []})['params'] += trainable
    optimizer.param_groups = list(groups.values())
    if isinstance(optimizer, torch.optim.SGD):
        # Fused SGD fails if a parameter gets its first gradient late, as a term's do after burn-in.
        for group in (group for group in optimizer.param_groups if group['momentum']):
            for parameter in group['params']:
                optimizer.state[parameter]['momentum_buffer'] = torch.zeros_like(parameter)
    if optimizer_cfg['type'] in FUSED_OPTIMIZERS:
        _register_layout_hooks(optimizer)
    return wrapper


def load_optimizer_state(wrapper: OptimWrapper, state: dict[str, Any]) -> None:
    """Load `state` into `wrapper`, converting each tensor to its parameter's memory format."""
    try:
        wrapper.load_state_dict(state)
    except (ValueError, KeyError) as error:
        raise UserError(
            'The checkpoint was trained with another optimizer or other trainable layers: resume '
            'with its own config, or start from its weights with --cfg-options load_from=FILE.'
        ) from error
    # Fused kernels iterate in memory order, so a state must have its parameter's strides.
    for parameter, values in wrapper.optimizer.state.items():
        for name, value in values.items():
            if isinstance(value, torch.Tensor) and value.shape == parameter.shape:
                values[name] = torch.empty_like(parameter).copy_(value)
