"""The CPU's vector functions against mpmath, and every operation's special values against NumPy."""

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpusample.compiler.numerics import sincos_uniform
from gpusample.compiler.numpy_functions import COMPOSITES
from gpusample.compiler.ops import UFUNC_OPS, Op
from gpusample.compiler.tracer import apply_op
from tests.support.paths import run_elementwise

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _reset_rng():
    RNG.bit_generator.state = np.random.PCG64(0).state


def make_uniform_generator(low, high):
    return lambda info: RNG.uniform(low, high, 1500)


def generate_magnitudes(info, signs=(1,)):
    powers = RNG.uniform(np.log2(float(info.smallest_subnormal)), info.maxexp - 0.01, 700)
    return np.concatenate([2.0**powers, RNG.uniform(0, 3, 800)]) * RNG.choice(signs, 1500)


def generate_signed(info):
    return generate_magnitudes(info, (1, -1))


def generate_exponents(info):
    max_exponent = np.log(float(info.max))
    return np.concatenate(
        [RNG.uniform(-max_exponent - 15, max_exponent, 700), np.tanh(generate_signed(info)[::2])]
    )


def generate_angles(info):
    near_zeros = np.arange(1, 500) * (np.pi / 2)
    return np.concatenate([generate_signed(info), near_zeros, RNG.uniform(-3e4, 3e4, 500)])


def generate_within_unit(info):
    return np.tanh(generate_signed(info)) * (1 - float(info.eps))


#: The reference function, the maximum error in ulp, and a generator for each argument.
ACCURACY = {
    "sin_turns": (lambda x: mp.sinpi(2 * x), 2, make_uniform_generator(-2, 2)),
    "cos_turns": (lambda x: mp.cospi(2 * x), 2, make_uniform_generator(-2, 2)),
    "sin": (mp.sin, 2, generate_angles),
    "cos": (mp.cos, 2, generate_angles),
    "tan": (mp.tan, 4, generate_angles),
    "arcsin": (mp.asin, 4, generate_within_unit),
    "arccos": (mp.acos, 4, generate_within_unit),
    "arctan": (mp.atan, 3, generate_signed),
    "arctan2": (mp.atan2, 3, generate_signed, generate_signed),
    "sinh": (mp.sinh, 3, lambda info: generate_exponents(info) * 0.8),
    "cosh": (mp.cosh, 4, lambda info: generate_exponents(info) * 0.8),
    "tanh": (mp.tanh, 4, generate_signed),
    "arcsinh": (mp.asinh, 3, generate_signed),
    "arccosh": (mp.acosh, 3, lambda info: 1 + generate_magnitudes(info)),
    "arctanh": (mp.atanh, 3, generate_within_unit),
    "exp": (mp.exp, 2, generate_exponents),
    "exp2": (lambda x: 2**x, 2, generate_exponents),
    "expm1": (mp.expm1, 2, generate_exponents),
    "log": (mp.log, 2, generate_magnitudes),
    "log2": (lambda x: mp.log(x, 2), 2, generate_magnitudes),
    "log10": (mp.log10, 3, generate_magnitudes),
    "log1p": (
        mp.log1p,
        2,
        lambda info: np.concatenate([generate_within_unit(info), generate_magnitudes(info)]),
    ),
    "power": (mp.power, 2, make_uniform_generator(0, 3), make_uniform_generator(-12, 12)),
    "cbrt": (lambda x: mp.sign(x) * mp.cbrt(abs(x)), 2, generate_signed),
    "hypot": (
        mp.hypot,
        2,
        lambda info: generate_signed(info) / 2,
        lambda info: generate_signed(info) / 2,
    ),
}


def compute_max_ulp_error(name, reference, arrays):
    actual = run_elementwise("cpu", lambda *x: apply_op(Op[name.upper()], *x), *arrays)
    expected = [reference(*map(mp.mpf, x)) for x in zip(*(a.tolist() for a in arrays), strict=True)]
    spacing = np.spacing(abs(np.array(expected, float).astype(actual.dtype))).tolist()
    return max(
        abs(a - b) / ulp for a, b, ulp in zip(actual.tolist(), expected, spacing, strict=True)
    )


@pytest.mark.parametrize("name", ACCURACY)
@mp.workprec(120)
def test_error_in_ulp(name, dtype):
    reference, max_ulp, *generators = ACCURACY[name]
    arrays = [generate(np.finfo(dtype)).astype(dtype) for generate in generators]
    assert compute_max_ulp_error(name, reference, arrays) <= max_ulp


@mp.workprec(120)
def test_expm1_cancellation_and_subnormal_arctan2(dtype):
    assert (
        compute_max_ulp_error("expm1", mp.expm1, [RNG.uniform(0.34, 0.41, 20_000).astype(dtype)])
        <= 2
    )
    operands = np.meshgrid(
        *[np.arange(1, 12, dtype=dtype) * np.finfo(dtype).smallest_subnormal] * 2
    )
    assert compute_max_ulp_error("arctan2", mp.atan2, [x.ravel() for x in operands]) <= 3


@mp.workprec(120)
def test_power_up_to_overflow(dtype):
    base = RNG.uniform(0.5, 2, 2000).astype(dtype)
    exponent = (RNG.uniform(-1, 1, 2000) * np.log(np.finfo(dtype).max) / np.log(base)).astype(dtype)
    assert compute_max_ulp_error("power", mp.power, [base, exponent]) <= 32


def test_sincos_uniform_is_accurate_and_bounded(device, dtype):
    grid = np.arange(-(2**16), 2**16) * (float(np.finfo(dtype).eps) / 8)
    near_extrema = [np.clip(quarter / 4 + grid, 0, 1) for quarter in range(5)]
    u = np.concatenate([RNG.random(1000), *near_extrema]).astype(dtype)
    for part, reference in enumerate((mp.sinpi, mp.cospi)):
        actual = run_elementwise(device, lambda x, part=part: sincos_uniform(x)[part], u)
        assert abs(actual).max() <= 1
        with mp.workprec(120):
            errors = (
                reference(2 * mp.mpf(x)) - y
                for x, y in zip(u[:1000].tolist(), actual.tolist(), strict=False)
            )
            assert max(map(abs, errors)) < 2 * np.finfo(dtype).eps


UFUNCS = [
    name for name in {**UFUNC_OPS, **COMPOSITES} if isinstance(getattr(np, name, 0), np.ufunc)
]


@pytest.mark.parametrize(
    "name", [x for x in UFUNCS if not x.startswith(("bitwise", "invert")) and "shift" not in x]
)
def test_special_values_match_numpy(compiled, dtype, name):
    info, ufunc = np.finfo(dtype), getattr(np, name)
    magnitudes = [0, 1e-20, 0.3, 0.5, 1, 1.5, 2, 3, 100, 1e6, 1e20, info.max, np.inf, np.nan]
    values = np.array([sign * magnitude for magnitude in magnitudes for sign in (1, -1)], dtype)
    arrays = [x.ravel() for x in np.meshgrid(*[values] * ufunc.nin)]
    if name in ("floor_divide", "logaddexp"):  # Their values at infinity are unspecified.
        arrays = [x[(abs(np.array(arrays)) < 1e7).all(axis=0) & (arrays[1] != 0)] for x in arrays]
    with np.errstate(all="ignore"):
        expected = ufunc(*arrays).astype(dtype)
    actual = run_elementwise(compiled, ufunc, *arrays)
    assert_allclose(actual, expected, rtol=16 * info.eps, atol=info.tiny)
    if name in ("floor", "rint", "fmod", "remainder", "sqrt", "divide"):
        assert_array_equal(actual[abs(expected) > info.tiny], expected[abs(expected) > info.tiny])
