"""The valid values of an input, checked on the host by raising and in a kernel by returning NaN."""

import functools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from gpusample.array_ops.elementwise import Function, apply_elementwise, find_first_failure
from gpusample.compiler.dtypes import DType
from gpusample.compiler.numerics import is_float32
from gpusample.compiler.ops import Value
from gpusample.compiler.tracer import is_host_stage
from gpusample.kernel.operands import Operand, broadcast_operand_shapes
from gpusample.util.arrays import asnumpy, use_device_of

_NAMED_BOUNDS = {math.pi: "π", math.pi / 2: "π/2"}
MAX_FLOAT32 = float(np.finfo(np.float32).max)
_MAX_FINITE = {True: MAX_FLOAT32, False: sys.float_info.max}  # by whether the dtype is float32
_MIN_NORMAL_FLOAT32 = 2.0**-126  # GPUs flush smaller float32 values to 0.


def format_row_label(index: int, shape: tuple[int, ...]) -> str:
    """Return " in row ..." for a flat `index` into `shape`, or "" for a scalar."""
    if not shape:
        return ""
    return f" in row {_unravel_index(index, shape)}"


def _unravel_index(index: int, shape: tuple[int, ...]) -> int | tuple[int, ...]:
    indices = tuple(int(i) for i in np.unravel_index(index, shape))
    return indices[0] if len(indices) == 1 else indices


def _format_entry(value: float, index: int, operand: Operand) -> str:
    """Format `value` and its location, which is the flat `index` into `operand.array`."""
    row, entry = divmod(index, operand.width)
    label = f" at index {_unravel_index(entry, operand.event_shape)}" if operand.event_shape else ""
    return f"{value!r}{label}{format_row_label(row, operand.shape)}"


class Constraint(Protocol):
    """A set of valid values. It is hashable and can be pickled."""

    def contains(self, components: tuple[Value, ...]) -> Value:
        """Whether a traced value, or each element of an array, is valid."""

    def validate(self, operand: Operand) -> None:
        """Raise a ValueError that shows the first invalid value of `operand`, and its row."""


class Interval(NamedTuple):
    """The finite numbers between two bounds. It applies to each entry of a vector or matrix."""

    low: float
    high: float
    includes_low: bool
    includes_high: bool

    def _compare(self, x: Value, is_float32: bool) -> Value:
        # Bounds are limited to the dtype's finite numbers, so that infinity is never valid.
        limit, (low, high, includes_low, includes_high) = _MAX_FINITE[is_float32], self
        above = x >= -limit if low < -limit else x >= low if includes_low else x > low
        return above & (x <= limit if high > limit else x <= high if includes_high else x < high)

    def contains(self, components: tuple[Value, ...]) -> Value:
        # A float32 value may equal an inclusive bound rounded to float32, such as its own π, and
        # a kernel may have converted it to float64.
        low, high = self.low, self.high
        if self.includes_low and abs(low) < MAX_FLOAT32:
            low = min(low, float(np.float32(low)))
        if self.includes_high and abs(high) < MAX_FLOAT32:
            high = max(high, float(np.float32(high)))
        widened = self._replace(low=low, high=high)
        conditions = (widened._compare(x, is_float32(x)) for x in components)
        return functools.reduce(operator.and_, conditions)

    def validate(self, operand: Operand) -> None:
        interval, hint = self, ""
        if operand.is_float32 and operand.shape and self.low == 0 and not self.includes_low:
            interval = Interval(_MIN_NORMAL_FLOAT32, self.high, True, self.includes_high)
            hint = ", which is subnormal in float32 and counts as 0: pass a float64 array"
        if invalid := interval.find_invalid(operand):
            hint = hint if invalid != self.find_invalid(operand) else ""
            raise ValueError(f"{operand.name} must be in {self}, not {invalid}{hint}")

    def restrict_to_float32(self) -> "Interval":
        """Return the values that neither overflow nor round to an excluded bound in float32."""

        def restrict(bound: float, is_included: bool, inward: float) -> float:
            if abs(bound) > MAX_FLOAT32:
                return math.copysign(MAX_FLOAT32, bound)
            if is_included:
                return bound
            if abs(bound) < _MIN_NORMAL_FLOAT32:
                return math.copysign(_MIN_NORMAL_FLOAT32, inward)
            return float(np.nextafter(np.float32(bound), np.float32(inward)))

        low = restrict(self.low, self.includes_low, math.inf)
        return Interval(low, restrict(self.high, self.includes_high, -math.inf), True, True)

    def _find_extremes(self, values: Value) -> tuple[Value, ...]:
        """Return the elements that are all valid only if every element is."""
        return values.min(), values.max()

    def find_invalid(self, operand: Operand) -> str:
        """Format the first value of `operand` outside the interval and its row, or return ""."""
        is_float32 = operand.is_float32
        convert: Callable[[Value], Value] = np.float32 if is_float32 else float
        if not operand.shape:
            for index, value in enumerate(operand.components):
                if not self._compare(convert(value), is_float32):
                    return _format_entry(float(value), index, operand)
            return ""
        values = operand.array
        with use_device_of(values):
            if not values.size or all(
                self._compare(convert(float(x)), is_float32) for x in self._find_extremes(values)
            ):
                return ""
            index = int(self._compare(values.astype(convert), is_float32).argmin())
            return _format_entry(values.ravel()[index].item(), index, operand)

    def __str__(self) -> str:
        bounds = ", ".join(_NAMED_BOUNDS.get(x, f"{x:g}") for x in (self.low, self.high))
        return f"{'(['[self.includes_low]}{bounds}{')]'[self.includes_high]}"


class _PositiveOrInfinite(Interval):
    """The interval (0, inf], the only one that includes infinity."""

    def _compare(self, x: Value, is_float32: bool) -> Value:
        return x > 0

    def validate(self, operand: Operand) -> None:
        if invalid := self.find_invalid(operand):
            raise ValueError(f"{operand.name} must be in {self}, not {invalid}")


POSITIVE_OR_INFINITE = _PositiveOrInfinite(0, math.inf, False, True)


class IntervalOrZero(Interval):
    """An interval of positive numbers, and 0."""

    def _compare(self, x: Value, is_float32: bool) -> Value:
        return (x == 0) | super()._compare(x, is_float32)

    def _find_extremes(self, values: Value) -> tuple[Value, ...]:
        return super()._find_extremes(np.where(values == 0, values.max(), values))


def _is_ascending(inputs: list[tuple[Value, ...]]) -> tuple[Value]:
    difference = inputs[1][0] - inputs[0][0]
    return ((difference > 0) & (difference < np.inf),)


def validate_ascending(low: Operand, high: Operand) -> None:
    """Raise ValueError unless `high` - `low` is positive and finite, if the host checks both."""
    if not (low.needs_validation and high.needs_validation):
        return
    operands = (low, high)
    if low.shape or high.shape:
        passed = apply_elementwise(
            _is_ascending, _is_ascending, operands, (), DType.FLOAT64, DType.FLOAT32, "numpy"
        )
    else:
        passed = np.bool_(_is_ascending([(float(x.components[0]),) for x in operands])[0])
    with use_device_of(passed):
        if passed.all():
            return
        index = int(passed.argmin())
    low_value, high_value = (x.copy_to_host(passed.shape)[index].item() for x in operands)
    raise ValueError(
        f"{high.name} must be above {low.name}, by a finite difference, not {low.name}="
        f"{low_value!r} and {high.name}={high_value!r}{format_row_label(index, passed.shape)}"
    )


class VectorConstraint(NamedTuple):
    """The vectors for which `test` is true. `description` completes "axis must be ..."."""

    test: Function
    description: str

    def contains(self, components: tuple[Value, ...]) -> Value:
        return self.test([components])[0]

    def validate(self, operand: Operand) -> None:
        # One valid vector is the common case, and plain Python tests it 20 times faster.
        if self is NONZERO and 0 < math.hypot(*operand.components) < math.inf:
            return
        if (index := find_first_failure(self.test, operand)) is not None:
            invalid = asnumpy(operand.array[np.unravel_index(index, operand.shape)])
            raise ValueError(
                f"{operand.name} must be {self.description}, not "
                f"{tuple(invalid.ravel().tolist())}{format_row_label(index, operand.shape)}"
            )


class JointConstraint(NamedTuple):
    """A condition on several vector parameters.

    `test` takes their components in the order of `names`, without the parameters that are None.
    """

    names: tuple[str, ...]
    test: Function
    requirement: str  # such as "view must be above the horizon"

    def validate(self, operands: Sequence[Operand]) -> None:
        """Raise a ValueError that shows the first values that fail `test`, and their row."""
        if shape := broadcast_operand_shapes(operands):
            index = find_first_failure(self.test, *operands)
        else:
            with np.errstate(all="ignore"):
                index = None if self.test([x.components for x in operands])[0] else 0
        if index is not None:
            rows = (x.copy_to_host(shape)[index].tolist() for x in operands)
            values = (f"{x.name}={tuple(row)}" for x, row in zip(operands, rows, strict=True))
            raise ValueError(
                f"{self.requirement}, not {', '.join(values)}{format_row_label(index, shape)}"
            )


def _is_finite_and_nonzero(inputs: list[tuple[Value, ...]]) -> tuple[Value]:
    max_abs = abs(inputs[0][0])
    for component in inputs[0][1:]:
        max_abs = np.maximum(max_abs, abs(component))
    min_size = _MIN_NORMAL_FLOAT32 if is_float32(max_abs) else 2.0**-1074
    return ((max_abs >= min_size) & (max_abs < np.inf),)


def _are_valid_weights(inputs: list[tuple[Value, ...]]) -> tuple[Value]:
    (valid,) = _is_finite_and_nonzero(inputs)
    for weight in inputs[0]:
        valid = valid & (weight >= 0)
    return (valid,)


NONZERO = VectorConstraint(_is_finite_and_nonzero, "finite and not zero")
WEIGHTS = VectorConstraint(_are_valid_weights, "finite, at least 0 and not all 0")


def replace_invalid(value: Value, valid: Value | None) -> Value:
    """Return `value`, with NaN wherever `valid` is false. None means valid everywhere."""
    if valid is None:
        return value
    if is_host_stage(valid):  # Adding -0.0 changes no value, and fuses into a preceding product.
        return value + np.where(valid, -0.0, np.nan)
    return np.where(valid, value, np.nan)
