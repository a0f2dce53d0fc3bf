"""Lowering a program to the operations that a target supports."""

from collections.abc import Container

from gpusample.compiler.dtypes import DType
from gpusample.compiler.ir import Graph, Program, Stage
from gpusample.compiler.ops import Op
from gpusample.compiler.passes.contract_fma import contract_fma
from gpusample.compiler.passes.dead_code import eliminate_dead_code
from gpusample.compiler.passes.vectormath import EXPANSIONS
from gpusample.compiler.tracer import Tracer


def lower_program(
    program: Program, supported_ops: Container[Op], float_dtype: DType | None = None
) -> Program:
    """Expand the functions that are not in `supported_ops`, then contract products into sums."""
    graph = Graph(float_dtype or program.output_dtype)
    values: list[Tracer] = []
    for node in program.nodes:
        args = [values[arg] for arg in node.args]
        if node.op in EXPANSIONS and node.op not in supported_ops:
            values.append(EXPANSIONS[node.op](*args))
        else:
            renumbered = node._replace(args=tuple(arg.node_id for arg in args))
            values.append(Tracer(graph, renumbered, Stage.SAMPLE))
    outputs = [values[node_id].node_id for node_id in program.outputs]
    return contract_fma(eliminate_dead_code(graph.nodes, outputs))
