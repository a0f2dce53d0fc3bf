"""Folding the conditions that bounds decide."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpusample.compiler.dtypes import DType
from gpusample.compiler.host_program import HostProgram
from gpusample.compiler.ops import Op
from gpusample.compiler.passes.fold_bounds import fold_bounds
from gpusample.compiler.tracing import trace_function
from gpusample.sequences.base import convert_to_uniform


@pytest.mark.parametrize(
    ("build_condition", "is_decided"),
    [
        (lambda u, x: u < 1.5, True),
        (lambda u, x: u < 0.0, True),
        (lambda u, x: (np.maximum(u, 0.25) > 0.0) & (u < np.inf), True),
        (lambda u, x: np.maximum(u, 0.25) == 0.0, True),
        (lambda u, x: u < 1.0, False),  # 2^32 - 1 rounds up in float32.
        (lambda u, x: u > 0.0, False),
        (lambda u, x: u == 0.0, False),
        (lambda u, x: u * -1.0 < 0.0, False),
        (lambda u, x: np.minimum(x, 1.0) < 2.0, False),  # x may be NaN.
    ],
)
def test_only_decided_conditions_are_folded(build_condition, is_decided):
    def select_value(x, bits):
        uniform = bits.cast(DType.FLOAT32) * 2.0**-32
        return [np.where(build_condition(uniform, x), x, -3.0)]

    program = trace_function(select_value, [DType.FLOAT32, DType.UINT32])
    folded = fold_bounds(program)
    assert any(node.op is Op.SELECT for node in folded.nodes) != is_decided
    for x, bits in [(1, 0), (1, 2**32 - 1), (np.nan, 2**31)]:
        arguments = [(np.float32(x),), (np.uint32(bits),)]
        assert_array_equal(HostProgram(folded)(arguments, []), HostProgram(program)(arguments, []))


@pytest.mark.parametrize(("bound", "is_removed"), [(2.0**-54, True), (2.0**-31, False)])
def test_clamp_below_the_least_uniform_is_removed(bound, is_removed):
    program = trace_function(
        lambda x, bits: [np.maximum(bound, convert_to_uniform(bits))], [DType.FLOAT32, DType.UINT32]
    )
    assert any(node.op is Op.MAXIMUM for node in fold_bounds(program).nodes) != is_removed


@pytest.mark.parametrize(("bound", "is_removed"), [(2.0**-24, True), (2.0**-23, False)])
def test_clamp_of_the_complement_of_a_uniform_is_removed(bound, is_removed):
    program = trace_function(
        lambda x, bits: [np.fmax(1 - convert_to_uniform(bits), bound)],
        [DType.FLOAT32, DType.UINT32],
    )
    assert any(node.op is Op.FMAX for node in fold_bounds(program).nodes) != is_removed
