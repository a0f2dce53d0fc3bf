"""The CPU kernel that merges the records of reduction blocks along a binary tree."""

from gpusample.backends.cpu.codegen import emit_inline_call
from gpusample.backends.cpu.ir_builder import Int64, IRBuilder
from gpusample.backends.cpu.reduce import RECORD_BYTES
from gpusample.backends.cpu.vector_builder import VectorBuilder
from gpusample.compiler.dtypes import DType
from gpusample.kernel import reducers


def build_merge_kernel() -> IRBuilder:
    """The kernel merges each series of records into its first record."""
    builder = IRBuilder()
    scalars = VectorBuilder(builder, 1)
    field_type = scalars.get_type(DType.FLOAT64)
    program = reducers.trace_reducers(DType.FLOAT64)["merge"]
    records = builder.load("ptr", "%arguments")
    series_count, record_count = (builder.load_int64("%arguments", offset) for offset in (8, 16))
    with builder.emit_for(0, series_count) as series:
        base = builder.offset_pointer(records, series * record_count * RECORD_BYTES)
        next_stride, has_next = builder.create_variable("i64", 1), builder.create_variable("i1")
        with builder.emit_do_while(has_next):
            stride = Int64(builder, next_stride.load())
            with builder.emit_for(stride, record_count, stride * 2) as right:
                indices = (right - stride, right)
                pair = [builder.offset_pointer(base, index * RECORD_BYTES) for index in indices]
                fields = [builder.load(field_type, x, 8 * i) for x in pair for i in reducers.FIELDS]
                for index, field in enumerate(emit_inline_call(scalars, program, *fields)):
                    builder.store(field_type, field, pair[0], 8 * index)
            next_stride.store(stride * 2)
            has_next.store(stride * 2 < record_count)
    builder.emit("ret i32 0")
    return builder
