"""Moving the nodes that only a rare selection reads into the body of a BRANCH.

It changes no result if it runs after `contract_fma`, which depends on the number of uses.
"""

from collections import defaultdict

from gpusample.compiler.fast_paths import EXCEPTIONAL, RARE
from gpusample.compiler.ir import Node, Program
from gpusample.compiler.ops import Op


def _group_selections(nodes: tuple[Node, ...]) -> dict[int, int]:
    """Map each rare SELECT to the first of the adjacent, independent ones with its condition."""
    groups: dict[int, int] = {}
    for node_id, node in enumerate(nodes):
        if node.op is Op.SELECT and node.attributes in (RARE, EXCEPTIONAL):
            first = groups.get(node_id - 1, node_id)
            is_shared = nodes[first].args[0] == node.args[0] and max(node.args) < first
            groups[node_id] = first if is_shared else node_id
    return groups


def _find_owners(program: Program, groups: dict[int, int]) -> dict[int, set[int | None]]:
    """Map each operation that only rare operands depend on to their groups. Each gets a copy."""
    owners: dict[int, set[int | None]] = {}
    readers: defaultdict[int, set[int | None]] = defaultdict(set)  # None is the main program.
    for node_id in program.outputs:
        readers[node_id].add(None)
    for node_id, node in reversed(list(enumerate(program.nodes))):
        if node.args and readers[node_id] and None not in readers[node_id]:
            owners[node_id] = readers[node_id]
        for index, arg in enumerate(node.args):
            readers[arg] |= owners.get(node_id, {groups.get(node_id) if index == 1 else None})
    return owners


def _build_body(
    nodes: tuple[Node, ...], body_ids: list[int], selection_ids: list[int]
) -> tuple[Program, list[int]]:
    """Return the body, and the ids of its BRANCH's operands."""
    operand_ids = [nodes[selection_ids[0]].args[0], *(nodes[i].args[2] for i in selection_ids)]
    body_ids = [*body_ids, *selection_ids]
    operand_ids += sorted(
        {arg for i in body_ids for arg in nodes[i].args} - {*body_ids, *operand_ids}
    )
    new_ids = {old_id: new_id for new_id, old_id in enumerate([*operand_ids, *body_ids])}
    body = [nodes[i]._replace(args=()) for i in operand_ids]
    body += [
        nodes[i]._replace(args=tuple(map(new_ids.__getitem__, nodes[i].args))) for i in body_ids
    ]
    return Program(tuple(body), tuple(new_ids[i] for i in selection_ids)), operand_ids


def outline_rare_selections(program: Program) -> Program:
    """Replace each group of rare SELECTs by a BRANCH and its EXTRACTs."""
    groups = _group_selections(program.nodes)
    if not groups:
        return program
    owners = _find_owners(program, groups)
    nodes: list[Node] = []
    new_ids: dict[int, int] = {}
    for node_id, node in enumerate(program.nodes):
        if node_id in owners or node_id in new_ids:
            continue
        if node_id not in groups:
            new_ids[node_id] = len(nodes)
            nodes.append(node._replace(args=tuple(new_ids[arg] for arg in node.args)))
            continue
        group = groups[node_id]
        selection_ids = [i for i, x in groups.items() if x == group and i not in owners]
        body_ids = sorted(i for i, x in owners.items() if group in x)
        body, operand_ids = _build_body(program.nodes, body_ids, selection_ids)
        branch_id = len(nodes)
        nodes.append(Node(Op.BRANCH, node.dtype, tuple(new_ids[i] for i in operand_ids), body))
        for index, selection_id in enumerate(selection_ids):
            new_ids[selection_id] = len(nodes)
            nodes.append(Node(Op.EXTRACT, program.nodes[selection_id].dtype, (branch_id,), index))
    return Program(tuple(nodes), tuple(new_ids[node_id] for node_id in program.outputs))
