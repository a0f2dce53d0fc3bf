"""The LLVM target: a program as instructions on vectors."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from gpusample.backends.cpu.index_gathers import emit_index_gather
from gpusample.backends.cpu.nested_loop import emit_vector_loop
from gpusample.backends.cpu.packs import gather_packs
from gpusample.backends.cpu.vector_builder import VectorBuilder
from gpusample.compiler.dtypes import DType
from gpusample.compiler.emitter import ArgumentReader, Emitter, InputReader
from gpusample.compiler.ir import Node, Program, decode_literal
from gpusample.compiler.ops import Op


class LlvmEmitter(Emitter[str]):
    """A handle is an LLVM value.

    Args:
        tables: The pointers that GATHER nodes index.
        reload_addends: NEON's multiply-add overwrites its addend, so each constant of a polynomial
            would first be copied, in a vector pipeline. This uses an idle load pipeline instead.
        after_node: Called with each node's id, to interleave other instructions.
        index_gathers: The program's `find_index_gathers`.
    """

    def __init__(
        self,
        vectors: VectorBuilder,
        tables: Sequence[str] = (),
        reload_addends: bool = False,
        after_node: Callable[[int], None] = lambda node_id: None,
        index_gathers: Mapping[Node, int] | None = None,
    ) -> None:
        self._vectors, self._tables = vectors, tables
        self._reload_addends, self._after_node = reload_addends, after_node
        self._index_gathers = index_gathers or {}

    def define_value(self, node_id: int, node: Node, value: str) -> str:
        self._after_node(node_id)
        return value

    def emit_literal(self, dtype: DType, value: float) -> str:
        return self._vectors.format_literal(dtype, value)

    def emit_cast(self, node: Node, operand: Node, arg: str) -> str:
        return self._vectors.cast(arg, operand.dtype, node.dtype)

    def emit_bitcast(self, node: Node, operand: Node, arg: str) -> str:
        return self._vectors.bitcast(arg, operand.dtype, node.dtype)

    def emit_gather(self, node: Node, index: str) -> str:
        table = self._tables[node.attributes]
        if (lane_step := self._index_gathers.get(node)) is not None:
            return emit_index_gather(self._vectors, node.dtype, table, index, lane_step)
        return self._vectors.gather(node.dtype, table, index)

    def emit_load_pack(self, node: Node, index: str) -> list[str]:
        return gather_packs(self._vectors, node.dtype, self._tables[node.attributes], index)

    def emit_nested_loop(self, node: Node, args: list[str]) -> list[str]:
        return emit_vector_loop(self._vectors, node, self._tables, *args)

    def emit_libm_fallback(self, node: Node, args: list[str]) -> str:
        return self._vectors.call_libm(node, *args)

    def emit_branch(self, body: Program, args: list[str]) -> list[str]:
        vectors, builder = self._vectors, self._vectors.builder
        results = [
            builder.create_variable(vectors.get_type(body.nodes[node_id].dtype), usual)
            for node_id, usual in zip(body.outputs, args[1:], strict=False)
        ]
        with builder.emit_if(vectors.reduce_any(args[0]), likely=False):
            values = LlvmEmitter(vectors, self._tables).emit_program(body, InputReader(), args)
            for result, value in zip(results, values, strict=True):
                result.store(value)
        return [result.load() for result in results]

    def emit_operation(self, node: Node, operands: list[Node], args: list[str]) -> str:
        if self._reload_addends and node.op is Op.MULADD:
            args[2] = self._vectors.builder.reload_value(
                self._vectors.get_type(node.dtype), args[2]
            )
        dtype = operands[-1].dtype
        is_literal = operands[-1].op is Op.LITERAL
        if node.op is Op.LESS and is_literal and decode_literal(operands[-1]) == np.inf:
            # LLVM turns `x < inf` into an ordered `!=`, which takes three NEON instructions.
            largest = self._vectors.format_literal(dtype, float(np.finfo(dtype.numpy).max))
            return self._vectors.apply_op(Op.LESS_EQUAL, dtype, args[0], largest)
        return self._vectors.apply_op(node.op, dtype, *args)


def emit_inline_call(vectors: VectorBuilder, program: Program, *args: str) -> list[str]:
    """Emit a program from `trace_function`, and return its outputs."""
    return LlvmEmitter(vectors).emit_program(program, ArgumentReader(args))
