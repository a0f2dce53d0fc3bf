"""NumPy's integer semantics for traced values.

A kernel stores a user's integers as whole floats. `Tracer.is_integral` records which values would
be integers in NumPy, for the few functions whose result depends on that.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from gpusample.compiler.dtypes import DType
from gpusample.compiler.errors import UntraceableError
from gpusample.compiler.ops import Value
from gpusample.compiler.tracer import Tracer

#: For integers, a divisor of 0 gives 0.
_DIVISIONS = {"floor_divide", "remainder", "fmod"}
#: They have integer results, but no integer operation.
_FLOAT_ONLY_FUNCTIONS = {*_DIVISIONS, "sign", "floor", "ceil", "trunc", "round", "fmin", "fmax"}
#: Their result depends on the sign of a zero, and an integer zero is positive.
_SIGN_SENSITIVE_FUNCTIONS = {"divide", "floor_divide", "arctan2", "copysign", "power"}
#: The arguments that must all be integers for the result to be one.
_PROMOTED_ARGUMENTS = {
    **dict.fromkeys(
        (
            *("add", "subtract", "multiply", "negative", "positive", "absolute", "sign", "square"),
            *("minimum", "maximum", "fmin", "fmax", "clip", "floor", "ceil", "trunc", "round"),
            *("around", "power", "polyval", "reciprocal", "conjugate", "real", "imag", *_DIVISIONS),
        ),
        slice(None),
    ),
    **dict.fromkeys(("where", "select"), slice(1, None)),
    **dict.fromkeys(("zeros_like", "ones_like", "full_like"), slice(1)),
    "searchsorted": slice(0),
}


def _is_integral(value: Value) -> bool:
    """Whether NumPy gives `value` an integer or Boolean dtype. None is an omitted argument."""
    if isinstance(value, Tracer):
        return value.is_integral
    if isinstance(value, tuple | list):
        return all(map(_is_integral, value))
    dtype_kind = getattr(getattr(value, "dtype", None), "kind", None)
    return value is None or isinstance(value, int) or dtype_kind in ("b", "i", "u")


def _clear_negative_zero(value: Value) -> Value:
    is_whole_float = isinstance(value, Tracer) and value.is_integral and value.ir_dtype.is_float
    return value + 0.0 if is_whole_float else value


def _zero_if(condition: Value, value: Tracer) -> Value:
    if isinstance(condition, Tracer):
        return np.where(condition, 0.0, value)
    return np.zeros_like(value) if condition else value


def _keep_int64_exact(name: str, args: Sequence[Value]) -> Sequence[Value]:
    """Use float64 where an int64, such as a walk's counter, has to be computed with as a float."""
    tracers = [x for x in args if isinstance(x, Tracer) and x.ir_dtype is not DType.BOOL]
    if not (any(x.ir_dtype is DType.INT64 for x in tracers) and _is_integral(tracers)):
        return args
    if name not in _FLOAT_ONLY_FUNCTIONS and not any(x.ir_dtype.is_float for x in tracers):
        return args
    return [
        x.astype(np.float64).astype(np.int64) if any(x is y for y in tracers) else x for x in args
    ]


def apply_integer_rules(
    apply: Callable[[str, Sequence[Value], Mapping[str, Value]], Value],
    name: str,
    args: Sequence[Value],
    options: Mapping[str, Value],
) -> Value:
    """Return `apply(name, args, options)`, corrected for the arguments that are integers."""
    promoted = _PROMOTED_ARGUMENTS.get(name)
    is_integral = promoted is not None and _is_integral((*args, *options.values())[promoted])
    if is_integral and name == "reciprocal":
        raise UntraceableError("np.reciprocal of integers")
    args = _keep_int64_exact(name, args)
    if name in _SIGN_SENSITIVE_FUNCTIONS:
        args = [_clear_negative_zero(x) for x in args]
    result = apply(name, args, options)
    if not (isinstance(result, Tracer) and result.ir_dtype.is_float):
        return result
    if is_integral and name in _DIVISIONS:
        result = _zero_if(args[1] == 0, result)
    elif is_integral and name == "full_like":
        result = np.trunc(result)
    result.is_integral = is_integral
    return result
