"""Checks on plain Python values."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from ..._errors import ArgumentError, ArgumentTypeError

MAX_ROWS = 2**20
MAX_KEYS = 2**24
MAX_SPLITS = 256
_FLOAT32_MAX = 3.4e38


def integer(name: str, value: Any, low: int = 1, high: int | None = None) -> int:
    # `int` comes first, since an abstract class is slow to test for.
    is_integer = isinstance(value, (int, Integral)) and not isinstance(value, bool)
    if is_integer and low <= int(value) and (high is None or int(value) <= high):
        return int(value)
    wanted = f"{name} must be an integer from {low} " + ("up" if high is None else f"to {high}")
    if not is_integer:
        raise ArgumentTypeError(f"{wanted}, got {value!r}")
    raise ArgumentError(f"{wanted}, got {value}")


def real(name: str, value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, (float, Real)):
        raise ArgumentTypeError(f"{name} must be a number, got {type(value).__name__}")
    return value


def number(name: str, value: Any) -> float:
    if not abs(real(name, value)) <= _FLOAT32_MAX:
        raise ArgumentError(f"{name} must be finite in float32, got {value}")
    return float(value)


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ArgumentTypeError(f"{name} must be True or False, got {value!r}")
    return value


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    """One of `choices`, forgiving letter case and surrounding spaces."""
    if isinstance(value, str) and value.strip().lower() in choices:
        return value.strip().lower()
    error = ArgumentError if isinstance(value, str) else ArgumentTypeError
    raise error(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
