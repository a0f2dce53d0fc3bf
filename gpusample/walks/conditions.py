"""Whether a Boolean condition depends on a comparison with NaN, which is silently false.

Conditions follow three-valued logic: `False & unknown` is False, and `True | unknown` is True. A
test for NaN, such as `x != x`, is never unknown.
"""

from collections.abc import Callable

from gpusample.compiler.dtypes import DType
from gpusample.compiler.ops import Op, TypeRule, Value
from gpusample.compiler.tracer import Tracer, get_tracer

type _Operand = tuple[Value, Value]  # a Boolean, and whether it is unknown


def combine_and(a: _Operand, b: _Operand) -> Value:
    return (a[1] & (b[0] | b[1])) | (b[1] & a[0])


def combine_or(a: _Operand, b: _Operand) -> Value:
    return combine_and((a[0] ^ True, a[1]), (b[0] ^ True, b[1]))


def combine_any(*operands: _Operand) -> Value:
    return operands[0][1] | operands[-1][1]


def combine_select(condition: _Operand, a: _Operand, b: _Operand) -> Value:
    return condition[1] | (condition[0] & a[1]) | ((condition[0] ^ True) & b[1])


_COMBINERS: dict[Op, Callable[..., Value]] = {
    Op.BITWISE_AND: combine_and,
    Op.BITWISE_OR: combine_or,
    Op.SELECT: combine_select,
}


def find_unknown(condition: Value) -> Value:
    """Where `condition`, a tracer or an array, is unknown."""
    if not isinstance(condition, Tracer):
        return getattr(condition, "is_unknown", False)
    graph, results = condition.graph, dict[int, Value]()

    def visit(node_id: int) -> Value:
        if node_id not in results:
            results[node_id] = compute_unknown(node_id)
        return results[node_id]

    def compute_unknown(node_id: int) -> Value:
        op, _, args, _ = graph.nodes[node_id]
        if not args or (op.type_rule is TypeRule.COMPARISON and args[0] == args[1]):
            return False
        operands = [get_tracer(graph, arg) for arg in args]
        if op.type_rule is TypeRule.COMPARISON and operands[0].ir_dtype.is_float:
            a, b = operands
            return (a != a) | (b != b)
        if any(x.ir_dtype is not DType.BOOL for x in operands):
            return False
        return _COMBINERS.get(op, combine_any)(*((x, visit(x.node_id)) for x in operands))

    return visit(condition.node_id)
