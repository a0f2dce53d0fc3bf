"""The search of a CDF, started from a guide table (Chen and Asau, 1974)."""

import numpy as np

from gpusample.compiler.dtypes import DType
from gpusample.compiler.fast_paths import is_kernel_value, select_rarely
from gpusample.compiler.lookup_table import LookupTable
from gpusample.compiler.numerics import clamp_index
from gpusample.compiler.ops import Value
from gpusample.compiler.record_table import RecordTable
from gpusample.distributions.fitting import Array

_BUCKET_COUNT = 2**15
_SCAN_LENGTH = 4


class GuideTable:
    """`LookupTable.search` for a `cdf` that ascends from 0 to at most 1, with the same results.

    A kernel looks up the first entry of an equal-probability bucket, and compares the next few.
    Only a sample in a tail, where a bucket holds more entries, takes the binary search.
    """

    def __init__(self, cdf: Array) -> None:
        self._cdf = LookupTable(cdf)
        starts = np.searchsorted(cdf, np.arange(_BUCKET_COUNT) / _BUCKET_COUNT, "right") - 1
        self._starts = LookupTable(starts.astype(np.uint32), DType.UINT32)
        padded = np.append(cdf[1:], np.full(_SCAN_LENGTH, np.inf))
        self._successors = RecordTable(
            np.lib.stride_tricks.sliding_window_view(padded, _SCAN_LENGTH)
        )

    def search(self, u: Value, min_depth: int) -> Value:
        """Return the last index whose entry, rounded to the dtype of `u`, is at most `u`."""
        searched = self._cdf.search(u, min_depth)
        if not is_kernel_value(u):
            return searched
        bucket = clamp_index(u * _BUCKET_COUNT, _BUCKET_COUNT).astype(np.uint32)
        index = self._starts.take(bucket, np.dtype(np.uint32))
        *successors, last = self._successors.take(index, u.dtype)
        for entry in successors:
            index = index + (entry <= u).astype(np.uint32)
        return select_rarely(last <= u, [searched], [index])[0]
