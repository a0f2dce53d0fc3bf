"""A program for ordinary values only, which reports any sample that needs the general one.

Both give the same bits for an ordinary sample, if this runs after `contract_fma`.
"""

import functools
import operator

from gpusample.compiler.fast_paths import EXCEPTIONAL
from gpusample.compiler.ir import Graph, Node, Program, Stage
from gpusample.compiler.ops import Op
from gpusample.compiler.passes.dead_code import eliminate_dead_code, find_live_nodes
from gpusample.compiler.passes.fold_bounds import fold_bounds
from gpusample.compiler.tracer import Tracer

#: The wrong value of an exceptional sample must not become an address.
_MEMORY_OPS = (Op.GATHER, Op.LOAD_PACK, Op.NESTED_LOOP)
#: Compiling a longer program a second time would take over a second.
_MAX_NODE_COUNT = 2000


def _get_usual_args(node: Node) -> tuple[int, ...]:
    return node.args[::2] if node.op is Op.SELECT and node.attributes else node.args


def _find_special_cases(program: Program) -> set[int]:
    """Return their ids. One that only a rare operand reads stays, or every sample would test it."""
    nodes = [node._replace(args=_get_usual_args(node)) for node in program.nodes]
    return {
        node_id
        for node_id in find_live_nodes(nodes, program.outputs)
        if nodes[node_id].op in (Op.EXPECT_RANGE, Op.LIBM_FALLBACK)
        or (nodes[node_id].op is Op.SELECT and nodes[node_id].attributes == EXCEPTIONAL)
    }


def can_speculate(program: Program) -> bool:
    """Whether `program` has special cases that `speculate_program` may remove."""
    reads_memory = any(node.op in _MEMORY_OPS for node in program.nodes)
    is_short = len(program.nodes) <= _MAX_NODE_COUNT
    return is_short and not reads_memory and bool(_find_special_cases(program))


def speculate_program(program: Program) -> Program:
    """Remove the special cases, and add a last output: whether the sample is one of them."""
    graph, special_ids = Graph(program.output_dtype), _find_special_cases(program)
    values: list[Tracer] = []
    conditions: dict[int, Tracer] = {}
    for node_id, node in enumerate(program.nodes):
        args = [values[arg] for arg in node.args]
        if node_id in special_ids and node.op is not Op.EXPECT_RANGE:
            conditions[args[0].node_id] = args[0]
            values.append(args[2 if node.op is Op.SELECT else 1])
            continue
        if node_id in special_ids:
            low, high = node.attributes
            is_outside = ~((args[0] > low) & (args[0] < high))
            conditions[is_outside.node_id] = is_outside
            node = node._replace(op=Op.ASSUME_RANGE)
        renumbered = node._replace(args=tuple(arg.node_id for arg in args))
        values.append(Tracer(graph, renumbered, Stage.SAMPLE))
    is_exceptional = functools.reduce(operator.or_, conditions.values())
    outputs = [*(values[node_id].node_id for node_id in program.outputs), is_exceptional.node_id]
    return fold_bounds(eliminate_dead_code(graph.nodes, outputs))
