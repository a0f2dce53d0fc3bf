"""Packs: four consecutive entries of a table, which one sample loads and computes on together.

In a block of a nested loop, an operation on a pack applies to each element, and broadcasts its
other operands. The CPU then uses one SIMD register for each pack. Outside a loop, a pack can only
be unpacked. On arrays, a pack's elements lie along the first axis.
"""

from typing import Any

import numpy as np

from gpusample.compiler.dtypes import IR_DTYPES, DType
from gpusample.compiler.lookup_table import LookupTable
from gpusample.compiler.ops import Op, Value
from gpusample.compiler.tracer import Tracer

PACK_SIZE = 4
#: The type of every table that packs are loaded from.
WORD_DTYPE = DType.UINT32
#: A pack's index counts rows of this size. A pack of float64 takes two.
ROW_BYTES = 16
#: A sorting network for a pack: the pairs of elements that each stage orders.
SORTING_STAGES = (((0, 1), (2, 3)), ((0, 2), (1, 3)), ((1, 2),))


def count_pack_rows(dtype: np.dtype[Any]) -> int:
    return PACK_SIZE * dtype.itemsize // ROW_BYTES


def load_pack(table: LookupTable, index: Value, dtype: np.dtype[Any]) -> Value:
    """Return the memory from row `index` of `table`, reinterpreted as a pack of `dtype`.

    The uint32 `index` must be in range, and `table` must be 16-byte aligned.
    """
    if isinstance(index, Tracer):
        table_index = index.graph.add_table(table, WORD_DTYPE)
        return index.apply_unary(Op.LOAD_PACK, IR_DTYPES[dtype], table_index)
    entries = table.array.view(dtype)
    first = np.asarray(index, np.intp) * (ROW_BYTES // dtype.itemsize)
    return entries.take(np.add.outer(np.arange(PACK_SIZE), first))


def unpack_elements(pack: Value) -> list[Value]:
    if isinstance(pack, Tracer):
        return [pack.apply_unary(Op.EXTRACT, pack.ir_dtype, i) for i in range(PACK_SIZE)]
    return list(pack)


def reduce_min(pack: Tracer) -> Value:
    """Return the smallest element. None may be NaN."""
    return pack.apply_unary(Op.PACK_MIN, pack.ir_dtype)


def reduce_sum(pack: Tracer) -> Value:
    """Return the sum of a pack of integers."""
    return pack.apply_unary(Op.PACK_SUM, pack.ir_dtype)


def sort_descending(pack: Tracer) -> Value:
    """Return a pack of integers with its largest element first."""
    return pack.apply_unary(Op.PACK_SORT, pack.ir_dtype)
