"""Splitting a step at its nested loops, so that each runs once for the whole wavefront.

With that many lanes, a nested loop's cache misses overlap, and its last iterations cost little.
"""

from collections.abc import Callable
from typing import NamedTuple

from gpusample.backends.cpu.loop_passes import Routine
from gpusample.compiler.dtypes import DType
from gpusample.compiler.ir import Node
from gpusample.compiler.ops import Op
from gpusample.compiler.passes.dead_code import find_live_nodes


class LoopStage(NamedTuple):
    """The work up to and including one nested loop.

    Attributes:
        routine: Stores the loop's initial state and what later stages read. Its one result is
            whether to enter the loop.
        node: The NESTED_LOOP.
        variables: The array of each of the loop's variables.
    """

    routine: Routine
    node: Node
    variables: list[int]


def _split_first_loop(
    routine: Routine, loop_id: int, allocate_array: Callable[[DType], int]
) -> tuple[LoopStage, Routine]:
    nodes, outputs = routine.program
    is_active, *initial_state = nodes[loop_id].args
    variables = [allocate_array(nodes[node_id].dtype) for node_id in initial_state]
    stores = dict(zip(variables, initial_state, strict=True))
    early_ids = {
        node_id
        for node_id in find_live_nodes(nodes, nodes[loop_id].args)
        if nodes[node_id].args and nodes[node_id].op is not Op.LOAD_PACK  # Those are read again.
    }
    late_nodes = [x._replace(args=()) if i in early_ids else x for i, x in enumerate(nodes)]
    for node_id, node in enumerate(nodes):
        if node.op is Op.EXTRACT and node.args[0] == loop_id:
            late_nodes[node_id] = Node(Op.STATE, node.dtype, (), variables[node.attributes])

    early_nodes, remaining_nodes, new_ids = list(nodes), list[Node](), dict[int, int]()
    for node_id in find_live_nodes(late_nodes, outputs):
        node = late_nodes[node_id]
        node = node._replace(args=tuple(new_ids[arg] for arg in node.args))
        if node_id in early_ids:
            dtype = DType.UINT32 if node.dtype is DType.BOOL else node.dtype
            stores[array := allocate_array(dtype)] = node_id
            node = Node(Op.STATE, dtype, (), array)
            if dtype is not nodes[node_id].dtype:
                stores[array] = len(early_nodes)
                early_nodes.append(Node(Op.CAST, dtype, (node_id,)))
                remaining_nodes.append(node)
                node = Node(Op.CAST, DType.BOOL, (len(remaining_nodes) - 1,))
        new_ids[node_id] = len(remaining_nodes)
        remaining_nodes.append(node)
    stage = LoopStage(Routine.build(early_nodes, stores, [is_active]), nodes[loop_id], variables)
    remaining_stores = {target: new_ids[node_id] for target, node_id in routine.stores.items()}
    results = [new_ids[node_id] for node_id in routine.results]
    return stage, Routine.build(remaining_nodes, remaining_stores, results)


def split_stages(
    routine: Routine, allocate_array: Callable[[DType], int]
) -> tuple[list[LoopStage], Routine]:
    """Return the stages in order, and the remainder. Only that writes `routine`'s arrays."""
    stages = []
    while loop_ids := [i for i, x in enumerate(routine.program.nodes) if x.op is Op.NESTED_LOOP]:
        stage, routine = _split_first_loop(routine, loop_ids[0], allocate_array)
        stages.append(stage)
    return stages, routine
