"""Each target has a spelling or an expansion for every operation."""

import pytest

from gpusample.backends.cpu.codegen import emit_inline_call
from gpusample.backends.cpu.ir_builder import IRBuilder
from gpusample.backends.cpu.spellings import FLOAT_OPS
from gpusample.backends.cpu.vector_builder import VectorBuilder
from gpusample.backends.cuda.codegen import emit_statements
from gpusample.backends.cuda.spellings import CUDA_OPS
from gpusample.compiler.dtypes import DType
from gpusample.compiler.emitter import ArgumentReader
from gpusample.compiler.ir import Node, Program
from gpusample.compiler.ops import BOOLEAN_OPS, Op, TypeRule
from gpusample.compiler.passes.lower import lower_program

FLOATS = [dtype for dtype in DType if dtype.is_float]
INTEGERS = [dtype for dtype in DType if dtype.is_integer]
OPERAND_DTYPES = {
    TypeRule.FLOAT: FLOATS,
    TypeRule.SIGNED: FLOATS + [dtype for dtype in INTEGERS if dtype.is_signed_integer],
    TypeRule.NUMBER: FLOATS + INTEGERS,
    TypeRule.COMPARISON: FLOATS + INTEGERS,
    TypeRule.SELECT: FLOATS + INTEGERS,
    TypeRule.INTEGER: INTEGERS,
}


def build_program(op, dtype):
    """Return a program that applies `op` to arguments of type `dtype`."""
    dtypes = [DType.BOOL, dtype, dtype] if op is Op.SELECT else [dtype] * op.arity
    nodes = [Node(Op.ARGUMENT, x, (), (index, 0)) for index, x in enumerate(dtypes)]
    result_dtype = DType.BOOL if op.type_rule is TypeRule.COMPARISON else dtype
    return Program((*nodes, Node(op, result_dtype, tuple(range(op.arity)))), (op.arity,))


def emit_llvm(program):
    builder = IRBuilder()
    emit_inline_call(VectorBuilder(builder, 4), lower_program(program, FLOAT_OPS), "%x", "%y", "%z")
    return builder.format_module()


def emit_cuda(program):
    return emit_statements(lower_program(program, CUDA_OPS), ArgumentReader("xyz"), ["result"])


# Inputs and the other DECLARED operations are methods of `Emitter`, and have no table entry.
@pytest.mark.parametrize("op", [op for op in Op if op.type_rule is not TypeRule.DECLARED])
@pytest.mark.parametrize("emit", [emit_llvm, emit_cuda])
def test_operation_is_emitted_for_every_operand_type(emit, op):
    for dtype in OPERAND_DTYPES[op.type_rule] + [DType.BOOL] * (op in BOOLEAN_OPS.values()):
        assert emit(build_program(op, dtype))
