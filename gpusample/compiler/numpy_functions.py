"""NumPy functions that are traced as several primitives."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from gpusample.compiler.ops import Op, Value
from gpusample.compiler.table_functions import trace_interp, trace_searchsorted
from gpusample.compiler.tracer import (
    Tracer,
    apply_op,
    as_float,
    is_boolean,
    to_python_scalar,
)

MAX_EXPANDED_POWER = 16


def _is_finite(x: Value) -> Value:
    number = as_float(x)
    difference = number - number
    return difference == difference


def _convert_to_bool(x: Value) -> Value:
    if isinstance(x, Tracer):
        return x if is_boolean(x) else x != 0
    return bool(to_python_scalar(x))


def _where(condition: Value, a: Value, b: Value) -> Value:
    condition = _convert_to_bool(condition)
    if isinstance(condition, Tracer):
        return apply_op(Op.SELECT, condition, a, b)
    selected = a if condition else b
    return selected if is_boolean(a) and is_boolean(b) else as_float(selected)


def _invert(x: Value) -> Value:
    return x ^ (~x.dtype.type(0)).item()


def multiply_repeatedly(base: Value, exponent: int) -> Value:
    """Return `base ** exponent` for a positive integer `exponent`, by repeated squaring."""
    factors = []
    while exponent:
        if exponent & 1:
            factors.append(base)
        if exponent := exponent >> 1:
            base = base * base
    return functools.reduce(operator.mul, factors)


def _power(base: Value, exponent: Value) -> Value:
    """Expand small integer and half-integer exponents to products, at 1/4 of the cost of pow."""
    doubled_exponent = (
        math.nan if isinstance(exponent, Tracer) else 2.0 * to_python_scalar(exponent)
    )
    if not (doubled_exponent.is_integer() and 0 < abs(doubled_exponent) <= 2 * MAX_EXPANDED_POWER):
        return apply_op(Op.POWER, base, exponent)
    integer_part, has_half = divmod(int(abs(doubled_exponent)), 2)
    base = as_float(base)
    product = multiply_repeatedly(base, integer_part) if integer_part else np.sqrt(base)
    product = np.sqrt(base) * product if integer_part and has_half else product
    return product if doubled_exponent > 0 else 1.0 / product


def _divide_with_remainder(x: Value, y: Value) -> tuple[Value, Value]:
    """Return the truncated remainder, and whether flooring lowers the quotient by 1."""
    remainder = np.fmod(x, y)
    return remainder, (remainder != 0) & ((remainder < 0) != (y < 0))


def _remainder(x: Value, y: Value) -> Value:
    remainder, needs_adjustment = _divide_with_remainder(x, y)
    return np.copysign(np.where(needs_adjustment, remainder + y, remainder), y)


def _floor_divide(x: Value, y: Value) -> Value:
    x, y = as_float(x), as_float(y)
    remainder, needs_adjustment = _divide_with_remainder(x, y)
    return _where(
        y == 0, x / y, np.copysign(np.rint((x - remainder) / y) - needs_adjustment, x / y)
    )


def _full_like(x: Value, fill_value: Value) -> Value:
    fill_value = _convert_to_bool(fill_value) if is_boolean(x) else as_float(fill_value)
    return _where(x == x, fill_value, fill_value)


def _clip(
    x: Value, a_min: Value = None, a_max: Value = None, *, min: Value = None, max: Value = None
) -> Value:
    for bound, clamp in ((a_min, np.maximum), (min, np.maximum), (a_max, np.minimum)):
        x = x if bound is None else clamp(x, bound)
    return x if max is None else np.minimum(x, max)


def _sinc(x: Value) -> Value:
    return np.where(x == 0, 1.0, apply_op(Op.SIN_TURNS, 0.5 * x) / (np.pi * x))


def _round(x: Value, decimals: int = 0) -> Value:
    return np.rint(x * 10.0**decimals) / 10.0**decimals if decimals else np.rint(x)


def _select(conditions: Sequence[Value], choices: Sequence[Value], default: Value = 0) -> Value:
    for condition, choice in reversed(list(zip(conditions, choices, strict=True))):
        default = _where(condition, choice, default)
    return default


def _polyval(p: Iterable[Value], x: Value) -> Value:
    return functools.reduce(lambda total, coefficient: total * x + coefficient, p, 0.0 * x)


def _logaddexp(a: Value, b: Value) -> Value:
    return np.where(a == b, a + math.log(2), np.maximum(a, b) + np.log1p(np.exp(-abs(a - b))))


#: NumPy functions that are built from the primitives, by name.
COMPOSITES: dict[str, Callable[..., Value]] = dict(  # noqa: C408
    where=_where,
    select=_select,
    clip=_clip,
    sinc=_sinc,
    interp=trace_interp,
    searchsorted=trace_searchsorted,
    polyval=_polyval,
    round=_round,
    around=_round,
    invert=_invert,
    power=_power,
    float_power=_power,
    remainder=_remainder,
    logaddexp=_logaddexp,
    floor_divide=_floor_divide,
    greater=lambda a, b: np.less(b, a),
    greater_equal=lambda a, b: np.less_equal(b, a),
    logical_and=lambda a, b: _convert_to_bool(a) & _convert_to_bool(b),
    logical_or=lambda a, b: _convert_to_bool(a) | _convert_to_bool(b),
    logical_xor=lambda a, b: _convert_to_bool(a) ^ _convert_to_bool(b),
    logical_not=lambda x: _convert_to_bool(x) ^ True,
    positive=lambda x: x,
    conjugate=lambda x: x if not is_boolean(x) else as_float(x),
    real=lambda x: x,
    imag=lambda x: _full_like(x, 0.0),
    angle=lambda x: np.arctan2(0.0, x),
    fabs=lambda x: np.absolute(as_float(x)),
    square=lambda x: x * (as_float(x) if is_boolean(x) else x),
    reciprocal=lambda x: 1.0 / x,
    sign=lambda x: np.where(x > 0, 1.0, np.where(x < 0, -1.0, abs(x))),
    heaviside=lambda x, value_at_zero: np.where(x == 0, value_at_zero, np.maximum(np.sign(x), 0.0)),
    isnan=lambda x: x != x,
    # Each compares a value with itself, which a walk's stop condition may do with a NaN.
    isinf=lambda x: (x == x) & ~_is_finite(x),
    isfinite=_is_finite,
    deg2rad=lambda x: x * (np.pi / 180),
    radians=lambda x: x * (np.pi / 180),
    rad2deg=lambda x: x * (180 / np.pi),
    degrees=lambda x: x * (180 / np.pi),
    zeros_like=lambda x: _full_like(x, 0.0),
    ones_like=lambda x: _full_like(x, 1.0),
    full_like=_full_like,
)
