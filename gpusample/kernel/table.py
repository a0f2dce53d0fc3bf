"""Arrays that an integrand can index."""

from types import EllipsisType
from typing import Any

import numpy as np

from gpusample.compiler.dtypes import DType
from gpusample.compiler.errors import MisuseError
from gpusample.compiler.lookup_table import LookupTable
from gpusample.compiler.numerics import clamp_index
from gpusample.compiler.ops import Value
from gpusample.compiler.tracer import Tracer, as_tracer
from gpusample.geometry.vectors import Point, make_vector
from gpusample.kernel.operands import Operand
from gpusample.util.arrays import get_gpu_index, move_to_device_of, use_device_of

_MAX_FLOAT32_AXIS_LENGTH = 2**24


def _clamp_integer_index(index: Tracer, length: int) -> Value:
    """Clamp a walk's int64 without float64, which is slow on most GPUs."""
    last = as_tracer(index.graph, length - 1.0).cast(DType.UINT32)  # A float is not compiled in.
    return np.minimum(np.clip(index, 0, 2**32 - 1).astype(np.uint32), last)


class Table:
    """An array that an integrand indexes with real numbers: `Table(a)[i, j]`.

    Each index is rounded down and clamped to its axis, so -1 reads the first entry and anything
    too large reads the last. A NaN index gives NaN. Leaving out the last index gives that whole
    axis: a `Vec3` for an RGB map of shape (h, w, 3), else a `Point`.

    The array is not copied, and each integral reads its current contents. For a GPU, pass an array
    that is already on it, to avoid an upload in each call. It holds up to 2^32 entries.

    Pickles of a Table are for transport between processes of one release, not for storage.
    """

    def __init__(self, array: Value) -> None:
        self._operand = Operand("a Table's array", array)
        self.shape = self._operand.shape
        if not self.shape or not 0 < self._operand.array.size <= 2**32:
            raise ValueError(f"a Table needs an array of 1 to 2^32 entries, not shape {self.shape}")

    def __getitem__(self, index: Value) -> Value:
        indices = tuple(index) if isinstance(index, tuple | Point) else (index,)
        if not len(self.shape) - 1 <= len(indices) <= len(self.shape) or any(
            i is None or isinstance(i, slice | EllipsisType | Point) for i in indices
        ):
            raise MisuseError(
                f"a Table of shape {self.shape} takes one index for each axis, or for each but "
                f"the last, not {index!r}"
            )
        traced = [i for i in indices if isinstance(i, Tracer)]
        if traced:
            graph = traced[0].graph
            if self not in graph.table_snapshots:  # one for each trace, so that none is stale
                graph.table_snapshots[self] = self._build_lookup()
            return self._read_entries(graph.table_snapshots[self], indices, graph.float_dtype.numpy)
        gpu_array = next((i for i in indices if get_gpu_index(i) is not None), None)
        # An array of an untraced step keeps its class, which tracks NaN.
        indices = tuple(
            i if gpu_array is None and hasattr(i, "is_unknown") else move_to_device_of(i, gpu_array)
            for i in indices
        )
        dtype = np.result_type(max(indices, key=lambda i: i.ndim).dtype, np.float32)
        with use_device_of(gpu_array):
            return self._read_entries(self._build_lookup(), indices, dtype)

    def _build_lookup(self) -> LookupTable:
        storage_dtype = DType.FLOAT32 if self._operand.is_float32 else DType.FLOAT64
        return LookupTable(self._operand.array.ravel(), storage_dtype, persistent=False)

    def _read_entries(
        self, lookup: LookupTable, indices: tuple[Value, ...], dtype: np.dtype[Any]
    ) -> Value:
        flat_index: Value = 0
        has_nan_index: Value = np.False_
        for i, length in zip(indices, self.shape, strict=False):
            if isinstance(i, Tracer) and i.ir_dtype is DType.INT64:
                i = _clamp_integer_index(i, length)
            else:
                i = i if hasattr(i, "dtype") else np.float64(i)
                if i.dtype != np.float32 or length > _MAX_FLOAT32_AXIS_LENGTH:
                    i = i.astype(np.float64)
                has_nan_index, i = has_nan_index | (i != i), clamp_index(i, length)
            flat_index = flat_index * length + i.astype(np.uint32)

        def read_entry(offset: Value) -> Value:
            return np.where(has_nan_index, np.nan, lookup.take(offset, dtype))

        if len(indices) == len(self.shape):
            return read_entry(flat_index)
        width = self.shape[-1]
        return make_vector(read_entry(flat_index * width + i) for i in range(width))
