"""Walker's alias method: a weighted choice among up to 2^24 indices, in constant time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusample.compiler.dtypes import DType
from gpusample.compiler.lookup_table import LookupTable
from gpusample.compiler.numerics import clamp_below_one
from gpusample.compiler.ops import Value

#: A float32 uniform has 24 bits, so its rounding changes the probability of one of 2^12 equal
#: intervals by at most 2^-13 of itself.
_BITS_PER_UNIFORM = 12


class AliasTable(NamedTuple):
    """Columns of equal probability. Column i gives i with `thresholds[i]`, else `aliases[i]`."""

    thresholds: LookupTable
    aliases: LookupTable

    def choose_index(self, u: Sequence[Value]) -> Value:
        """Return a uint32 index. Two uniforms choose the column, and a third chooses within it."""
        column_count = self.aliases.array.size
        high_count = min(column_count, 1 << _BITS_PER_UNIFORM)
        low_count = column_count // high_count
        high, low = (
            (np.fmax(clamp_below_one(x), 0.0) * float(count)).astype(np.uint32)
            for x, count in zip(u, (high_count, low_count), strict=False)
        )
        column = high * low_count + low
        keeps_column = clamp_below_one(u[2]) < self.thresholds.take(column, u[2].dtype)
        return np.where(keeps_column, column, self.aliases.take(column, np.dtype(np.uint32)))


def build_alias_table(weights: NDArray[np.float64]) -> AliasTable:
    """Return the table of positive `weights`, padded to a power of two of columns.

    Each light column, in order, takes its deficit from the current heavy column. A heavy column
    that this leaves below 1 takes its own deficit from the next one. Prefix sums of the deficits
    and the excesses give every pairing at once, and a light column's threshold is exact.
    """
    column_count = 1 << (len(weights) - 1).bit_length()
    thresholds = np.zeros(column_count)
    thresholds[: len(weights)] = weights / weights.sum() * column_count
    is_heavy = thresholds >= min(1.0, thresholds.max())
    light, heavy = np.flatnonzero(~is_heavy), np.flatnonzero(is_heavy)
    deficits = np.append(0.0, np.cumsum(1 - thresholds[light]))
    excesses = np.cumsum(np.maximum(thresholds[heavy] - 1, 0))
    aliases = np.empty(column_count, np.uint32)
    aliases[light] = heavy.take(np.searchsorted(excesses, deficits[:-1], "right"), mode="clip")
    aliases[heavy] = np.append(heavy[1:], heavy[-1])
    heavy_deficits = deficits[np.searchsorted(deficits[:-1], excesses)] - excesses
    thresholds[heavy] = 1 - np.clip(heavy_deficits, 0, 1)
    return AliasTable(LookupTable(thresholds), LookupTable(aliases, DType.UINT32))
