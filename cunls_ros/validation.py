"""Dataclass fields with a valid range or a set of choices, and their validation."""

from dataclasses import field, fields
from numbers import Integral, Real
from typing import Any

import numpy as np

_ACCEPTED_TYPES: dict[type, Any] = {bool: (bool, np.bool_), int: Integral, float: Real, str: str}


def make_range_field[T: (int, float)](
    default: T, low: float, high: float = 2**30, *, is_exclusive: bool = False, **metadata: str
) -> T:
    """A number from `low` to `high`. With `is_exclusive`, the bounds themselves are invalid."""
    return field(default=default, metadata={"range": (low, high), "is_exclusive": is_exclusive, **metadata})


def make_choice_field(default: str, choices: tuple[str, ...], **metadata: str) -> str:
    """One of `choices`, in any letter case."""
    return field(default=default, metadata={"choices": choices, **metadata})


def _validate_value(name: str, value: Any, value_type: type, metadata: Any) -> Any:
    if not isinstance(value, _ACCEPTED_TYPES[value_type]) or (isinstance(value, bool) and value_type is not bool):
        raise ValueError(f"parameter {name} must be of type {value_type.__name__}, got {value!r}")
    if "range" in metadata:
        (low, high), is_exclusive = metadata["range"], metadata.get("is_exclusive", False)
        if not (low < value < high if is_exclusive else low <= value <= high):
            bounds = f"{low} and {high}" + " (exclusive)" * is_exclusive
            raise ValueError(f"parameter {name} must be between {bounds}, got {value}")
    if choices := metadata.get("choices"):
        if not (matches := [choice for choice in choices if choice.lower() == str(value).lower()]):
            raise ValueError(f"parameter {name} must be one of {', '.join(choices)}, got {value!r}")
        value = matches[0]
    return value_type(value)


def validate_fields(instance: Any) -> None:
    """Checks each field of a dataclass whose default is a bool, int, float or str, and converts it to that type.

    Raises a ValueError that names the first invalid field. The dataclass may be frozen.
    """
    for item in fields(instance):
        if (value_type := type(item.default)) in _ACCEPTED_TYPES:
            value = _validate_value(item.name, getattr(instance, item.name), value_type, item.metadata)
            object.__setattr__(instance, item.name, value)
