"""One-dimensional tables that formulas read, traced or not."""

from collections.abc import Hashable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from gpusample.compiler.dtypes import IR_DTYPES, DType
from gpusample.compiler.ir import Stage
from gpusample.compiler.ops import Op, Value
from gpusample.compiler.tracer import Tracer
from gpusample.util.arrays import move_to_device_of


class LookupTable:
    """An immutable table, which each device therefore converts once.

    Attributes:
        storage_dtype: Its type in a kernel. None selects the type that it is read as.
        persistent: Whether it outlives the call that first reads it.
        copies: The back ends' cache of `array` on each device and in each type.
    """

    def __init__(
        self, array: NDArray[Any], storage_dtype: DType | None = None, persistent: bool = True
    ) -> None:
        self.array, self.storage_dtype, self.persistent = array, storage_dtype, persistent
        self.copies: dict[Hashable, NDArray[Any]] = {}
        self._padded_tables: dict[int, LookupTable] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return LookupTable, (self.array, self.storage_dtype, self.persistent)

    def take(self, index: Value, dtype: np.dtype[Any]) -> Value:
        """Return `array[index]` as `dtype`. The uint32 `index` must be in range."""
        if isinstance(index, Tracer):
            storage_dtype = self.storage_dtype or IR_DTYPES[dtype]
            table_index = index.graph.add_table(self, storage_dtype)
            return index.apply_unary(Op.GATHER, storage_dtype, table_index).astype(dtype)
        return move_to_device_of(self.array, index).take(index).astype(dtype, copy=False)

    def read_entries(self, like: Value) -> list[Value]:
        """Return every entry in the dtype of `like`. Unlike literals, they are not compiled in."""
        if not isinstance(like, Tracer):
            return list(self.array.astype(like.dtype))
        graph = like.graph
        node_ids = (graph.add_constant(i, DType.UINT32) for i in range(self.array.size))
        return [self.take(Tracer(graph, graph.nodes[i], Stage.HOST), like.dtype) for i in node_ids]

    def search(
        self, x: Value, min_depth: int = 1, side: Literal["left", "right"] = "right"
    ) -> Value:
        """Return the last index whose entry is at most `x` (below `x` for "left"), or 0.

        The entries must be in ascending order. Tables of up to 2^min_depth entries share a kernel.
        """
        if not isinstance(x, Tracer):
            entries = move_to_device_of(self.array, x).astype(x.dtype)
            return (np.maximum(np.searchsorted(entries, x, side), 1) - 1).astype(np.uint32)
        depth = max(min_depth, (self.array.size - 1).bit_length())
        if depth not in self._padded_tables:  # NaN compares false, so no padding is selected.
            padded = np.append(self.array, np.full(2**depth - self.array.size, np.nan))
            self._padded_tables[depth] = LookupTable(padded, self.storage_dtype, self.persistent)
        index = (x != x).astype(np.uint32) & 0
        for level in reversed(range(depth)):
            candidate = index | (1 << level)
            entry = self._padded_tables[depth].take(candidate, x.dtype)
            index = np.where(entry <= x if side == "right" else entry < x, candidate, index)
        return index
