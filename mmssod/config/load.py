"""Loading a config file with its overrides."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmssod.compat.configs import resolve_config_reference
from mmssod.config.data_root import resolve_data_root
from mmssod.config.overrides import apply_override, translate_config_errors
from mmssod.config.schema import REQUIRED_KEYS, check_misspelled_keys, check_sections
from mmssod.errors import UserError


def load_config(
    path: str | Path,
    options: Mapping[str, Any] | None = None,
    data_root: str | Path | None = None,
) -> Config:
    """Load and validate a config file.

    Args:
        path: File path, or a package reference such as `mmssod::small/combined.py`.
        options: Overrides by dotted key.
        data_root: Override of `data.root`.
    """
    file = Path(resolve_config_reference(str(path), '')[0]).expanduser()
    if file.is_dir():
        raise UserError(
            f'{path} is a directory, expected a config file: pass the config first. A run stores '
            'its config as config.dump.py.'
        )
    if not file.is_file():
        raise UserError(f'There is no config file {path}.')
    # So that `custom_imports` finds modules in the directory of the config.
    if (directory := str(file.resolve().parent)) not in sys.path:
        sys.path.append(directory)
    with translate_config_errors(path):
        cfg = Config.fromfile(file, lazy_import=False)
    if isinstance(cfg.get('data'), dict):
        resolve_data_root(cfg.data, file.parent)  # For a run's config.dump.py.
    options = options or {}
    for key, value in options.items():
        apply_override(cfg, key, value, options)
    for key in (
        key for key in REQUIRED_KEYS if not cfg.get(key) or not isinstance(cfg[key], dict | list)
    ):
        raise UserError(
            f"{path} has no '{key}': inherit a recipe, as in _base_ = 'mmssod::small/combined.py'."
        )
    if data_root is not None:
        cfg.data.root = str(data_root)
    check_sections(cfg)
    for stage in ('train_cfg', 'test_cfg'):
        check_misspelled_keys(cfg, f'model.detector.{stage}')
    return cfg
