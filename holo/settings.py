"""Nested settings dataclasses with validated overrides by dotted name. Imports no heavy library."""

import math
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import Field, dataclass, field, fields, is_dataclass
from functools import reduce
from typing import Any, Self

from holo.errors import InputError, suggest_name

_BOOLEANS_BY_TEXT = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def choice_field(default: str, *alternatives: str) -> str:
    return field(default=default, metadata={"choices": (default, *alternatives)})


def fraction_field(default: float) -> float:
    """Declare a setting in the interval (0, 1]."""
    return field(default=default, metadata={"is_fraction": True})


def non_negative_field[Value](default: Value) -> Value:
    """Declare a numeric setting that may be 0. Any other numeric setting must be positive."""
    return field(default=default, metadata={"allows_zero": True})


def signed_field(default: float) -> float:
    """Declare a numeric setting that may have any finite value."""
    return field(default=default, metadata={"is_signed": True})


@dataclass
class RunSettings:
    """The root of each command's settings."""

    seed: int = non_negative_field(0)
    """Seed of all random sampling."""
    device: str = choice_field("auto", "cpu", "cuda")
    """Device for tensor computations: `cpu`, `cuda`, or `auto` for a CUDA GPU if one is available."""

    def to_flat_dict(self) -> dict[str, Any]:
        return dict(flatten_settings(self, ""))

    def with_overrides(self, overrides: Mapping[str, Any]) -> Self:
        return apply_overrides(self, overrides)


def apply_overrides[Value](settings: Value, overrides: Mapping[str, Any], prefix: str = "") -> Value:
    """Return a copy of `settings` with validated `overrides`, whose values may be text.

    `prefix` precedes each setting name in error messages.
    """
    result, known_settings = deepcopy(settings), dict(flatten_settings(settings, prefix))
    for relative_name, value in overrides.items():
        if (name := prefix + relative_name) not in known_settings:
            suffix_matches = [key for key in known_settings if key.endswith(f".{name}")]
            hint = (
                f"Did you mean {suffix_matches[0]!r}?"
                if suffix_matches
                else suggest_name(name, known_settings)
            )
            raise InputError(f"There is no setting {name!r}. {hint}")
        *path, field_name = relative_name.split(".")
        group: Any = reduce(getattr, path, result)
        declaration = next(setting for setting in fields(group) if setting.name == field_name)
        setattr(group, field_name, _parse_setting(name, value, declaration))
    return result


def flatten_settings(group: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield the dotted name, after `prefix`, and the value of each setting in `group`."""
    for setting in fields(group):
        value = getattr(group, setting.name)
        if is_dataclass(value):
            yield from flatten_settings(value, f"{prefix}{setting.name}.")
        else:
            yield prefix + setting.name, value


def _parse_setting(name: str, value: Any, declaration: Field[Any]) -> Any:
    """Convert `value` to the type of the setting's default, and check the constraints in its metadata."""

    def build_error(expected: str) -> InputError:
        return InputError(f"The setting {name} must be {expected}, not {value!r}.")

    value_type: type = type(declaration.default)
    constraints = declaration.metadata
    if value_type is bool:
        if str(value).lower() not in _BOOLEANS_BY_TEXT:
            raise build_error("true or false")
        return _BOOLEANS_BY_TEXT[str(value).lower()]
    if value_type is str:
        if (choices := constraints.get("choices")) and value not in choices:
            raise build_error(f"{', '.join(choices[:-1])} or {choices[-1]}")
        return str(value)
    try:
        number = value_type(str(value))
    except ValueError:
        raise build_error("a whole number" if value_type is int else "a number") from None
    if "is_signed" in constraints:
        if not math.isfinite(number):
            raise build_error("a finite number")
        return number
    if "is_fraction" in constraints and not 0 < number <= 1:
        raise build_error("above 0 and at most 1")
    if (
        not math.isfinite(number)
        or not 0 <= number < 2**40
        or (number == 0 and "allows_zero" not in constraints)
    ):
        raise build_error("from 0 to 10^12" if "allows_zero" in constraints else "above 0 and at most 10^12")
    return number
