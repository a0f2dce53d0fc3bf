"""A nested loop on the CPU: up to 64 lanes take turns, one block at a time.

Each block has a bit mask of the lanes that are waiting for it. Consecutive executions belong to
different lanes, and a jump only sets a bit. So the processor overlaps their latencies and cache
misses, and has no data-dependent branch to mispredict.
"""

import itertools
from collections.abc import Mapping, Sequence

from gpusample.backends.cpu.ir_builder import Int64, IRBuilder, Variable
from gpusample.backends.cpu.packs import BlockEmitter, Handle, locate_element
from gpusample.backends.cpu.spellings import LLVM_TYPES
from gpusample.backends.cpu.vector_builder import VectorBuilder
from gpusample.compiler.dtypes import DType
from gpusample.compiler.emitter import InputReader
from gpusample.compiler.ir import Node
from gpusample.compiler.nested_loop import EXIT, STACK_SENTINEL, Block
from gpusample.compiler.packs import PACK_SIZE, WORD_DTYPE
from gpusample.util.host_memory import CACHE_LINE_BYTES

_TRUE = "1"  # the handle of that literal


class LoopScheduler(InputReader[Handle]):
    """Emits a NESTED_LOOP node on variables in memory.

    Args:
        tables: The pointers to all of the kernel's tables.
        memory, offsets: Variable i is an array at `offsets[i]`, with an element for each lane.
    """

    def __init__(
        self,
        builder: IRBuilder,
        node: Node,
        tables: Sequence[str],
        memory: str,
        offsets: Sequence[int],
    ) -> None:
        self._builder, self._memory, self._offsets = builder, memory, offsets
        self._loop, table_indices = node.attributes
        self._tables = [tables[index] for index in table_indices]
        self._masks = [builder.create_variable("i64") for _ in self._loop.blocks]
        # One more cache line, or all stacks would map to the same few cache sets.
        self._stack_bytes = self._loop.stack_size * WORD_DTYPE.itemsize + CACHE_LINE_BYTES
        self._lane = Int64(builder, "0")
        self._uniform_values: dict[int, Handle] = {}
        for index in self._loop.uniform_variables:
            name = self.read_state(index).name
            splat = VectorBuilder(builder, PACK_SIZE).splat(self._loop.dtypes[index], name)
            self._uniform_values[index] = Handle(name, splat=splat)

    def emit_loop(self, active_mask: Int64, lane_count: int) -> None:
        """Run the lanes whose bits are set in `active_mask` to their end."""
        builder = self._builder
        self._stacks = builder.allocate_bytes(lane_count * self._stack_bytes)
        for lane in range(lane_count):
            builder.store("i32", STACK_SENTINEL, self._stacks, lane * self._stack_bytes)
        self._masks[0].store(active_mask)
        is_running = builder.create_variable("i1")
        with builder.emit_do_while(is_running):
            for block, mask in zip(self._loop.blocks, self._masks, strict=True):
                self._emit_round(block, mask)
            waiting = Int64(builder, "0")
            for mask in self._masks:
                waiting |= Int64(builder, mask.load())
            is_running.store(waiting.not_equal(0))

    def _emit_round(self, block: Block, mask: Variable) -> None:
        """Execute `block` once for each lane in `mask`, and move the lanes to their successors."""
        builder, waiting = self._builder, Int64(self._builder, mask.load())
        mask.store(0)
        conditions = {successor: builder.create_variable("i64") for successor in block.successors}
        with builder.iterate_bits(waiting) as self._lane:
            for successor, holds in self._emit_block(block).items():
                if holds == _TRUE:
                    conditions[successor].store(-1)
                else:
                    bit = builder.emit_int64(f"zext i1 {holds} to i64") << self._lane
                    conditions[successor].store(bit | Int64(builder, conditions[successor].load()))
        for successor, condition in conditions.items():
            taken = waiting & Int64(builder, condition.load())
            waiting ^= taken
            if successor != EXIT:
                self._masks[successor].store(taken | Int64(builder, self._masks[successor].load()))

    def _locate_variable(self, index: int) -> tuple[str, int]:
        """Return a pointer for the current lane, and a constant offset from it."""
        offset = self._lane * self._loop.dtypes[index].itemsize
        return self._builder.offset_pointer(self._memory, offset), self._offsets[index]

    def read_state(self, index: int) -> Handle:
        if index in self._uniform_values:
            return self._uniform_values[index]
        llvm_type = LLVM_TYPES[self._loop.dtypes[index]]
        return Handle(self._builder.load(llvm_type, *self._locate_variable(index)))

    def _emit_block(self, block: Block) -> Mapping[int, str]:
        """Emit `block` for the current lane, and return the conditions of its jumps."""
        builder = self._builder
        stack = builder.offset_pointer(self._stacks, self._lane * self._stack_bytes)
        outputs = BlockEmitter(builder, self._tables, stack).emit_program(block.program, self)
        effects = block.unflatten_effects([output.name for output in outputs])
        if effects.push:
            index, pack = effects.push
            pointer = locate_element(builder, stack, index, WORD_DTYPE.itemsize)
            builder.store(VectorBuilder(builder, PACK_SIZE).get_type(DType.UINT32), pack, pointer)
        for target, value in effects.assignments.items():
            llvm_type = LLVM_TYPES[self._loop.dtypes[target]]
            builder.store(llvm_type, value, *self._locate_variable(target))
        if effects.prefetch:
            self._prefetch_memory(locate_element(builder, self._tables[0], effects.prefetch))
        return effects.jumps

    def _prefetch_memory(self, pointer: str) -> None:
        """A prefetch of an invalid address does not fault."""
        builder = self._builder
        read_into_l1 = ("i32", 0), ("i32", 3), ("i32", 1)
        for offset in range(0, self._loop.prefetch_bytes, CACHE_LINE_BYTES):
            address = builder.offset_pointer(pointer, offset)
            builder.emit_call("void", "llvm.prefetch.p0", ("ptr", address), *read_into_l1)


def emit_vector_loop(
    vectors: VectorBuilder, node: Node, tables: Sequence[str], is_active: str, *initial_state: str
) -> list[str]:
    """Run a NESTED_LOOP node on the lanes of one vector, and return the final state's vectors."""
    builder, dtypes = vectors.builder, node.attributes[0].dtypes
    sizes = (vectors.lane_count * dtype.itemsize for dtype in dtypes)
    *offsets, byte_count = itertools.accumulate(sizes, initial=0)
    memory = builder.allocate_bytes(byte_count)
    arrays = list(zip(map(vectors.get_type, dtypes), offsets, strict=True))
    for (vector_type, offset), value in zip(arrays, initial_state, strict=True):
        builder.store(vector_type, value, memory, offset)
    scheduler = LoopScheduler(builder, node, tables, memory, offsets)
    scheduler.emit_loop(vectors.pack_bits(is_active), vectors.lane_count)
    return [builder.load(vector_type, memory, offset) for vector_type, offset in arrays]
