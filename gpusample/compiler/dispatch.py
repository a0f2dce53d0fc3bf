"""Routing a NumPy call on traced values to a primitive, a composite or complex arithmetic."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from gpusample.compiler.complex_numbers import COMPLEX_FUNCTIONS, is_complex
from gpusample.compiler.errors import MisuseError, UntraceableError
from gpusample.compiler.integers import apply_integer_rules
from gpusample.compiler.numpy_functions import COMPOSITES
from gpusample.compiler.ops import UFUNC_OPS, Value
from gpusample.compiler.tracer import (
    ONE_NUMBER_HINT,
    Traced,
    apply_op,
    is_boolean,
    is_float_operand,
)
from gpusample.util.quantities import reject_mask_or_units

_CROSS_SAMPLE_FUNCTIONS = {"sum", "prod", "mean", "std", "var", "median", "norm", "cumsum", "sort"}
#: On Booleans, these ufuncs return their argument.
_BOOLEAN_IDENTITIES = {"absolute", "floor", "ceil", "trunc"}
_TABLE_FUNCTIONS = {np.interp, np.polyval, np.searchsorted}


def _contains_vector(values: Iterable[object]) -> bool:
    """Whether a `Point` is among `values`. Its own NumPy protocols then handle the call."""
    return any(hasattr(value, "components") for value in values)


def call_if_signature_matches(
    function: Callable[..., Value], args: Sequence[Value], options: Mapping[str, Value]
) -> Value:
    """Return `function(*args, **options)`, or NotImplemented if it has other parameters."""
    try:
        return function(*args, **options)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next is None:  # It was never entered.
            return NotImplemented
        raise


def validate_table_arguments(
    function: Callable[..., Value], args: Sequence[Value], options: Mapping[str, Value]
) -> None:
    """Reject a mask or a unit in a table, with an error that prevents the fallback to chunks."""
    if function in _TABLE_FUNCTIONS:
        try:
            reject_mask_or_units(f"a table of np.{function.__name__}", (*args, *options.values()))
        except (TypeError, ValueError) as error:
            raise MisuseError(str(error)) from None


def _apply_by_name(name: str, args: Sequence[Value], options: Mapping[str, Value]) -> Value:
    if any(map(is_complex, (*args, *options.values()))):
        if name not in COMPLEX_FUNCTIONS:
            raise UntraceableError(f"np.{name} of complex numbers")
        function = COMPLEX_FUNCTIONS[name]
    elif name in COMPOSITES:
        function = COMPOSITES[name]
    elif name in UFUNC_OPS:
        return apply_op(UFUNC_OPS[name], *args)
    else:
        raise UntraceableError(f"np.{name}")
    result = call_if_signature_matches(function, args, options)
    if result is NotImplemented:
        raise UntraceableError(f"np.{name} with these arguments")
    # NumPy's functions return a new array, even where that equals an argument.
    return result.copy() if isinstance(result, Traced) else result


def apply_float_function(name: str, args: Sequence[Value]) -> Value:
    """Apply the ufunc `name` to traced floats and Python's real numbers."""
    if name in COMPOSITES:
        result = COMPOSITES[name](*args)
        return result.copy() if id(result) in map(id, args) else result
    if name not in UFUNC_OPS:
        raise UntraceableError(f"np.{name}")
    return apply_op(UFUNC_OPS[name], *args)


def apply_ufunc(
    ufunc: np.ufunc, method: str, inputs: Sequence[Value], options: Mapping[str, Value]
) -> Value:
    name = ufunc.__name__
    is_float_call = all(map(is_float_operand, inputs))
    if not is_float_call and _contains_vector(inputs):
        return NotImplemented
    # `x += y` arrives with out=(x,). The name is rebound, and any other name for x is invalid.
    is_in_place = len(options) == 1 and options.get("out", (None,))[0] is inputs[0]
    if getattr(np, name, None) is not ufunc:
        raise UntraceableError(f"the ufunc {name}")
    if method != "__call__":
        raise UntraceableError(f"np.{name}.{method}")
    if options and not (is_in_place and isinstance(inputs[0], Traced)):
        raise UntraceableError(f"np.{name} with {', '.join(options)}=")
    if name in _BOOLEAN_IDENTITIES and is_boolean(inputs[0]):
        name = "positive"
    if is_float_call:
        result = apply_float_function(name, inputs)
    else:
        result = apply_integer_rules(_apply_by_name, name, inputs, {})
    if is_in_place:
        inputs[0].overwritten = True
    return result


def apply_function(
    function: Callable[..., Value], args: Sequence[Value], options: Mapping[str, Value]
) -> Value:
    if _contains_vector((*args, *options.values())):
        return NotImplemented
    name = function.__name__
    if name in _CROSS_SAMPLE_FUNCTIONS and args and isinstance(args[0], Traced):
        raise MisuseError(f"{name} would combine different samples. {ONE_NUMBER_HINT}")
    if getattr(np, name, None) is not function:
        raise UntraceableError(f"{function.__module__}.{name}")
    validate_table_arguments(function, args, options)
    return apply_integer_rules(_apply_by_name, name, args, options)
