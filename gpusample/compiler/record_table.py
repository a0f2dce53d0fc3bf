"""Tables whose rows a formula reads whole, with one vector load for every four fields."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpusample.compiler.lookup_table import LookupTable
from gpusample.compiler.ops import Value
from gpusample.compiler.packs import (
    PACK_SIZE,
    WORD_DTYPE,
    count_pack_rows,
    load_pack,
    unpack_elements,
)
from gpusample.compiler.tracer import Tracer
from gpusample.util.arrays import move_to_device_of


class RecordTable:
    """An immutable table of floats, of shape (records, fields)."""

    def __init__(self, array: NDArray[np.float64]) -> None:
        self.array = array
        self._pack_tables: dict[np.dtype[Any], list[LookupTable]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return RecordTable, (self.array,)

    def _get_pack_tables(self, dtype: np.dtype[Any]) -> list[LookupTable]:
        """Return a table for every four fields. They share an index, which the CPU unpacks once."""
        if dtype not in self._pack_tables:
            with np.errstate(over="ignore"):
                padding = ((0, 0), (0, -self.array.shape[1] % PACK_SIZE))
                padded = np.pad(self.array, padding).astype(dtype)
            self._pack_tables[dtype] = [
                LookupTable(part.ravel().view(WORD_DTYPE.numpy), WORD_DTYPE)
                for part in np.hsplit(padded, padded.shape[1] // PACK_SIZE)
            ]
        return self._pack_tables[dtype]

    def take(self, index: Value, dtype: np.dtype[Any]) -> Iterator[Value]:
        """Yield the fields of record `index` as `dtype`. The uint32 `index` must be in range.

        A kernel loads fields where they are consumed, so a wide record need not fill its registers.
        """
        if not isinstance(index, Tracer):
            records = move_to_device_of(self.array, index).take(index, axis=0)
            with np.errstate(over="ignore"):
                columns: list[Value] = [*np.moveaxis(records, -1, 0).astype(dtype, order="C")]
            return iter(columns)
        row = index * count_pack_rows(dtype)
        packs = (load_pack(table, row, dtype) for table in self._get_pack_tables(dtype))
        fields = itertools.chain.from_iterable(map(unpack_elements, packs))
        return itertools.islice(fields, self.array.shape[1])
