"""Replacing a condition's many tests for NaN by one, which is rarely true."""

import functools
import operator

from gpusample.compiler.dtypes import DType
from gpusample.compiler.fast_paths import is_kernel_value, select_rarely
from gpusample.compiler.ir import Graph, Node
from gpusample.compiler.ops import Op, Value
from gpusample.compiler.tracer import Tracer, get_node_id, get_tracer

_LOGICAL_OPS = (Op.BITWISE_AND, Op.BITWISE_OR, Op.BITWISE_XOR)


def _list_logical_nodes(graph: Graph, root_id: int) -> list[int]:
    """The ids of the Boolean operations that end in `root_id`, and of their operands, in order."""
    visited_ids, pending = {root_id}, [root_id]
    while pending:
        node = graph.nodes[pending.pop()]
        if node.op in _LOGICAL_OPS:
            pending += set(node.args) - visited_ids
            visited_ids.update(node.args)
    return sorted(visited_ids)


def _fold_constants(op: Op, a: Value, b: Value) -> Value:
    """Apply a logical `op` to tracers or bools."""
    if isinstance(a, bool):
        a, b = b, a
    if not isinstance(b, bool) or (b and op is Op.BITWISE_XOR):
        return op.evaluate(a, b)
    return a if b == (op is Op.BITWISE_AND) else b


def _is_nan_test(node: Node) -> bool:
    return node.op in (Op.EQUAL, Op.NOT_EQUAL) and node.args[0] == node.args[1]


def defer_nan_tests(condition: Tracer) -> Tracer:
    """Return an equal condition, whose tests for NaN run only if the sum of their values is NaN."""
    graph = condition.graph
    tested: dict[tuple[bool, DType], list[Tracer]] = {}
    without_nan: dict[int, Value] = {}
    for node_id in _list_logical_nodes(graph, condition.node_id):
        node = graph.nodes[node_id]
        if _is_nan_test(node):
            x = get_tracer(graph, node.args[0])
            tested.setdefault((is_kernel_value(x), x.ir_dtype), []).append(x)
            without_nan[node_id] = node.op is Op.EQUAL
        elif node.op is Op.LITERAL:
            without_nan[node_id] = bool(node.attributes)
        elif node.op in _LOGICAL_OPS:
            without_nan[node_id] = _fold_constants(node.op, *(without_nan[x] for x in node.args))
        else:
            without_nan[node_id] = get_tracer(graph, node_id)
    if not tested:
        return condition
    sums = (functools.reduce(operator.add, values) for values in tested.values())
    has_nan = functools.reduce(operator.or_, (x != x for x in sums))
    usual = get_tracer(graph, get_node_id(graph, without_nan[condition.node_id], DType.BOOL))
    return select_rarely(has_nan, [condition], [usual])[0]
