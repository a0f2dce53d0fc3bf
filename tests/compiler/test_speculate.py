"""Speculative CPU kernels: they give the general kernel's bits, and defer to it when they must."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpusample as gs
from gpusample.backends.cpu import backend
from gpusample.backends.cpu.spellings import FLOAT_OPS
from gpusample.compiler.dtypes import DType
from gpusample.compiler.fast_paths import select_rarely
from gpusample.compiler.ops import Op
from gpusample.compiler.passes.lower import lower_program
from gpusample.compiler.passes.outline_rare import outline_rare_selections
from gpusample.compiler.passes.speculate import can_speculate, speculate_program
from gpusample.compiler.tracing import trace_function
from tests.support.paths import run_elementwise

FUNCTIONS = {
    "log": np.log,
    "log1p": np.log1p,
    "cbrt": np.cbrt,
    "power": lambda x: x**x + x,
    "cos": np.cos,
    "normalized": lambda x: gs.Vec3(x, x * x, x).normalized().x,
}


@pytest.fixture
def compilations(monkeypatch):
    """The arguments of each compilation of a CPU kernel, from an empty cache."""
    calls, compile_builder = [], backend._compile_builder
    monkeypatch.setattr(
        backend, "_compile_builder", lambda x: calls.append(x) or compile_builder(x)
    )
    uncached = backend._compile_kernel.__wrapped__
    monkeypatch.setattr(backend, "_compile_kernel", functools.cache(uncached))
    return calls


@pytest.mark.parametrize("name", FUNCTIONS)
def test_exceptional_sample_changes_no_other_result(name, dtype, compilations):
    info = np.finfo(dtype)
    ordinary = np.random.default_rng(1).uniform(0.01, 9, 1001).astype(dtype)
    speculative = run_elementwise("cpu", FUNCTIONS[name], ordinary)
    assert len(compilations) == 1  # The padding of the last vector is not exceptional.
    exceptional = np.array([info.tiny / 8, -2, np.inf, np.nan], dtype)
    general = run_elementwise("cpu", FUNCTIONS[name], np.append(ordinary, exceptional))
    assert len(compilations) == 2
    assert_array_equal(general[:1001], speculative)
    with np.errstate(all="ignore"):
        assert_allclose(general[1001:], FUNCTIONS[name](exceptional), rtol=16 * info.eps)


def test_power_of_zero_is_not_exceptional(compilations):
    base, exponent = np.array([0.0, -0.0, -0.0, 0.0, 1]), np.array([2.5, 3, -3, 0, 0.5])
    actual = run_elementwise("cpu", np.power, base, exponent)
    assert actual.tobytes() == np.array([0.0, -0.0, -np.inf, 1, 1]).tobytes()
    assert len(compilations) == 1


def test_threads_share_one_general_kernel(compilations):
    sampler = gs.Sampler(1, device="cpu", threads=8)
    sampler.mean(lambda d: d.z, gs.UniformSphere(), 10**5)  # It compiles the merge kernel.
    compilations.clear()
    estimate = sampler.mean(lambda u: np.cbrt(u[0] < 0.3), gs.UnitCube(1), 10**6)
    assert abs(estimate.value - 0.3) < 4 * estimate.stderr
    assert len(compilations) == 2


def test_fill_in_place_is_not_repeated(compilations):
    normals = gs.Sampler(1, device="numpy").sample(gs.UniformSphere(), 5000)
    normals[-1] *= np.finfo(normals.dtype).tiny ** 0.75
    distribution = gs.CosineHemisphere(axis=normals)
    expected = gs.Sampler(2, device="numpy").sample(distribution)
    gs.Sampler(2, device="cpu").sample(distribution, out=normals)
    assert_allclose(normals, expected, atol=1e-6)


def test_integral_is_equal_on_both_kernels(dtype, compilations):
    def compute_mean(scale):
        sampler = gs.Sampler(1, device="cpu", dtype=dtype)
        return sampler.mean(lambda u: np.log(scale * u[0]), gs.UnitCube(1), 5000)

    speculative, scale = compute_mean(1.0), float(np.finfo(dtype).tiny) * 100
    assert_allclose(compute_mean(scale).value, speculative.value + np.log(scale), rtol=1e-6)
    assert len(compilations) == 2
    assert compute_mean(1.0).value == speculative.value


def lower_function(function):
    return lower_program(trace_function(lambda x: [function(x)], [DType.FLOAT32]), FLOAT_OPS)


def test_rare_operand_is_not_tested_for_every_sample():
    def select_logarithm(x):
        return select_rarely(x > 9, [np.log(np.sqrt(x))], [np.log(x)])[0]

    program = outline_rare_selections(speculate_program(lower_function(select_logarithm)))
    assert Op.SQRT not in {node.op for node in program.nodes}


def test_special_cases_are_removed_unless_a_table_is_read():
    program = speculate_program(lower_function(lambda x: np.log(x) + np.log1p(x) + np.cbrt(x)))
    assert Op.SELECT not in {node.op for node in program.nodes}
    assert not can_speculate(lower_function(lambda x: np.interp(np.log(x), [0, 1, 3], [1, 4, 2])))
