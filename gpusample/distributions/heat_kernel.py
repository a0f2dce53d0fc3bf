"""The isotropic Gaussian of rotations: the heat kernel on SO(3)."""

import functools
import math

import numpy as np

from gpusample.array_ops.constraints import IntervalOrZero
from gpusample.compiler.numerics import is_float32, sincos_quarter_turn
from gpusample.compiler.ops import Value
from gpusample.distributions.fitting import Array
from gpusample.distributions.quantiles import (
    LogitGrid,
    NumericalCdf,
    QuantileTable,
    compute_parameter_nodes,
)
from gpusample.distributions.rotation import CenteredRotation, build_rotation
from gpusample.geometry.vectors import Point
from gpusample.util.quantities import convert_to_radians

#: Up to this σ, three images give the density to 1e-16. Above it, 9 terms of the series do.
_MAX_IMAGE_SIGMA = 1.0
_UNIFORM_SIGMA = 6.5  # Above it, the density is 1 to within 9 exp(-σ²) = 4e-18.
_VARIANCE_SCALE = 2.0
_MAX_WIDTH = _UNIFORM_SIGMA / math.sqrt(_VARIANCE_SCALE + _UNIFORM_SIGMA**2)
_GRID, _ROW_COUNT = LogitGrid(24, 56), 80


def _sum_images(angle: Value, half_sin: Value, sigma: Value) -> tuple[Value, Value]:
    """Return f and e such that the density is f exp(e) / σ³, for σ ≤ `_MAX_IMAGE_SIGMA`.

    Poisson summation gives √(2π) exp(σ²/8) / (σ³ sin(ω/2)) Σ (-1)^n ωₙ exp(-ωₙ² / 2σ²), with
    ωₙ = ω + 2πn. The terms n = ±1 cancel at ω = 0, so they are summed through expm1.
    """
    rate = 2 * np.pi / np.fmax(sigma * sigma, 1e-30)
    is_tiny = half_sin < 1e-15
    difference = -np.expm1(-2 * rate * angle)
    quotient = np.where(is_tiny, 2 * rate, difference / np.fmax(angle, 1e-15))
    images = np.exp(rate * np.fmin(angle - np.pi, 0)) * (2 * np.pi * quotient + difference - 2)
    ratio = np.where(is_tiny, 2.0, angle / np.fmax(half_sin, 1e-15))
    distance = np.where(angle > 0, angle / sigma, angle)
    exponent = 0.125 * sigma * sigma - 0.5 * distance * distance
    return math.sqrt(2 * np.pi) * ratio * (1 + images), exponent


def _sum_series(half_sin: Value, sigma: Value) -> Value:
    """Return Σ (2l + 1) exp(-l (l + 1) σ² / 2) χₗ, for σ ≥ `_MAX_IMAGE_SIGMA`.

    The characters χₗ = sin((2l + 1) ω/2) / sin(ω/2) follow Chebyshev's recurrence in cos ω.
    """
    decay, double_cos = np.exp(-sigma * sigma), 2 - 4 * half_sin * half_sin
    previous, character, ratio, weight, total = -1.0, 1.0, 1.0, 1.0, 1.0
    for degree in range(1, 7 if is_float32(half_sin) else 9):
        previous, character = character, double_cos * character - previous
        ratio = ratio * decay
        weight = weight * ratio
        total = total + (2 * degree + 1) * weight * character
    return total


def _compute_width(sigma: Value) -> Value:
    """Return a width in [0, 1] that is proportional to a small σ. Its square indexes the table."""
    sigma = np.fmin(sigma, _UNIFORM_SIGMA)
    return sigma / np.sqrt(_MAX_WIDTH**2 * (_VARIANCE_SCALE + sigma * sigma))


@functools.cache
def _build_table() -> QuantileTable:
    """Tabulate ω/2 in turns, divided by the width."""
    logits = _GRID.compute_nodes()

    def compute_row(parameter: float) -> Array:
        width = math.sqrt(parameter)
        sigma = width * math.sqrt(_VARIANCE_SCALE / (_MAX_WIDTH**-2 - parameter))

        def compute_angle_density(angle: Array) -> Array:
            half_sin = np.sin(angle / 2)
            if sigma > _MAX_IMAGE_SIGMA:
                return np.asarray(half_sin * half_sin * _sum_series(half_sin, sigma))
            factor, exponent = _sum_images(angle, half_sin, sigma)
            return np.asarray(half_sin * half_sin * factor * np.exp(exponent))

        cdf = NumericalCdf(compute_angle_density, 0, np.pi)
        return cdf.compute_quantiles(logits) / (4 * np.pi * width)

    rows = [compute_row(x) for x in compute_parameter_nodes(_ROW_COUNT)]
    return QuantileTable(np.array(rows), _GRID)


class IsotropicGaussianRotation(CenteredRotation):
    """Brownian motion on SO(3) after a time σ². Shape (4,), or (3, 3) as a matrix.

    For a small σ the rotation vector is N(0, σ² I), and a large σ gives `UniformRotation`.
    E[trace] = 3 exp(-σ²), and composing independent samples adds their σ². u1 is the CDF of the
    angle, and u2 and u3 give the axis.

    Args:
        sigma: σ ≥ 0 in radians, or an array with one for each sample. At 0 every sample is `mean`.
        mean: The centre, which is applied after the noise: a quaternion in the order of
            `scalar_first`, a rotation matrix, or an array of either. The default is the identity.
        canonical: Negate quaternions whose w is negative.
        scalar_first: Arrays hold (w, x, y, z). If False, they hold (x, y, z, w).
        form: "quaternion", or "matrix" for the R that rotates v to R @ v.
    """

    sigma: Value
    _float32_density_ranges = (("sigma", IntervalOrZero(1e-12, math.inf, True, False)),)

    def __init__(
        self,
        sigma: object,
        *,
        mean: object = None,
        canonical: bool = False,
        scalar_first: bool = True,
        form: str = "quaternion",
    ) -> None:
        self.parameter("sigma", convert_to_radians("sigma", sigma), at_least=0)
        super().__init__(mean=mean, canonical=canonical, scalar_first=scalar_first, form=form)

    def transform(self, u: Point) -> Point:
        return self._compute_rotation(u, False)[0]

    def density(self, x: Point) -> Value:
        return self._evaluate_density(*self._measure_angle(x, 0.0))

    def _compute_rotation(self, u: Point, with_density: bool) -> tuple[Point, Value]:
        width = _compute_width(self.sigma)
        turns = _build_table().evaluate(u[0], width * width) * width.astype(u[0].dtype)
        half_sin, half_cos = sincos_quarter_turn(turns)
        sample = self._apply_mean(build_rotation(half_sin, half_cos, u[1], u[2]))
        return sample, self._evaluate_density(4 * np.pi * turns, half_sin) if with_density else None

    def _measure_angle(self, x: Point, tolerance: float) -> tuple[Value, Value]:
        """Return ω and sin(ω/2) from `mean`. For σ = 0, an ω within rounding errors is 0."""
        half_sin, half_cos = self._measure_half_angle(x)
        is_center = (self.sigma <= 0) & (half_sin <= self._get_mean_error(tolerance))
        half_sin = np.where(is_center, 0.0, half_sin)
        return 2 * np.arctan2(half_sin, half_cos), half_sin

    @np.errstate(all="ignore")
    def _compute_terms(self, angle: Value, half_sin: Value) -> tuple[Value, Value]:
        """Return f and e such that the density is f exp(e)."""
        sigma = np.fmin(self.sigma, _UNIFORM_SIGMA)
        factor, exponent = _sum_images(angle, half_sin, sigma)
        # With σ = 0, the density is 0 wherever the exponent is -inf, and else infinite.
        exponent = np.where(exponent == -np.inf, exponent, exponent - 3 * np.log(sigma))
        is_narrow = sigma <= _MAX_IMAGE_SIGMA
        series = _sum_series(half_sin, sigma)
        return np.where(is_narrow, factor, series), np.where(is_narrow, exponent, 0.0)

    def _evaluate_density(self, angle: Value, half_sin: Value) -> Value:
        factor, exponent = self._compute_terms(angle, half_sin)
        return factor * np.exp(exponent)

    def _compute_density(self, x: Point, tolerance: float) -> Value:
        return self._evaluate_density(*self._measure_angle(x, tolerance))

    def _compute_log_density(self, x: Point, tolerance: float) -> Value:
        factor, exponent = self._compute_terms(*self._measure_angle(x, tolerance))
        return np.log(factor) + exponent
