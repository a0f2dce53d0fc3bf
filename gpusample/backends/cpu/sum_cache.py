"""Adding to one row of an int64 array, which other threads may share.

A thread adds directly to rows that it owns, and to a private copy of a row that it shares. For a
row that is too long to copy it has a direct-mapped cache, whose entries hold an offset and a sum.
Only evictions and flushes add atomically, so threads do not contend for frequently updated cells.
"""

import functools
from collections.abc import Callable, Iterator

from gpusample.backends.cpu.ir_builder import Int64

_ENTRY_COUNT, _ENTRY_BYTES = 2**14, 16
CACHE_BYTES = _ENTRY_COUNT * _ENTRY_BYTES


class SumCache:
    """Emits the additions to `array` of shape (rows, row_size).

    `memory` is the address of the cache, which starts as zeros, or 0 to add directly.
    """

    def __init__(self, memory: Int64, array: str, row_size: Int64) -> None:
        self._builder = builder = row_size.builder
        self._memory = builder.emit_value(f"inttoptr i64 {memory} to ptr")
        self._array, self._row_size = array, row_size
        self.is_direct, self._is_mapped = memory.equal(0), memory.not_equal(0)

    def locate_row(self, row: Int64) -> str:
        return self._builder.offset_pointer(self._array, row * self._row_size * 8)

    def iterate_modes(self, row: str) -> Iterator[Callable[[Int64, Int64], None]]:
        """Emit a branch for each mode, and yield its `add_value(offset, value)`."""
        with self._builder.emit_if(self.is_direct):
            yield functools.partial(self.add_directly, row)
        with self._builder.emit_if(self._is_mapped):
            yield functools.partial(self._add_to_entry, row)

    def add_directly(self, row: str, offset: Int64, value: Int64) -> None:
        """Add `value`, where `is_direct` holds."""
        self._add_value(row, offset * 8, value)

    def _add_value(self, pointer: str, byte_offset: Int64 | int, value: Int64) -> None:
        total = self._builder.load_int64(pointer, byte_offset) + value
        self._builder.store("i64", total, pointer, byte_offset)

    def _add_to_entry(self, row: str, offset: Int64, value: Int64) -> None:
        builder = self._builder
        entry = builder.offset_pointer(self._memory, (offset & _ENTRY_COUNT - 1) * _ENTRY_BYTES)
        cached_offset = builder.load_int64(entry, 8)
        with builder.emit_if(cached_offset.not_equal(offset), likely=False):
            self._evict_sum(entry, row, cached_offset)
            builder.store("i64", offset, entry, 8)
        self._add_value(entry, 0, value)

    def flush(self, row: str) -> None:
        builder = self._builder
        with builder.emit_if(self._is_mapped), builder.emit_for(0, _ENTRY_COUNT) as index:
            entry = builder.offset_pointer(self._memory, index * _ENTRY_BYTES)
            self._evict_sum(entry, row, builder.load_int64(entry, 8))

    def _evict_sum(self, pointer: str, row: str, offset: Int64) -> None:
        builder = self._builder
        total = builder.load_int64(pointer)
        with builder.emit_if(total.not_equal(0)):
            element = builder.offset_pointer(row, offset * 8)
            builder.emit_value(f"atomicrmw add ptr {element}, i64 {total} monotonic")
            builder.store("i64", 0, pointer)
