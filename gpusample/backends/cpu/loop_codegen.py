"""LLVM instructions for a loop's programs, on scalars or vectors, and on the wavefront's arrays."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpusample.backends.cpu.codegen import LlvmEmitter
from gpusample.backends.cpu.ir_builder import Int64, IRBuilder
from gpusample.backends.cpu.vector_builder import ScalarBuilder, VectorBuilder
from gpusample.compiler.dtypes import DType
from gpusample.compiler.ir import Node
from gpusample.compiler.ops import Op

_REGISTER_BYTES = 16
_MAX_IMMEDIATE = 255


class SlotArray(NamedTuple):
    """An array with an element for each slot. `vectors` decides how many are accessed at once."""

    builder: IRBuilder
    dtype: DType
    pointer: str

    def load(self, vectors: VectorBuilder, slot: Int64 | int, is_volatile: bool = False) -> str:
        offset = slot * self.dtype.itemsize
        return self.builder.load(vectors.get_type(self.dtype), self.pointer, offset, is_volatile)

    def store(self, vectors: VectorBuilder, value: str, slot: Int64) -> None:
        offset = slot * self.dtype.itemsize
        self.builder.store(vectors.get_type(self.dtype), value, self.pointer, offset)

    def load_int64(self, slot: Int64) -> Int64:
        """Load one element of an integer array, and extend it."""
        scalars = ScalarBuilder(self.builder)
        return Int64(self.builder, scalars.cast(self.load(scalars, slot), self.dtype, DType.INT64))


def _is_worth_loading(literal: Node, op: Op) -> bool:
    """LLVM must see 0, and the numbers that it can fold into an instruction."""
    if literal.dtype is DType.BOOL or literal.attributes == 0:
        return False
    if literal.dtype.is_float or op is Op.SELECT:
        return True
    return op is not Op.MULTIPLY and literal.attributes > _MAX_IMMEDIATE


class LoopEmitter(LlvmEmitter):
    """Calls `after_node` with the values so far.

    Args:
        reload_literals: Load literals from memory. LLVM would build them in NEON's two vector
            pipelines, which limit a step's speed.
    """

    def __init__(
        self,
        vectors: VectorBuilder,
        tables: Sequence[str],
        reload_literals: bool,
        after_node: Callable[[list[str]], None],
    ) -> None:
        super().__init__(vectors, tables, reload_literals)
        self._reload_literals, self._after_values = reload_literals, after_node
        self._values: list[str] = []

    def define_value(self, node_id: int, node: Node, value: str) -> str:
        self._values.append(value)
        self._after_values(self._values)
        return value

    def emit_operation(self, node: Node, operands: list[Node], args: list[str]) -> str:
        if self._reload_literals:
            for index, operand in enumerate(operands[: 2 if node.op is Op.MULADD else None]):
                if operand.op is Op.LITERAL and _is_worth_loading(operand, node.op):
                    args[index] = self._load_literal(operand.dtype, args[index])
        return super().emit_operation(node, operands, args)

    def _load_literal(self, dtype: DType, literal: str) -> str:
        vectors, width = self._vectors, _REGISTER_BYTES // dtype.itemsize
        register_type = VectorBuilder(vectors.builder, width).get_type(dtype)
        register = vectors.builder.reload_value(register_type, literal)
        return vectors.shuffle(
            register_type, register, [i % width for i in range(vectors.lane_count)]
        )
