"""Passes that arrange a loop's programs for the CPU. None changes a computed value.

Here STATE i reads array i of the wavefront, which may be a temporary one.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from gpusample.compiler.dtypes import DType
from gpusample.compiler.ir import Node, Program
from gpusample.compiler.ops import Op
from gpusample.compiler.passes.dead_code import eliminate_dead_code, find_live_nodes
from gpusample.compiler.passes.outline_rare import outline_rare_selections
from gpusample.compiler.passes.schedule import schedule_program


class Routine(NamedTuple):
    """A program whose first outputs are stored in the arrays `targets`, as a parallel copy."""

    program: Program
    targets: tuple[int, ...]

    @classmethod
    def build(cls, nodes: list[Node], stores: dict[int, int], results: list[int]) -> "Routine":
        """`stores` maps arrays to node ids. A copy of an array to itself is dropped."""
        stores = {
            target: node_id
            for target, node_id in stores.items()
            if (nodes[node_id].op, nodes[node_id].attributes) != (Op.STATE, target)
        }
        return cls(eliminate_dead_code(nodes, [*stores.values(), *results]), tuple(stores))

    def outline_rare_selections(self) -> "Routine":
        return self._replace(program=outline_rare_selections(self.program))

    def schedule(self, registers_per_value: int) -> "Routine":
        return self._replace(program=schedule_program(self.program, registers_per_value).program)

    @property
    def stores(self) -> dict[int, int]:
        return dict(zip(self.targets, self.program.outputs, strict=False))

    @property
    def results(self) -> list[int]:
        return list(self.program.outputs[len(self.targets) :])


def _find_scalar_nodes(routine: Routine) -> list[int]:
    """The integer computations that end in a full 64-bit product or in a stored 64-bit value."""
    nodes = routine.program.nodes
    is_integer: list[bool] = []
    for node in nodes:
        is_arithmetic = node.dtype.is_integer and node.op is not Op.GATHER
        is_integer.append(is_arithmetic and all(is_integer[arg] for arg in node.args))
    wide_ids = {i for i, node in enumerate(nodes) if is_integer[i] and node.dtype.itemsize == 8}
    products = [
        node_id
        for node_id in wide_ids
        if nodes[node_id].op is Op.MULTIPLY
        and not any(nodes[arg].op is Op.CAST for arg in nodes[node_id].args)
    ]
    stored_ids = wide_ids.intersection(routine.stores.values()) if products else ()
    return [i for i in find_live_nodes(nodes, [*products, *stored_ids]) if nodes[i].args]


def split_scalar_routine(
    routine: Routine, allocate_array: Callable[[DType], int]
) -> tuple[Routine, Routine]:
    """Return a routine for scalar registers, and the remainder, which runs after it on vectors.

    NEON has no 64-bit product, and Arm's scalar XOR includes a shift. So this moves XorShift64*
    and hashes out of the vector pipelines, which limit a step's speed.
    """
    nodes, scalar_ids = list(routine.program.nodes), set(_find_scalar_nodes(routine))

    def find_vector_reads(node_ids: list[int]) -> list[int]:
        inputs = [x._replace(args=()) if i in scalar_ids else x for i, x in enumerate(nodes)]
        return find_live_nodes(inputs, node_ids)

    # The scalar routine may overwrite only the arrays that no vector instruction reads.
    read_nodes = (nodes[i] for i in find_vector_reads(list(routine.program.outputs)))
    read_arrays = {node.attributes for node in read_nodes if node.op is Op.STATE}
    scalar_stores: dict[int, int] = {}
    vector_stores: dict[int, int] = {}
    for target, node_id in routine.stores.items():
        is_scalar = node_id in scalar_ids and target not in read_arrays
        (scalar_stores if is_scalar else vector_stores)[target] = node_id
    vector_nodes = nodes.copy()
    for node_id in find_vector_reads([*vector_stores.values(), *routine.results]):
        if node_id in scalar_ids:
            array = allocate_array(nodes[node_id].dtype)
            scalar_stores[array] = node_id
            vector_nodes[node_id] = Node(Op.STATE, nodes[node_id].dtype, (), array)
    return (
        Routine.build(nodes, scalar_stores, []),
        Routine.build(vector_nodes, vector_stores, routine.results),
    )


def schedule_stores(routine: Routine) -> dict[int, list[tuple[int, int]]]:
    """For each node id, the (array, value's id) pairs to store after it: as early as is safe."""
    nodes = routine.program.nodes
    last_reads = {node.attributes: i for i, node in enumerate(nodes) if node.op is Op.STATE}
    schedule = defaultdict(list)
    for target, node_id in routine.stores.items():
        schedule[max(node_id, last_reads.get(target, 0))].append((target, node_id))
    return schedule
