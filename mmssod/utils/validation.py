"""Validation of config values and arguments. Every failure raises `UserError`."""

import math
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from mmssod.errors import UserError
from mmssod.utils.containers import drop_none_values


def format_suggestion(value: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """Return a sentence that suggests the closest of `choices` to `value`, or lists them all."""
    choices = sorted(choices)
    case_variants = [choice for choice in choices if choice.lower() == value.lower()]
    matches = case_variants or get_close_matches(value, choices, n=1, cutoff=cutoff)
    if matches:
        return f"Did you mean '{matches[0]}'?"
    return f'Choose from: {", ".join(choices)}.' if choices else 'There are none to choose from.'


def validate_number[Number: (int, float)](
    name: str, value: Number, low: float, high: float = math.inf
) -> Number:
    """Return `value`, requiring `low` <= `value` <= `high`."""
    if not isinstance(value, int | float) or not low <= value <= high:
        bounds = f'of at least {low}' if high == math.inf else f'from {low} to {high}'
        raise UserError(f'{name} must be a number {bounds}, not {value!r}.')
    return value


def validate_positive(name: str, value: object, high: float) -> float:
    """Return `value`, requiring 0 < `value` <= `high`."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= high:
        raise UserError(f'{name} must be a number above 0 and at most {high}, not {value!r}.')
    return value


def validate_integer(name: str, value: object, low: int = 1) -> int:
    """Return `value`, requiring an integer of at least `low`."""
    if isinstance(value, bool) or not isinstance(value, int) or value < low:
        raise UserError(f'{name} must be an integer of at least {low}, not {value!r}.')
    return value


def validate_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise UserError(f'{name} must be True or False, not {value!r}.')
    return value


def validate_path(name: str, value: object) -> str:
    """Return `value` as a string, with `~` expanded."""
    # --cfg-options parses a directory named 2024 as an integer.
    if isinstance(value, bool) or not isinstance(value, str | os.PathLike | int):
        raise UserError(f'{name} must be a path, not {value!r}.')
    return os.path.expanduser(str(value))


def validate_choice(name: str, value: str, choices: Collection[str]) -> str:
    if value not in list(choices):
        raise UserError(f'{name} cannot be {value!r}. {format_suggestion(str(value), choices)}')
    return value


def validate_keys(name: str, keys: Iterable[str], known_keys: Collection[str]) -> None:
    for key in keys:
        if key not in known_keys:
            public_keys = [known_key for known_key in known_keys if not known_key.startswith('_')]
            raise UserError(
                f"Nothing reads the key '{key}' in {name}. {format_suggestion(key, public_keys)}"
            )


def validate_section(
    name: str,
    section: Any,
    known_keys: Collection[str] | None = None,
    required: Collection[str] = (),
) -> dict[str, Any]:
    """Validate the keys of a config section, and return its entries that are not None.

    Args:
        name: Dotted key of `section`, for error messages.
        section: Config value, which must be a mapping.
        known_keys: Allowed keys; None allows any key.
        required: Keys that must have a value other than None.
    """
    if not isinstance(section, Mapping):
        raise UserError(f'{name} must be a dict(...), not {section!r}.')
    if known_keys is not None:
        validate_keys(name, map(str, section), known_keys)
    for key in required:
        if section.get(key) is None:
            raise UserError(f'{name}.{key} is missing: set it in the config.')
    return drop_none_values(section)


def validate_bounds[Number: (int, float)](
    name: str, bounds: Sequence[Number], low: float, high: float = math.inf
) -> tuple[Number, Number]:
    """Return `bounds` as (min, max), requiring `low` <= min <= max <= `high`."""
    if not isinstance(bounds, list | tuple) or len(bounds) != 2:
        raise UserError(f'{name} must be two numbers (min, max), not {bounds!r}.')
    minimum = validate_number(name, bounds[0], low, high)
    return minimum, validate_number(f'The upper bound of {name}', bounds[1], minimum, high)


def validate_choices(name: str, values: Sequence[str], choices: Collection[str]) -> list[str]:
    """Return `values` as a list, requiring a non-empty sequence of names from `choices`."""
    if not isinstance(values, list | tuple) or not values:
        raise UserError(f'{name} must list one or more of {", ".join(choices)}, not {values!r}.')
    return [validate_choice(f'One of {name}', value, choices) for value in values]
