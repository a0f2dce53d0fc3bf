"""Dead-code elimination."""

from collections.abc import Sequence

from gpusample.compiler.ir import Node, Program


def find_live_nodes(nodes: Sequence[Node], outputs: Sequence[int]) -> list[int]:
    """The ids of the nodes that `outputs` depend on, in order."""
    live = set(outputs)
    for node_id in range(len(nodes) - 1, -1, -1):
        if node_id in live:
            live.update(nodes[node_id].args)
    return sorted(live)


def eliminate_dead_code(nodes: Sequence[Node], outputs: Sequence[int]) -> Program:
    """The program that computes `outputs`."""
    new_ids = {old_id: new_id for new_id, old_id in enumerate(find_live_nodes(nodes, outputs))}
    live_nodes = (
        Node(op, dtype, tuple(new_ids[arg] for arg in args), attributes)
        for op, dtype, args, attributes in map(nodes.__getitem__, new_ids)
    )
    return Program(tuple(live_nodes), tuple(new_ids[old_id] for old_id in outputs))
