"""Uniform positions in a disk and in a ball, centred on the origin."""

import math
from typing import ClassVar

import numpy as np

from gpusample.compiler.numerics import sincos_uniform
from gpusample.compiler.ops import Value
from gpusample.distributions.base import Distribution
from gpusample.distributions.uniform import UniformSphere
from gpusample.geometry.vectors import Point, Vec3


class PositionLaw(Distribution):
    """Base class of the constant densities within `radius` of the origin."""

    event_shape = (3,)
    _sample_class = Vec3
    _has_constant_pdf = True
    #: The area or the volume of the support at radius 1.
    _unit_measure: ClassVar[float]
    _dimension: ClassVar[int]
    radius: Value

    def __init__(self, radius: object = 1.0) -> None:
        self.parameter("radius", radius, above=0)

    def _compute_measure(self) -> Value:
        return math.prod([self.radius] * self._dimension, start=self._unit_measure)

    def _contains(self, x: Point, tolerance: float) -> tuple[Value, Value]:
        """Return whether `x` is in the support, and 0 or, if `x` has a NaN, NaN."""
        square = sum((a / self.radius) ** 2 for a in x)
        return square <= 1 + 16 * tolerance, np.where(square == square, 0.0, np.nan)

    def density(self, x: Point) -> Value:
        return self._compute_density(x, 0.0)

    def _compute_sample(self, u: Point, with_density: bool) -> tuple[Point, Value]:
        return Vec3.of(*self.transform(u)), 1 / self._compute_measure() if with_density else None

    def _compute_density(self, x: Point, tolerance: float) -> Value:
        is_inside, zero = self._contains(x, tolerance)
        return np.where(is_inside, 1 / self._compute_measure(), zero)

    def _compute_log_density(self, x: Point, tolerance: float) -> Value:
        is_inside, zero = self._contains(x, tolerance)
        log_measure = math.log(self._unit_measure) + self._dimension * np.log(self.radius)
        return np.where(is_inside, -log_measure, zero - np.inf)


class UniformDisk(PositionLaw):
    """Uniform points (x, y, 0) of a disk: density 1 / (π radius²) per area. Shape (3,).

    The azimuth is 2π u1, and the distance from the origin is radius · √u2.

    Args:
        radius: Above 0.
    """

    draws = 2
    _unit_measure, _dimension = np.pi, 2

    def transform(self, u: Point) -> tuple[Value, ...]:
        distance, (sin, cos) = self.radius * np.sqrt(u[1]), sincos_uniform(u[0])
        return distance * cos, distance * sin, np.zeros_like(distance)

    def _contains(self, x: Point, tolerance: float) -> tuple[Value, Value]:
        is_inside, zero = super()._contains(x, tolerance)
        return is_inside & (x[2] == 0), zero


class UniformBall(PositionLaw):
    """Uniform points of a ball: density 3 / (4π radius³) per volume. Shape (3,).

    u1 and u2 give the direction of `UniformSphere`, and the distance is radius · ∛u3.

    Args:
        radius: Above 0.
    """

    draws = 3
    _unit_measure, _dimension = 4 * np.pi / 3, 3

    def transform(self, u: Point) -> tuple[Value, ...]:
        distance = self.radius * np.cbrt(u[2])
        return tuple(distance * x for x in UniformSphere().transform(u))
