"""The keys that a config may have, and the validation of its fixed sections."""

from collections.abc import Sequence
from typing import Any

from mmengine.config import Config

from mmssod.config.diff import walk_config
from mmssod.errors import UserError
from mmssod.utils.validation import (
    format_suggestion,
    validate_choice,
    validate_integer,
    validate_keys,
)

# The keys of the sections that no class's signature describes.
SECTION_KEYS: dict[str, Sequence[str]] = {
    'train_cfg': ('max_iters', 'val_interval'),
    'val_cfg': ('models',),
    'test_cfg': ('models',),
    'train_dataloader': ('batch_size', 'num_workers', 'sampler'),
    'val_dataloader': ('batch_size', 'num_workers'),
    'optim_wrapper': (
        *('type', 'dtype', 'optimizer', 'paramwise_cfg', 'constructor'),
        *('clip_grad', 'accumulative_counts'),
    ),
    'optim_wrapper.clip_grad': ('max_norm', 'norm_type'),
    'screening': ('below',),
    'refinement': ('interval', 'cache_dir', 'cache_size_gb'),
    'auto_scale_lr': ('enable', 'base_batch_size'),
    'randomness': ('seed', 'deterministic'),
    'env_cfg': ('cudnn_benchmark', 'mp_cfg', 'dist_cfg', 'resource_limit'),
    'env_cfg.mp_cfg': ('mp_start_method', 'opencv_num_threads'),
    'env_cfg.dist_cfg': ('backend', 'port', 'timeout'),
    'custom_imports': ('imports', 'allow_failed_imports'),
}
TOP_LEVEL_KEYS = (
    *(name for name in SECTION_KEYS if '.' not in name),
    *('model', 'data', 'views', 'val_evaluator', 'param_scheduler', 'default_hooks'),
    *('custom_hooks', 'log_level', 'visualizer', 'work_dir', 'load_from', 'resume', 'compile'),
)
# Top-level keys of mmengine's runners that have no effect here, each with what to use instead.
UNSUPPORTED_KEYS = {
    'activation_checkpointing': 'Set model.detector.backbone.with_cp instead.',
    'efficient_conv_bn_eval': 'Frozen batch norm layers need no option.',
    'sync_bn': "Set the detector's norm_cfg to SyncBN instead.",
    'model_wrapper_cfg': 'The run configures DistributedDataParallel itself.',
    'find_unused_parameters': 'The run configures DistributedDataParallel itself.',
    'strategy': 'Only DistributedDataParallel is supported.',
    'runner_type': 'The runner cannot be replaced.',
    'launcher': 'Use --launcher instead.',
    'experiment_name': 'Use work_dir instead.',
    'default_scope': "The scope is always 'mmdet'.",
    'log_processor': 'Use default_hooks.logger instead.',
    'data_preprocessor': 'Use model.detector.data_preprocessor instead.',
    'test_dataloader': 'mmssod test reads data.val and val_dataloader.',
    'test_evaluator': 'mmssod test reads val_evaluator.',
}
REQUIRED_KEYS = (
    *('model', 'data', 'views', 'val_evaluator'),
    *('train_cfg', 'train_dataloader', 'optim_wrapper'),
)
# Integers that mmengine and PyTorch do not validate, each with its minimum.
INTEGER_MINIMUMS = {
    'train_dataloader.num_workers': 0,
    'val_dataloader.num_workers': 0,
    'val_dataloader.batch_size': 1,
    'auto_scale_lr.base_batch_size': 1,
    'randomness.seed': 0,
}
LOG_LEVELS = ('DEBUG', 'INFO', 'WARNING', 'ERROR', 'CRITICAL')
TYPO_SIMILARITY_THRESHOLD = 0.85  # The difflib ratio above which a key is a typo of another.


def get_nested_value(cfg: Any, key: str) -> Any:
    """Return the value at the dotted `key`, or None if it is missing."""
    for part in key.split('.'):
        cfg = cfg.get(part) if isinstance(cfg, Config | dict) else None
    return cfg


def check_sections(cfg: Config) -> None:
    """Validate the top-level keys and the fixed sections, and remove sections that are None."""
    for section, allowed_keys in SECTION_KEYS.items():
        entries = get_nested_value(cfg, section)
        if entries is None:
            cfg._cfg_dict.pop(section, None)
        elif isinstance(entries, dict):
            validate_keys(section, entries, allowed_keys)
        else:
            raise UserError(
                f'{section} must be a dict with keys from {allowed_keys}, not {entries!r}.'
            )
    for key, minimum in INTEGER_MINIMUMS.items():
        if (value := get_nested_value(cfg, key)) is not None:
            validate_integer(key, value, minimum)
    validate_choice('log_level', cfg.get('log_level', 'INFO'), LOG_LEVELS)
    _check_unsupported_keys(cfg)
    for key in set(cfg) - {*TOP_LEVEL_KEYS, *UNSUPPORTED_KEYS}:
        # Other names are the config's own variables, unless they look like a typo.
        if (
            suggestion := format_suggestion(key, TOP_LEVEL_KEYS, TYPO_SIMILARITY_THRESHOLD)
        ).startswith('Did'):
            raise UserError(f"Nothing reads '{key}' in the config. {suggestion}")


def _check_unsupported_keys(cfg: Config) -> None:
    """Reject mmengine's runner keys, unless the value matches this runner's behavior."""
    effective_values = {
        'default_scope': 'mmdet',
        'launcher': 'none',
        # MMDetection's configs define these as variables, or as aliases of the validation keys.
        'data_preprocessor': get_nested_value(cfg, 'model.detector.data_preprocessor'),
        'test_dataloader': cfg.get('val_dataloader'),
        'test_evaluator': cfg.get('val_evaluator'),
    }
    for key in UNSUPPORTED_KEYS:
        if cfg.get(key) not in (None, False, effective_values.get(key)):
            raise make_unsupported_key_error(key)


def make_unsupported_key_error(key: str) -> UserError:
    return UserError(
        f"Nothing reads '{key}' in the config: mmssod does not support this key of mmengine's "
        f'Runner. {UNSUPPORTED_KEYS[key]} Remove the key, or set it to None.'
    )


def check_misspelled_keys(cfg: Config, config_key: str) -> None:
    """Reject a key under `config_key` that resembles an earlier sibling key.

    Detectors ignore unknown keys, so a typo is detectable only next to the inherited key.
    """
    for parent_key, node in walk_config(get_nested_value(cfg, config_key), config_key):
        keys = list(map(str, node)) if isinstance(node, dict) else []
        for index, key in enumerate(keys):
            suggestion = format_suggestion(key, keys[:index], TYPO_SIMILARITY_THRESHOLD)
            if suggestion.startswith('Did'):
                raise UserError(f"Nothing reads the key '{key}' in {parent_key}. {suggestion}")
