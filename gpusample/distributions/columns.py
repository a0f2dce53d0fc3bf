"""The per-entry values of `Discrete` and `Tabulated`: lookup tables, or kernel parameters.

A long, constant input becomes `LookupTable`s. Any other input is a vector parameter, which may be
traced or have a value for each sample. Both give a `Column`, so each formula is written once.
"""

import functools
import hashlib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gpusample.compiler.lookup_table import LookupTable
from gpusample.compiler.numerics import compute_max_abs
from gpusample.compiler.ops import Value
from gpusample.compiler.tracer import contains_tracer
from gpusample.geometry.vectors import Point
from gpusample.kernel.operands import Operand

#: One element for each entry: float64, or objects (tracers or per-sample arrays), to which NumPy
#: applies Python's operators.
type Entries = NDArray[Any]

_MAX_UNROLLED_CONSTANT_COUNT = 16  # Above it, a binary search is cheaper than the selects.
_MAX_UNROLLED_COUNT = 64
_MAX_ENTRY_COUNT = 2**24  # An index must be exact in float32.


class Column(Hashable, Protocol):
    """The interface of `LookupTable` that formulas use."""

    def take(self, index: Value, dtype: np.dtype[Any]) -> Value:
        """Return the entry at `index` as `dtype`."""

    def search(self, x: Value) -> Value:
        """Return the last index whose entry is at most `x`, or 0. The entries ascend."""


class UnrolledColumn:
    """A `Column` of a formula's own values, with one select for each entry."""

    def __init__(self, entries: Entries) -> None:
        self._entries = entries

    def take(self, index: Value, dtype: np.dtype[Any]) -> Value:
        value = self._entries[0]
        for i, entry in enumerate(self._entries[1:], 1):
            value = np.where(index == i, entry, value)
        return value.astype(dtype)

    def search(self, x: Value) -> Value:
        index = np.zeros_like(x)
        for i, entry in enumerate(self._entries[1:], 1):
            # Compared in the precision of `x`, so that every device selects the same entry.
            index = np.where(entry.astype(x.dtype) <= x, float(i), index)
        return index


class LogColumn:
    """log(weights / max(weights) / total), where the quotient may underflow.

    It is computed on the first read, since only `logpdf` needs it.
    """

    def __init__(self, weights: Entries | Point, total: Value) -> None:
        self._weights, self._total = weights, total

    @functools.cached_property
    def _column(self) -> Column:
        weights, log_total = self._weights, np.log(self._total)
        if not isinstance(weights, Point):
            return LookupTable(np.log(weights) - np.log(weights.max()) - log_total)
        log_max = np.log(compute_max_abs(*weights))
        return UnrolledColumn(stack_entries([np.log(x) - log_max - log_total for x in weights]))

    def take(self, index: Value, dtype: np.dtype[Any]) -> Value:
        return self._column.take(index, dtype)


def stack_entries(values: Sequence[Value]) -> Entries:
    """Return an object array of `values`, without converting any to an array."""
    return np.fromiter(values, object, len(values))


def stack_scaled_weights(weights: Point) -> Entries:
    """Return `weights` divided by the largest, so that their sum cannot overflow."""
    max_weight = compute_max_abs(*weights)
    return stack_entries([weight / max_weight for weight in weights])


def compute_cdf(masses: Entries) -> tuple[Entries, Entries]:
    """Return the CDF at each entry's stop, which ends at exactly 1, and the total: shape (1,)."""
    cumulative = np.cumsum(masses)
    return cumulative / cumulative[-1:], cumulative[-1:]


def prepend_zero(entries: Entries) -> Entries:
    return np.concatenate([np.fromiter([np.float64(0)], entries.dtype), entries])


class EntryInput(NamedTuple):
    """A constructor's argument with one value for each entry, along its last axis."""

    name: str
    value: object
    length: int
    #: Its float64 copy, unless it is traced or has a value for each sample.
    constant: NDArray[np.float64] | None

    def build_operand(self) -> Operand:
        if self.length > _MAX_UNROLLED_COUNT:
            raise ValueError(
                f"{self.name} may have at most {_MAX_UNROLLED_COUNT} entries, not {self.length}, "
                "if the distribution has traced or per-sample values: pass 1D arrays of constants"
            )
        return Operand(self.name, self.value, (self.length,))


def parse_entries(name: str, value: object, min_length: int) -> EntryInput:
    constant = None
    if isinstance(value, Point) or (
        isinstance(value, list | tuple)
        and (contains_tracer(value) or any(getattr(x, "ndim", 0) for x in value))
    ):
        length = len(value)
        if not isinstance(value, Point):  # k arrays of length k are entries too, and not rows.
            value = Point.of(*value)
    else:
        operand = Operand(name, value)
        if not operand.shape:
            raise TypeError(f"{name} must be a sequence of numbers, such as [1, 2], not {value!r}")
        length = operand.shape[-1]
        if len(operand.shape) == 1:
            constant = operand.copy_to_host(operand.shape).ravel()
            constant.setflags(write=False)
    if not min_length <= length <= _MAX_ENTRY_COUNT:
        raise ValueError(f"{name} must have {min_length} to 2^24 entries, not {length}")
    return EntryInput(name, value, length, constant)


def needs_tables(*inputs: EntryInput) -> bool:
    return all(x.constant is not None and x.length > _MAX_UNROLLED_CONSTANT_COUNT for x in inputs)


def validate_entries(
    name: str, entries: Entries, is_valid: Entries, requirement: str, hint: str = ""
) -> None:
    """Raise a ValueError that shows the first of the constant `entries` that is invalid."""
    if not is_valid.all():
        index = int(is_valid.argmin())
        raise ValueError(
            f"{name} must be {requirement}, not {entries[index].item()!r} at index {index}{hint}"
        )


def scale_constant_weights(name: str, weights: Entries) -> Entries:
    """Validate constant weights, and return them divided by the largest."""
    is_valid = (weights >= 0) & (weights < np.inf) & weights.any()
    validate_entries(name, weights, is_valid, "finite, at least 0 and not all 0")
    scaled: Entries = weights / weights.max()
    return scaled


def describe_entries(*arrays: Entries) -> str:
    """Return the text that identifies tables. Checkpoints store it, so it cannot change."""
    digest = hashlib.sha256(np.concatenate(arrays).astype("<f8").tobytes()).hexdigest()
    return f"{len(arrays[0])} entries, SHA-256 {digest[:16]}"
