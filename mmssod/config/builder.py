"""Build registered classes from configs, raising `UserError` for invalid entries."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from mmengine.registry import Registry
from torch import nn

from mmssod.errors import UserError
from mmssod.utils.registry import get_init_parameters
from mmssod.utils.validation import format_suggestion, validate_keys


def _forwards_kwargs(cls: type) -> bool:
    """Return whether `cls` forwards `**kwargs` to an object it builds, like `RandomResize`."""
    initializers = [
        vars(parent)['__init__'] for parent in cls.__mro__[:-1] if '__init__' in vars(parent)
    ]
    accepts_kwargs = bool(initializers) and all(
        inspect.getfullargspec(initializer).varkw for initializer in initializers
    )
    return accepts_kwargs and not issubclass(cls, nn.Module)


def _get_registered_names(registry: Registry | None, base_class: type) -> list[str]:
    if registry is None:
        return []
    members = registry.module_dict.items()
    names = [name for name, cls in members if inspect.isclass(cls) and issubclass(cls, base_class)]
    return names + _get_registered_names(registry.parent, base_class)


def validate_build_config(
    registry: Registry, cfg: Any, config_key: str, base_class: type = object
) -> None:
    """Validate the `type` and the keys of `cfg` without instantiating it.

    Args:
        registry: Registry in which `cfg['type']` is looked up.
        cfg: Config entry to validate.
        config_key: Dotted key of `cfg`, for error messages.
        base_class: Class that the type must subclass.
    """
    if not isinstance(cfg, Mapping) or 'type' not in cfg:
        raise UserError(
            f"{config_key} has no type: expected dict(type='...'), got {cfg!r}. Add a type, or "
            'check the spelling of the key.'
        )
    cls = registry.get(cfg['type']) if isinstance(cfg['type'], str) else cfg['type']
    if not (inspect.isclass(cls) and issubclass(cls, base_class)):
        raise UserError(
            f"{config_key} cannot be of type '{cfg['type']}'. "
            + format_suggestion(str(cfg['type']), _get_registered_names(registry, base_class))
        )
    if not _forwards_kwargs(cls):
        validate_keys(config_key, cfg, get_init_parameters(cls) | {'type', '_scope_'})


def build_from_registry(
    registry: Registry, cfg: Any, config_key: str, base_class: type = object
) -> Any:
    """Validate `cfg` with `validate_build_config` and return `registry.build(cfg)`."""
    validate_build_config(registry, cfg, config_key, base_class)
    try:
        with registry.switch_scope_and_registry('mmdet'):
            return registry.build(dict(cfg))
    except (TypeError, KeyError) as error:
        # In nested MMDetection modules, only the message identifies a config error.
        config_error_pattern = (
            r'unexpected keyword argument|required positional argument|is not in the .* registry'
        )
        if not re.search(config_error_pattern, str(error)):
            raise
        raise UserError(
            f'{config_key} cannot be built: {str(error.args[0]).split(". ")[0]}.'
        ) from error
