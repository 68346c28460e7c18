"""Registries, in which a config's `type` is looked up."""

import inspect
from collections.abc import Callable
from importlib import import_module
from typing import Any

from mmssod.errors import UserError
from mmssod.utils.validation import validate_choice, validate_keys, validate_section

REGISTERED_PACKAGES = ('mmssod.datasets', 'mmssod.models', 'mmssod.engine.hooks')


def register_all_modules() -> None:
    """Import every package that registers classes in MMDetection's registries."""
    for package in REGISTERED_PACKAGES:
        import_module(package)


class Registry:
    """A registry for the packages that import neither PyTorch nor mmengine."""

    def __init__(self) -> None:
        self.module_dict: dict[str, type] = {}

    def register_module[Class: type](self, force: bool = False) -> Callable[[Class], Class]:
        """Return a decorator that registers a class under its name, as mmengine's does.

        Args:
            force: Whether to replace a registered class of the same name.
        """

        def register_class(cls: Class) -> Class:
            if cls.__name__ in self.module_dict and not force:
                raise UserError(
                    f"'{cls.__name__}' is already registered: rename the class, or pass force=True."
                )
            self.module_dict[cls.__name__] = cls
            return cls

        return register_class

    def build(self, cfg: Any, config_key: str) -> Any:
        """Instantiate the class that `cfg['type']` names, with the other entries as arguments.

        Args:
            cfg: Config entry. Keys set to None are omitted, so an override that changes `type`
                can disable the keys of the inherited type.
            config_key: Dotted key of `cfg`, for error messages.
        """
        known_keys = {'type'}.union(*map(get_init_parameters, self.module_dict.values()))
        arguments = validate_section(config_key, cfg, None, ['type'])
        name = validate_choice(f'{config_key}.type', arguments.pop('type'), self.module_dict)
        validate_keys(config_key, map(str, cfg), known_keys)
        cls = self.module_dict[name]
        required = [
            parameter.name
            for parameter in inspect.signature(cls).parameters.values()
            if parameter.default is parameter.empty
            and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        ]
        return cls(**validate_section(config_key, arguments, get_init_parameters(cls), required))


def get_init_parameters(cls: type) -> set[str]:
    """Return the `__init__` parameter names of `cls`, following `**kwargs` through its MRO."""
    names: set[str] = set()
    for parent in cls.__mro__:
        if '__init__' not in vars(parent):
            continue
        parameters = list(inspect.signature(vars(parent)['__init__']).parameters.values())[1:]
        names |= {p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
            break
    return names
