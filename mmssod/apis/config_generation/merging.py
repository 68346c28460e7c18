"""Merging config sections, and finding the overrides that produce one from another."""

from collections.abc import Mapping, MutableMapping
from copy import deepcopy
from typing import Any

from mmengine import Config


def merge_overrides(inherited: Mapping[str, Any], overrides: Mapping[str, Any]) -> Any:
    """Return a copy of `inherited` with `overrides` applied as a child config's are."""
    return Config._merge_a_into_b(deepcopy(dict(overrides)), deepcopy(dict(inherited)))


def mark_replaced_sections(expected: Any, inherited: Any) -> Any:
    """Return `expected` with `_delete_` in each section that merging could not produce."""
    if not isinstance(expected, Mapping):
        return expected
    if isinstance(inherited, Mapping) and inherited.get('init_cfg'):
        expected = {**expected, 'init_cfg': expected.get('init_cfg')}
    if not isinstance(inherited, Mapping) or inherited.keys() - expected.keys():
        return dict(_delete_=True, **expected)
    return {
        key: mark_replaced_sections(value, inherited[key]) if key in inherited else value
        for key, value in expected.items()
    }


def apply_differences(
    target: MutableMapping[str, Any], old: Mapping[str, Any], new: Mapping[str, Any]
) -> None:
    """Make the changes to `target` that turn `old` into `new`."""
    for key in old.keys() - new.keys():
        target.pop(key, None)
    for key, value in new.items():
        if all(isinstance(section.get(key), Mapping) for section in (target, old, new)):
            apply_differences(target[key], old[key], value)
        elif key not in old or old[key] != value:
            target[key] = value
