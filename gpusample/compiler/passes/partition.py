"""Splitting a trace into a kernel's program and the host's program for its parameters."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from gpusample.compiler.dtypes import DType
from gpusample.compiler.ir import Node, Program, Stage
from gpusample.compiler.ops import Op
from gpusample.compiler.passes.dead_code import eliminate_dead_code, find_live_nodes


class Partition(NamedTuple):
    """The outputs of `host` are the `parameters` of `kernel`, then its `row_parameters`."""

    kernel: Program
    host: Program
    parameters: tuple[DType, ...]
    row_parameters: tuple[DType, ...]


def _find_host_frontier(
    nodes: Sequence[Node], stages: Sequence[Stage], outputs: Sequence[int]
) -> list[int]:
    """The nodes that the host computes and the kernel reads."""
    used = set(outputs)
    for node_id in find_live_nodes(nodes, outputs):
        if stages[node_id] > Stage.HOST:
            used.update(nodes[node_id].args)
    return [i for i in sorted(used) if stages[i] == Stage.HOST and nodes[i].op is not Op.LITERAL]


def partition_program(
    nodes: Sequence[Node],
    stages: Sequence[Stage],
    outputs: Sequence[int],
    row_arguments: Container[int],
) -> Partition:
    """`row_arguments` are the indices of the arguments that differ between a batch's rows."""
    varies_by_row: list[bool] = []
    for node in nodes:
        is_row_argument = node.op is Op.ARGUMENT and node.attributes[0] in row_arguments
        varies_by_row.append(is_row_argument or any(map(varies_by_row.__getitem__, node.args)))
    frontier = _find_host_frontier(nodes, stages, outputs)
    shared_ids = [node_id for node_id in frontier if not varies_by_row[node_id]]
    row_ids = [node_id for node_id in frontier if varies_by_row[node_id]]

    kernel_nodes = list(nodes)
    for op, node_ids in ((Op.PARAMETER, shared_ids), (Op.ROW_PARAMETER, row_ids)):
        for index, node_id in enumerate(node_ids):
            kernel_nodes[node_id] = Node(op, nodes[node_id].dtype, (), index)
    return Partition(
        eliminate_dead_code(kernel_nodes, outputs),
        eliminate_dead_code(nodes, shared_ids + row_ids),
        tuple(nodes[node_id].dtype for node_id in shared_ids),
        tuple(nodes[node_id].dtype for node_id in row_ids),
    )
