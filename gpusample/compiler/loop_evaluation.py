"""Running a nested loop: in a trace, or with NumPy on arrays of samples."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpusample.compiler.dtypes import DType
from gpusample.compiler.emitter import Emitter, InputReader
from gpusample.compiler.ir import Node
from gpusample.compiler.lookup_table import LookupTable
from gpusample.compiler.nested_loop import EXIT, STACK_SENTINEL, NestedLoop, add_loop_node
from gpusample.compiler.ops import Op, Value
from gpusample.compiler.packs import PACK_SIZE, load_pack
from gpusample.compiler.tracer import Tracer


class _BlockEvaluator(Emitter[Value], InputReader[Value]):
    """Executes blocks. A handle is a scalar, an array (samples,) or a pack (4, samples)."""

    def __init__(
        self, loop: NestedLoop, tables: Sequence[LookupTable], state: list[NDArray[Any]]
    ) -> None:
        self._loop, self._tables, self._state = loop, tables, state
        self._stack = np.empty((loop.stack_size, len(state[0])), np.uint32)
        self._stack[0] = STACK_SENTINEL

    def execute_block(self, index: int, samples: NDArray[np.intp]) -> NDArray[np.int8]:
        """Apply the block's effects to `samples`, and return the successor of each."""
        block, self._samples = self._loop.blocks[index], samples
        effects = block.unflatten_effects(self.emit_program(block.program, self))
        for target, values in effects.assignments.items():
            self._state[target][samples] = values
        if effects.push:
            first, pack = effects.push
            self._stack[np.arange(PACK_SIZE)[:, None] + first, samples] = pack
        successors = np.full(len(samples), EXIT, np.int8)
        for successor, condition in reversed([*effects.jumps.items()]):
            successors[condition] = successor
        return successors

    def read_state(self, index: int) -> Value:
        return self._state[index].take(self._samples)

    def emit_literal(self, dtype: DType, value: Value) -> Value:
        return value

    def emit_cast(self, node: Node, operand: Node, arg: Value) -> Value:
        return arg.astype(node.dtype.numpy)

    def emit_bitcast(self, node: Node, operand: Node, arg: Value) -> Value:
        return arg.view(node.dtype.numpy)

    def emit_load_pack(self, node: Node, index: Value) -> Value:
        return load_pack(self._tables[node.attributes], index, node.dtype.numpy)

    def emit_operation(self, node: Node, operands: list[Node], args: list[Value]) -> Value:
        if node.op is Op.LOAD_STACK:
            return self._stack[args[0], self._samples]
        return node.op.evaluate(*args)


@np.errstate(all="ignore")
def evaluate_loop(
    loop: NestedLoop, tables: Sequence[LookupTable], is_active: Value, *initial_state: Value
) -> list[Value]:
    """Return the final state, for NumPy arrays or scalars that broadcast together."""
    is_active, *arrays = np.broadcast_arrays(is_active, *initial_state)
    state = [x.astype(dtype.numpy).ravel() for x, dtype in zip(arrays, loop.dtypes, strict=True)]
    evaluator = _BlockEvaluator(loop, tables, state)
    next_blocks = np.where(is_active.ravel(), 0, EXIT).astype(np.int8)
    while (next_blocks != EXIT).any():
        for index in range(len(loop.blocks)):
            if (samples := np.flatnonzero(next_blocks == index)).size:
                next_blocks[samples] = evaluator.execute_block(index, samples)
    return [values.reshape(is_active.shape) for values in state]


def run_loop(
    loop: NestedLoop,
    tables: Sequence[LookupTable],
    is_active: Value,
    initial_state: Mapping[str, Value],
) -> SimpleNamespace:
    """Return the final variables as attributes. Where `is_active` is false, no block runs."""
    run = add_loop_node if isinstance(is_active, Tracer) else evaluate_loop
    state = run(loop, tables, is_active, *(initial_state[name] for name in loop.names))
    return SimpleNamespace(**dict(zip(loop.names, state, strict=True)))
