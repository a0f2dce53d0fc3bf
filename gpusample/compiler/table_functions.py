"""NumPy functions that search a captured table: `np.interp` and `np.searchsorted`."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from gpusample.compiler.dtypes import DType
from gpusample.compiler.errors import MisuseError, UntraceableError
from gpusample.compiler.lookup_table import LookupTable
from gpusample.compiler.ops import Value
from gpusample.compiler.tracer import Tracer, contains_tracer
from gpusample.util.arrays import asnumpy


def trace_interp(
    x: Value, xp: ArrayLike, fp: ArrayLike, left: Value = None, right: Value = None
) -> Value:
    if not isinstance(x, Tracer) or contains_tracer((xp, fp)):
        raise UntraceableError("np.interp with a traced xp or fp")
    knots, heights = (asnumpy(a).astype(np.float64, casting="same_kind") for a in (xp, fp))
    if knots.ndim != 1 or knots.shape != heights.shape or knots.size == 0:
        raise UntraceableError("np.interp with tables that differ in shape")
    if not (knots[1:] >= knots[:-1]).all():
        raise MisuseError("np.interp needs xp to ascend: reverse or sort both xp and fp")
    with np.errstate(all="ignore"):
        slopes = np.append(np.diff(heights) / np.diff(knots), 0.0)
    x = x if x.dtype.kind == "f" else x + 0.0
    tables = [LookupTable(a, persistent=False) for a in (knots, slopes, heights)]
    clamped = np.clip(x, knots[0], knots[-1])
    index = tables[0].search(clamped)
    x0, slope, y0 = (table.take(index, x.dtype) for table in tables)
    value = slope * (clamped - x0) + y0
    if not (np.isfinite(slopes).all() and np.isfinite(knots).all()):
        # Infinite entries give inf - inf or 0 · inf. NumPy then uses the interval's other end.
        ends = (LookupTable(np.append(a[1:], a[-1]), persistent=False) for a in (knots, heights))
        x1, y1 = (table.take(index, x.dtype) for table in ends)
        value = np.where(value == value, value, slope * (clamped - x1) + y1)
        value = np.where((clamped == x0) | ((y0 == y1) & (x == x)), y0, value)
    value = np.where(x < knots[0], heights[0] if left is None else left, value)
    return value if right is None else np.where(x > knots[-1], right, value)


def trace_searchsorted(
    a: ArrayLike, v: Value, side: Literal["left", "right"] = "left", sorter: object = None
) -> Value:
    """Return the insertion index as a whole float64. As in NumPy, NaN is the largest value."""
    if not isinstance(v, Tracer) or sorter is not None or side not in ("left", "right"):
        raise UntraceableError("np.searchsorted with these arguments")
    table = asnumpy(a)
    if table.ndim != 1 or not np.can_cast(table.dtype, np.float64):
        raise UntraceableError(f"np.searchsorted in a {table.dtype} table of shape {table.shape}")
    entries = table.astype(np.float64)
    if table.dtype.kind in "iu" and (abs(entries) >= 2**53).any():
        raise UntraceableError("np.searchsorted in integers that float64 would round")
    entries = entries[: np.count_nonzero(entries == entries)]  # NaN may only come last.
    if np.isnan(entries).any() or (entries[1:] < entries[:-1]).any():
        raise MisuseError("np.searchsorted needs its table a to ascend: reverse or sort it")
    # Compare in float64, since rounding an entry to float32 could move it across v.
    v = v.cast(DType.FLOAT64)
    # After one leading entry, the last index that precedes v is the count of such entries.
    lookup = LookupTable(np.append(-np.inf, entries), DType.FLOAT64, persistent=False)
    index = lookup.search(v, side=side).cast(DType.FLOAT64)
    return np.where(v == v, index, table.size if side == "right" else entries.size)
