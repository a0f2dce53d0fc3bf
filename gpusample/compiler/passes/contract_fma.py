"""Contracting a product and a sum into one multiply-add.

LLVM and NVRTC are forbidden to do this, since they would decide differently for each copy in an
unrolled loop, and a sample's rounding would depend on its index.
"""

from collections import Counter

from gpusample.compiler.ir import Node, Program
from gpusample.compiler.ops import Op
from gpusample.compiler.passes.dead_code import eliminate_dead_code


def contract_fma(program: Program) -> Program:
    """Contract each float product whose only use is a sum or a difference."""
    use_counts = Counter([*program.outputs, *(arg for node in program.nodes for arg in node.args)])
    nodes: list[Node] = []
    new_ids: list[int] = []

    def negate_if(condition: bool, node_id: int) -> int:
        if not condition:
            return node_id
        nodes.append(Node(Op.NEGATIVE, nodes[node_id].dtype, (node_id,)))
        return len(nodes) - 1

    for node in program.nodes:
        args = tuple(new_ids[arg] for arg in node.args)
        replacement = node._replace(args=args)
        if node.op in (Op.ADD, Op.SUBTRACT) and node.dtype.is_float:
            # Contracting a subtracted product needs no negation.
            for side in (1, 0) if node.op is Op.SUBTRACT else (0, 1):
                if nodes[args[side]].op is Op.MULTIPLY and use_counts[node.args[side]] == 1:
                    a, b = nodes[args[side]].args
                    a = negate_if(node.op is Op.SUBTRACT and side == 1, a)
                    addend = negate_if(node.op is Op.SUBTRACT and side == 0, args[1 - side])
                    replacement = Node(Op.MULADD, node.dtype, (a, b, addend))
                    break
        nodes.append(replacement)
        new_ids.append(len(nodes) - 1)
    return eliminate_dead_code(nodes, [new_ids[node_id] for node_id in program.outputs])
