"""Sanitize the config stored in a checkpoint, so that building it cannot execute code.

mmengine imports any unregistered `type`, and a few MMDetection classes evaluate their arguments as
code.
"""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mmdet.registry import MODELS, TASK_UTILS

from mmssod.errors import UserError

DROPPED_KEYS = ('init_cfg', 'pretrained', '_scope_', 'custom_imports')
# These evaluate an argument, execute a config file, or open a model that an argument names.
UNSAFE_MODULES = (
    'mmdet.models.task_modules.tracking',
    'mmdet.models.language_models',
    'mmdet.models.dense_heads.atss_vlfusion_head',
    'mmdet.models.detectors.kd_one_stage',
    'mmdet.models.detectors.lad',
)


def _is_safe_type(name: Any) -> bool:
    if not isinstance(name, str) or not (name := name.removeprefix('mmdet.')).isidentifier():
        return False
    registries = (MODELS, MODELS.root, TASK_UTILS, TASK_UTILS.root)
    classes = [
        registry.module_dict[name] for registry in registries if name in registry.module_dict
    ]
    if classes:
        return not any(cls.__module__.startswith(UNSAFE_MODULES) for cls in classes)
    # Names such as 'nms' are in no registry. Importing a namespace package executes no code.
    spec = find_spec(name)
    return spec is None or spec.origin is None


def sanitize_config(cfg: Any, path: Path) -> Any:
    """Return a copy of `cfg` without `DROPPED_KEYS`, recursively.

    Args:
        cfg: Config read from a checkpoint.
        path: Path of that checkpoint, for error messages.

    Raises:
        UserError: If `cfg` contains an unsafe type or a non-primitive value.
    """
    if isinstance(cfg, dict):
        if not all(isinstance(key, str | int) for key in cfg):
            raise _make_unsafe_config_error(path, 'an object')
        if 'type' in cfg and not _is_safe_type(cfg['type']):
            raise _make_unsafe_config_error(path, f'the type {cfg["type"]!r}')
        return {
            key: sanitize_config(value, path)
            for key, value in cfg.items()
            if key not in DROPPED_KEYS
        }
    if isinstance(cfg, list | tuple):
        for pair in (item for item in cfg if isinstance(item, list | tuple) and len(item) == 2):
            if pair[0] in ('type', *DROPPED_KEYS):  # `dict()` would convert the pair to a key.
                raise _make_unsafe_config_error(path, f'{pair[0]!r} in a list')
        return (tuple if isinstance(cfg, tuple) else list)(
            sanitize_config(item, path) for item in cfg
        )
    if cfg is not None and not isinstance(cfg, str | int | float):
        raise _make_unsafe_config_error(path, 'an object')
    return cfg


def _make_unsafe_config_error(path: Path, description: str) -> UserError:
    return UserError(
        f'The config in {path} contains {description}, which could run code: if you trust it, '
        'use its config file, with mmssod test or with --config.'
    )
