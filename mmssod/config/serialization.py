"""Serialize plain values to config source code, escaping strings against substitution."""

import re
from collections.abc import Mapping
from keyword import iskeyword
from typing import Any

MAX_LINE_WIDTH = 100
INDENT = ' ' * 4


def format_assignment(name: str, value: Any) -> str:
    """Return the source of the statement `name = value`, wrapped at `MAX_LINE_WIDTH`."""
    return f'{name} = {_format_value(value, "", len(name) + 3)}\n'


def _format_value(value: Any, indent: str, start_column: int) -> str:
    """Format `value` on one line if it fits after `start_column`, otherwise on several."""
    if isinstance(value, str):
        # mmengine substitutes {{ ... }} anywhere in a config's source, even inside a string.
        return re.sub(r'(?<=\{)\{', r'\\x7b', repr(value))
    if isinstance(value, float):
        return repr(value) if abs(value) < float('inf') else f"float('{value}')"
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and key.isidentifier() and not iskeyword(key) for key in value):
            prefix, suffix, entries = 'dict(', ')', [(f'{key}=', value[key]) for key in value]
        else:
            prefix, suffix, entries = (
                '{ ',
                '}',
                [(f'{_format_value(k, "", 0)}: ', value[k]) for k in value],
            )
    elif isinstance(value, list | tuple):
        prefix, suffix = (
            '[]' if isinstance(value, list) else ('(', ',)' if len(value) == 1 else ')')
        )
        entries = [('', item) for item in value]
    else:
        return repr(value)

    inner_indent = indent + INDENT
    items = [
        key + _format_value(item, inner_indent, len(inner_indent + key)) for key, item in entries
    ]
    line = prefix + ', '.join(items) + suffix
    if not items or ('\n' not in line and start_column + len(line) < MAX_LINE_WIDTH):
        return line
    if not isinstance(value, Mapping) and not any(isinstance(item, Mapping) for item in value):
        items = _wrap_items(items, MAX_LINE_WIDTH - len(inner_indent))
    return prefix + ','.join(f'\n{inner_indent}{item}' for item in items) + suffix


def _wrap_items(items: list[str], width: int) -> list[str]:
    """Join `items` with commas into lines shorter than `width`."""
    lines = items[:1]
    for item in items[1:]:
        if len(lines[-1]) + len(item) + 4 < width:
            lines[-1] += f', {item}'
        else:
            lines.append(item)
    return lines
