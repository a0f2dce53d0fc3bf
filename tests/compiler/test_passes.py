"""Each pass on a small program."""

import numpy as np
import pytest

from gpusample.compiler.dtypes import DType
from gpusample.compiler.host_program import HostProgram
from gpusample.compiler.ir import Graph, Node, Stage
from gpusample.compiler.ops import Op
from gpusample.compiler.passes.contract_fma import contract_fma
from gpusample.compiler.passes.lower import lower_program
from gpusample.compiler.passes.partition import partition_program
from gpusample.compiler.passes.vectormath import EXPANSIONS
from gpusample.compiler.tracer import Tracer
from gpusample.compiler.tracing import trace_function


def trace_ternary(function, dtype=DType.FLOAT64):
    return trace_function(function, [dtype] * 3)


def get_ops(program):
    return [node.op for node in program.nodes if node.args]


def evaluate_program(program, *values):
    return HostProgram(program)([(np.float64(value),) for value in values], [])


def test_dead_and_duplicate_nodes_are_removed():
    program = trace_ternary(lambda a, b, c: [(np.sin(c), a * b + a * b)[1]])
    assert get_ops(program) == [Op.MULTIPLY, Op.ADD]
    assert len(program.nodes) == 4
    assert evaluate_program(program, 2, 3, 5) == [12]


@pytest.mark.parametrize(
    "function",
    [lambda a, b, c: [c + a * b], lambda a, b, c: [a * b - c], lambda a, b, c: [c - a * b]],
)
def test_contraction_preserves_value(function):
    program = contract_fma(trace_ternary(function))
    assert set(get_ops(program)) - {Op.NEGATIVE} == {Op.MULADD}
    assert evaluate_program(program, 2, 3, 5) == function(2, 3, 5)


def test_shared_or_integer_product_is_not_contracted():
    shared = trace_ternary(lambda a, b, c: [a * b + c, a * b])
    integer = trace_ternary(lambda a, b, c: [a * b + c], DType.UINT32)
    assert (contract_fma(shared), contract_fma(integer)) == (shared, integer)


def test_lowering_expands_only_unsupported_ops():
    program = trace_ternary(lambda a, b, c: [np.exp(a) + np.sin(b)])
    assert set(get_ops(lower_program(program, {Op.SIN}))) & EXPANSIONS.keys() == {Op.SIN}


def test_partition_hoists_scalar_and_row_expressions():
    graph = Graph(DType.FLOAT64)
    scalar, row, sample = (
        Tracer(graph, Node(Op.ARGUMENT, DType.FLOAT64, (), (index, 0)), stage)
        for index, stage in enumerate((Stage.HOST, Stage.HOST, Stage.SAMPLE))
    )
    output = sample * np.sqrt(scalar) + row * scalar
    partition = partition_program(graph.nodes, graph.stages, [output.node_id], {1})
    assert get_ops(partition.kernel) == [Op.MULTIPLY, Op.ADD]
    assert (partition.parameters, partition.row_parameters) == ((DType.FLOAT64,),) * 2
    assert evaluate_program(partition.host, 4, 3) == [2, 12]
