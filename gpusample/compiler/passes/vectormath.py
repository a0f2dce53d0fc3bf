"""Elementary functions built from the primitives, so that they run on SIMD vectors.

Each reduces its argument to a short interval and evaluates a polynomial there. The polynomials
are Taylor series, economized for the argument's precision.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpusample.compiler.ir import Node
from gpusample.compiler.numerics import (
    compute_max_abs,
    compute_safe_scale,
    economize_series,
    evaluate_polynomial,
    expand_sincos_uniform,
    is_float32,
)
from gpusample.compiler.ops import Op, Value
from gpusample.compiler.tracer import Tracer, apply_op, make_constant

_LN2_BITS = (0xB17217F7D1CF79ABC9E3B39803F2F6AF, 128)  # ln 2 as an integer over 2^128
_HALF_PI_BITS = (0xC90FDAA22168C234C4C6628B80DC1CD129024E088A67CC74, 191)


class _FloatFormat(NamedTuple):
    uint_type: type[np.unsignedinteger]
    bit_count: int
    mantissa_bits: int
    bias: int

    @property
    def rounding_bias(self) -> float:
        """Adding this rounds to an integer, and leaves that integer in the low bits."""
        return 1.5 * 2.0**self.mantissa_bits

    def encode(self, value: float) -> int:
        return int(np.array(value, f"f{self.bit_count // 8}").view(self.uint_type))


def _get_format(x: Value) -> _FloatFormat:
    return (
        _FloatFormat(np.uint32, 32, 23, 127)
        if is_float32(x)
        else _FloatFormat(np.uint64, 64, 52, 1023)
    )


def _split_constant(fraction: tuple[int, int], bit_counts: tuple[int, ...]) -> list[float]:
    """Return floats of `bit_counts` significant bits that sum to numerator / 2^shift."""
    numerator, shift = fraction
    parts = []
    for bit_count in bit_counts:
        dropped_bits = numerator.bit_length() - bit_count
        parts.append(math.ldexp(numerator >> dropped_bits, dropped_bits - shift))
        numerator &= (1 << dropped_bits) - 1
    return parts


_SERIES: dict[str, tuple[Callable[[int], float], float, float]] = {
    # name: the k-th Taylor coefficient, and the interval
    "sin": (lambda k: (-1) ** (k + 1) / math.factorial(2 * k + 3), 0.0, 0.63),  # (sin r - r) / r³
    "cos": (lambda k: (-1) ** k / math.factorial(2 * k + 4), 0.0, 0.63),  # (cos r - 1 + r²/2) / r⁴
    "exp": (lambda k: 1 / math.factorial(k + 2), -0.35, 0.35),  # (e^r - 1 - r) / r²
    "log": (lambda k: 2 / (2 * k + 3), 0.0, 0.0295),  # (2 artanh s - 2 s) / s³
    "atan": (lambda k: (-1) ** (k + 1) / (2 * k + 3), 0.0, 0.172),  # (atan t - t) / t³
}


@functools.cache
def _economize_taylor(name: str, term_count: int) -> list[float]:
    get_coefficient, low, high = _SERIES[name]
    return economize_series(
        [get_coefficient(k) for k in range(2 * term_count + 4)], low, high, term_count
    )


def _get_series(name: str, x: Value, float32_terms: int, float64_terms: int) -> list[float]:
    return _economize_taylor(name, float32_terms if is_float32(x) else float64_terms)


def _fma(a: Value, b: Value, c: Value) -> Value:
    return apply_op(Op.FMA, a, b, c)


def _add_libm_fallback(name: str, condition: Value, result: Value, *args: Value) -> Value:
    """Return `result`, or in each lane where `condition` holds, the C library's `name(*args)`."""
    node_ids = tuple(x.node_id for x in (condition, result, *args))
    return Tracer(
        result.graph, Node(Op.LIBM_FALLBACK, result.ir_dtype, node_ids, name), result.stage
    )


def _expect_range(x: Value, low: float, high: float) -> Value:
    """Return `x`. A speculative kernel omits the code for values outside the open interval."""
    return x.apply_unary(Op.EXPECT_RANGE, x.ir_dtype, (low, high))


def _expect_positive_normal(x: Value) -> Value:
    return _expect_range(x, 2.0 ** (1 - _get_format(x).bias), math.inf)


def _apply_quadrant(sin: Value, cos: Value, rounded: Value) -> tuple[Value, Value]:
    """Advance `sin` and `cos` by the number of quarter turns in the low bits of `rounded`."""
    spec = _get_format(sin)
    quadrant = rounded.view(spec.uint_type)
    is_odd = (quadrant & 1) != 0
    sign = 1 << spec.bit_count - 1
    sign_flips = quadrant << spec.bit_count - 2
    pairs = (
        (np.where(is_odd, cos, sin), sign_flips),
        (np.where(is_odd, sin, cos), sign_flips + (sign >> 1)),
    )
    sin, cos = ((x.view(spec.uint_type) ^ (flip & sign)).view(x.dtype) for x, flip in pairs)
    return sin, cos


def _sincos_turns(turns: Value) -> tuple[Value, Value]:
    rounding_bias = _get_format(turns).rounding_bias
    rounded = 4.0 * turns + rounding_bias
    r = turns - 0.25 * (rounded - rounding_bias)  # exact, within an eighth of a turn
    z, tau = r * r, 2 * math.pi
    odd = [1.0, *_get_series("sin", r, 3, 6)]
    even = [1.0, -0.5, *_get_series("cos", r, 3, 6)]
    sin = r * evaluate_polynomial(z, [c * tau ** (2 * k + 1) for k, c in enumerate(odd)])
    cos = evaluate_polynomial(z, [c * tau ** (2 * k) for k, c in enumerate(even)])
    return _apply_quadrant(sin, cos, rounded)


def _sincos(x: Value) -> tuple[Value, Value]:
    spec = _get_format(x)
    rounded = x * (2 / math.pi) + spec.rounding_bias
    quadrant = spec.rounding_bias - rounded
    r = x
    for part in _split_constant(_HALF_PI_BITS, (spec.mantissa_bits + 1,) * 3):
        r = _fma(quadrant, part, r)
    z = r * r
    sin = r + (r * z) * evaluate_polynomial(z, _get_series("sin", r, 3, 6))
    cos = evaluate_polynomial(z, [1.0, -0.5, *_get_series("cos", r, 3, 6)])
    sin, cos = _apply_quadrant(sin, cos, rounded)
    is_large = abs(x) > 2.0 ** (spec.mantissa_bits // 2 + 4)
    return _add_libm_fallback("sin", is_large, sin, x), _add_libm_fallback("cos", is_large, cos, x)


def _split_ln2(x: Value) -> list[float]:
    """Return ln 2 in two parts. The first times any exponent is exact."""
    return _split_constant(_LN2_BITS, (15, 24) if is_float32(x) else (40, 53))


def _reduce_exp(x: Value, offset: int, correction: Value = None) -> tuple[Value, Value, Value]:
    """Return r, q and k + offset (in the low bits), where e^(x + correction) = 2^k (1 + r + q)."""
    spec = _get_format(x)
    rounded = x * (1 / math.log(2)) + (spec.rounding_bias + offset)
    k = rounded - (spec.rounding_bias + offset)
    high, low = _split_ln2(x)
    r = (x - k * high) - k * low
    r = r if correction is None else r + correction
    return (
        r,
        (r * r) * evaluate_polynomial(r, _get_series("exp", r, 5, 10)),
        rounded.view(spec.uint_type),
    )


def _exp(x: Value, correction: Value = None) -> Value:
    spec = _get_format(x)
    limit = 110.0 if is_float32(x) else 750.0
    if correction is not None:
        correction = np.fmin(np.fmax(correction, -0.01), 0.01)  # Beyond `limit` it may be large.
    r, q, k = _reduce_exp(np.clip(x, -limit, limit), 2 * spec.bias, correction)
    # 2^k is applied as two factors, so that the product underflows and overflows correctly.
    first, second = ((part << spec.mantissa_bits).view(x.dtype) for part in (k >> 1, k - (k >> 1)))
    return ((r + q) * first + first) * second


def _expm1(x: Value) -> Value:
    spec = _get_format(x)
    r, q, k = _reduce_exp(np.clip(x, -60.0, 89.0 if is_float32(x) else 710.0), spec.bias - 1)
    half = (k << spec.mantissa_bits).view(x.dtype)  # 2^(k - 1), since 2^k may overflow too early
    # Where 2^k = 2, the 1 cancels the leading bits of r + q, so that sum must not be rounded.
    unrounded_sum = q * half + (r * half + (half - 0.5))
    return 2.0 * np.where(half == 1.0, unrounded_sum, (r + q) * half + (half - 0.5))


def _decompose_normal(x: Value) -> tuple[Value, Value, Value]:
    """Return e, m and the biased bits of e, where a normal x = 2^e m and √½ ≤ m < √2."""
    spec = _get_format(x)
    root = spec.encode(math.sqrt(0.5))
    shifted = x.view(spec.uint_type) + (spec.encode(1.0) - root)
    m = ((shifted & (1 << spec.mantissa_bits) - 1) + root).view(x.dtype)
    biased = shifted >> spec.mantissa_bits
    e = (biased | spec.encode(spec.rounding_bias)).view(x.dtype) - (spec.rounding_bias + spec.bias)
    return e, m, biased


def _decompose(x: Value) -> tuple[Value, Value]:
    """Return e and m - 1 of `_decompose_normal`, for subnormal numbers too."""
    spec = _get_format(x)
    is_subnormal = x < 2.0 ** (1 - spec.bias)
    e, m, _ = _decompose_normal(np.where(is_subnormal, x * 2.0**60, x))
    return np.where(is_subnormal, e - 60.0, e), m - 1.0


def _log_near_one(f: Value) -> Value:
    """log(1 + f) = 2 artanh s for s = f / (2 + f), arranged so that the exact f dominates."""
    s = f / (2.0 + f)
    z = s * s
    return f - s * (f - z * evaluate_polynomial(z, _get_series("log", f, 3, 7)))


def _fix_log_special_cases(x: Value, result: Value) -> Value:
    special = np.where(x == 0.0, -math.inf, np.where(x > 0.0, x, math.nan))
    return np.where((x > 0.0) & (x < math.inf), result, special)


def _assemble_log(e: Value, f: Value) -> Value:
    high, low = _split_ln2(f)
    return e * high + (e * low + _log_near_one(f))


def _log(x: Value) -> Value:
    x = _expect_positive_normal(x)
    return _fix_log_special_cases(x, _assemble_log(*_decompose(x)))


def _log2(x: Value) -> Value:
    x = _expect_positive_normal(x)
    e, f = _decompose(x)
    return _fix_log_special_cases(x, e + _log_near_one(f) * (1 / math.log(2)))


def _log1p(x: Value) -> Value:
    spec = _get_format(x)
    x = _expect_range(x, -1.0, 2.0**60)
    one_plus_x = 1.0 + x
    e, m, biased = _decompose_normal(one_plus_x)
    inverse = ((2 * spec.bias - biased) << spec.mantissa_bits).view(x.dtype)  # 2^-e
    f = np.where(x > 2.0**60, m - 1.0, x * inverse + (inverse - 1.0))  # keeps the low bits of x
    return _fix_log_special_cases(one_plus_x, _assemble_log(e, f))


def _raise_positive(x: Value, y: Value) -> Value:
    # y log x is carried as a sum of two floats, since its error is the result's relative error.
    e, f = _decompose(x)
    denominator = 2.0 + f
    reciprocal = 1.0 / denominator
    s = f * reciprocal
    s_low = _fma(-s, f, _fma(-2.0, s, f)) * reciprocal
    z = s * s
    high, low = _split_ln2(x)
    head = _fma(e, high, s + s)
    tail = _fma(e, high, -head) + (s + s)
    tail = tail + (
        e * low
        + (s_low * (2.0 * z + 2.0) + s * z * evaluate_polynomial(z, _get_series("log", f, 4, 8)))
    )
    log = head + tail
    product = y * log
    return _exp(product, _fma(y, log, -product) + y * ((head - log) + tail))


def _power(x: Value, y: Value) -> Value:
    # A base of 0, as from `np.maximum(cos, 0)`, is not exceptional.
    is_zero = x == 0.0
    base = _expect_positive_normal(np.where(is_zero, 1.0, x))
    is_integer = np.rint(y) == y
    is_odd = is_integer & (np.rint(0.5 * y) != 0.5 * y)
    magnitude = _raise_positive(abs(base), y)
    sign = np.where(is_odd, -1.0, np.where(is_integer, make_constant(1.0, y), math.nan))
    result = np.where(base < 0.0, sign * magnitude, magnitude)
    at_zero = np.where(y > 0.0, 0.0, np.where(y < 0.0, make_constant(math.inf, y), 1.0))
    result = np.where(is_zero, np.copysign(at_zero, np.where(is_odd, x, 0.0)), result)
    is_finite = (abs(base) < math.inf) & (abs(y) < math.inf)
    return _add_libm_fallback("pow", ~is_finite, result, x, y)


def _arctan2(y: Value, x: Value) -> Value:
    is_steep = abs(y) > abs(x)
    small, large = np.where(is_steep, abs(x), abs(y)), np.where(is_steep, abs(y), abs(x))
    is_near_diagonal = small > math.tan(math.pi / 8) * large
    t = np.where(is_near_diagonal, small - large, small) / np.where(
        is_near_diagonal, small + large, large
    )
    t = np.where(large == 0.0, small, t)
    z = t * t
    angle = t + (t * z) * evaluate_polynomial(z, _get_series("atan", t, 5, 11))
    angle = np.where(is_near_diagonal, angle + math.pi / 4, angle)
    angle = np.where(is_steep, math.pi / 2 - angle, angle)
    angle = np.where(np.copysign(1.0, x) < 0.0, math.pi - angle, angle)
    threshold = 2.0 ** (_get_format(x).bias - 1)
    is_extreme = (large > threshold) | ((large < 1 / threshold) & (large > 0.0))
    return _add_libm_fallback("atan2", is_extreme, np.copysign(angle, y), y, x)


def _cosh(x: Value) -> Value:
    root = _exp(0.5 * abs(x))  # e^|x| itself overflows before cosh does
    return (0.5 * root) * root + 0.5 / (root * root)


def _sinh(x: Value) -> Value:
    expm1 = _expm1(abs(x))
    result = np.copysign(0.5 * (expm1 + expm1 / (expm1 + 1.0)), x)
    return _add_libm_fallback("sinh", abs(x) > 88.0, result, x)


def _tanh(x: Value) -> Value:
    expm1 = _expm1(-2.0 * abs(x))
    return np.copysign(expm1 / (expm1 + 2.0), x)


def _arcsinh(x: Value) -> Value:
    result = _log1p(abs(x) + x * x / (1.0 + np.sqrt(1.0 + x * x)))
    return _add_libm_fallback("asinh", abs(x) > 2.0**60, np.copysign(result, x), x)


def _arccosh(x: Value) -> Value:
    result = _log1p((x - 1.0) + np.sqrt((x - 1.0) * (x + 1.0)))
    return _add_libm_fallback("acosh", x > 2.0**60, np.where(x < 1.0, math.nan, result), x)


def _cbrt(x: Value) -> Value:
    spec = _get_format(x)
    magnitude = _expect_positive_normal(abs(x))
    is_subnormal = magnitude < 2.0 ** (1 - spec.bias)
    normal = np.where(is_subnormal, magnitude * 2.0**60, magnitude)
    # A float's bits are roughly its logarithm, so a third of them is within 4% of the root.
    bits = normal.view(spec.uint_type) >> 2
    for shift in (2, 4, 8):
        bits = bits + (bits >> shift)
    root = (bits + int((2 * spec.bias / 3 - 0.031) * 2**spec.mantissa_bits)).view(x.dtype)
    third = normal * (1 / 3)
    for _ in range(2 if is_float32(x) else 3):  # Newton's method
        root = root * (2 / 3) + third / (root * root)
    root = root + (normal / (root * root) - root) * (1 / 3)
    root = np.where(is_subnormal, root * 2.0**-20, root)
    return np.where((magnitude > 0.0) & (magnitude < math.inf), np.copysign(root, x), x)


def _hypot(x: Value, y: Value) -> Value:
    magnitude = compute_max_abs(x, y)
    scale = compute_safe_scale(magnitude)
    x, y = x * scale, y * scale
    return np.where(magnitude == math.inf, magnitude, np.sqrt(x * x + y * y) / scale)


def _fmod(x: Value, y: Value) -> Value:
    quotient = np.trunc(abs(x) / abs(y))
    remainder = _fma(-quotient, abs(y), abs(x))
    remainder = np.where(
        remainder < 0.0, remainder + abs(y), remainder
    )  # The quotient can round up to an integer.
    is_exact = (quotient < 2.0 ** _get_format(x).mantissa_bits) & (abs(y) < math.inf)
    return _add_libm_fallback("fmod", ~is_exact, np.copysign(remainder, x), x, y)


def _sqrt_one_minus_square(x: Value) -> Value:
    return np.sqrt((1.0 - x) * (1.0 + x))


EXPANSIONS: dict[Op, Callable[..., Value]] = {
    Op.SIN_UNIFORM: lambda u: expand_sincos_uniform(u)[0],
    Op.COS_UNIFORM: lambda u: expand_sincos_uniform(u)[1],
    Op.SIN_TURNS: lambda turns: _sincos_turns(turns)[0],
    Op.COS_TURNS: lambda turns: _sincos_turns(turns)[1],
    Op.SIN: lambda x: _sincos(x)[0],
    Op.COS: lambda x: _sincos(x)[1],
    Op.TAN: lambda x: np.divide(*_sincos(x)),
    Op.ARCSIN: lambda x: _arctan2(x, _sqrt_one_minus_square(x)),
    Op.ARCCOS: lambda x: _arctan2(_sqrt_one_minus_square(x), x),
    Op.ARCTAN: lambda x: _arctan2(x, make_constant(1.0, x)),
    Op.ARCTAN2: _arctan2,
    Op.SINH: _sinh,
    Op.COSH: _cosh,
    Op.TANH: _tanh,
    Op.ARCSINH: _arcsinh,
    Op.ARCCOSH: _arccosh,
    Op.ARCTANH: lambda x: np.copysign(0.5 * _log1p(2.0 * abs(x) / (1.0 - abs(x))), x),
    Op.EXP: _exp,
    Op.EXP2: lambda x: _power(make_constant(2.0, x), x),
    Op.EXPM1: _expm1,
    Op.LOG: _log,
    Op.LOG2: _log2,
    Op.LOG10: lambda x: _log(x) / math.log(10),
    Op.LOG1P: _log1p,
    Op.POWER: _power,
    Op.CBRT: _cbrt,
    Op.HYPOT: _hypot,
    Op.FMOD: _fmod,
}
