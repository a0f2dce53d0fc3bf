"""A loop for each item, such as a random walk, described for any back end.

A kernel runs `start` once for each item, and `step` on the item's state until it has ended. Items
are independent, and their writes commute, so a back end may schedule them in any order.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpusample.compiler.dtypes import DType
from gpusample.compiler.ir import Node, Program, Stage
from gpusample.compiler.ops import Op, Value
from gpusample.compiler.passes.dead_code import eliminate_dead_code
from gpusample.compiler.passes.lower import lower_program
from gpusample.compiler.tracer import Tracer
from gpusample.kernel.formula import Formula, Inputs, SampleContext
from gpusample.kernel.signature import InputSpec, Kernel


class Write[V](NamedTuple):
    """A conditional write to an output array.

    If the loop accumulates, every write adds its INT32 or INT64 `value` to one int64 array, at the
    UINT32 `offset` within the item's row. Otherwise write i stores its `value`, of 4 or 8 bytes, in
    array i at the UINT64 `offset`.
    """

    enabled: V
    offset: V
    value: V


class Step[V](NamedTuple):
    """The results of one iteration. State variables have 4 or 8 bytes.

    If `failed` holds, the launch stops early and reports a UINT64 `item_id` that failed.
    """

    state: Sequence[V]
    ended: V
    failed: V
    item_id: V
    writes: Sequence[Write[V]]

    def flatten(self) -> list[V]:
        writes = (part for write in self.writes for part in write)
        return [*self.state, self.ended, self.failed, self.item_id, *writes]


class Loop(NamedTuple):
    """A traced loop.

    `retained` values are never computed, but count as used when products are contracted. So two
    loops that differ only in which values they write round alike.
    """

    initial_state: Sequence[Tracer]
    step: Step[Tracer]
    retained: Sequence[Tracer] = ()


def create_state_tracers(initial_state: Sequence[Tracer]) -> list[Tracer]:
    """The state variables as `step` reads them."""
    return [
        Tracer(value.graph, Node(Op.STATE, value.ir_dtype, (), index), Stage.SAMPLE)
        for index, value in enumerate(initial_state)
    ]


@dataclass(frozen=True)
class LoopKernel:
    """`kernel.program` computes the initial state, then `Step.flatten()`, then retained values."""

    kernel: Kernel
    float_dtype: DType
    state_count: int
    write_count: int
    accumulates: bool

    @property
    def _step_end(self) -> int:
        return 2 * self.state_count + 3 + 3 * self.write_count

    def lower_programs(self, supported_ops: Container[Op]) -> tuple[Program, Program]:
        """The programs of `start` and `step`. Only `start` reads SAMPLE_INDEX: the item's index."""
        nodes, outputs = lower_program(self.kernel.program, supported_ops, self.float_dtype)
        parts = outputs[: self.state_count], outputs[self.state_count : self._step_end]
        return eliminate_dead_code(nodes, parts[0]), eliminate_dead_code(nodes, parts[1])

    @property
    def write_dtypes(self) -> list[DType]:
        nodes, outputs = self.kernel.program
        step = self.unflatten_step(outputs[self.state_count : self._step_end])
        return [nodes[write.value].dtype for write in step.writes]

    def unflatten_step[V](self, outputs: Sequence[V]) -> Step[V]:
        """Name the outputs of the `step` program."""
        ended, failed, item_id, *parts = outputs[self.state_count :]
        writes = [Write(*parts[index : index + 3]) for index in range(0, len(parts), 3)]
        return Step(outputs[: self.state_count], ended, failed, item_id, writes)


def trace_loop(
    build: Callable[[SampleContext, Inputs], Loop],
    inputs: tuple[InputSpec, ...],
    float_dtype: DType,
    accumulates: bool,
) -> tuple[Formula, LoopKernel]:
    """Trace a loop. Binding the formula, with offsets, packs the kernel's arguments."""
    loops: list[Loop] = []

    def flatten_loop(context: SampleContext, values: Inputs) -> list[Value]:
        loops.append(loop := build(context, values))
        return [*loop.initial_state, *loop.step.flatten(), *loop.retained]

    formula = Formula(flatten_loop, inputs, float_dtype, None, batched=True)
    kernel = formula.trace.kernel
    counts = len(loops[0].initial_state), len(loops[0].step.writes)
    return formula, LoopKernel(kernel, float_dtype, *counts, accumulates)
