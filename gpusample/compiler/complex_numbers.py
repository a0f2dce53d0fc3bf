"""Complex arithmetic, traced as operations on the real and imaginary parts."""

from collections.abc import Callable

import numpy as np

from gpusample.compiler.errors import UntraceableError
from gpusample.compiler.numpy_functions import COMPOSITES, MAX_EXPANDED_POWER, multiply_repeatedly
from gpusample.compiler.ops import Value
from gpusample.compiler.tracer import Traced, Tracer, as_float, reject_overwritten, to_python_scalar


class ComplexTracer(Traced):
    """One complex number for each sample. Each part is a real tracer or a constant."""

    __slots__ = ("_parts",)

    def __init__(self, real: Value, imag: Value) -> None:
        self._parts = as_float(real), as_float(imag)
        self.overwritten = False

    @property
    def real(self) -> Value:
        return split_complex(self)[0]

    @property
    def imag(self) -> Value:
        return split_complex(self)[1]

    def copy(self) -> "ComplexTracer":
        return ComplexTracer(*(x.copy() for x in split_complex(self)))

    def __repr__(self) -> str:
        return "<traced complex>"


def is_complex(value: object) -> bool:
    if type(value) is Tracer:
        return False
    if isinstance(value, (list, tuple)):
        return any(map(is_complex, value))
    if isinstance(value, ComplexTracer | complex):
        return True
    return getattr(getattr(value, "dtype", None), "kind", "") == "c"


def split_complex(value: Value) -> tuple[Value, Value]:
    """Return the real and imaginary parts of a traced value or a scalar."""
    if isinstance(value, ComplexTracer):
        reject_overwritten(value)
        return value._parts
    if isinstance(value, Tracer):
        return as_float(value), np.float64(0)
    scalar = complex(to_python_scalar(value))
    return np.float64(scalar.real), np.float64(scalar.imag)


def _is_constant_zero(x: Value) -> bool:
    return not isinstance(x, Tracer) and bool(x == 0)


def _multiply_parts(a: Value, b: Value) -> Value:
    """Multiply, folding a constant 0, so that exp(1j * x) costs only a sine and a cosine."""
    return np.float64(0) if _is_constant_zero(a) or _is_constant_zero(b) else a * b


def _add_parts(a: Value, b: Value) -> Value:
    return b if _is_constant_zero(a) else a if _is_constant_zero(b) else a + b


def _build_from_parts(formula: Callable[..., tuple[Value, Value]]) -> Callable[..., ComplexTracer]:
    """Build a complex function from `formula`, which maps the operands' parts to the result's."""
    return lambda *operands: ComplexTracer(
        *formula(*(part for z in operands for part in split_complex(z)))
    )


def _multiply(a: Value, b: Value, c: Value, d: Value) -> tuple[Value, Value]:
    return (
        _add_parts(_multiply_parts(a, c), -_multiply_parts(b, d)),
        _add_parts(_multiply_parts(a, d), _multiply_parts(b, c)),
    )


def _divide(a: Value, b: Value, c: Value, d: Value) -> tuple[Value, Value]:
    if _is_constant_zero(d):
        return a / c, b / c
    # Smith's algorithm, as in NumPy: c² + d² itself may overflow or underflow.
    is_real_larger = abs(c) >= abs(d)
    larger, smaller = np.where(is_real_larger, c, d), np.where(is_real_larger, d, c)
    a, b = np.where(is_real_larger, a, b), np.where(is_real_larger, b, -a)
    smaller = np.where(is_real_larger, smaller, -smaller)
    ratio = smaller / larger
    denominator = larger + smaller * ratio
    real = np.where(larger == 0, a / abs(larger), (a + b * ratio) / denominator)
    return real, np.where(larger == 0, b / abs(larger), (b - a * ratio) / denominator)


def _exp(a: Value, b: Value) -> tuple[Value, Value]:
    modulus = np.exp(a)
    real, imag = modulus * np.cos(b), modulus * np.sin(b)
    if not isinstance(a, Tracer) and 0 < modulus < np.inf:
        return real, imag
    # A factor of exactly 0 gives 0, even if the other factor is infinite or NaN.
    is_zero = a == -np.inf
    return np.where(is_zero, 0.0, real), np.where(is_zero | (b == 0), 0.0, imag)


def _sqrt(a: Value, b: Value) -> tuple[Value, Value]:
    larger = np.sqrt(0.5 * abs(a) + 0.5 * np.hypot(a, b))  # The other root would cancel.
    smaller = np.where(larger == 0, 0.0, abs(b) / (2 * larger))
    return np.where(a < 0, smaller, larger), np.copysign(np.where(a < 0, larger, smaller), b)


def _power(base: Value, exponent: Value) -> Value:
    if not isinstance(exponent, Traced):
        scalar = to_python_scalar(exponent)
        if scalar in range(-MAX_EXPANDED_POWER, MAX_EXPANDED_POWER + 1) and scalar:
            product = multiply_repeatedly(base, abs(int(scalar.real)))
            return product if scalar.real > 0 else 1.0 / product
    base = ComplexTracer(*split_complex(base))
    value_at_zero = np.where(exponent == 0, 1.0, np.where(np.real(exponent) > 0, 0.0, np.nan))
    return _where(base == 0, value_at_zero, np.exp(exponent * np.log(base)))


def _where(condition: Value, a: Value, b: Value) -> ComplexTracer:
    condition = condition != 0 if is_complex(condition) else condition
    pairs = zip(split_complex(a), split_complex(b), strict=True)
    return ComplexTracer(*(COMPOSITES["where"](condition, *pair) for pair in pairs))


def _compare_equal(a: Value, b: Value) -> Value:
    (real_a, imag_a), (real_b, imag_b) = split_complex(a), split_complex(b)
    return (real_a == real_b) & (imag_a == imag_b)


def _interpolate(x: Value, xp: Value, fp: Value) -> ComplexTracer:
    if is_complex((x, xp)) or isinstance(fp, Traced):
        raise UntraceableError("np.interp at complex points")
    return ComplexTracer(np.interp(x, xp, np.real(fp)), np.interp(x, xp, np.imag(fp)))


def _compute_angle(z: Value, deg: bool = False) -> Value:
    angle = np.arctan2(z.imag, z.real)
    return np.degrees(angle) if deg else angle


COMPLEX_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": _build_from_parts(lambda a, b, c, d: (_add_parts(a, c), _add_parts(b, d))),
    "subtract": _build_from_parts(lambda a, b, c, d: (_add_parts(a, -c), b - d)),
    "multiply": _build_from_parts(_multiply),
    "divide": _build_from_parts(_divide),
    "negative": _build_from_parts(lambda a, b: (-a, -b)),
    "conjugate": _build_from_parts(lambda a, b: (a, -b)),
    "exp": _build_from_parts(_exp),
    "log": _build_from_parts(lambda a, b: (np.log(np.hypot(a, b)), np.arctan2(b, a))),
    "sqrt": _build_from_parts(_sqrt),
    "sin": _build_from_parts(lambda a, b: (np.sin(a) * np.cosh(b), np.cos(a) * np.sinh(b))),
    "cos": _build_from_parts(lambda a, b: (np.cos(a) * np.cosh(b), -np.sin(a) * np.sinh(b))),
    "sinh": _build_from_parts(lambda a, b: (np.sinh(a) * np.cos(b), np.cosh(a) * np.sin(b))),
    "cosh": _build_from_parts(lambda a, b: (np.cosh(a) * np.cos(b), np.sinh(a) * np.sin(b))),
    "power": _power,
    "where": _where,
    "interp": _interpolate,
    "angle": _compute_angle,
    "equal": _compare_equal,
    "not_equal": lambda a, b: ~_compare_equal(a, b),
    "absolute": lambda z: np.hypot(z.real, z.imag),
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    "isnan": lambda z: np.isnan(z.real) | np.isnan(z.imag),
    "isfinite": lambda z: np.isfinite(z.real) & np.isfinite(z.imag),
    "zeros_like": lambda z: ComplexTracer(*[np.zeros_like(z.real + z.imag)] * 2),
    **{name: COMPOSITES[name] for name in ("positive", "square", "reciprocal", "polyval")},
}
