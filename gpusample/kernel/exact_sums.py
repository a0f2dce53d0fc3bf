"""Sums of floats that are exact, and so do not depend on the order of their terms.

A term's exponent selects a limb, and limb k counts in units of 2^(8k - bias). The term's mantissa,
shifted by the exponent's low 3 bits, is added to that limb as an integer. An addend is below 2^32,
so an int64 holds 2^30 of them with room for carries.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusample.compiler.dtypes import DType
from gpusample.compiler.numerics import is_float32
from gpusample.compiler.ops import Value
from gpusample.compiler.tracer import Tracer

type Integers = NDArray[np.int64]

LIMB_BITS = 8
MAX_TERMS_PER_LIMB = 2**30
#: The number of limbs that finite terms can select.
LIMB_COUNTS = {DType.FLOAT32: 32, DType.FLOAT64: 260}
_BIASES = {DType.FLOAT32: 127 + 23, DType.FLOAT64: 1023 + 52}
_MAX_EXPONENT = 1022  # of a normal float64, with either sign


def convert_to_integer(value: Value, dtype: DType) -> Value:
    """Truncate a float. `Tracer.astype` keeps users' signed integers as floats instead."""
    return value.cast(dtype) if isinstance(value, Tracer) else value.astype(dtype.numpy)


def split_into_limbs(term: Value) -> list[tuple[Value, Value]]:
    """The uint32 limb and the signed addend of each part of a normal float."""
    # With its exponent's high bits replaced, the term is the shifted mantissa as a whole float.
    if is_float32(term):
        bits = term.view(np.uint32)
        shifted = ((bits & 0x83FFFFFF) + (_BIASES[DType.FLOAT32] << 23)).view(np.float32)
        return [(bits >> 26 & 31, convert_to_integer(shifted, DType.INT32))]
    bits = term.view(np.uint64)
    shifted = ((bits & 0x807FFFFFFFFFFFFF) + (_BIASES[DType.FLOAT64] << 52)).view(np.float64)
    addend, limb = convert_to_integer(shifted, DType.INT64), (bits >> 55).astype(np.uint32) & 255
    return [(limb, addend & 0xFFFFFFFF), (limb + 32 // LIMB_BITS, addend >> 32)]


def _merge_indices(a: Integers, b: Integers) -> Integers:
    """`np.union1d` of ascending arrays. A stable sort merges their two runs in linear time."""
    merged = np.sort(np.concatenate([a, b]), kind="stable")
    return merged.compress(np.append(True, merged[1:] != merged[:-1]))


def _propagate_carries(digits: Integers) -> Integers:
    """Return the unique digits that are in [0, 256) below the highest. It overwrites `digits`."""
    for index in range(len(digits) - 1):
        digits[index + 1] += digits[index] >> LIMB_BITS
        digits[index] &= 2**LIMB_BITS - 1
    if digits.size and abs(digits[-1]).max() >= 2**48:  # The highest must be exact as a float.
        return _propagate_carries(np.pad(digits, ((0, 2), (0, 0))))
    return digits


class ExactSums(NamedTuple):
    """A sparse array of sums: `digits[i, j]` is limb `first_limb + i` of element `indices[j]`.

    A digit holds up to `MAX_TERMS_PER_LIMB` addends, until its carry is propagated.
    """

    indices: Integers
    first_limb: int
    digits: Integers

    @classmethod
    def from_terms(cls, indices: Integers, terms: NDArray[np.floating]) -> "ExactSums":
        """The sums of up to 2^30 normal `terms`, grouped by `indices`."""
        if not len(terms):
            return EMPTY_SUMS
        unique_indices, columns = np.unique(indices, return_inverse=True)
        parts = split_into_limbs(terms)
        first_limb, last_limb = int(parts[0][0].min()), int(parts[-1][0].max())
        limbs = np.zeros((last_limb - first_limb + 1, len(unique_indices)), np.int64)
        for limb, addend in parts:
            offsets = (limb.astype(np.int64) - first_limb) * len(unique_indices) + columns
            np.add.at(limbs.reshape(-1), offsets, addend.astype(np.int64))
        return cls(unique_indices, first_limb, limbs)

    def select(self, columns: slice) -> "ExactSums":
        return ExactSums(self.indices[columns], self.first_limb, self.digits[:, columns])

    def merge(self, other: "ExactSums") -> "ExactSums":
        if not (len(self.indices) and len(other.indices)):
            return self if len(self.indices) else other
        is_aligned = np.array_equal(self.indices, other.indices)
        indices = self.indices if is_aligned else _merge_indices(self.indices, other.indices)
        first_limb = min(self.first_limb, other.first_limb)
        stop_limb = max(x.first_limb + len(x.digits) for x in (self, other))
        limbs = np.zeros((stop_limb - first_limb, len(indices)), np.int64)
        for index, part in enumerate((self, other)):
            rows = limbs[part.first_limb - first_limb :][: len(part.digits)]
            rows[:, np.s_[:] if is_aligned else indices.searchsorted(part.indices)] += part.digits
            if index == 0:  # so that adding the other's digits cannot overflow
                limbs = _propagate_carries(limbs)
        return ExactSums(indices, first_limb, limbs)

    @np.errstate(over="ignore", invalid="ignore")
    def round_to_float64(self, term_dtype: DType) -> NDArray[np.float64]:
        """The sums at `indices`. From the highest limb down, a negative sum cancels exactly."""
        sums, digits = np.zeros(len(self.indices)), _propagate_carries(self.digits.copy())
        for index in reversed(range(len(digits))):
            exponent = LIMB_BITS * (self.first_limb + index) - _BIASES[term_dtype]
            # Two factors if the unit is out of range. `np.ldexp` is several times slower.
            clipped = min(max(exponent, -_MAX_EXPONENT), _MAX_EXPONENT)
            terms = digits[index] * 2.0**clipped
            if exponent != clipped:
                terms *= 2.0 ** (exponent - clipped)
            sums += terms
        return sums


EMPTY_SUMS = ExactSums(np.zeros(0, np.int64), 0, np.zeros((0, 0), np.int64))
