"""The rows of a batch: array parameters and arguments, broadcast together."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusample.compiler.complex_numbers import is_complex
from gpusample.compiler.dtypes import DType
from gpusample.compiler.ops import Value
from gpusample.geometry.matrices import Matrix, get_entries
from gpusample.geometry.vectors import Point
from gpusample.kernel.operands import Operand, broadcast_operand_shapes
from gpusample.kernel.signature import InputRole, InputSpec
from gpusample.util.arrays import asnumpy
from gpusample.util.quantities import strip_units


class Argument(NamedTuple):
    """An entry of `args` that has a value for each row.

    A kernel reads it as one float64 operand, or as two if it is complex.
    """

    arg_index: int
    point_class: type[Point] | None
    event_shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def float_dtype(self) -> np.dtype[Any]:
        """The dtype that f receives, as in a kernel."""
        return np.dtype({"b": np.bool_, "c": np.complex128}.get(self.dtype.kind, np.float64))

    @property
    def original_dtype(self) -> np.dtype[Any]:
        """The dtype for an f that refuses `float_dtype`: the user's, widened if it is narrow."""
        if self.dtype.kind in "iu":
            return np.dtype(np.int64)
        is_narrow = self.dtype in (np.float16, np.float32, np.complex64)
        return np.result_type(self.dtype, np.float32) if is_narrow else self.float_dtype

    def rebuild(self, operands: Iterator[Iterable[Value]], keeps_dtype: bool) -> Value:
        components = list(next(operands))
        if self.dtype.kind == "c":
            components = [a + 1j * b for a, b in zip(components, next(operands), strict=True)]
        dtype = self.original_dtype if keeps_dtype else self.float_dtype
        if dtype not in (np.float64, np.complex128):
            components = [x.astype(dtype) for x in components]
        if self.point_class is Matrix:
            return Matrix.of(*itertools.batched(components, self.event_shape[1]))
        return components[0] if self.point_class is None else self.point_class.of(*components)


def _validate_integers(name: str, integers: NDArray[np.integer]) -> None:
    for integer in integers[abs(integers.astype(np.float64)) >= 2**53].tolist():
        if float(integer) != integer or integer >= 2**63:
            raise ValueError(
                f"{name} holds {integer}, and a batch's integers must be exact in both float64 "
                "and int64: convert it with .astype(float), or make one call for each value"
            )


def _parse_argument(index: int, value: Value) -> tuple[Argument, list[Operand]]:
    name, point_class = f"args[{index}]", type(value) if isinstance(value, Point) else None
    event_shape: tuple[int, ...] = ()
    if point_class:
        event_shape = (len(value), len(value[0])) if point_class is Matrix else (len(value),)
    if is_complex(get_entries(value)):
        array = asnumpy(value.array if point_class else strip_units(name, value))
        operands = [Operand(name, part, event_shape) for part in (array.real, array.imag)]
        return Argument(index, point_class, event_shape, array.dtype), operands
    operand = Operand(name, value, event_shape)
    dtype = operand.array.dtype
    if dtype.kind in "iu":
        _validate_integers(name, asnumpy(operand.array))
    if point_class and dtype.kind != "f":  # A point converts its components likewise.
        dtype = np.dtype(np.float64)
    return Argument(index, point_class, event_shape, dtype), [operand]


def _get_input_spec(operand: Operand) -> InputSpec:
    role = InputRole.ROW if operand.shape else InputRole.SCALAR
    return InputSpec(role, DType.FLOAT64, operand.width)


def _is_batch(arg: object) -> bool:
    if isinstance(arg, Point):
        return any(getattr(entry, "ndim", 0) for entry in get_entries(arg))
    if isinstance(arg, list | range):
        return all(isinstance(x, Number | np.bool_ | list | tuple | np.ndarray) for x in arg)
    return bool(getattr(arg, "ndim", 0)) and (
        hasattr(arg, "__dlpack__") or hasattr(arg, "__array__")
    )


class Batch:
    """A user's `args`, after the distributions' `parameters`.

    Arrays among them are copied to the host, as float64 tables (rows, width).
    """

    def __init__(self, args: object, parameters: Sequence[Operand] = ()) -> None:
        operands = list(parameters)
        self.parameter_count = len(operands)
        self.args = list(args if isinstance(args, tuple) else (args,))
        self.batched_args: list[Argument] = []
        for index, arg in enumerate(self.args):
            if _is_batch(arg):
                argument, parts = _parse_argument(index, arg)
                self.batched_args.append(argument)
                operands += parts
                self.args[index] = None
        self.batch_shape = broadcast_operand_shapes(operands)
        self.row_count = math.prod(self.batch_shape)
        self.input_specs = tuple(map(_get_input_spec, operands))
        self.operand_values = [
            x.copy_to_host(self.batch_shape) if x.shape else x.components for x in operands
        ]

    def get_row_values(self, rows: NDArray[np.int64]) -> list[Value]:
        return [x if isinstance(x, tuple) else x[rows] for x in self.operand_values]

    def rebuild_args(
        self, operands: Iterable[Iterable[Value]], keeps_dtypes: bool = False
    ) -> list[object]:
        """Return `args`, with each batched one built from the components of its operands."""
        args, remaining = list(self.args), iter(operands)
        for argument in self.batched_args:
            args[argument.arg_index] = argument.rebuild(remaining, keeps_dtypes)
        return args

    @property
    def has_other_dtypes(self) -> bool:
        """Whether `keeps_dtypes` changes what `rebuild_args` returns."""
        return any(x.original_dtype != x.float_dtype for x in self.batched_args)

    def choose_chunk_length(
        self, count: int, widths: Iterable[int] = (), excluded: Iterable[int] = ()
    ) -> int:
        """Pad `count` past any vector length, for which `d * v` would be ambiguous."""
        max_width = max([4, *widths, *(math.prod(x.event_shape) for x in self.batched_args)])
        ambiguous = {*range(1, max_width + 1), *excluded}  # A slice of a point is narrower.
        return next(length for length in itertools.count(count) if length not in ambiguous)
