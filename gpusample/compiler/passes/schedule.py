"""List scheduling: ordering a program so that independent dependency chains alternate.

A processor reorders only a few dozen vector instructions, which is less than one polynomial of a
program whose values each fill several registers. The order changes no result.
"""

import bisect
from collections import Counter
from typing import NamedTuple

from gpusample.compiler.dtypes import DType
from gpusample.compiler.ir import Node, Program
from gpusample.compiler.ops import Op

_PIPELINE_COUNT = 2
#: Limits on the live registers. Only 32 exist, but a few spills cost less than many stalls.
_TIGHT_REGISTER_LIMIT, _LOOSE_REGISTER_LIMIT = 36, 48
_MAX_TIGHT_STALL_FRACTION = 0.085
#: The available nodes that are compared at each step, which keeps the time linear.
_WINDOW_SIZE = 16
_DEFAULT_LATENCY = 2
_LATENCIES = {
    Op.MULTIPLY: 3,
    **dict.fromkeys((Op.MULADD, Op.FMA, Op.CAST), 4),
    **dict.fromkeys((Op.SQRT, Op.DIVIDE), 14),
    **dict.fromkeys((Op.GATHER, Op.LOAD_PACK), 24),
}
_CONSTANT_OPS = (Op.LITERAL, Op.PARAMETER, Op.ROW_PARAMETER)
#: These take no vector instruction. A loop's STATE is loaded again for each reader.
_FREE_OPS = (Op.STATE, Op.BITCAST, Op.NEGATIVE, Op.EXTRACT, Op.ASSUME_RANGE)


class Schedule(NamedTuple):
    program: Program
    #: The modelled fraction of cycles in which no instruction has its operands.
    stall_fraction: float
    max_live_count: int
    instruction_count: int

    def needs_more_lanes(self, reads_tables: bool) -> bool:
        """Whether twice the lanes would save more in stalls than they cost in spills."""
        if reads_tables and self.stall_fraction > 0.5:  # Twice as many cache misses overlap.
            return True
        # The processor itself overlaps the iterations of a short program.
        is_long_chain = self.instruction_count >= 20 and self.stall_fraction > 0.18
        return is_long_chain and self.max_live_count <= 8


def _find_dependencies(nodes: tuple[Node, ...]) -> dict[int, set[int]]:
    """Map each node that takes an instruction to the others of that kind whose values it reads."""
    dependencies: dict[int, set[int]] = {}
    sources: list[set[int]] = []
    is_constant: list[bool] = []
    for node_id, node in enumerate(nodes):
        operands = set[int]().union(*(sources[arg] for arg in node.args))
        is_constant.append(
            all(is_constant[arg] for arg in node.args) if node.args else node.op in _CONSTANT_OPS
        )
        if is_constant[-1] or node.op in _FREE_OPS:
            sources.append(operands)
        else:
            dependencies[node_id] = operands
            sources.append({node_id})
    return dependencies


def _reorder_nodes(program: Program, order: list[int]) -> Program:
    """Put the nodes in `order`, and each of the others just before its first reader."""
    nodes: list[Node] = []
    new_ids: dict[int, int] = {}

    def get_operand(node_id: int) -> int:
        if node_id in new_ids:
            return new_ids[node_id]
        nodes.append(program.nodes[node_id])
        return len(nodes) - 1

    def is_emitted(node_id: int) -> bool:
        return node_id in new_ids or program.nodes[node_id].op is Op.STATE

    pending = [*order, *program.outputs][::-1]
    while pending:
        node = program.nodes[node_id := pending.pop()]
        if missing := [arg for arg in node.args if not is_emitted(arg)]:
            pending += [node_id, *missing]
        elif not is_emitted(node_id):
            nodes.append(node._replace(args=tuple(map(get_operand, node.args))))
            new_ids[node_id] = len(nodes) - 1
    outputs = tuple(map(get_operand, program.outputs))
    return Program(tuple(nodes), outputs)


def _schedule_within(program: Program, registers_per_value: int, register_limit: int) -> Schedule:
    """Order by the longest remaining chain, unless that stalls or needs too many registers."""
    dependencies = _find_dependencies(program.nodes)
    issue_cycles = registers_per_value / _PIPELINE_COUNT
    latencies = {i: _LATENCIES.get(program.nodes[i].op, _DEFAULT_LATENCY) for i in dependencies}
    readers: dict[int, list[int]] = {node_id: [] for node_id in dependencies}
    chain_cycles: dict[int, float] = {}
    for node_id, operands in reversed(dependencies.items()):
        remaining_cycles = max((chain_cycles[x] for x in readers[node_id]), default=0)
        chain_cycles[node_id] = max(latencies[node_id], issue_cycles) + remaining_cycles
        for operand in operands:
            readers[operand].append(node_id)
    unread_counts = Counter({node_id: len(x) for node_id, x in readers.items()})
    unread_counts.update(program.outputs)
    waiting_counts = {node_id: len(operands) for node_id, operands in dependencies.items()}
    available = [node_id for node_id, count in waiting_counts.items() if not count]
    ready_cycles = dict.fromkeys(dependencies, 0.0)
    order: list[int] = []
    cycle, live_count, max_live_count = 0.0, 0, 0

    def count_new_values(node_id: int) -> int:
        return 1 - sum(unread_counts[x] == 1 for x in dependencies[node_id])

    def get_priority(node_id: int) -> tuple[float, ...]:
        if program.nodes[node_id].dtype is DType.BOOL and ready_cycles[node_id] <= cycle:
            return -1, node_id  # Conditions combine into few registers, and release their operands.
        growth = count_new_values(node_id)
        if growth > 0 and (live_count + growth) * registers_per_value > register_limit:
            return 1, node_id  # The formula's own order needs few registers.
        return 0, max(cycle, ready_cycles[node_id]), -chain_cycles[node_id]

    while available:
        available.remove(node_id := min(available[:_WINDOW_SIZE], key=get_priority))
        order.append(node_id)
        live_count += count_new_values(node_id)
        max_live_count = max(max_live_count, live_count)
        unread_counts.subtract(dependencies[node_id])
        cycle = max(cycle, ready_cycles[node_id])
        for reader in readers[node_id]:
            ready_cycles[reader] = max(ready_cycles[reader], cycle + latencies[node_id])
            waiting_counts[reader] -= 1
            if not waiting_counts[reader]:
                bisect.insort(available, reader)
        cycle += issue_cycles
    stall_fraction = 1 - len(order) * issue_cycles / cycle if order else 0.0
    return Schedule(_reorder_nodes(program, order), stall_fraction, max_live_count, len(order))


def schedule_program(program: Program, registers_per_value: int) -> Schedule:
    schedule = _schedule_within(program, registers_per_value, _TIGHT_REGISTER_LIMIT)
    if schedule.stall_fraction <= _MAX_TIGHT_STALL_FRACTION:
        return schedule
    return _schedule_within(program, registers_per_value, _LOOSE_REGISTER_LIMIT)
