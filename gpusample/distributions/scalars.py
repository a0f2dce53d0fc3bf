"""Distributions of one real number, in closed form."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable

import numpy as np

from gpusample.array_ops.constraints import (
    MAX_FLOAT32,
    POSITIVE_OR_INFINITE,
    Interval,
    validate_ascending,
)
from gpusample.compiler.numerics import sincos_uniform
from gpusample.compiler.ops import Value
from gpusample.distributions.base import Distribution
from gpusample.distributions.parameters import declare_parameter, get_operands
from gpusample.geometry.vectors import Point
from gpusample.kernel.operands import Operand

#: The scales at which every sample and its density are normal float32 numbers.
_FLOAT32_SCALES = Interval(1e-30, 1e27, True, True)


class ScalarLaw(Distribution):
    """Base class of the distributions of one number. Formulas hold it as a `Point` of length 1."""

    draws = 1
    event_shape = ()

    @abstractmethod
    def _compute_value(self, u: Point) -> Value:
        """Return the sample for the uniforms `u`."""

    @abstractmethod
    def _compute_value_density(self, x: Value, tolerance: float) -> Value:
        """Return the density at `x`, whose relative rounding error is `tolerance`."""

    @abstractmethod
    def _compute_value_log_density(self, x: Value, tolerance: float) -> Value:
        """Return the logarithm of `_compute_value_density`, without underflow or overflow."""

    def _compute_sample_density(self, u: Point, x: Value) -> Value:
        """Return the density at the sample `x` of `u`, which rounding must not make 0."""
        return self._compute_value_density(x, 0.0)

    def transform(self, u: Point) -> Iterable[Value]:
        return (self._compute_value(u),)

    def density(self, x: Value) -> Value:
        return self._compute_density(x, 0.0) if isinstance(x, Point) else self.pdf(x)

    def _compute_sample(self, u: Point, with_density: bool) -> tuple[Point, Value]:
        x = self._compute_value(u)
        return Point.of(x), self._compute_sample_density(u, x) if with_density else None

    def _compute_density(self, x: Point, tolerance: float) -> Value:
        return _evaluate_at_scalar(self._compute_value_density, x[0], tolerance)

    def _compute_log_density(self, x: Point, tolerance: float) -> Value:
        return _evaluate_at_scalar(self._compute_value_log_density, x[0], tolerance)


def _evaluate_at_scalar(
    function: Callable[[Value, float], Value], x: Value, tolerance: float
) -> Value:
    """Return `function` at `x`, converted to a float. It is NaN where `x` is."""
    value = x if x.dtype.kind == "f" else x + 0.0
    return np.where(value == value, function(value, tolerance), np.nan)


def is_within_bounds(x: Value, low: Value, high: Value, tolerance: float) -> Value:
    """Return whether low ≤ x ≤ high, with the bounds widened by the relative `tolerance`."""
    return (x >= low - tolerance * abs(low)) & (x <= high + tolerance * abs(high))


def _clamp_above_zero(u: Value) -> Value:
    """Move a uniform of 0 to the middle of its float64 grid cell, so that its log is finite."""
    return np.maximum(2.0**-54, u)


class Exponential(ScalarLaw):
    """Density exp(-x / scale) / scale for x ≥ 0, with x = -scale · log u. Shape ().

    The tail comes from u near 0, where uniforms are finest: it reaches 22 · scale in float32, and
    37 · scale in float64. No draw gives log u = 0.

    Args:
        scale: The mean, above 0. It may be infinite, as a free path in a vacuum is: then the
            samples are infinite, and the density is NaN.
    """

    _float32_density_ranges = (("scale", _FLOAT32_SCALES),)
    scale: Value

    def __init__(self, scale: object = 1.0) -> None:
        declare_parameter(self, Operand("scale", scale), POSITIVE_OR_INFINITE)

    def _compute_rate(self) -> Value:
        return np.where(self.scale < np.inf, 1 / self.scale, np.nan)

    def _compute_value(self, u: Point) -> Value:
        return -self.scale * np.log(_clamp_above_zero(u[0]))

    def _compute_sample_density(self, u: Point, x: Value) -> Value:
        return _clamp_above_zero(u[0]) * self._compute_rate()

    def _compute_value_density(self, x: Value, tolerance: float) -> Value:
        return np.where(x < 0, 0.0, np.exp(-abs(x) / self.scale)) * self._compute_rate()

    def _compute_value_log_density(self, x: Value, tolerance: float) -> Value:
        log_scale = np.where(self.scale < np.inf, np.log(self.scale), np.nan)
        return np.where(x < 0, -np.inf, -x / self.scale) - log_scale


class Normal(ScalarLaw):
    """The Gaussian distribution: x = loc + scale · √(-2 log u2) · cos 2π u1. Shape ().

    Both tails reach 6.6 · scale in float32, and 8.6 · scale in float64. An inverse CDF of one
    float32 uniform would end at 5.3 · scale on one side.

    Args:
        loc: The mean.
        scale: The standard deviation, above 0.
    """

    draws = 2
    _float32_density_ranges = (
        ("loc", Interval(-MAX_FLOAT32, MAX_FLOAT32, True, True)),
        ("scale", _FLOAT32_SCALES),
    )
    loc: Value
    scale: Value

    def __init__(self, loc: object = 0.0, scale: object = 1.0) -> None:
        self.parameter("loc", loc)
        self.parameter("scale", scale, above=0)

    def _compute_standard_value(self, u: Point) -> Value:
        return np.sqrt(-2 * np.log(_clamp_above_zero(u[1]))) * sincos_uniform(u[0])[1]

    def _compute_standard_density(self, z: Value) -> Value:
        return np.exp(-0.5 * z * z) * (1 / math.sqrt(2 * math.pi) / self.scale)

    def _compute_value(self, u: Point) -> Value:
        return self.loc + self.scale * self._compute_standard_value(u)

    def _compute_sample_density(self, u: Point, x: Value) -> Value:
        return self._compute_standard_density(self._compute_standard_value(u))

    def _compute_value_density(self, x: Value, tolerance: float) -> Value:
        return self._compute_standard_density((x - self.loc) / self.scale)

    def _compute_value_log_density(self, x: Value, tolerance: float) -> Value:
        z = (x - self.loc) / self.scale
        return -0.5 * z * z - (np.log(self.scale) + 0.5 * math.log(2 * math.pi))


class Uniform(ScalarLaw):
    """Density 1 / (high - low) on [low, high], with x = low + (high - low) u. Shape ().

    Args:
        low: The lower bound.
        high: The upper bound, above `low`. Rounding can make a sample equal to it.
    """

    _has_constant_pdf = True
    low: Value
    high: Value

    def __init__(self, low: object = 0.0, high: object = 1.0) -> None:
        self.parameter("low", low)
        self.parameter("high", high)
        validate_ascending(*get_operands(self))

    def _compute_width(self) -> Value:
        width = self.high - self.low
        return np.where((width > 0) & (width < np.inf), width, np.nan)

    def _compute_value(self, u: Point) -> Value:
        return np.minimum(self.high, self.low + self._compute_width() * u[0])

    def _compute_sample_density(self, u: Point, x: Value) -> Value:
        return 1 / self._compute_width()

    def _compute_value_density(self, x: Value, tolerance: float) -> Value:
        is_inside = is_within_bounds(x, self.low, self.high, tolerance)
        return np.where(is_inside, 1.0, 0.0) / self._compute_width()

    def _compute_value_log_density(self, x: Value, tolerance: float) -> Value:
        is_inside = is_within_bounds(x, self.low, self.high, tolerance)
        return np.where(is_inside, 0.0, -np.inf) - np.log(self._compute_width())
