"""Distributions of constant density."""

import functools
import operator

import numpy as np

from gpusample.compiler.numerics import sincos_turns
from gpusample.compiler.ops import Value
from gpusample.distributions.base import Distribution
from gpusample.distributions.directions import AxialLaw
from gpusample.distributions.parameters import declare_options
from gpusample.distributions.polar import Polar
from gpusample.geometry.vectors import Point
from gpusample.util.quantities import convert_to_radians
from gpusample.util.validation import Count, validate_integer

_MAX_DIMENSIONS = 256


class UniformSphere(AxialLaw):
    """Uniform directions: density 1/4π, with φ = 2π u1 and cos θ = 1 - 2 u2. Shape (3,)."""

    _has_constant_pdf = True
    _unbounded_forms = ()
    _options = (("axis", None),)

    def __init__(self) -> None:
        pass

    def inverse(self, u: Value) -> Polar:
        return Polar(versine=2 * u, sin=2 * np.sqrt(u * (1 - u)))

    def profile(self, angle: Polar) -> Value:
        return 1 / (4 * np.pi)


class UniformHemisphere(AxialLaw):
    """Uniform directions above the horizon: density 1/2π, with cos θ = 1 - u2. Shape (3,).

    Args:
        axis: Shape (3,), or (..., 3) for one per sample. Any non-zero length. The default is +z.
    """

    _has_constant_pdf = True
    _unbounded_forms = ()

    def inverse(self, u: Value) -> Polar:
        return Polar(versine=u, sin=np.sqrt(u * (2 - u)))

    def profile(self, angle: Polar) -> Value:
        return 1 / (2 * np.pi)

    def _get_max_polar_angle(self) -> Value:
        return np.pi / 2


class UniformCone(AxialLaw):
    """Uniform directions within a cone: density 1 / (2π (1 - cos angle)). Shape (3,).

    Args:
        angle: From the axis to the edge, in radians: 0 ≤ angle ≤ π.
        axis: Shape (3,), or (..., 3) for one per sample. The default is +z.
    """

    _has_constant_pdf = True
    angle: Value

    def __init__(self, angle: object, *, axis: object = None) -> None:
        self.parameter("angle", convert_to_radians("angle", angle), at_least=0, at_most=np.pi)
        super().__init__(axis=axis)

    def _get_max_polar_angle(self) -> Value:
        return np.fmin(self.angle, np.pi)

    def _compute_half_angle_sincos(self) -> tuple[Value, Value]:
        return sincos_turns(self._get_max_polar_angle() * (1 / (4 * np.pi)))

    def inverse(self, u: Value) -> Polar:
        sin, cos = self._compute_half_angle_sincos()
        half_cos_squared = (1 - u) + (cos * cos) * u  # cos²(θ/2)
        return Polar(versine=(2 * sin * sin) * u, sin=(2 * sin) * np.sqrt(u * half_cos_squared))

    def profile(self, angle: Polar) -> Value:
        sin = self._compute_half_angle_sincos()[0]
        return 1 / (4 * np.pi * sin * sin)

    def log_profile(self, angle: Polar) -> Value:
        return -np.log(4 * np.pi) - 2 * np.log(self._compute_half_angle_sincos()[0])


class UnitCube(Distribution):
    """The uniforms themselves: density 1 on [0, 1]^k. Shape (k,), with k up to 256."""

    _has_constant_pdf = True
    k: int

    def __init__(self, k: Count) -> None:
        k = validate_integer("k", k, 1)
        if k > _MAX_DIMENSIONS:
            raise ValueError(
                f"k must be at most {_MAX_DIMENSIONS}, not {k}. For more uniforms per sample, "
                f"draw UnitCube(1) with size (n, {k})"
            )
        declare_options(self, k=k)
        vars(self).update(draws=k, event_shape=(k,))

    def transform(self, u: Point) -> Point:
        return u

    def _compute_sample(self, u: Point, with_density: bool) -> tuple[Point, Value]:
        return u, 1.0

    def density(self, x: Point) -> Value:
        return np.where(functools.reduce(operator.and_, ((a >= 0) & (a <= 1) for a in x)), 1.0, 0.0)
