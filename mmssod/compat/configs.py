"""`mmssod::` and `mmdet::` in a config's `_base_`.

mmengine cannot find `mmssod`, and locates `mmdet` with `pkg_resources`, which setuptools dropped.
"""

from importlib.util import find_spec
from pathlib import Path

from mmengine.config import Config

_original_get_cfg_path = Config._get_cfg_path


def get_config_directory(package: str = 'mmssod') -> Path:
    spec = find_spec(package)
    assert spec is not None and spec.origin is not None
    directory = Path(spec.origin).parent
    if package != 'mmssod':
        return directory / '.mim' / 'configs'
    # Inside the package in a wheel, beside it in a checkout.
    return (directory if (directory / 'configs').is_dir() else directory.parent) / 'configs'


def resolve_config_reference(path: str, including_file: str) -> tuple[str, str | None]:
    """Return the file that a `_base_` entry names, and the registry scope of its types."""
    package, separator, relative_path = path.partition('::')
    if separator and package in ('mmssod', 'mmdet'):
        return str(get_config_directory(package) / relative_path), None
    return _original_get_cfg_path(path, including_file)


def install() -> None:
    Config._get_cfg_path = staticmethod(resolve_config_reference)  # type: ignore[method-assign,assignment]
