"""Gathers at a bit field of the sample's index, as Sobol's are.

In almost every vector such a field is consecutive or constant, so one load replaces the gather.
"""

from gpusample.backends.cpu.ir_builder import Int64
from gpusample.backends.cpu.spellings import LLVM_TYPES
from gpusample.backends.cpu.vector_builder import VectorBuilder
from gpusample.compiler.dtypes import DType
from gpusample.compiler.ir import Node, Program
from gpusample.compiler.ops import Op

#: A low field of this many bits wraps at most once in a vector, and seldom.
_MIN_FIELD_BITS = 8


def _find_lane_step(nodes: tuple[Node, ...], field: Node) -> int | None:
    if field.op not in (Op.BITWISE_AND, Op.RIGHT_SHIFT):
        return None
    index, literal = (nodes[i] for i in field.args)
    is_index = index.op is Op.CAST and nodes[index.args[0]].op is Op.SAMPLE_INDEX
    if not is_index or literal.op is not Op.LITERAL:
        return None
    constant: int = literal.attributes
    if field.op is Op.RIGHT_SHIFT:
        return 0 if constant >= _MIN_FIELD_BITS else None
    return 1 if constant.bit_count() == constant.bit_length() >= _MIN_FIELD_BITS else None


def find_index_gathers(program: Program) -> dict[Node, int]:
    """Map each such GATHER to the usual difference between adjacent lanes' indices: 0 or 1."""
    nodes = program.nodes
    steps = {x: _find_lane_step(nodes, nodes[x.args[0]]) for x in nodes if x.op is Op.GATHER}
    return {node: step for node, step in steps.items() if step is not None}


def emit_index_gather(
    vectors: VectorBuilder, dtype: DType, table: str, index: str, lane_step: int
) -> str:
    builder, last_lane = vectors.builder, vectors.lane_count - 1

    def read_lane(lane: int) -> Int64:
        element = vectors.extract_lane(DType.UINT32, index, lane)
        return builder.emit_int64(f"zext i32 {element} to i64")

    first = read_lane(0)
    is_irregular = (read_lane(last_lane) - first).not_equal(lane_step * last_lane)
    # A vector that wraps would read past the table's end, so it reads the start instead.
    offset = builder.emit_int64(f"select i1 {is_irregular}, i64 0, i64 {first}") * dtype.itemsize
    if lane_step:
        entries = builder.load(vectors.get_type(dtype), table, offset)
    else:
        entries = vectors.splat(dtype, builder.load(LLVM_TYPES[dtype], table, offset))
    result = builder.create_variable(vectors.get_type(dtype), entries)
    with builder.emit_if(is_irregular, likely=False):
        result.store(vectors.gather(dtype, table, index))
    return result.load()
