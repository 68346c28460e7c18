"""Helpers for lists and dicts."""

from collections.abc import Iterable, Mapping
from typing import Any


def group_by_key[Key, Value](pairs: Iterable[tuple[Key, Value]]) -> dict[Key, list[Value]]:
    """Return the values of each key in `pairs`, with keys and values in order of occurrence."""
    groups: dict[Key, list[Value]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups


def to_list(entries: Any) -> list[Any]:
    """Normalize a config section (None, one dict, or a sequence of dicts) to a list."""
    return list(entries) if isinstance(entries, list | tuple) else [entries] if entries else []


def drop_none_values(entries: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return `entries` without the keys that a config disables by setting them to None."""
    return {name: entry for name, entry in (entries or {}).items() if entry is not None}
