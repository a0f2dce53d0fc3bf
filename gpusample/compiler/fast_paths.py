"""Marking one side of a selection as rare, so that a kernel computes it only where needed."""

from collections.abc import Sequence

from gpusample.compiler.ir import Node, Stage
from gpusample.compiler.ops import Op, Value
from gpusample.compiler.tracer import Tracer, get_node_id

#: The `attributes` of a SELECT whose condition is rarely true. It changes no result.
RARE = "rare"
#: As RARE, for a condition that is false in every sample of most jobs. See passes/speculate.py.
EXCEPTIONAL = "exceptional"


def is_kernel_value(value: Value) -> bool:
    """Whether a kernel computes `value`. The host and NumPy gain nothing from a fast path."""
    return isinstance(value, Tracer) and value.stage > Stage.HOST


def select_rarely(
    condition: Tracer, rare: Sequence[Value], usual: Sequence[Tracer], frequency: str = RARE
) -> list[Tracer]:
    """`np.where(condition, rare[i], usual[i])` for each i, in the type of `usual[i]`."""
    graph = condition.graph
    stage = max(x.stage for x in (condition, *rare, *usual) if isinstance(x, Tracer))
    # The operands come first, so that the selections are adjacent and share one branch.
    rare_ids = [get_node_id(graph, x, y.ir_dtype) for x, y in zip(rare, usual, strict=True)]
    return [
        Tracer(
            graph, Node(Op.SELECT, y.ir_dtype, (condition.node_id, x, y.node_id), frequency), stage
        )
        for x, y in zip(rare_ids, usual, strict=True)
    ]
