"""The loops that the CPU's fill and reduce kernels share.

A task is one reduction block of one row. It runs tile by tile. Each iteration of its inner loop
evaluates one vector of the current tile, and generates one vector of draws for the next tile.
"""

import functools
import itertools
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from gpusample.backends.cpu.codegen import LlvmEmitter
from gpusample.backends.cpu.generator import SUBSTREAM_LENGTH, TILE_SIZE, TileGenerator, emit_jump
from gpusample.backends.cpu.index_gathers import find_index_gathers
from gpusample.backends.cpu.ir_builder import Int64, IRBuilder
from gpusample.backends.cpu.processor import Processor
from gpusample.backends.cpu.spellings import FLOAT_OPS, LLVM_TYPES
from gpusample.backends.cpu.vector_builder import VectorBuilder
from gpusample.compiler.dtypes import DType
from gpusample.compiler.emitter import InputReader
from gpusample.compiler.ir import Program
from gpusample.compiler.ops import Op
from gpusample.compiler.passes.fold_bounds import fold_bounds
from gpusample.compiler.passes.lower import lower_program
from gpusample.compiler.passes.outline_rare import outline_rare_selections
from gpusample.compiler.passes.schedule import schedule_program
from gpusample.compiler.passes.speculate import can_speculate, speculate_program
from gpusample.kernel.reducers import REDUCTION_BLOCK_SIZE
from gpusample.kernel.signature import Kernel

#: The logical vector size. A reduction sums such vectors on every processor, so that sums agree.
VECTOR_BYTES = 64
NEON_REGISTERS_PER_VECTOR = 4
#: On x86-64, a deeper program leaves the pipelines idle, unless it has twice the lanes.
_MAX_SINGLE_VECTOR_DEPTH = 26
#: The status of a speculative kernel that met an exceptional sample. It is the largest one.
EXCEPTIONAL_STATUS = 3
#: More would be spilled, which LLVM compiles in quadratic time.
_MAX_PRELOADED_PARAMETERS = 64
#: The first task, the end task, out, rows, jump_tables and a `SampleRange`. The constants follow.
ARGUMENT_HEADER = struct.Struct("9Q")

#: Returns a vector of draws, given the draw's index and dtype.
type DrawLoader = Callable[[int, DType], str]


def load_parameter(
    vectors: VectorBuilder, pointer: str, layout: np.dtype[np.void], index: int, dtype: DType
) -> str:
    """Load parameter `index` of the struct at `pointer` into every lane."""
    assert layout.fields is not None
    offset = layout.fields[f"parameter{index}"][1]
    return vectors.splat(dtype, vectors.builder.load(LLVM_TYPES[dtype], pointer, offset))


class KernelTemplate(ABC):
    """The loops around a program. A subclass consumes the program's outputs.

    Args:
        may_speculate: Whether the kernel may omit special cases, and return `EXCEPTIONAL_STATUS`.
    """

    def __init__(self, kernel: Kernel, processor: Processor, may_speculate: bool = False) -> None:
        self.kernel = kernel
        self.processor = processor
        program = lower_program(kernel.program, FLOAT_OPS)
        self.dtype = program.output_dtype
        self.output_count = len(program.outputs)
        is_speculative = may_speculate and can_speculate(program)
        program = speculate_program(program) if is_speculative else fold_bounds(program)
        self.program, is_doubled = self._order_program(outline_rare_selections(program))
        self.lane_count = (2 if is_doubled else 1) * VECTOR_BYTES // self.lane_bytes
        self.builder = IRBuilder()
        self.vectors = VectorBuilder(self.builder, self.lane_count, processor.converts_uint64)
        self.status = self.builder.create_variable("i32", 0)
        self._load_arguments()

        used_draws = {node.attributes for node in program.nodes if node.op is Op.DRAW}
        self.generator = None
        if kernel.generator_spec and used_draws:
            self.generator = TileGenerator(
                self.vectors, kernel.generator_spec, used_draws, processor.is_arm
            )

    def _order_program(self, program: Program) -> tuple[Program, bool]:
        """Return `program` in the order to emit, and whether it needs twice the lanes."""
        if not self.processor.is_arm:  # LLVM's own scheduler runs.
            return program, program.depth > _MAX_SINGLE_VECTOR_DEPTH
        schedule = schedule_program(program, NEON_REGISTERS_PER_VECTOR)
        if schedule.needs_more_lanes(bool(self.kernel.tables)):
            return schedule_program(program, 2 * NEON_REGISTERS_PER_VECTOR).program, True
        return schedule.program, False

    @property
    def lane_bytes(self) -> int:
        """The element size that determines the number of lanes."""
        return self.dtype.itemsize

    @property
    def workspace_bytes(self) -> int:
        """The size of `workspace`, which is a subclass's scratch memory."""
        return 0

    @abstractmethod
    def consume_outputs(self, outputs: list[str], offset: Int64, remaining: Int64) -> None:
        """Handle the vector at `offset` in the block. Lanes from `remaining` on are padding."""

    def _load_arguments(self) -> None:
        builder, kernel = self.builder, self.kernel
        load_int64 = functools.partial(builder.load_int64, "%arguments")
        load_pointer = functools.partial(builder.load, "ptr", "%arguments")
        self.begin_task, self.end_task = map(load_int64, (0, 8))
        self.out, self.rows, self.jump_tables = map(load_pointer, (16, 24, 32))
        self.state, self.origin, self.first, self.count = map(load_int64, (40, 48, 56, 64))
        constants = builder.offset_pointer("%arguments", ARGUMENT_HEADER.size)
        self.load_parameter = self._create_parameter_loader(
            constants, kernel.constants_layout, kernel.parameters
        )
        array_count = len(kernel.sample_arrays)
        pointer_count = array_count + len(kernel.tables)
        pointers = [builder.load("ptr", constants, 8 * index) for index in range(pointer_count)]
        self.sample_arrays, self.tables = pointers[:array_count], pointers[array_count:]

    def _create_parameter_loader(
        self, pointer: str, layout: np.dtype[np.void], dtypes: tuple[DType, ...]
    ) -> Callable[[int], str]:
        """Return a map from index to value. It loads here, or at each use if there are many."""

        def load_value(index: int) -> str:
            return load_parameter(self.vectors, pointer, layout, index, dtypes[index])

        if len(dtypes) > _MAX_PRELOADED_PARAMETERS:
            return load_value
        values = [load_value(index) for index in range(len(dtypes))]
        for dtype, value in zip(dtypes, values, strict=True):
            self.builder.spill_value(self.vectors.get_type(dtype), value)  # for `reload_addends`
        return values.__getitem__

    def build_kernel(self) -> IRBuilder:
        builder = self.builder
        self.scratch = self._allocate_scratch()
        self.block_count = (self.count + (REDUCTION_BLOCK_SIZE - 1)) // REDUCTION_BLOCK_SIZE
        with builder.emit_for(self.begin_task, self.end_task) as task:
            self._locate_block(task)
            self.emit_block()
        self._free_scratch()
        builder.emit(f"ret i32 {self.status.load()}")
        return builder

    def _free_scratch(self) -> None:
        self.builder.emit_call("void", "free", ("ptr", self.scratch))

    @contextmanager
    def emit_if_any_sample(self, condition: str, remaining: Int64) -> Iterator[None]:
        """Run the body for each lane in which `condition` holds, unless that lane is padding."""
        builder, vectors = self.builder, self.vectors
        with (
            builder.emit_if(vectors.reduce_any(condition), likely=False),
            builder.emit_for(0, remaining.minimum(self.lane_count)) as lane,
            builder.emit_if(vectors.extract_lane(DType.BOOL, condition, lane)),
        ):
            yield

    def _allocate_scratch(self) -> str:
        """Allocate the substreams' states, the tail buffers, two tiles and the workspace."""
        builder = self.builder
        widths = [2, self.output_count, *(spec.width for spec in self.kernel.sample_arrays)]
        offsets = [8 * self.lane_count * x for x in itertools.accumulate(widths, initial=0)]
        workspace_offset = offsets[-1] + (2 * self.generator.tile_bytes if self.generator else 0)
        size = workspace_offset + self.workspace_bytes
        scratch = builder.emit_call("ptr", "malloc", ("i64", size))
        with builder.emit_if(builder.emit_value(f"icmp eq ptr {scratch}, null"), likely=False):
            builder.emit_return(1)
        builder.emit_call("ptr", "memset", ("ptr", scratch), ("i32", 0), ("i64", offsets[-1]))
        self.state_buffer, self.tail_buffer, *self.array_tail_buffers, self.tiles = (
            builder.offset_pointer(scratch, offset) for offset in offsets
        )
        self.workspace = builder.offset_pointer(scratch, workspace_offset)
        return scratch

    def _locate_block(self, task: Int64) -> None:
        builder, kernel = self.builder, self.kernel
        self.row_index = task // self.block_count
        self.block_index = task - self.row_index * self.block_count
        block_start = self.block_index * REDUCTION_BLOCK_SIZE
        self.block_size = (self.count - block_start).minimum(REDUCTION_BLOCK_SIZE)
        self.first_element = self.row_index * self.count + block_start
        self.first_sample = self.first + block_start
        self.row_origin = self.origin
        if kernel.batched:
            row = builder.offset_pointer(self.rows, self.row_index * kernel.row_layout.itemsize)
            self.row_origin = self.origin + builder.load_int64(row)
            self.load_row_parameter = self._create_parameter_loader(
                row, kernel.row_layout, kernel.row_parameters
            )

    def emit_block(self) -> None:
        """Emit the loops over the samples of the current reduction block."""
        builder, generator = self.builder, self.generator
        size, lane_count = self.block_size, self.lane_count
        if generator is None:
            with builder.emit_for(0, size, lane_count) as offset:
                self._emit_vector(offset, None, iter(()))
            return
        distance = self.row_origin + self.first_sample * generator.spec.draws
        state = emit_jump(builder, self.jump_tables, self.state, distance)
        builder.store("i64", state, self.state_buffer)
        # The iteration with a negative `start` only generates the first tile.
        with builder.emit_for(-TILE_SIZE, size, TILE_SIZE) as start:
            with builder.emit_if(start + TILE_SIZE < size):
                remaining = size - start - TILE_SIZE
                generator.seed_substreams(self.jump_tables, self.state_buffer, remaining)
            parity = (start + TILE_SIZE) // TILE_SIZE & 1
            next_tile = builder.offset_pointer(self.tiles, parity * generator.tile_bytes)
            generator.set_output_tile(next_tile)
            tile = builder.offset_pointer(self.tiles, (parity ^ 1) * generator.tile_bytes)
            prologue_length = (size + (lane_count - 1) & -lane_count).minimum(SUBSTREAM_LENGTH)
            with (
                builder.emit_if(start < 0),
                builder.emit_for(0, prologue_length, generator.samples_per_iteration),
            ):
                list(generator.emit_iteration())
            # The last tile generates draws that are never read, which is cheaper than a branch.
            with (
                builder.emit_if(start > -1),
                builder.emit_for(0, (size - start).minimum(TILE_SIZE), lane_count) as offset,
            ):
                load_draw = functools.partial(generator.load_draw, tile, offset)
                self._emit_vector(start + offset, load_draw, generator.emit_iteration())

    def _emit_vector(
        self, offset: Int64, load_draw: DrawLoader | None, generator_steps: Iterator[None]
    ) -> None:
        """Evaluate the program on the vector at `offset` in the block. A tail runs the same code.

        `generator_steps` is interleaved evenly with the program, so that both issue in parallel.
        """
        remaining = self.block_size - offset
        array_components = [
            self._load_components(index, offset, remaining)
            for index in range(len(self.sample_arrays))
        ]
        step_count = self.generator.step_count if self.generator else 0
        node_count = len(self.program.nodes)

        def interleave_steps(node_id: int) -> None:
            count = (node_id + 1) * step_count // node_count - node_id * step_count // node_count
            list(itertools.islice(generator_steps, count))

        emitter = LlvmEmitter(
            self.vectors,
            self.tables,
            self.processor.is_arm,
            interleave_steps,
            find_index_gathers(self.program),
        )
        inputs = _SampleInputs(self, offset, load_draw, array_components)
        outputs = emitter.emit_program(self.program, inputs)
        list(generator_steps)
        self.consume_outputs(outputs[: self.output_count], offset, remaining)
        for is_exceptional in outputs[self.output_count :]:
            with self.emit_if_any_sample(is_exceptional, remaining):
                self._free_scratch()
                self.builder.emit_return(EXCEPTIONAL_STATUS)

    def _load_components(self, index: int, offset: Int64, remaining: Int64) -> list[str]:
        """Load all components of per-sample array `index`. A tail is copied to a padded buffer."""
        builder, (_, dtype, width) = self.builder, self.kernel.sample_arrays[index]
        element_bytes = width * dtype.itemsize
        byte_offset = (self.first_element + offset) * element_bytes
        address = builder.offset_pointer(self.sample_arrays[index], byte_offset)
        source = builder.create_variable("ptr", address)
        with builder.emit_if(remaining < self.lane_count, likely=False):
            builder.copy_bytes(self.array_tail_buffers[index], address, remaining * element_bytes)
            source.store(self.array_tail_buffers[index])
        records_type = self.vectors.get_type(dtype, width)
        records = builder.load(records_type, source.load())
        components = [
            self.vectors.shuffle(records_type, records, range(i, self.lane_count * width, width))
            for i in range(width)
        ]
        if self.processor.is_arm and width > 2:
            # NEON loads them into consecutive registers, which LLVM would spill as a whole.
            for component in components:
                builder.spill_value(self.vectors.get_type(dtype), component)
        return components


class _SampleInputs(InputReader[str]):
    """The inputs of the vector of samples at `offset` in the reduction block."""

    def __init__(
        self,
        template: KernelTemplate,
        offset: Int64,
        load_draw: DrawLoader | None,
        array_components: list[list[str]],
    ) -> None:
        self._template, self._vectors = template, template.vectors
        self._offset, self._load_draw, self._array_components = offset, load_draw, array_components

    def read_draw(self, index: int, dtype: DType) -> str:
        assert self._load_draw is not None
        return self._load_draw(index, dtype)

    def read_array_element(self, index: int, component: int) -> str:
        vector_type = self._vectors.get_type(self._template.kernel.sample_arrays[index].dtype)
        return self._vectors.builder.reload_value(
            vector_type, self._array_components[index][component]
        )

    def read_sample_index(self) -> str:
        first = self._vectors.splat(DType.UINT64, self._template.first_sample + self._offset)
        return self._vectors.apply_op(Op.ADD, DType.UINT64, first, self._vectors.lane_indices)

    def read_origin(self) -> str:
        return self._vectors.splat(DType.UINT64, self._template.row_origin)

    def read_parameter(self, index: int, dtype: DType) -> str:
        return self._template.load_parameter(index)

    def read_row_parameter(self, index: int) -> str:
        return self._template.load_row_parameter(index)
