"""A loop inside one sample's program, such as the traversal of a tree.

A loop is a control-flow graph of blocks. A block reads the state variables, a private stack and
tables. It then assigns variables as a parallel copy, and jumps to a block or leaves the loop.
Samples are independent, so each target interleaves their blocks in the order that suits it.

Passes do not enter a block. So its products are never contracted, and it may use only operations
that every target spells.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

from gpusample.compiler.dtypes import DType
from gpusample.compiler.ir import Graph, Node, Program, Stage
from gpusample.compiler.lookup_table import LookupTable
from gpusample.compiler.ops import Op, Value
from gpusample.compiler.packs import WORD_DTYPE
from gpusample.compiler.passes.dead_code import eliminate_dead_code
from gpusample.compiler.tracer import Tracer, get_node_id

#: The initial value of entry 0 of the stack. The other entries start undefined.
STACK_SENTINEL = 2**32 - 1
#: The successor that ends the loop.
EXIT = -1


class Effects[K, V](NamedTuple):
    """What one execution of a block does. K identifies a variable: by name, or by index.

    Attributes:
        assignments: The variables' new values.
        jumps: For each successor's index, a condition. The first that holds is taken, and by
            default `EXIT`.
        prefetch: The index of a row of table 0, from which a successor is likely to read.
        push: An index of the stack, and a pack of 32-bit integers to store from there on.
    """

    assignments: Mapping[K, V]
    jumps: Mapping[int, V]
    prefetch: V | None = None
    push: tuple[V, V] | None = None


class Block(NamedTuple):
    """The outputs of `program` are the values of its `Effects`, in order."""

    program: Program
    targets: tuple[int, ...]
    successors: tuple[int, ...]
    has_prefetch: bool
    has_push: bool

    def unflatten_effects[V](self, outputs: Sequence[V]) -> Effects[int, V]:
        values = iter(outputs)
        return Effects(
            {target: next(values) for target in self.targets},
            {successor: next(values) for successor in self.successors},
            next(values) if self.has_prefetch else None,
            (next(values), next(values)) if self.has_push else None,
        )


@dataclass(frozen=True)
class NestedLoop:
    """A loop that starts at block 0. Its variables have 4 or 8 bytes, and are never packs.

    Attributes:
        stack_size: In entries. No block may access one beyond it.
        prefetch_bytes: The length of the memory that `Effects.prefetch` points to.
        uniform_variables: The indices of variables that are constant, and equal in all samples.
    """

    names: tuple[str, ...]
    dtypes: tuple[DType, ...]
    blocks: tuple[Block, ...]
    stack_size: int
    prefetch_bytes: int = 0
    uniform_variables: tuple[int, ...] = ()

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.blocks, self.stack_size))


#: Takes the variables as attributes, and the tables.
type BlockFunction = Callable[[SimpleNamespace, Sequence[LookupTable]], Effects[str, Value]]


def load_stack(index: Tracer) -> Value:
    """Return the UINT32 entry at `index`, as it was before the current block's `push`."""
    return index.apply_unary(Op.LOAD_STACK, DType.UINT32)


def trace_block(
    function: BlockFunction,
    variables: Mapping[str, DType],
    float_dtype: DType,
    tables: Sequence[LookupTable],
) -> Block:
    """The block refers to `tables` by index only, so it runs on any others too."""
    graph, names = Graph(float_dtype), list(variables)
    for table in tables:
        graph.add_table(table, WORD_DTYPE)
    state = {
        name: Tracer(graph, Node(Op.STATE, dtype, (), index), Stage.SAMPLE)
        for index, (name, dtype) in enumerate(variables.items())
    }
    assignments, jumps, prefetch, push = function(SimpleNamespace(**state), tables)
    outputs = [get_node_id(graph, x, variables[name]) for name, x in assignments.items()]
    outputs += [get_node_id(graph, condition, DType.BOOL) for condition in jumps.values()]
    words = (*([] if prefetch is None else [prefetch]), *(push or ()))
    outputs += [get_node_id(graph, x, DType.UINT32) for x in words]
    return Block(
        eliminate_dead_code(graph.nodes, outputs),
        tuple(map(names.index, assignments)),
        tuple(jumps),
        prefetch is not None,
        push is not None,
    )


def add_loop_node(
    loop: NestedLoop, tables: Sequence[LookupTable], is_active: Tracer, *state: Value
) -> list[Value]:
    """Trace a run of `loop` where `is_active` holds, and return the final state."""
    graph = is_active.graph
    if graph.get_live_condition:
        is_active = is_active & graph.get_live_condition()
    args = [get_node_id(graph, x, dtype) for x, dtype in zip(state, loop.dtypes, strict=True)]
    attributes = loop, tuple(graph.add_table(table, WORD_DTYPE) for table in tables)
    # Its dtype is a float, so that no pass takes it for a condition or for integer arithmetic.
    node = Node(Op.NESTED_LOOP, graph.float_dtype, (is_active.node_id, *args), attributes)
    results = Tracer(graph, node, Stage.SAMPLE)
    return [results.apply_unary(Op.EXTRACT, dtype, i) for i, dtype in enumerate(loop.dtypes)]
