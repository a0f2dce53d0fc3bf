"""The CPU kernel that runs a loop for each item, on a wavefront that stays in the L1 cache.

The live items occupy the first slots of one array for each state variable. An iteration appends
new items, runs `step` on the first `WAVEFRONT_SIZE` slots, applies their writes, and moves the last
items into the slots of those that ended. A call returns after a bounded number of iterations, and
the next call resumes from the workspace, so that Python can handle Ctrl-C in between.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

from gpusample.backends.cpu.ir_builder import Int64, IRBuilder, Variable
from gpusample.backends.cpu.kernel_template import (
    NEON_REGISTERS_PER_VECTOR,
    VECTOR_BYTES,
    load_parameter,
)
from gpusample.backends.cpu.loop_codegen import LoopEmitter, SlotArray
from gpusample.backends.cpu.loop_passes import (
    Routine,
    schedule_stores,
    split_scalar_routine,
)
from gpusample.backends.cpu.loop_stages import split_stages
from gpusample.backends.cpu.nested_loop import LoopScheduler
from gpusample.backends.cpu.processor import Processor
from gpusample.backends.cpu.spellings import FLOAT_OPS
from gpusample.backends.cpu.sum_cache import SumCache
from gpusample.backends.cpu.vector_builder import ScalarBuilder, VectorBuilder
from gpusample.compiler.dtypes import DType
from gpusample.compiler.emitter import InputReader
from gpusample.compiler.ops import Op
from gpusample.compiler.passes.fold_bounds import fold_bounds
from gpusample.kernel.loop import LoopKernel

WAVEFRONT_SIZE = 64  # the bits of a mask
_HEADER_BYTES = 64  # the fields, in one cache line
_UNROLL_COUNT = 8


class Field(IntEnum):
    """The uint64 fields at the start of a workspace. Item j of row r has position r · count + j."""

    POSITION = 0  # of the next item to start
    END_POSITION = 1
    ROW = 2
    LIVE_COUNT = 3
    HAS_FAILED = 4
    FAILED_ID = 5
    IS_COMPLETE = 6


class LoopArguments(NamedTuple):
    """The uint64 arguments of a call. The outputs' addresses follow, and then the constants."""

    workspace: int
    rows: int
    origin: int
    item_count: int  # in each row
    max_iterations: int
    accumulator_size: int  # of each row; 0 sends all rows to one
    cache: int


class LoopTemplate:
    """Builds the kernel. Its workspace has `workspace_bytes`, and starts with the `Field`s."""

    def __init__(self, loop: LoopKernel, processor: Processor) -> None:
        self.loop, self.is_arm = loop, processor.is_arm
        self.lane_count = VECTOR_BYTES // loop.float_dtype.itemsize
        self.builder = IRBuilder()
        self.vectors = VectorBuilder(self.builder, self.lane_count, processor.converts_uint64)
        self.scalars = ScalarBuilder(self.builder)
        self._load_arguments()
        self.workspace_bytes = _HEADER_BYTES
        self.arrays: list[SlotArray] = []
        self.array_offsets: list[int] = []
        self._plan_routines()

    def _plan_routines(self) -> None:
        start, (nodes, outputs) = map(fold_bounds, self.loop.lower_programs(FLOAT_OPS))
        self.node_count = len(start.nodes) + len(nodes)
        step = self.loop.unflatten_step(outputs)
        stored_ids = [
            *step.state,
            *(x for write in step.writes for x in (write.offset, write.value)),
        ]
        stores = {self._allocate_array(nodes[node_id].dtype): node_id for node_id in stored_ids}
        self.state = self.arrays[: self.loop.state_count]
        results = [step.failed, step.item_id, step.ended, *(x.enabled for x in step.writes)]
        self.start = self._split_routine(Routine(start, tuple(range(self.loop.state_count))))
        routine = Routine.build(list(nodes), stores, results)
        self.stages, routine = split_stages(routine, self._allocate_array)
        self.stage_routines = [self._split_routine(stage.routine) for stage in self.stages]
        self.step = self._split_routine(routine)

    def _split_routine(self, routine: Routine) -> tuple[Routine | None, Routine]:
        """Return the part that runs on scalars first, if any, and the part that runs on vectors."""
        if not self.is_arm:
            return None, routine.outline_rare_selections()
        scalar_part, vector_part = split_scalar_routine(routine, self._allocate_array)
        vector_part = vector_part.outline_rare_selections().schedule(NEON_REGISTERS_PER_VECTOR)
        return scalar_part if scalar_part.targets else None, vector_part

    def _load_arguments(self) -> None:
        builder, loop = self.builder, self.loop
        offsets = itertools.count(0, 8)

        def load_pointer() -> str:
            return builder.load("ptr", "%arguments", next(offsets))

        def load_int64() -> Int64:
            return builder.load_int64("%arguments", next(offsets))

        self.workspace, self.rows = load_pointer(), load_pointer()
        self.origin, self.item_count = load_int64(), load_int64()
        self.max_iterations, accumulator_size = load_int64(), load_int64()
        cache = load_int64()
        self.outputs = [load_pointer() for _ in range(1 if loop.accumulates else loop.write_count)]
        self.cache = (
            SumCache(cache, self.outputs[0], accumulator_size) if loop.accumulates else None
        )
        self.constants = builder.offset_pointer("%arguments", next(offsets))
        self.tables = [
            builder.load("ptr", self.constants, 8 * index)
            for index in range(len(loop.kernel.tables))
        ]

    def _allocate_array(self, dtype: DType) -> int:
        pointer = self.builder.offset_pointer(self.workspace, self.workspace_bytes)
        self.array_offsets.append(self.workspace_bytes)
        # A vector of new items may be appended at the last slot. One more vector is unused.
        self.workspace_bytes += (WAVEFRONT_SIZE + 2 * self.lane_count) * dtype.itemsize
        self.arrays.append(SlotArray(self.builder, dtype, pointer))
        return len(self.arrays) - 1

    def _load_field(self, field: Field) -> Int64:
        return self.builder.load_int64(self.workspace, 8 * field)

    def _store_field(self, field: Field, value: object) -> None:
        self.builder.store("i64", value, self.workspace, 8 * field)

    def build_kernel(self) -> IRBuilder:
        builder = self.builder
        with builder.emit_for(0, self.max_iterations):
            # The row's parameters are the same in every lane, so a row ends before the next starts.
            with builder.emit_if(self._load_field(Field.LIVE_COUNT).equal(0), likely=False):
                self._advance_row()
            self.row_index = self._load_field(Field.ROW)
            row_offset = self.row_index * self.loop.kernel.row_layout.itemsize
            self.row = builder.offset_pointer(self.rows, row_offset)
            live_count = self._start_items()
            with builder.emit_if(live_count < WAVEFRONT_SIZE, likely=False):
                self._pad_last_vector(live_count)
            ended_mask, *write_masks = self._run_step(live_count.minimum(WAVEFRONT_SIZE))
            for index, mask in enumerate(write_masks):
                self._apply_writes(index, mask)
            self._remove_items(ended_mask, live_count)
            with builder.emit_if(self._load_field(Field.HAS_FAILED).not_equal(0), likely=False):
                builder.emit_return(0)
        builder.emit("ret i32 0")
        return builder

    def _advance_row(self) -> None:
        """With an empty wavefront, select the row of the next item, or return if there is none."""
        builder, position = self.builder, self._load_field(Field.POSITION)
        row, next_row = self._load_field(Field.ROW), position // self.item_count
        is_complete = position.equal(self._load_field(Field.END_POSITION))
        if self.cache:
            with builder.emit_if(builder.emit_value(f"or i1 {is_complete}, {next_row > row}")):
                self.cache.flush(self.cache.locate_row(row))
        with builder.emit_if(is_complete):
            self._store_field(Field.IS_COMPLETE, 1)
            builder.emit_return(0)
        self._store_field(Field.ROW, next_row)

    def _emit_routine(
        self,
        routine: Routine,
        inputs: "_LoopInputs",
        interleaved: Sequence[Callable[[], object]] = (),
    ) -> list[str]:
        """Emit `routine` and its stores for the slots of `inputs`, and return its results.

        `interleaved` emit scalar instructions, at even intervals, which then issue in parallel.
        """
        schedule, vectors = schedule_stores(routine), inputs.vectors
        node_count = len(routine.program.nodes)

        def store_values(values: list[str]) -> None:
            for target, node_id in schedule.get(len(values) - 1, ()):
                self.arrays[target].store(vectors, values[node_id], inputs.slot)
            first, stop = ((len(values) + i) * len(interleaved) // node_count for i in (-1, 0))
            for emit_instructions in interleaved[first:stop]:
                emit_instructions()

        emitter = LoopEmitter(
            vectors, self.tables, self.is_arm and vectors is self.vectors, store_values
        )
        return emitter.emit_program(routine.program, inputs)[len(routine.targets) :]

    def _round_to_vectors(self, count: Int64) -> Int64:
        return count + (self.lane_count - 1) & -self.lane_count

    def _start_items(self) -> Int64:
        """Append the row's next items until the wavefront is full. Return the live count."""
        builder, vectors = self.builder, self.vectors
        row_start = self.row_index * self.item_count
        first = self._load_field(Field.POSITION) - row_start
        stop = (self._load_field(Field.END_POSITION) - row_start).minimum(self.item_count)
        live_count = self._load_field(Field.LIVE_COUNT)
        free_count = self._round_to_vectors(live_count * -1 + WAVEFRONT_SIZE)
        new_count = (stop - first).minimum(free_count)
        scalar_part, vector_part = self.start
        # Lanes beyond the last item repeat it, so that their GATHER indices are in range.
        if scalar_part:
            with builder.emit_for(0, self._round_to_vectors(new_count)) as offset:
                index = (first + offset).minimum(stop - 1)
                inputs = _LoopInputs(self, self.scalars, live_count + offset, str(index))
                self._emit_routine(scalar_part, inputs)
        with builder.emit_for(0, new_count, self.lane_count) as offset:
            last_lane = (new_count - offset - 1).minimum(self.lane_count)
            lanes = vectors.apply_op(
                Op.MINIMUM, DType.UINT32, self._get_lane_indices(), self._splat_uint32(last_lane)
            )
            indices = vectors.apply_op(
                Op.ADD,
                DType.UINT64,
                vectors.splat(DType.UINT64, first + offset),
                vectors.cast(lanes, DType.UINT32, DType.UINT64),
            )
            self._emit_routine(
                vector_part, _LoopInputs(self, vectors, live_count + offset, indices)
            )
        self._store_field(Field.POSITION, row_start + first + new_count)
        return live_count + new_count

    def _get_lane_indices(self) -> str:
        return self.vectors.cast(self.vectors.lane_indices, DType.UINT64, DType.UINT32)

    def _splat_uint32(self, value: Int64) -> str:
        narrowed = self.builder.emit_value(f"trunc i64 {value} to i32")
        return self.vectors.splat(DType.UINT32, narrowed)

    def _pad_last_vector(self, live_count: Int64) -> None:
        """Copy slot 0 to the unused lanes, which then gather and fail only as that item does."""
        vectors, slot = self.vectors, live_count & -self.lane_count
        is_live = vectors.apply_op(
            Op.LESS, DType.UINT32, self._get_lane_indices(), self._splat_uint32(live_count - slot)
        )
        for array in self.state:
            padding = vectors.splat(array.dtype, array.load(self.scalars, 0))
            padded = vectors.apply_op(
                Op.SELECT, array.dtype, is_live, array.load(vectors, slot), padding
            )
            array.store(vectors, padded, slot)

    def _run_step(self, active_count: Int64) -> list[Int64]:
        """Advance the first slots. Return the bit masks of `ended` and of each write."""
        builder = self.builder
        active_mask = Int64(builder, "-1") >> (active_count * -1 + WAVEFRONT_SIZE)
        for stage, routines in zip(self.stages, self.stage_routines, strict=True):
            entry_mask = builder.create_variable("i64")
            with self._iterate_vectors(routines, active_count) as (slot, (is_active,)):
                self._record_bits(entry_mask, is_active, slot)
            offsets = [self.array_offsets[array] for array in stage.variables]
            scheduler = LoopScheduler(builder, stage.node, self.tables, self.workspace, offsets)
            # Padding lanes run too, so that they end with the same values as the slot they copy.
            scheduler.emit_loop(Int64(builder, entry_mask.load()), WAVEFRONT_SIZE)
        masks = [builder.create_variable("i64") for _ in range(1 + self.loop.write_count)]
        with self._iterate_vectors(self.step, active_count) as (slot, results):
            failed, item_ids, *conditions = results
            for mask, condition in zip(masks, conditions, strict=True):
                self._record_bits(mask, condition, slot)
            with builder.emit_if(self.vectors.pack_bits(failed).not_equal(0), likely=False):
                self._record_failure(failed, item_ids)
        return [active_mask & Int64(builder, mask.load()) for mask in masks]

    def _record_bits(self, mask: Variable, condition: str, slot: Int64) -> None:
        mask.store(self.vectors.pack_bits(condition) << slot | Int64(self.builder, mask.load()))

    @contextmanager
    def _iterate_vectors(
        self, routines: tuple[Routine | None, Routine], active_count: Int64
    ) -> Iterator[tuple[Int64, list[str]]]:
        """Emit a loop that runs a split routine, and yield a vector's first slot and results."""
        scalar_part, vector_part = routines
        if scalar_part:
            with self.builder.emit_for(0, self.lane_count) as slot:
                self._emit_routine(scalar_part, _LoopInputs(self, self.scalars, slot))
        with self.builder.emit_for(0, active_count, self.lane_count) as slot:
            inputs = _LoopInputs(self, self.vectors, slot)
            next_lanes = (
                self._list_next_lanes(scalar_part, slot, active_count) if scalar_part else []
            )
            yield slot, self._emit_routine(vector_part, inputs, next_lanes)

    def _list_next_lanes(
        self, routine: Routine, slot: Int64, active_count: Int64
    ) -> list[Callable[[], object]]:
        """Functions that each emit `routine` for one lane of the vector after that at `slot`."""
        next_slot, unused_slot = slot + self.lane_count, WAVEFRONT_SIZE + self.lane_count
        # After the last vector it runs on unused slots, which is cheaper than a second loop body.
        next_slot = self.builder.emit_int64(
            f"select i1 {next_slot < active_count}, i64 {next_slot}, i64 {unused_slot}"
        )
        return [
            functools.partial(
                self._emit_routine, routine, _LoopInputs(self, self.scalars, next_slot + lane)
            )
            for lane in range(self.lane_count)
        ]

    def _record_failure(self, failed: str, item_ids: str) -> None:
        builder, vectors = self.builder, self.vectors
        previous = vectors.splat(DType.UINT64, self._load_field(Field.FAILED_ID))
        candidates = vectors.apply_op(Op.SELECT, DType.UINT64, failed, item_ids, previous)
        candidates = vectors.apply_op(Op.MINIMUM, DType.UINT64, candidates, previous)
        reduction = f"llvm.vector.reduce.umin.v{self.lane_count}i64"
        smallest = builder.emit_call("i64", reduction, (vectors.get_type(DType.UINT64), candidates))
        self._store_field(Field.FAILED_ID, smallest)
        self._store_field(Field.HAS_FAILED, 1)

    def _apply_writes(self, index: int, mask: Int64) -> None:
        offsets, values = self.arrays[self.loop.state_count + 2 * index :][:2]
        if self.cache is None:
            output = values._replace(pointer=self.outputs[index])
            with self.builder.iterate_bits(mask) as slot:
                output.store(
                    self.scalars, values.load(self.scalars, slot), offsets.load_int64(slot)
                )
            return
        builder, row = self.builder, self.cache.locate_row(self.row_index)
        is_dense = builder.emit_value(f"and i1 {mask.equal(-1)}, {self.cache.is_direct}")
        with builder.emit_if(is_dense), builder.emit_for(0, WAVEFRONT_SIZE, _UNROLL_COUNT) as first:
            for slot in (first + i for i in range(_UNROLL_COUNT)):
                self.cache.add_directly(row, offsets.load_int64(slot), values.load_int64(slot))
        mask = builder.emit_int64(f"select i1 {is_dense}, i64 0, i64 {mask}")
        for add_value in self.cache.iterate_modes(row):
            with self.builder.iterate_bits(mask) as slot:
                add_value(offsets.load_int64(slot), values.load_int64(slot))

    def _remove_items(self, ended_mask: Int64, live_count: Int64) -> None:
        """Move the last item into each ended item's slot. Descending, it is never an ended one."""
        builder = self.builder
        count = builder.create_variable("i64", live_count)
        reversed_mask = builder.emit_call("i64", "llvm.bitreverse.i64", ("i64", ended_mask))
        with self.builder.iterate_bits(Int64(builder, reversed_mask)) as bit:
            count.store(last := Int64(builder, count.load()) - 1)
            for array in self.state:
                array.store(self.scalars, array.load(self.scalars, last), bit ^ WAVEFRONT_SIZE - 1)
        self._store_field(Field.LIVE_COUNT, count.load())


class _LoopInputs(InputReader[str]):
    """The inputs of the scalar or vector at `slot`. Only `start` has `item_indices`."""

    def __init__(
        self, template: LoopTemplate, vectors: VectorBuilder, slot: Int64, item_indices: str = ""
    ) -> None:
        self._template, self._kernel = template, template.loop.kernel
        self.vectors, self.slot, self._item_indices = vectors, slot, item_indices
        self._is_volatile = template.is_arm and vectors is template.vectors

    def read_sample_index(self) -> str:
        return self._item_indices

    def read_state(self, index: int) -> str:
        return self._template.arrays[index].load(self.vectors, self.slot, self._is_volatile)

    def read_origin(self) -> str:
        row_offset = self.vectors.builder.load_int64(self._template.row)
        return self.vectors.splat(DType.UINT64, self._template.origin + row_offset)

    def read_parameter(self, index: int, dtype: DType) -> str:
        layout = self._kernel.constants_layout
        return load_parameter(self.vectors, self._template.constants, layout, index, dtype)

    def read_row_parameter(self, index: int) -> str:
        layout, dtype = self._kernel.row_layout, self._kernel.row_parameters[index]
        return load_parameter(self.vectors, self._template.row, layout, index, dtype)
