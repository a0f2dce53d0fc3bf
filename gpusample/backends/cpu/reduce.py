"""The CPU kernel that accumulates the moments of each reduction block."""

import functools
from collections.abc import Iterator

from gpusample.backends.cpu.codegen import emit_inline_call
from gpusample.backends.cpu.ir_builder import Int64, Variable
from gpusample.backends.cpu.kernel_template import VECTOR_BYTES, KernelTemplate
from gpusample.backends.cpu.vector_builder import VectorBuilder
from gpusample.compiler.dtypes import DType
from gpusample.compiler.ops import Op
from gpusample.kernel import reducers
from gpusample.kernel.reducers import FIELDS

#: The values that a lane sums in their own precision before it adds the sum to a float64.
FLUSH_INTERVAL = 16
RECORD_BYTES = 8 * len(FIELDS)
#: More outputs would not fit in registers. One loop then serves them all, which compiles quickly.
_MAX_UNROLLED_OUTPUTS = 8


class _Accumulator:
    """One output's current value and running sums, for each lane.

    They are local variables, or with `address`, the `VECTOR_COUNT` vectors stored there.
    """

    VECTOR_COUNT = 8

    def __init__(self, vectors: VectorBuilder, dtype: DType, address: str | None = None) -> None:
        self.vectors, self.dtype = vectors, dtype
        builder = vectors.builder
        types = [
            vectors.get_type(DType.FLOAT64),
            *[vectors.get_type(dtype)] * (self.VECTOR_COUNT - 1),
        ]
        variables = (
            builder.create_variable(llvm_type)
            if address is None
            else Variable(
                builder, llvm_type, builder.offset_pointer(address, 8 * vectors.lane_count * index)
            )
            for index, llvm_type in enumerate(types)
        )
        self.sum, self.value, self.scale, self.shift, *remaining_variables = variables
        self.partial_sum, self.square_sum, self.minimum, self.maximum = remaining_variables

    def reset(self, values: str) -> None:
        shift = self.vectors.shuffle(
            self.vectors.get_type(self.dtype), values, [0] * self.vectors.lane_count
        )
        for variable in (self.shift, self.minimum, self.maximum):
            variable.store(shift)
        for variable in (self.sum, self.partial_sum, self.square_sum):
            variable.store("zeroinitializer")

    def compute_deviations(self, values: str, is_scaled: bool) -> str:
        pair = [values, self.shift.load()]
        if is_scaled:
            pair = [
                self.vectors.apply_op(Op.MULTIPLY, self.dtype, x, self.scale.load()) for x in pair
            ]
        return self.vectors.apply_op(Op.SUBTRACT, self.dtype, *pair)

    def add(self, values: str, deviations: str) -> None:
        apply_op, dtype = self.vectors.apply_op, self.dtype
        self.partial_sum.store(apply_op(Op.ADD, dtype, self.partial_sum.load(), deviations))
        self.square_sum.store(
            apply_op(Op.MULADD, dtype, deviations, deviations, self.square_sum.load())
        )
        self.minimum.store(apply_op(Op.FMIN, dtype, self.minimum.load(), values))
        self.maximum.store(apply_op(Op.FMAX, dtype, self.maximum.load(), values))

    def flush(self) -> None:
        partial_sum = self.vectors.cast(self.partial_sum.load(), self.dtype, DType.FLOAT64)
        self.sum.store(self.vectors.apply_op(Op.ADD, DType.FLOAT64, self.sum.load(), partial_sum))
        self.partial_sum.store("zeroinitializer")

    def _reduce_lanes(self, op: Op, dtype: DType, values: str) -> str:
        """Combine the lanes pairwise with `op`, and return the result in every lane."""
        for level in range(self.vectors.lane_count.bit_length() - 1):
            partner_lanes = (lane ^ 1 << level for lane in range(self.vectors.lane_count))
            shuffled = self.vectors.shuffle(self.vectors.get_type(dtype), values, partner_lanes)
            values = self.vectors.apply_op(op, dtype, values, shuffled)
        return values

    def finalize(self, count: str, record: str) -> str:
        """Store `record`. Return whether the block must be accumulated again with a new scale."""
        vectors, dtype, builder = self.vectors, self.dtype, self.vectors.builder
        self.flush()
        scalars, programs = VectorBuilder(builder, 1), reducers.trace_reducers(dtype)

        def extract_first(values: str, value_dtype: DType = dtype) -> str:
            return vectors.shuffle(vectors.get_type(value_dtype), values, [0])

        def sum_lanes(values: str) -> str:
            return extract_first(self._reduce_lanes(Op.ADD, DType.FLOAT64, values), DType.FLOAT64)

        def widen(value: str) -> str:
            return scalars.cast(value, dtype, DType.FLOAT64)

        minimum = extract_first(self._reduce_lanes(Op.FMIN, dtype, self.minimum.load()))
        maximum = extract_first(self._reduce_lanes(Op.FMAX, dtype, self.maximum.load()))
        scale, shift = extract_first(self.scale.load()), extract_first(self.shift.load())
        count = scalars.splat(DType.FLOAT64, count)
        mean, std = emit_inline_call(
            scalars,
            programs["summarise"],
            count,
            widen(shift),
            widen(scale),
            sum_lanes(self.sum.load()),
            sum_lanes(vectors.cast(self.square_sum.load(), dtype, DType.FLOAT64)),
        )
        for index, field in enumerate((count, mean, std, widen(minimum), widen(maximum))):
            builder.store(scalars.get_type(DType.FLOAT64), field, record, 8 * index)
        (new_scale,) = emit_inline_call(scalars, programs["rescale"], minimum, maximum)
        self.scale.store(
            vectors.shuffle(scalars.get_type(dtype), new_scale, [0] * self.vectors.lane_count)
        )
        return scalars.extract_lane(
            DType.BOOL, scalars.apply_op(Op.NOT_EQUAL, dtype, new_scale, scale), 0
        )


class ReduceTemplate(KernelTemplate):
    """Writes records as [row][output][block]."""

    @functools.cached_property
    def _sum_vectors(self) -> VectorBuilder:
        return VectorBuilder(self.builder, VECTOR_BYTES // self.dtype.itemsize)

    @property
    def _accumulator_bytes(self) -> int:
        return 8 * self._sum_vectors.lane_count * _Accumulator.VECTOR_COUNT

    @property
    def _is_unrolled(self) -> bool:
        return self.output_count <= _MAX_UNROLLED_OUTPUTS

    @property
    def workspace_bytes(self) -> int:
        return 0 if self._is_unrolled else self.output_count * self._accumulator_bytes

    def _locate_accumulator(self, output: Int64 | int) -> _Accumulator:
        address = self.builder.offset_pointer(self.workspace, output * self._accumulator_bytes)
        return _Accumulator(self._sum_vectors, self.dtype, address)

    def _iterate_outputs(self) -> Iterator[tuple[Int64 | int, _Accumulator]]:
        """Yield each output's index and accumulator, or emit a loop over them and yield once."""
        if self._is_unrolled:
            yield from enumerate(self.accumulators)
            return
        with self.builder.emit_for(0, self.output_count) as output:
            yield output, self._locate_accumulator(output)

    def emit_block(self) -> None:
        builder = self.builder
        self.accumulators = [
            _Accumulator(self._sum_vectors, self.dtype)
            if self._is_unrolled
            else self._locate_accumulator(output)
            for output in range(self.output_count)
        ]
        for _, accumulator in self._iterate_outputs():
            accumulator.scale.store(self._sum_vectors.format_literal(self.dtype, 1.0))
        self.needs_pass = needs_pass = builder.create_variable("i1")
        with builder.emit_do_while(needs_pass):
            super().emit_block()
            count = builder.emit_value(f"uitofp i64 {self.block_size} to double")
            needs_pass.store("false")
            for output, accumulator in self._iterate_outputs():
                series = self.row_index * self.output_count + output
                offset = (series * self.block_count + self.block_index) * RECORD_BYTES
                rescaled = accumulator.finalize(count, builder.offset_pointer(self.out, offset))
                needs_pass.store(builder.emit_value(f"or i1 {needs_pass.load()}, {rescaled}"))

    def consume_outputs(self, outputs: list[str], offset: Int64, remaining: Int64) -> None:
        builder, dtype, part_size = self.builder, self.dtype, self._sum_vectors.lane_count
        if self.lane_count == part_size:
            self._add_vector(outputs, offset, remaining)
            return
        buffers = [builder.allocate_bytes(self.lane_count * dtype.itemsize) for _ in outputs]
        for output, buffer in zip(outputs, buffers, strict=True):
            builder.store(self.vectors.get_type(dtype), output, buffer)
        with builder.emit_for(0, remaining.minimum(self.lane_count), part_size) as lane:
            part_type = self._sum_vectors.get_type(dtype)
            parts = [builder.load(part_type, x, lane * dtype.itemsize) for x in buffers]
            self._add_vector(parts, offset + lane, remaining - lane)

    def _add_vector(self, outputs: list[str], offset: Int64, remaining: Int64) -> None:
        builder, lane_count = self.builder, self._sum_vectors.lane_count
        for accumulator, output in zip(self.accumulators, outputs, strict=True):
            accumulator.value.store(output)
        # One branch guards the reset, the flush, the tail and the rescaled pass.
        needs_flush = (offset & FLUSH_INTERVAL * lane_count - 1).equal(0)
        needs_slow_path = builder.emit_value(f"or i1 {needs_flush}, {remaining < lane_count}")
        needs_slow_path = builder.emit_value(f"or i1 {needs_slow_path}, {self.needs_pass.load()}")
        if self._is_unrolled:
            self._accumulate(self.accumulators, needs_slow_path, offset, remaining)
        else:
            for _, accumulator in self._iterate_outputs():
                self._accumulate([accumulator], needs_slow_path, offset, remaining)

    def _accumulate(
        self,
        accumulators: list[_Accumulator],
        needs_slow_path: str,
        offset: Int64,
        remaining: Int64,
    ) -> None:
        builder, vectors, dtype = self.builder, self._sum_vectors, self.dtype
        deviations = [
            builder.create_variable(
                vectors.get_type(dtype),
                accumulator.compute_deviations(accumulator.value.load(), False),
            )
            for accumulator in accumulators
        ]
        with builder.emit_if(needs_slow_path, likely=False):
            with builder.emit_if(offset.equal(0)):
                for accumulator in accumulators:
                    accumulator.reset(accumulator.value.load())
            for accumulator in accumulators:
                accumulator.flush()
            with builder.emit_if(
                remaining < vectors.lane_count
            ):  # Pad with the shift, which adds 0.
                is_valid = vectors.apply_op(
                    Op.LESS,
                    DType.UINT64,
                    vectors.lane_indices,
                    vectors.splat(DType.UINT64, remaining),
                )
                for accumulator in accumulators:
                    padded = vectors.apply_op(
                        Op.SELECT,
                        dtype,
                        is_valid,
                        accumulator.value.load(),
                        accumulator.shift.load(),
                    )
                    accumulator.value.store(padded)
            for accumulator, deviation in zip(accumulators, deviations, strict=True):
                deviation.store(accumulator.compute_deviations(accumulator.value.load(), True))
        for accumulator, deviation in zip(accumulators, deviations, strict=True):
            accumulator.add(accumulator.value.load(), deviation.load())
