"""The CPU kernel that writes samples, as out[row][sample][output]."""

import functools

from gpusample.backends.cpu.ir_builder import Int64
from gpusample.backends.cpu.kernel_template import KernelTemplate
from gpusample.backends.cpu.vector_builder import VectorBuilder
from gpusample.compiler.ops import Op
from gpusample.util.host_memory import CACHE_LINE_BYTES

_MAX_INTERLEAVED_OUTPUTS = 4  # Wider shuffles compile to slow code.
_NAN_STATUS = 2
_PREFETCH_BYTES = 1024


class FillTemplate(KernelTemplate):
    @property
    def lane_bytes(self) -> int:
        """It follows the arithmetic: a float32 `pdf` works in float64."""
        sizes = sorted(node.dtype.itemsize for node in self.program.nodes if node.dtype.is_float)
        return sizes[len(sizes) // 2] if sizes else self.dtype.itemsize

    def consume_outputs(self, outputs: list[str], offset: Int64, remaining: Int64) -> None:
        builder, vectors, dtype = self.builder, self.vectors, self.dtype
        sample_bytes = self.output_count * dtype.itemsize
        address = builder.offset_pointer(self.out, (self.first_element + offset) * sample_bytes)
        is_tail = remaining < self.lane_count
        target = builder.emit_value(f"select i1 {is_tail}, ptr {self.tail_buffer}, ptr {address}")
        if self.output_count <= _MAX_INTERLEAVED_OUTPUTS:
            vector_type = vectors.get_type(dtype, self.output_count)
            builder.store(vector_type, vectors.interleave(dtype, outputs), target)
        else:
            # These stores are not in ascending order, which defeats the hardware's prefetcher.
            for line_offset in range(0, self.lane_count * sample_bytes, CACHE_LINE_BYTES):
                builder.prefetch_for_store(address, _PREFETCH_BYTES + line_offset)
            self._store_transposed(outputs, target)
        with builder.emit_if(remaining < self.lane_count, likely=False):
            builder.copy_bytes(address, self.tail_buffer, remaining * sample_bytes)

    def _store_transposed(self, outputs: list[str], target: str) -> None:
        """Transpose and store square submatrices whose rows are one 16-byte register each."""
        vectors, dtype = self.vectors, self.dtype
        size = 16 // dtype.itemsize
        registers = VectorBuilder(self.builder, size)
        for first_lane in range(0, self.lane_count, size):
            lanes = range(first_lane, first_lane + size)
            for start in range(0, self.output_count, size):
                # The last submatrix may overlap the previous one.
                first_output = min(start, self.output_count - size)
                rows = [
                    vectors.shuffle(vectors.get_type(dtype), output, lanes)
                    for output in outputs[first_output : first_output + size]
                ]
                for lane, column in zip(lanes, registers.transpose(dtype, rows), strict=True):
                    offset = (lane * self.output_count + first_output) * dtype.itemsize
                    self.builder.store(registers.get_type(dtype), column, target, offset)


class CheckedFillTemplate(FillTemplate):
    """Its status is not 0 if it wrote a NaN, which saves a second pass over the output."""

    def consume_outputs(self, outputs: list[str], offset: Int64, remaining: Int64) -> None:
        super().consume_outputs(outputs, offset, remaining)
        vectors, dtype = self.vectors, self.dtype
        maximum = functools.reduce(functools.partial(vectors.apply_op, Op.MAXIMUM, dtype), outputs)
        is_nan = vectors.apply_op(Op.NOT_EQUAL, dtype, maximum, maximum)
        with self.emit_if_any_sample(is_nan, remaining):
            self.status.store(_NAN_STATUS)
