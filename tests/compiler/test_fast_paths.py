"""Rare selections, their branches, and the deferred tests for NaN."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpusample as gs
from gpusample.compiler.dtypes import DType
from gpusample.compiler.fast_paths import select_rarely
from gpusample.compiler.host_program import HostProgram
from gpusample.compiler.nan_tests import defer_nan_tests
from gpusample.compiler.ops import Op
from gpusample.compiler.passes.outline_rare import outline_rare_selections
from gpusample.compiler.tracing import trace_function


def select_eagerly(condition, rare, usual):
    return [np.where(condition, x, y) for x, y in zip(rare, usual, strict=True)]


def combine_selections(select, x, y):
    """It has a shared operand, a repeated condition, a nested selection and a dependent one."""
    shared, is_rare = np.sqrt(x), x < 0.02
    a, b = select(is_rare, [1 / shared, -y], [y, y])
    (c,) = select(is_rare, [a], [b])
    (inner,) = select(y < 0.5, [np.floor(64 * x)], [c])
    (d,) = select(y > 0.97, [inner], [shared])
    return a, b, c, d


def test_branch_holds_only_what_no_usual_value_needs():
    program = trace_function(
        lambda x, y: combine_selections(select_rarely, x, y), [DType.FLOAT32] * 2
    )
    nodes = outline_rare_selections(program).nodes
    bodies = [node.attributes for node in nodes if node.op is Op.BRANCH]
    assert [len(body.outputs) for body in bodies] == [2, 1, 1]
    assert {node.op for node in nodes} & {Op.SQRT, Op.DIVIDE, Op.FLOOR, Op.SELECT} == {Op.SQRT}


def test_operation_that_only_rare_operands_share_is_copied_into_each_branch():
    def select_twice(x, y):
        shared = np.sqrt(x)
        return [select_rarely(z < 0.02, [shared + z], [z])[0] for z in (x, y)]

    nodes = outline_rare_selections(trace_function(select_twice, [DType.FLOAT32] * 2)).nodes
    bodies = [node.attributes.nodes for node in nodes if node.op is Op.BRANCH]
    assert [sum(node.op is Op.SQRT for node in x) for x in (nodes, *bodies)] == [0, 1, 1]


def test_branches_change_no_value(compiled, dtype):
    def sample_with(select):
        class Combined(gs.RotationLaw):
            draws = 2

            def transform(self, u):
                return combine_selections(select, *u)

            def density(self, q):
                return 1.0

        sampler = gs.Sampler(1, device=compiled, dtype=dtype)
        return gs.asnumpy(sampler.sample(Combined(), 1000))

    assert_array_equal(sample_with(select_rarely), sample_with(select_eagerly))


@pytest.mark.parametrize(
    "build_condition",
    [
        lambda x, y: np.isnan(x) | np.isnan(y),
        lambda x, y: (x == x) & (y == y),
        lambda x, y: ((y > 0) & ~np.isfinite(x)) | (np.isnan(y) ^ (x < 0)),
        lambda x, y: x < y,
    ],
)
def test_deferred_nan_tests_keep_the_condition(build_condition):
    program = trace_function(
        lambda x, y: [defer_nan_tests(build_condition(x, y))], [DType.FLOAT64] * 2
    )
    values = np.array([-np.inf, -1, 1, np.inf, np.nan])
    for x, y in itertools.product(values, values):
        assert HostProgram(program)([(x,), (y,)], []) == [build_condition(x, y)]
