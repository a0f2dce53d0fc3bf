"""The arrays of an untraced step, which track NaN comparisons and assignments to elements."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpusample.compiler.errors import MisuseError
from gpusample.compiler.ops import Value
from gpusample.walks.conditions import (
    combine_and,
    combine_any,
    combine_or,
    combine_select,
    find_unknown,
)

_WRITING_FUNCTIONS = {np.copyto, np.put, np.putmask, np.place}
_COMPARISONS = {np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal}
_LOGIC: dict[np.ufunc, Callable[..., Value]] = {
    **dict.fromkeys((np.bitwise_and, np.logical_and), combine_and),
    **dict.fromkeys((np.bitwise_or, np.logical_or), combine_or),
    **dict.fromkeys((np.bitwise_xor, np.logical_xor, np.invert, np.logical_not), combine_any),
}


def _find_unknown_integers(*values: Value) -> Value:
    """Where one of `values` is an integer that would be NaN in a trace."""
    masks = (x.is_unknown for x in values if isinstance(x, WalkArray) and x.dtype.kind in "iu")
    return functools.reduce(operator.or_, masks, False)


def _find_unknown_result(ufunc: np.ufunc, inputs: Sequence[Value], plain: list[Value]) -> Value:
    if ufunc in _COMPARISONS:
        if inputs[0] is inputs[1]:
            return False
        return (plain[0] != plain[0]) | (plain[1] != plain[1]) | _find_unknown_integers(*inputs)
    if ufunc in _LOGIC and all(np.result_type(x) == np.bool_ for x in plain):
        return _LOGIC[ufunc](*zip(plain, map(find_unknown, inputs), strict=True))
    return ufunc.signature is None and _find_unknown_integers(*inputs)


def _keeps_dtype_kind(ufunc: np.ufunc, plain: list[Value]) -> bool:
    kind = np.result_type(*plain).kind
    return bool(plain[0].dtype.kind == kind and (kind == "f" or ufunc is not np.divide))


class WalkArray(np.ndarray[Any, Any]):
    """An array that a step receives.

    Attributes:
        is_unknown: Where a Boolean compared a NaN, or an integer was converted from one.
        on_write: Called after an element is assigned, if this array was read from a field.
    """

    is_unknown: Value = False
    on_write: Callable[[], None] | None = None

    def __setitem__(self, index: Any, value: Any) -> None:
        if self.on_write and self.dtype.kind != "f" and np.any(np.asarray(value) % 1):
            raise MisuseError("a field of integers cannot hold a fraction: start it as 0.0, not 0")
        super().__setitem__(index, value)
        _notify_write(self)

    def astype(self, dtype: Any, *args: Any, **options: Any) -> Any:
        result = super().astype(dtype, *args, **options)
        if isinstance(result, WalkArray) and result.dtype.kind in "biu":
            result.is_unknown = self.is_unknown | np.isnan(np.asarray(self))
        elif isinstance(result, WalkArray):
            return _wrap_result(np.asarray(result), _find_unknown_integers(self))
        return result

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, /, *inputs: Any, **options: Any) -> Any:
        if any(hasattr(x, "components") for x in inputs):  # a Point
            return NotImplemented
        plain = [x.view(np.ndarray) if isinstance(x, WalkArray) else x for x in inputs]
        is_unknown = _find_unknown_result(ufunc, inputs, plain) if method == "__call__" else False
        outputs = options.pop("out", ())
        # As in a trace, `p.z += 0.5` rebinds, so that an integer field can become a float.
        is_augmented = bool(outputs) and outputs[0] is inputs[0] and "where" not in options
        if outputs and (not is_augmented or _keeps_dtype_kind(ufunc, plain)):
            options["out"] = tuple(map(np.asarray, outputs))
        if "where" in options:
            options["where"] = np.asarray(options["where"])
        result = getattr(ufunc, method)(*plain, **options)
        _notify_write(*(inputs[:1] if method == "at" else () if is_augmented else outputs))
        return _wrap_result(result, is_unknown)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        result = super().__array_function__(function, types, args, options)
        _notify_write(options.get("out"), *args[: function in _WRITING_FUNCTIONS])
        if function is np.where and getattr(result, "dtype", None) is np.dtype(np.bool_):
            operands = ((np.asarray(x, np.bool_), find_unknown(x)) for x in args)
            return _wrap_result(result, combine_select(*operands))
        if function is np.where and _find_unknown_integers(*args[1:]) is not False:
            masks = map(_find_unknown_integers, args[1:])
            return _wrap_result(result, np.where(np.asarray(args[0]), *masks))
        return _wrap_result(result, False)


def _notify_write(*arrays: object) -> None:
    for array in arrays:
        if isinstance(array, WalkArray) and array.on_write:
            array.on_write()


def _wrap_result(result: Value, is_unknown: Value) -> Value:
    if type(result) is not np.ndarray:
        return result
    if is_unknown is not False and result.dtype.kind in "fc":
        result, is_unknown = np.where(is_unknown, np.nan, result), False
    view = result.view(WalkArray)
    view.is_unknown = is_unknown
    return view
