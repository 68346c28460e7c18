"""Parsing `--cfg-options`, and applying them to a config."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mmengine.config import Config, ConfigDict, DictAction
from mmengine.utils import import_modules_from_strings

from mmssod.config.schema import (
    SECTION_KEYS,
    TOP_LEVEL_KEYS,
    UNSUPPORTED_KEYS,
    make_unsupported_key_error,
)
from mmssod.errors import UserError
from mmssod.utils.registry import get_init_parameters, register_all_modules
from mmssod.utils.validation import validate_keys

# The consumers of these sections validate their keys.
SELF_VALIDATING_SECTIONS = (
    'data',
    'val_evaluator',
    'model.semi_test_cfg',
    'optim_wrapper.paramwise_cfg',
)
# Keys accepted in addition to the parameters of `type`, by the key of the dict or of its parent.
EXTRA_KEYS = {
    'default_hooks': ('priority',),
    'custom_hooks': ('priority',),
    'views': ('pipeline', 'base', 'keep_base', 'min_visible'),
    'norm_cfg': ('requires_grad',),
    'init_cfg': ('checkpoint', 'prefix'),
}
REGISTRY_NAMES = (
    *('MODELS', 'HOOKS', 'OPTIMIZERS', 'PARAM_SCHEDULERS', 'TASK_UTILS', 'DATA_SAMPLERS'),
    *('TRANSFORMS', 'VISUALIZERS', 'VISBACKENDS', 'WEIGHT_INITIALIZERS'),
)


def parse_options(options: Sequence[str]) -> dict[str, Any]:
    """Parse the KEY=VALUE arguments of `--cfg-options` with OpenMMLab's syntax."""
    overrides = {}
    for option in options:
        key, separator, value = option.partition('=')
        if not separator:
            raise UserError(f"--cfg-options takes KEY=VALUE with no spaces, not '{option}'.")
        try:
            overrides[key] = DictAction._parse_iterable(value)
        except (AssertionError, IndexError) as error:
            raise UserError(
                f"The value of '{option}' is empty or has unmatched brackets."
            ) from error
    return overrides


@contextmanager
def translate_config_errors(source: str | Path) -> Iterator[None]:
    """Convert any exception raised while reading `source` to a one-line `UserError`."""
    try:
        yield
    except Exception as error:  # A config is a program, and can raise anything.
        cause = error.__cause__ or error.__context__ if isinstance(error, ImportError) else None
        reason = str(cause or error).strip().partition('\n')[0].rstrip('.')
        # mmengine parses a temporary copy, whose path means nothing to the user.
        reason = re.sub(r'There are syntax errors in config file \S+: |<unknown>, ', '', reason)
        raise UserError(f'{source} cannot be read: {type(error).__name__}: {reason}.') from error


def _get_accepted_keys(node: Mapping[str, Any], parts: Sequence[str]) -> set[str]:
    """Return the keys of `node` and the parameters of the class that its `type` names."""
    from mmdet import registry

    register_all_modules()
    owner_key = parts[0] if len(parts) == 2 else parts[-1]
    keys = {*node, *EXTRA_KEYS.get(owner_key, ())}
    if isinstance(node.get('type'), str):
        for name in REGISTRY_NAMES:
            if isinstance(cls := getattr(registry, name).get(node['type']), type):
                keys |= get_init_parameters(cls)
    return keys


def _validate_new_key(node: dict, parts: list[str], options: Mapping[str, Any]) -> None:
    """Reject the new key `parts[-1]` of `node` unless a consumer accepts it."""
    key, parent_key = '.'.join(parts), '.'.join(parts[:-1])
    if parent_key in SECTION_KEYS:
        validate_keys(parent_key, parts[-1:], SECTION_KEYS[parent_key])
    elif not any(f'{parent_key}.'.startswith(f'{name}.') for name in SELF_VALIDATING_SECTIONS):
        # A new entry, such as a term, is given as a complete dict or with its type.
        is_new_entry = isinstance(options.get(key), Mapping) or any(
            option_key.startswith(f'{key}.') and option_key.endswith('.type')
            for option_key in options
        )
        if parts[-1] != 'type' and not (is_new_entry and 'type' not in node):
            typed_node = (
                {**node, 'type': options[f'{parent_key}.type']}
                if f'{parent_key}.type' in options
                else node
            )
            validate_keys(parent_key, parts[-1:], _get_accepted_keys(typed_node, parts[:-1]))


def apply_override(cfg: Config, key: str, value: Any, options: Mapping[str, Any]) -> None:
    """Set the dotted `key` of `cfg`. `options`, all the overrides, may supply a new `type`."""
    parts = key.split('.')
    if parts[0] not in UNSUPPORTED_KEYS:
        validate_keys('the config', parts[:1], TOP_LEVEL_KEYS)
    elif value is not None:
        raise make_unsupported_key_error(parts[0])
    node: Any = cfg._cfg_dict
    for depth, part in enumerate(parts):
        parent_key = '.'.join(parts[:depth])
        subscript: Any = part
        if isinstance(node, list):
            if not part.isdigit() or int(part) >= len(node):
                raise UserError(
                    f"{parent_key} is a list: expected an index below {len(node)}, got '{part}'."
                )
            subscript = int(part)
        elif not isinstance(node, dict):
            raise UserError(
                f"{parent_key} is {node!r}, which has no key '{part}': set {parent_key} itself."
            )
        elif depth and part not in node:
            _validate_new_key(node, parts[: depth + 1], options)
            # A source that is set to None is not validated later.
            if value is None and parent_key == 'data.unlabeled':
                validate_keys(parent_key, [part], node)
        if depth == len(parts) - 1:
            node[subscript] = value
        else:
            if isinstance(node, dict) and node.get(subscript) is None:
                node[subscript] = ConfigDict()
            node = node[subscript]
    if key == 'custom_imports.imports':  # mmengine has imported only those in the file.
        with translate_config_errors(key):
            import_modules_from_strings(list(value) if isinstance(value, tuple) else value)
