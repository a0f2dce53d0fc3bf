"""On CUDA, real or emulated, float32 arithmetic flushes subnormals, and nothing else does."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpusample as gs
from gpusample.backends.cuda import source
from tests.support.helpers import draw

SUBNORMAL, TINY = 2.0**-130, 2.0**-126


def evaluate_on_cuda(expression, a, b, dtype):
    """Return the C++ `expression`, in which a, b and the result have type T = `dtype`."""
    code = f"""{source.read_kernel_file("subnormal.cuh")}
        typedef {"float" if dtype is np.float32 else "double"} T;
        extern "C" __global__ void evaluate(T a, T b, T* out) {{ *out = {expression}; }}"""
    xp = gs.Sampler(device="cuda").xp
    out = xp.empty((1,), dtype)
    xp.RawKernel(code, "evaluate", options=source.COMPILE_OPTIONS)(
        (1,), (32,), (dtype(a), dtype(b), out)
    )
    return gs.asnumpy(out)[0]


@pytest.mark.parametrize(
    ("expression", "a", "b", "expected"),
    [
        ("a * b", SUBNORMAL, 2.0**100, 0),
        ("a * b", TINY, 0.5, 0),
        ("a * b", TINY, 1, TINY),
        ("a - b", 1.5 * TINY, TINY, 0),
        ("b / a", -SUBNORMAL, TINY, -np.inf),
        ("fma(a, b, a)", SUBNORMAL, 2.0**100, 0),
        ("sqrt(a)", SUBNORMAL, 0, 0),
        ("a > b", SUBNORMAL, 0, 0),
        ("(double)a * 1e30", SUBNORMAL, 0, 0),
        ("a", SUBNORMAL, 0, SUBNORMAL),
        ("*(const volatile T*)&a", SUBNORMAL, 0, SUBNORMAL),
        ("gpusample::multiply_no_ftz(a, b)", SUBNORMAL, 2.0**100, 2.0**-30),
        ("gpusample::widen_no_ftz(a) * b", SUBNORMAL, 2.0**100, 2.0**-30),
    ],
)
def test_float32_flushes_subnormals(expression, a, b, expected):
    assert evaluate_on_cuda(expression, a, b, np.float32) == expected


def test_float64_is_not_flushed():
    assert evaluate_on_cuda("a * b + a", 2.0**-1070, 2, np.float64) == 3 * 2.0**-1070


def test_subnormal_components_of_an_axis_do_not_rotate_it(dtype):
    axes = np.array([[0.75, -0.5, 1]] * 5, np.float32)
    short_axes = axes * np.float32(TINY)
    assert_array_equal(short_axes / np.float32(TINY), axes)
    actual = draw(gs.CosineHemisphere(axis=short_axes), device="cuda", dtype=dtype)
    expected = draw(gs.CosineHemisphere(axis=axes), device="numpy", dtype=dtype)
    assert_allclose(actual, expected, atol=1e-6)
