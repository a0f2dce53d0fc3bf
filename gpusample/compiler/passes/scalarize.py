"""Replacing the operations on packs by operations on their elements, for a target without SIMD."""

import functools

from gpusample.compiler.ir import Node, Program
from gpusample.compiler.ops import Op
from gpusample.compiler.packs import PACK_SIZE, SORTING_STAGES
from gpusample.compiler.passes.dead_code import eliminate_dead_code


def scalarize_packs(program: Program) -> Program:
    """Afterwards only EXTRACT reads a pack. An output that was a pack is `PACK_SIZE` outputs."""
    nodes: list[Node] = []
    element_ids: list[list[int]] = []  # for each old node: one id, or one for each element

    def add_node(node: Node) -> int:
        nodes.append(node)
        return len(nodes) - 1

    def combine_pair(op: Op, a: int, b: int) -> int:
        return add_node(Node(op, nodes[a].dtype, (a, b)))

    def expand_node(node: Node, args: list[list[int]]) -> list[int]:
        match node.op:
            case Op.LOAD_PACK:
                pack = add_node(node._replace(args=tuple(args[0])))
                return [
                    add_node(Node(Op.EXTRACT, node.dtype, (pack,), i)) for i in range(PACK_SIZE)
                ]
            case Op.EXTRACT:
                return [args[0][node.attributes]]
            case Op.PACK_MIN | Op.PACK_SUM:
                minimum = Op.FMIN if node.dtype.is_float else Op.MINIMUM
                op = minimum if node.op is Op.PACK_MIN else Op.ADD
                return [functools.reduce(functools.partial(combine_pair, op), args[0])]
            case Op.PACK_SORT:
                ids = args[0].copy()
                for i, j in (pair for stage in SORTING_STAGES for pair in stage):
                    a, b = ids[i], ids[j]
                    ids[i], ids[j] = combine_pair(Op.MAXIMUM, a, b), combine_pair(Op.MINIMUM, a, b)
                return ids
        return [
            add_node(node._replace(args=tuple(arg[i % len(arg)] for arg in args)))
            for i in range(max(map(len, args), default=1))
        ]

    for node in program.nodes:
        element_ids.append(expand_node(node, [element_ids[arg] for arg in node.args]))
    return eliminate_dead_code(
        nodes, [i for output in program.outputs for i in element_ids[output]]
    )
