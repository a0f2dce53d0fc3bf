"""The cosine distribution, and narrower cosine lobes."""

import functools

import numpy as np

from gpusample.compiler.numerics import (
    clamp_below_one,
    compute_chebyshev_nodes,
    evaluate_long_polynomial,
    evaluate_polynomial,
    get_epsilon,
    is_float32,
    sincos_turns,
)
from gpusample.compiler.ops import Value
from gpusample.distributions.directions import (
    FLOAT32_CONCENTRATIONS,
    FLOAT32_WIDTHS,
    AxialLaw,
    clamp_direction,
)
from gpusample.distributions.fitting import Array, fit_polynomial, solve_by_bisection
from gpusample.distributions.parameters import declare_options
from gpusample.distributions.polar import Polar
from gpusample.distributions.uniform import UniformSphere
from gpusample.geometry.vectors import Point, Vec3
from gpusample.util.quantities import convert_to_radians
from gpusample.util.validation import validate_choice

_RIGHT_ANGLE = np.pi / 2


class CosineHemisphere(AxialLaw):
    """The Lambertian distribution: density cos θ / π above the horizon. Shape (3,).

    Args:
        axis: Shape (3,), or (..., 3) for one per sample. Any non-zero length. The default is +z.
        method: "inverse" takes sin θ = √u2. "sum" normalises the unit axis plus a uniform point
            of the sphere, and needs no frame. Their densities are equal, and about +z so are
            their samples.
    """

    method: str
    _unbounded_forms = ()

    def __init__(self, *, axis: object = None, method: str = "inverse") -> None:
        super().__init__(axis=axis)
        declare_options(self, method=validate_choice("method", method, ("inverse", "sum")))

    def inverse(self, u: Value) -> Polar:
        return Polar(cos=np.sqrt(1 - u), sin=np.sqrt(u))

    def profile(self, angle: Polar) -> Value:
        return np.maximum(angle.cos, 0) * (1 / np.pi)

    def _is_sampled_by_inverse(self) -> bool:
        return self._is_built_in and (self.method == "inverse" or self.axis is None)

    def _compute_sample(self, u: Point, with_density: bool) -> tuple[Point, Value]:
        if self.method == "inverse" or self.axis is None:
            return super()._compute_sample(u, with_density)
        axis = Vec3(*self.axis.normalized())
        total = Vec3(*(a + b for a, b in zip(UniformSphere().transform(u), axis, strict=True)))
        # The sum's height above the horizon is |sum|² / 2 exactly. Where the two nearly cancel,
        # rounding errors dominate it, so it is restored, with a minimum above later rounding.
        height = np.fmax(0.5 * total.dot(total), 32 * get_epsilon(u[0]) ** 2)
        correction = height - total.dot(axis)
        total = Vec3(*(a + correction * b for a, b in zip(total, axis, strict=True)))
        inverse = 1 / total.norm()
        sample = clamp_direction(a * inverse for a in total)
        return sample, height * inverse * (1 / np.pi) if with_density else None


class PowerCosine(AxialLaw):
    """A Phong lobe: density ∝ cos^ν θ for θ ≤ max_angle. Shape (3,).

    Args:
        exponent: ν ≥ 0.
        axis: Shape (3,), or (..., 3) for one per sample. The default is +z.
        max_angle: Where the lobe is cut off, in radians: 0 ≤ max_angle ≤ π/2.
    """

    exponent: Value
    max_angle: Value
    _float32_density_ranges = (("exponent", FLOAT32_CONCENTRATIONS), ("max_angle", FLOAT32_WIDTHS))

    def __init__(
        self, exponent: object, *, axis: object = None, max_angle: object = _RIGHT_ANGLE
    ) -> None:
        self.parameter("exponent", exponent, at_least=0)
        super().__init__(axis=axis)
        max_angle = convert_to_radians("max_angle", max_angle)
        self.parameter("max_angle", max_angle, at_least=0, at_most=_RIGHT_ANGLE)

    def _get_max_polar_angle(self) -> Value:
        return np.fmin(self.max_angle, _RIGHT_ANGLE)

    def _widen_lobe(self) -> tuple[Value, Value, Value]:
        """Return `scale`, and ν + 1 and 1 - cos^(ν+1) max_angle for a lobe 1/scale times as wide.

        Below 1e-9 rad lobes differ only in scale, and 1 - cos θ would underflow in float32.
        """
        power, max_angle = self.exponent + 1, self._get_max_polar_angle()
        scale = np.fmin(np.fmin(max_angle, 1 / np.sqrt(power)) * 1e9, 1)
        power = np.fmax(power * scale * scale, 1)
        widened = np.where(scale > 0, np.fmin(max_angle / scale, _RIGHT_ANGLE), 1e-9)
        half_sin = sincos_turns(widened * (1 / (4 * np.pi)))[0]
        return scale, power, -np.expm1(power * np.log1p(-np.fmin(2 * half_sin * half_sin, 1)))

    def inverse(self, u: Value) -> Polar:
        scale, power, mass = self._widen_lobe()
        log_cos = np.log1p(-clamp_below_one(u * mass)) * (1 / power)
        versine = -np.expm1(log_cos)
        sin = scale * np.sqrt(versine * (2 - versine))
        return Polar(cos=1 - versine, sin=sin, log_cos=log_cos * scale * scale)

    def profile(self, angle: Polar) -> Value:
        scale, power, mass = self._widen_lobe()
        peak = power / (2 * np.pi * mass) / scale / scale
        return peak * np.exp(self.exponent * np.maximum(angle.log_cos, -1e30))

    def log_profile(self, angle: Polar) -> Value:
        scale, power, mass = self._widen_lobe()
        log_peak = np.log(power / (2 * np.pi * mass)) - 2 * np.log(scale)
        return log_peak + np.where(self.exponent > 0, self.exponent * angle.log_cos, 0.0)


def _integrate_coned_lobe(x: Array, angle: Array, from_edge: bool) -> Array:
    """Return ∫ cos(πy/2) sin(cy)/c dy over (0, x), or (1 - x, 1), by Gauss-Legendre."""
    nodes, weights = np.polynomial.legendre.leggauss(12)
    y = x[..., None] * (nodes + 1) / 2
    lobe, y = (np.sin(np.pi / 2 * y), 1 - y) if from_edge else (np.cos(np.pi / 2 * y), y)
    mass: Array = x / 2 * ((lobe * np.sin(angle[..., None] * y)) @ weights) / angle
    return mass


@functools.cache
def _fit_coned_inverse(use_float32: bool) -> list[list[float]]:
    """Return the coefficients of (1 - cos θ) / (c² u) as a polynomial in 2w - 1 and s.

    Here w = √(1 - u), which takes the square root out of the edge, and s = 8 (c/π)² - 1.
    """
    w = (compute_chebyshev_nodes(48)[:, None] + 1) / 2
    u = (1 - w) * (1 + w)
    angle = _RIGHT_ANGLE * np.sqrt((compute_chebyshev_nodes(24) + 1) / 2)
    mass = _integrate_coned_lobe(np.ones_like(angle), angle, False)
    from_axis = solve_by_bisection(lambda x: _integrate_coned_lobe(x, angle, False), mass * u, 1)
    from_edge = solve_by_bisection(lambda x: _integrate_coned_lobe(x, angle, True), mass * w * w, 1)
    theta = angle * np.where(u < 0.5, from_axis, 1 - from_edge)
    ratio = 2 * (np.sin(theta / 2) / angle) ** 2 / u
    w_term_count, angle_term_count = (10, 6) if use_float32 else (21, 13)
    coefficients = fit_polynomial(fit_polynomial(ratio, w_term_count).T, angle_term_count).T
    return [row.tolist() for row in coefficients]


class ConedCosine(AxialLaw):
    """A cosine lobe compressed into a cone: density ∝ cos(πθ / 2c) for θ ≤ c. Shape (3,).

    At c = π/2 it is the cosine distribution.

    Args:
        angle: c, from the axis to the edge, in radians: 0 ≤ c ≤ π/2.
        axis: Shape (3,), or (..., 3) for one per sample. The default is +z.
    """

    angle: Value
    _float32_density_ranges = (("angle", FLOAT32_WIDTHS),)

    def __init__(self, angle: object, *, axis: object = None) -> None:
        angle = convert_to_radians("angle", angle)
        self.parameter("angle", angle, at_least=0, at_most=_RIGHT_ANGLE)
        super().__init__(axis=axis)

    def _get_max_polar_angle(self) -> Value:
        return np.fmin(self.angle, _RIGHT_ANGLE)

    def inverse(self, u: Value) -> Polar:
        max_angle = self._get_max_polar_angle()
        s = (8 / np.pi**2) * max_angle * max_angle - 1
        coefficients = [evaluate_polynomial(s, row) for row in _fit_coned_inverse(is_float32(u))]
        ratio = evaluate_long_polynomial(2 * np.sqrt(1 - u) - 1, coefficients)
        # The versine is divided by c², so that sin θ does not underflow in a narrow cone.
        scaled_versine = np.fmin(u * ratio, 0.5 * np.sinc(max_angle * (1 / (2 * np.pi))) ** 2)
        versine = np.fmin(scaled_versine * (max_angle * max_angle), 1)
        return Polar(versine=versine, sin=max_angle * np.sqrt(scaled_versine * (2 - versine)))

    def _compute_factors(self, angle: Polar) -> tuple[Value, Value, Value]:
        """Return c, the peak density times c², and the density relative to the peak."""
        c = self._get_max_polar_angle()
        complement = _RIGHT_ANGLE - c
        # The mass over 2π c², in two forms: the first is 0/0 at c = π/2, the second at c = 0.
        supplement = np.pi - complement
        narrow = (_RIGHT_ANGLE * np.sinc(c / np.pi) - 1) / (complement * supplement)
        wide = (1 - np.pi / 4 * complement * np.sinc(complement / (2 * np.pi)) ** 2) / (
            c * supplement
        )
        scaled_peak = 1 / (2 * np.pi * np.where(c < 0.7, narrow, wide))
        fraction = np.where(c > 0, np.minimum(angle.theta / c, 1), 0.0)
        return c, scaled_peak, sincos_turns(fraction * 0.25)[1]

    def profile(self, angle: Polar) -> Value:
        c, scaled_peak, falloff = self._compute_factors(angle)
        return scaled_peak / c / c * falloff

    def log_profile(self, angle: Polar) -> Value:
        c, scaled_peak, falloff = self._compute_factors(angle)
        return np.log(scaled_peak * falloff) - 2 * np.log(c)
