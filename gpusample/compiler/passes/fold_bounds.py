"""Removing the checks that the bounds of a value make redundant, as in the log of a uniform.

It changes no result if it runs after `contract_fma`, which depends on the number of uses.
"""

from typing import NamedTuple

import numpy as np

from gpusample.compiler.dtypes import DType
from gpusample.compiler.ir import Node, Program, decode_literal, encode_literal
from gpusample.compiler.ops import Op
from gpusample.compiler.passes.dead_code import eliminate_dead_code


class _Bounds(NamedTuple):
    """Inclusive bounds of a value that is never NaN. A Boolean is 0 or 1."""

    low: float
    high: float


def _has_set_bit(node: Node, nodes: list[Node]) -> bool:
    operands = (nodes[arg] for arg in node.args)
    return node.op is Op.BITWISE_OR and any(x.op is Op.LITERAL and x.attributes for x in operands)


def _bound_leaf(node: Node, nodes: list[Node]) -> _Bounds | None:
    operands = [nodes[arg] for arg in node.args]
    if node.op is Op.LITERAL and not node.dtype.is_integer:
        value = float(decode_literal(node))
        return _Bounds(value, value) if value == value else None
    if node.op is Op.ASSUME_RANGE:
        low, high = np.array(node.attributes, node.dtype.numpy)
        return _Bounds(float(np.nextafter(low, high)), float(np.nextafter(high, low)))
    if node.op is Op.CAST and node.dtype.is_float and operands[0].dtype.is_integer:
        source = operands[0].dtype
        low = float(_has_set_bit(operands[0], nodes))
        return None if source.is_signed_integer else _Bounds(low, 256.0**source.itemsize)
    return None


@np.errstate(over="ignore", under="ignore")
def _bound_operation(node: Node, a: _Bounds, b: _Bounds) -> _Bounds | None:
    match node.op:
        case Op.MULTIPLY if min(*a, *b) >= 0 and max(*a, *b) < np.inf:  # Rounding is monotonic.
            scalar = node.dtype.numpy.type
            low, high = (float(scalar(x) * scalar(y)) for x, y in zip(a, b, strict=True))
            return _Bounds(low, high)
        case Op.ADD | Op.SUBTRACT if max(map(abs, (*a, *b))) < np.inf and node.dtype.is_float:
            scalar = node.dtype.numpy.type
            addends = b if node.op is Op.ADD else (-b.high, -b.low)
            low, high = (float(scalar(x) + scalar(y)) for x, y in zip(a, addends, strict=True))
            return _Bounds(low, high)
        case Op.MINIMUM | Op.FMIN | Op.BITWISE_AND:
            return _Bounds(*map(min, a, b))
        case Op.MAXIMUM | Op.FMAX | Op.BITWISE_OR:
            return _Bounds(*map(max, a, b))
        case Op.BITWISE_XOR if a.low == a.high and b.low == b.high:
            return _Bounds(a.low != b.low, a.low != b.low)
        case Op.LESS:
            return _Bounds(a.high < b.low, a.low < b.high)
        case Op.EQUAL:
            return _Bounds(False, a.low <= b.high and b.low <= a.high)
    return None


def _is_first_operand_selected(op: Op, a: _Bounds, b: _Bounds) -> bool:
    """Whether a minimum or maximum always gives `a`. Equal bounds of 0 may differ in sign."""
    if op in (Op.MINIMUM, Op.FMIN):
        return a.high < b.low or a.high == b.low != 0
    return op in (Op.MAXIMUM, Op.FMAX) and (a.low > b.high or a.low == b.high != 0)


def fold_bounds(program: Program) -> Program:
    """Replace each condition that bounds decide by a literal, and its SELECTs by one operand."""
    nodes: list[Node] = []
    bounds: list[_Bounds | None] = []
    new_ids: list[int] = []
    for old_node in program.nodes:
        node = old_node._replace(args=tuple(new_ids[arg] for arg in old_node.args))
        if node.op is Op.SELECT and (condition := nodes[node.args[0]]).op is Op.LITERAL:
            new_ids.append(node.args[1 if condition.attributes else 2])
            continue
        known = [x for arg in node.args if (x := bounds[arg])]
        if node.op is Op.EXPECT_RANGE or (node.op is Op.ABSOLUTE and known and known[0].low > 0):
            new_ids.append(node.args[0])
            continue
        if len(known) == len(node.args) == 2:
            selected = [_is_first_operand_selected(node.op, *x) for x in (known, known[::-1])]
            if any(selected):
                new_ids.append(node.args[selected.index(True)])
                continue
            result = _bound_operation(node, *known)
        else:
            result = _bound_leaf(node, nodes)
        if node.dtype is DType.BOOL and result and result.low == result.high:
            node = Node(Op.LITERAL, DType.BOOL, (), encode_literal(result.low, DType.BOOL))
        if node.dtype is DType.BOOL:
            result = result or _Bounds(False, True)
        new_ids.append(len(nodes))
        nodes.append(node)
        bounds.append(result)
    return eliminate_dead_code(nodes, [new_ids[node_id] for node_id in program.outputs])
