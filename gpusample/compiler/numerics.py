"""Numerical helpers for formulas. Each works on tracers, arrays and NumPy scalars."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from gpusample.compiler.fast_paths import EXCEPTIONAL, select_rarely
from gpusample.compiler.ops import Op, Value
from gpusample.compiler.tracer import Tracer, apply_op, make_constant


def is_float32(x: Value) -> bool:
    return bool(x.dtype == np.float32)


def get_epsilon(x: Value) -> float:
    """Return the machine epsilon of the dtype of `x`."""
    return 2.0**-23 if is_float32(x) else 2.0**-52


def clamp_below_one(u: Value) -> Value:
    """Clamp `u` to the largest float below 1."""
    return np.fmin(u, 1 - get_epsilon(u) / 2)


def clamp_index(x: Value, length: int) -> Value:
    """Clamp the float `x` to [0, `length` - 1]. NaN gives 0, so a table is never read outside."""
    return np.fmin(np.fmax(x, 0.0), length - 1.0)


def sincos_turns(turns: Value) -> tuple[Value, Value]:
    """Return sin and cos of 2π · `turns`, without the rounding error of that product."""
    return apply_op(Op.SIN_TURNS, turns), apply_op(Op.COS_TURNS, turns)


def evaluate_polynomial(x: Value, coefficients: Sequence[Value]) -> Value:
    """Return c[0] + c[1] x + c[2] x² + ..., by Horner's rule."""
    total = coefficients[-1] * x + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        total *= x
        total += coefficient
    return total


def evaluate_long_polynomial(x: Value, coefficients: Sequence[Value]) -> Value:
    """As `evaluate_polynomial`, for 5 or more terms, in two chains of half the latency."""
    square = x * x
    odd, even = (evaluate_polynomial(square, coefficients[start::2]) for start in (1, 2))
    return (even * x + odd) * x + coefficients[0]


def compute_chebyshev_nodes(count: int) -> NDArray[np.float64]:
    return np.cos((np.arange(count) + 0.5) * (np.pi / count))


def economize_series(
    taylor: Sequence[float], low: float, high: float, term_count: int
) -> list[float]:
    """Reduce a series on (low, high) to `term_count` terms by Chebyshev economization."""
    series = np.array(taylor)
    while series.size > term_count:
        nodes = compute_chebyshev_nodes(series.size - 1)
        monic = np.poly(low + (high - low) * (nodes + 1) / 2)[::-1]
        series = (series - series[-1] * monic)[:-1]
    return [float(c) for c in series]


@functools.cache
def _compute_sincos_series(use_float32: bool) -> tuple[list[float], list[float]]:
    """Return sin(2πb) / b and cos(2πb) / (1/16 - b²), as polynomials in b² for |b| ≤ 1/4."""
    tau = Fraction(6283185307179586476925286766559, 10**30)
    taylor = [(-1) ** (k // 2) * tau**k / math.factorial(k) for k in range(34)]
    even = taylor[::2]
    quotient = [-sum(c / 16**j for j, c in enumerate(even[k + 1 :])) for k in range(14)]
    sin = economize_series([float(c) for c in taylor[1:28:2]], 0, 1 / 16, 5 if use_float32 else 9)
    if use_float32:  # Lowering the second coefficient by 1 ulp keeps the rounded peak at most 1.
        sin[1] -= 2.0**-18
    return sin, economize_series([float(c) for c in quotient], 0, 1 / 16, 5 if use_float32 else 8)


def sincos_uniform(u: Value) -> tuple[Value, Value]:
    """Return sin and cos of 2πu for u in [0, 1], each within 2 ulp of 1.

    Folding u about 1/2 takes a third fewer operations than the quadrants of `sincos_turns`, which
    is for angles that must keep their relative precision.
    """
    if isinstance(u, Tracer):  # It is expanded when a kernel is compiled, and not in every trace.
        return u.apply_unary(Op.SIN_UNIFORM, u.ir_dtype), u.apply_unary(Op.COS_UNIFORM, u.ir_dtype)
    return expand_sincos_uniform(u)


def sincos_quarter_turn(turns: Value) -> tuple[Value, Value]:
    """Return sin and cos of 2π · `turns` for |turns| ≤ 1/4. sin keeps its relative precision."""
    sin_series, cos_series = _compute_sincos_series(is_float32(turns))
    z = turns * turns
    cos = (0.0625 - z) * evaluate_polynomial(z, cos_series)
    return turns * evaluate_polynomial(z, sin_series), cos


def expand_sincos_uniform(u: Value) -> tuple[Value, Value]:
    centered = 0.5 - u
    cos, abs_sin = sincos_quarter_turn(abs(centered) - 0.25)
    return np.copysign(abs_sin, centered), cos


def get_safe_magnitude(x: Value) -> float:
    """Return the limit m of x's dtype: from 1/m to m, a square needs no scale."""
    return 2.0**40 if is_float32(x) else 2.0**400


def select_if_extreme(
    magnitude: Value, inverse: Value, scaled: Sequence[Value], unscaled: Sequence[Tracer]
) -> list[Tracer]:
    """Return `scaled` where `magnitude` or its `inverse` is not safe, and else `unscaled`."""
    is_extreme = ~(np.maximum(magnitude, inverse) < get_safe_magnitude(magnitude))
    return select_rarely(is_extreme, scaled, unscaled, EXCEPTIONAL)


def sincos_half_turn(turns: Value) -> tuple[Value, Value]:
    """As `sincos_turns`, for `turns` in [0, 1/2], which need no quadrants."""
    sin_series, cos_series = _compute_sincos_series(is_float32(turns))
    b = np.minimum(turns, 0.5 - turns)
    z = b * b
    cos = (0.25 - turns) * (0.25 + b) * evaluate_polynomial(z, cos_series)
    return b * evaluate_polynomial(z, sin_series), cos


def compute_safe_scale(magnitude: Value) -> Value:
    """Return a power of two that scales `magnitude` so that its square is a normal float.

    It is 1 for all but extreme magnitudes.
    """
    threshold = get_safe_magnitude(magnitude)
    factor = 2.0**90 if is_float32(magnitude) else 2.0**650
    scale_if_small = np.where(
        (magnitude < 1 / threshold) & (magnitude > 0),
        make_constant(factor, magnitude),
        make_constant(1, magnitude),
    )
    return np.where(magnitude > threshold, make_constant(1 / factor, magnitude), scale_if_small)


def compute_max_abs(*components: Value) -> Value:
    """Return the largest absolute value, ignoring NaN."""
    magnitude = abs(components[0])
    for component in components[1:]:
        magnitude = np.fmax(magnitude, abs(component))
    return magnitude
