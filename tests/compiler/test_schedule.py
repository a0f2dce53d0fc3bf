"""List scheduling."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gpusample.compiler.dtypes import DType
from gpusample.compiler.host_program import HostProgram
from gpusample.compiler.ops import Op
from gpusample.compiler.passes.schedule import schedule_program
from gpusample.compiler.tracing import trace_function

OPERATIONS = (np.add, np.multiply, np.minimum, lambda a, b: -a, lambda a, b: np.sqrt(abs(a)) + 0.5)
INDICES = st.integers(0, 1000)


@given(st.lists(st.tuples(st.sampled_from(OPERATIONS), INDICES, INDICES), max_size=40))
def test_order_changes_no_result(steps):
    def compute_values(*values):
        for operation, i, j in steps:
            values += (operation(values[i % len(values)], values[j % len(values)]),)
        return values[::-3]

    program = trace_function(compute_values, [DType.FLOAT64] * 2)
    scheduled, arguments = schedule_program(program, 4).program, [(0.3,), (-0.7,)]
    assert len(scheduled.nodes) == len(program.nodes)
    assert HostProgram(scheduled)(arguments, []) == HostProgram(program)(arguments, [])


def test_independent_chains_alternate():
    def compute_chains(x, y):
        roots = np.sqrt(np.sqrt(np.sqrt(x)))
        return roots, 1 / (1 / (1 / y))

    nodes = schedule_program(trace_function(compute_chains, [DType.FLOAT64] * 2), 4).program.nodes
    assert [node.op for node in nodes if node.args] == [Op.SQRT, Op.DIVIDE] * 3


def test_live_values_are_limited():
    def compute_sum(x):
        return [sum(np.sqrt(x + i) for i in range(100))]

    assert schedule_program(trace_function(compute_sum, [DType.FLOAT64]), 4).max_live_count <= 13
