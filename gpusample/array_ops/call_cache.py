"""Repeated small calls on NumPy arrays, which skip the parsing and binding of their operands.

A call key holds all that those steps depend on: the function with its scalar parameters, and each
argument's dtype, flags and shape, except for its length.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpusample.backends.base import BoundKernel
from gpusample.backends.cpu.backend import MAX_SERIAL_SAMPLES, SerialFill
from gpusample.compiler.ops import Value
from gpusample.kernel.formula import Formula
from gpusample.kernel.operands import Operand
from gpusample.util.cache import LRUCache
from gpusample.util.host_memory import allocate_array

type CallKey = tuple[Hashable, ...]


class _CachedCall:
    """A formula whose leading inputs are a call's arguments, and whose others are scalars."""

    def __init__(
        self,
        formula: Formula,
        bound: BoundKernel,
        arguments: Sequence[Operand],
        parameters: Sequence[Operand],
        out: NDArray[Any],
        rejects_nan: bool,
    ) -> None:
        self._formula, self._backend = formula, bound.backend
        self._fill = SerialFill(bound, rejects_nan)
        self._parameter_values = [x.components for x in parameters]
        #: The shape of each argument that is a single value, and None for the others.
        self._single_shapes = [None if x.shape else x.event_shape for x in arguments]
        self._has_single_values = not all(x.shape for x in arguments)
        shape = max(x.shape for x in arguments)
        self._row_size = math.prod(shape[1:])
        self._row_shape, self._dtype = out.shape[bool(shape) :], out.dtype

    def run(self, arguments: Sequence[NDArray[Any]]) -> Any:
        arrays, constants = arguments, None
        if self._has_single_values:
            arrays, values = [], list[Value]()
            for argument, single_shape in zip(arguments, self._single_shapes, strict=True):
                if single_shape is None:
                    arrays.append(argument)
                    values.append(argument)
                elif argument.shape == single_shape:
                    values.append(tuple(argument.astype(np.float64).flat))
                else:
                    return None
            bound = self._backend.bind(self._formula, values + self._parameter_values)
            constants = bound.constants
        shape, count = self._row_shape, 1
        if arrays:
            length = len(arrays[0])
            shape, count = (length, *shape), length * self._row_size
            for array in arrays:
                if len(array) != length:
                    return None
        if not 0 < count <= MAX_SERIAL_SAMPLES:
            return None
        out = allocate_array(shape, self._dtype)
        if not self._fill.run(arrays, count, out, constants):
            return None
        return out if shape else out[()]


_calls: LRUCache[_CachedCall] = LRUCache(64)


def make_call_key(function_key: Hashable | None, arguments: Sequence[object]) -> CallKey | None:
    """Return None, which disables caching, unless all `arguments` are plain NumPy arrays."""
    if function_key is None:
        return None
    key: CallKey = (function_key,)
    for x in arguments:
        if type(x) is not np.ndarray:
            return None
        key += ((x.dtype, x.ndim, x.shape[1:], x.flags.num),)
    return key


def run_cached_call(key: CallKey | None, arguments: Sequence[Any]) -> Any:
    """Return the call's result, or None if it must take the general path, as an error does."""
    call = _calls.get(key)
    return None if call is None else call.run(arguments)


def cache_call(
    key: CallKey,
    formula: Formula,
    bound: BoundKernel,
    operands: Sequence[Operand],
    out: NDArray[Any],
    rejects_nan: bool,
) -> None:
    """Cache a call that the CPU has run, if its kernel read the arguments without a copy."""
    arguments, parameters = operands[: len(key) - 1], operands[len(key) - 1 :]
    sources = [x.source for x in arguments if x.shape]
    is_uncopied = all(a is b for a, b in zip(sources, bound.arrays, strict=False))
    if is_uncopied and not any(x.shape for x in parameters):
        _calls.put(key, _CachedCall(formula, bound, arguments, parameters, out, rejects_nan))
