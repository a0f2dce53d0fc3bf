"""Validation of scalar arguments. Each error names the argument, its value and what would work."""

import numbers
import operator
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpusample.util.quantities import reject_mask_or_units

#: An integer, which may be written as a float such as 1e9.
type Count = int | float | np.integer[Any]
type Size = Count | tuple[Count, ...] | list[int]


def _get_scalar(name: str, value: object, message: str) -> Any:
    """Return a real number, or the one in a 0-d array. Otherwise raise TypeError(message)."""
    if type(value) is float:
        return value
    reject_mask_or_units(name, value)
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool | np.timedelta64) or not isinstance(value, numbers.Real):
        raise TypeError(message)
    return value


def validate_integer(name: str, value: object, minimum: int = 0) -> int:
    """Return `value` as an int. A float with an integer value is accepted."""
    if type(value) is int and value >= minimum:
        return value
    message = f"{name} must be an integer of at least {minimum}, not {value!r}"
    scalar = _get_scalar(name, value, message)
    if not isinstance(scalar, numbers.Integral):
        if not float(scalar).is_integer():
            raise ValueError(message)
        scalar = int(scalar)
    if scalar < minimum:
        raise ValueError(message)
    return operator.index(scalar)


def validate_shape(size: object) -> tuple[int, ...]:
    if type(size) is int and size >= 0:  # The usual case, in a call that takes microseconds.
        return (size,)
    if isinstance(size, tuple | list):
        return tuple(validate_integer("each length in size", length) for length in size)
    return (validate_integer("size", size),)


def validate_positive(name: str, value: object) -> float:
    message = f"{name} must be a positive, finite scalar, not {value!r}"
    scalar = float(_get_scalar(name, value, message))
    if not 0 < scalar < np.inf:
        raise ValueError(message)
    return scalar


def validate_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def validate_bool(name: str, value: object) -> bool:
    if type(value) not in (bool, np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def validate_float_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    message = f"dtype must be 'float32' or 'float64', not {dtype!r}"
    try:
        parsed: np.dtype[Any] = np.dtype(dtype)
    except TypeError:
        raise ValueError(message) from None
    if parsed not in (np.float32, np.float64):
        raise ValueError(message)
    return parsed
