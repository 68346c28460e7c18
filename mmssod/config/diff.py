"""Parsing a dumped config without executing it, and traversing and comparing configs."""

import ast
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

FOLD_KEY, SEED_KEY = 'data.fold', 'randomness.seed'
# These keys affect where a run is stored and how it is monitored, but not its result.
RESULT_NEUTRAL_KEYS = (
    *('work_dir', 'resume', 'log_level', 'log_processor', 'visualizer', 'env_cfg.dist_cfg'),
    *('default_hooks.logger', 'default_hooks.checkpoint', 'train_cfg.val_interval', 'val_cfg'),
    *('train_dataloader.num_workers', 'val_dataloader', 'test_cfg'),
)


def _parse_expression(node: ast.expr) -> Any:
    """Convert literals and `dict` calls, with lists for tuples. Other code becomes its source."""
    match node:
        case ast.Call(func=ast.Name(id='dict'), args=[argument], keywords=[]):
            return _parse_expression(argument)
        case ast.Call(func=ast.Name(id='dict'), args=[], keywords=keywords):
            return {keyword.arg: _parse_expression(keyword.value) for keyword in keywords}
        case ast.Dict(keys=keys, values=values):
            return {
                str(key and _parse_expression(key)): _parse_expression(value)
                for key, value in zip(keys, values)
            }
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_parse_expression(item) for item in items]
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return ast.unparse(node)


def parse_config(source: str | bytes) -> dict[str, Any]:
    """Parse a dumped config into nested dicts and lists.

    Raises:
        SyntaxError, ValueError: if `source` is not a sequence of assignments.
    """
    config = {}
    for statement in ast.parse(source).body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                config[name] = _parse_expression(value)
            case _:
                raise ValueError(f'line {statement.lineno} is not an assignment')
    return config


def walk_config(node: Any, key: str = '') -> Iterator[tuple[str, Any]]:
    """Yield `(key, node)` and then each descendant with its dotted key, depth first.

    A list or tuple is a leaf unless it contains a mapping; its items' keys are their indices.
    """
    yield key, node
    for name, child in _get_children(node) or ():
        yield from walk_config(child, f'{key}.{name}' if key else str(name))


def _get_children(node: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(node, list | tuple) and any(isinstance(item, Mapping) for item in node):
        return enumerate(node)
    return node.items() if isinstance(node, Mapping) else None


def flatten_config(config: Any, root_key: str = '') -> dict[str, Any]:
    """Return the leaves of `config` by dotted key, with lists for tuples and without None."""
    return {
        key: list(node) if isinstance(node, tuple) else node
        for key, node in walk_config(config, root_key)
        if node is not None and _get_children(node) is None
    }


def is_in_sections(key: str, sections: Collection[str]) -> bool:
    """Return whether the dotted `key` is one of `sections` or nested in one."""
    return f'{key}.'.startswith(tuple(f'{section}.' for section in sections))


def find_changed_keys(
    first: Mapping[str, Any], second: Mapping[str, Any], ignored: Collection[str] = ()
) -> list[str]:
    """Return the sorted keys whose values differ between two flattened configs.

    Args:
        ignored: Keys to skip, with all keys nested in them.
    """
    return sorted(
        key
        for key in first.keys() | second.keys()
        if first.get(key) != second.get(key) and not is_in_sections(key, ignored)
    )


def diff_settings(
    first: Mapping[str, Any], second: Mapping[str, Any], ignored: Collection[str] = ()
) -> list[str]:
    """Return `find_changed_keys` without the keys that cannot affect a run's result."""
    return find_changed_keys(first, second, (*RESULT_NEUTRAL_KEYS, *ignored))


def find_overrides(expected: Mapping[str, Any], inherited: Mapping[str, Any]) -> dict[str, Any]:
    """Return the nested entries of `expected` that a config inheriting `inherited` must set."""
    overrides = {}
    for key, value in expected.items():
        if isinstance(value, Mapping) and key in inherited and '_delete_' not in value:
            if nested := find_overrides(value, inherited[key]):
                overrides[key] = nested
        elif key not in inherited or value != inherited[key]:
            overrides[key] = value
    return overrides


def format_diff(keys: list[str], first: Mapping[str, Any], second: Mapping[str, Any]) -> str:
    """Format the first of `keys` with both of its values, and count the others."""
    suffix = f' and {len(keys) - 1} more' if len(keys) > 1 else ''
    return f'{keys[0]} ({first.get(keys[0])!r} against {second.get(keys[0])!r}){suffix}'
