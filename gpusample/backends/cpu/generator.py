"""XorShift64 on the CPU: several substreams fill a tile of draws, in sample order."""

import itertools
from collections.abc import Iterator

from gpusample.backends.cpu.ir_builder import Int64, IRBuilder, Variable
from gpusample.backends.cpu.vector_builder import VectorBuilder
from gpusample.compiler.dtypes import DType
from gpusample.kernel.signature import GeneratorSpec
from gpusample.sequences import xorshift_jumps

TILE_SIZE = 1024  # samples
SUBSTREAM_COUNT = 4
SUBSTREAM_LENGTH = TILE_SIZE // SUBSTREAM_COUNT  # consecutive samples of one substream in a tile
_MAX_UNROLLED_DRAWS = 6  # per sample
_MATRIX_BYTES = 16 * 16 * 8


def emit_jump(builder: IRBuilder, jump_tables: str, state: str | Int64, distance: Int64) -> str:
    """Return `state` advanced by `distance` steps, with one matrix per hexadecimal digit."""
    result = builder.create_variable("i64", state)
    remaining_digits = builder.create_variable("i64", distance)
    matrices = builder.create_variable("ptr", jump_tables)
    has_next = builder.create_variable("i1")
    with builder.emit_do_while(has_next):
        digits = Int64(builder, remaining_digits.load())
        with builder.emit_if((digits & 15).not_equal(0)):
            matrix = builder.offset_pointer(matrices.load(), (digits & 15) * _MATRIX_BYTES)
            previous, image = Int64(builder, result.load()), Int64(builder, "0")
            for nibble in range(16):
                offset = (previous >> 4 * nibble & 15) * 8 + nibble * 128
                image = image ^ builder.load_int64(matrix, offset)
            result.store(image)
        matrices.store(builder.offset_pointer(matrices.load(), 16 * _MATRIX_BYTES))
        remaining_digits.store(digits >> 4)
        has_next.store((digits >> 4).not_equal(0))
    return result.load()


class TileGenerator:
    """Emits the code that fills a tile with 64-bit draws, and the code that reads them.

    Each iteration generates `samples_per_iteration` samples in each substream: one vector in
    total. A tile's layout is [substream][iteration][draw][sample].

    Args:
        used_draws: The indices of the draws that the program reads.
        use_scalars: Keep the substreams in scalar registers, which is faster on Arm. There, a
            shift and an XOR are one instruction, NEON has no 64-bit product, and the integer
            pipelines run in parallel with the vector pipelines that evaluate the program.
    """

    def __init__(
        self, vectors: VectorBuilder, spec: GeneratorSpec, used_draws: set[int], use_scalars: bool
    ) -> None:
        self.builder = builder = vectors.builder
        self.spec = spec
        self.samples_per_iteration = vectors.lane_count // SUBSTREAM_COUNT
        self.tile_bytes = 8 * TILE_SIZE * spec.draws
        self._lane_count = vectors.lane_count
        self._used_draws = used_draws
        self._iteration_bytes = 8 * self.samples_per_iteration * spec.draws
        self._vectors = None if use_scalars else VectorBuilder(builder, SUBSTREAM_COUNT)
        self._state_type = self._vectors.get_type(DType.UINT64) if self._vectors else "i64"
        state_count = SUBSTREAM_COUNT if use_scalars else 1
        self._states = [builder.create_variable(self._state_type) for _ in range(state_count)]
        self._cursors = [builder.create_variable("ptr") for _ in range(SUBSTREAM_COUNT)]
        #: The number of generator steps in `emit_iteration`.
        self.step_count = self.samples_per_iteration * spec.draws * state_count

    def seed_substreams(self, jump_tables: str, state_buffer: str, sample_count: Int64) -> None:
        """Set the substreams' states for a tile of up to `sample_count` samples.

        `state_buffer[0]` holds the tile's first state, and is advanced to that of the next tile.
        """
        builder = self.builder
        distance = Int64(builder, str(SUBSTREAM_LENGTH * self.spec.draws))
        jump_count = ((sample_count - 1) // SUBSTREAM_LENGTH).minimum(SUBSTREAM_COUNT)
        with builder.emit_for(0, jump_count) as substream:
            state = builder.load("i64", state_buffer, substream * 8)
            next_state = emit_jump(builder, jump_tables, state, distance)
            builder.store("i64", next_state, state_buffer, substream * 8 + 8)
        for index, variable in enumerate(self._states):
            variable.store(builder.load(self._state_type, state_buffer, 8 * index))
        builder.store("i64", builder.load("i64", state_buffer, 8 * SUBSTREAM_COUNT), state_buffer)

    def set_output_tile(self, tile: str) -> None:
        for substream, cursor in enumerate(self._cursors):
            offset = substream * self.tile_bytes // SUBSTREAM_COUNT
            cursor.store(self.builder.offset_pointer(tile, offset))

    def emit_iteration(self) -> Iterator[None]:
        """Emit one iteration. If it is unrolled, yield after each step so as to be interleaved."""
        builder, draw_count, sample_count = (
            self.builder,
            self.spec.draws,
            self.samples_per_iteration,
        )
        addresses = [cursor.load() for cursor in self._cursors]
        address_groups = [addresses] if self._vectors else [[address] for address in addresses]
        substreams = list(zip(self._states, address_groups, strict=True))
        if draw_count > _MAX_UNROLLED_DRAWS:
            with builder.emit_for(0, sample_count) as i, builder.emit_for(0, draw_count) as draw:
                for state, targets in substreams:
                    self._store_draws(
                        self._emit_step(state), targets, (draw * sample_count + i) * 8
                    )
        else:
            for state, targets in substreams:
                yield from self._emit_unrolled_steps(state, targets)
        for cursor, address in zip(self._cursors, addresses, strict=True):
            cursor.store(builder.offset_pointer(address, self._iteration_bytes))

    def _emit_unrolled_steps(self, state: Variable, targets: list[str]) -> Iterator[None]:
        sample_count = self.samples_per_iteration
        draws = {}
        for sample, draw in itertools.product(range(sample_count), range(self.spec.draws)):
            draws[draw * sample_count + sample] = self._emit_step(state)
            # Adjacent stores are emitted together, so that LLVM combines them.
            if draw in self._used_draws and sample == sample_count - 1:
                for index in range(draw * sample_count, (draw + 1) * sample_count):
                    self._store_draws(draws[index], targets, 8 * index)
            yield

    def _emit_step(self, variable: Variable) -> str:
        """Advance the state in `variable`, and return its draw."""

        def apply_constant(instruction: str, value: str, constant: int) -> str:
            vectors = self._vectors
            operand = vectors.format_literal(DType.UINT64, constant) if vectors else constant
            return self.builder.emit_value(f"{instruction} {self._state_type} {value}, {operand}")

        state = variable.load()
        for instruction, shift in zip(("shl", "lshr", "shl"), xorshift_jumps.SHIFTS, strict=True):
            shifted = apply_constant(instruction, state, shift)
            state = self.builder.emit_value(f"xor {self._state_type} {state}, {shifted}")
        variable.store(state)
        return apply_constant("mul", state, self.spec.multiplier)

    def _store_draws(self, draws: str, targets: list[str], offset: Int64 | int) -> None:
        for lane, target in enumerate(targets):
            draw = self._vectors.extract_lane(DType.UINT64, draws, lane) if self._vectors else draws
            self.builder.store("i64", draw, target, offset)

    def load_draw(self, tile: str, sample: Int64, draw_index: int, dtype: DType) -> str:
        """Return draw `draw_index` of the vector of samples at index `sample` of `tile`."""
        builder, word_count = self.builder, 8 // dtype.itemsize
        subvectors = VectorBuilder(builder, self.samples_per_iteration * word_count)
        offset = sample * (8 * self.spec.draws) + 8 * self.samples_per_iteration * draw_index
        address = builder.offset_pointer(tile, offset)
        parts = [
            builder.load(subvectors.get_type(dtype), address, i * self._iteration_bytes)
            for i in range(SUBSTREAM_COUNT)
        ]
        # The second of each two 32-bit words is the high half.
        indices = range(word_count - 1, word_count * self._lane_count, word_count)
        return subvectors.shuffle_concatenated(dtype, parts, indices)
