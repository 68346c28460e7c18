"""Locating a config's `custom_imports`, which its copy in a run directory cannot find."""

import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmssod.utils.containers import to_list


def get_custom_module_names(cfg: Mapping[str, Any]) -> list[str]:
    """Return the dotted names in `custom_imports.imports`."""
    return list(map(str, to_list((cfg.get('custom_imports') or {}).get('imports'))))


def get_import_directories(cfg: Mapping[str, Any]) -> list[str]:
    """Return the `sys.path` entries that supplied `custom_imports`, except for site-packages."""
    directories = []
    for name in get_custom_module_names(cfg):
        if file := getattr(sys.modules.get(name), '__file__', None):
            path = Path(file).absolute()
            directories.append(str(path.parents[name.count('.') + (path.stem == '__init__')]))
    return [path for path in dict.fromkeys(directories) if path != sysconfig.get_path('purelib')]
