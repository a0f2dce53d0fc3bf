"""The base classes of direction distributions."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import ClassVar

import numpy as np

from gpusample.array_ops.constraints import NONZERO, Interval, IntervalOrZero
from gpusample.compiler.numerics import sincos_turns, sincos_uniform
from gpusample.compiler.ops import Value
from gpusample.distributions.base import Distribution
from gpusample.distributions.parameters import declare_options, declare_parameter
from gpusample.distributions.polar import Polar
from gpusample.geometry.frames import transform_to_world
from gpusample.geometry.vectors import Point, Vec3
from gpusample.kernel.operands import Operand

#: The widths in radians, and the concentrations, of lobes whose density fits in float32.
#: The concentration multiplies 1 - cos θ, which a GPU flushes to 0 below 1e-38.
FLOAT32_WIDTHS = IntervalOrZero(1e-19, math.inf, True, False)
FLOAT32_CONCENTRATIONS = Interval(0, 1e31, True, True)


class DirectionLaw(Distribution):
    """Base class for any distribution of unit vectors.

    Write `transform(self, u)`, which maps `draws` uniforms (2 unless you set it) to (x, y, z),
    and `density(self, d)`, per steradian at the `Vec3` d. Both are traced like integrands, as is
    the optional `log_density(self, d)`, which `logpdf` calls.
    """

    draws = 2
    event_shape = (3,)
    _sample_class = Vec3
    _has_unit_samples = True

    def _compute_sample(self, u: Point, with_density: bool) -> tuple[Point, Value]:
        sample = Vec3(*map(_clamp_rounding, Vec3(*self.transform(u))))
        return sample, self.density(sample) if with_density else None

    def _compute_density(self, x: Point, tolerance: float) -> Value:
        return self.density(x.normalized())


class BuiltInDirectionLaw(DirectionLaw):
    """Base class for distributions that override `_compute_sample` and `_compute_density`."""

    def transform(self, u: Point) -> Iterable[Value]:
        return self._compute_sample(u, False)[0]

    def density(self, x: Point) -> Value:
        return self._compute_density(x, 0.0)


def _clamp_to_unit(x: Value) -> Value:
    """Remove the rounding error that takes a component past ±1, where arccos is NaN. NaN stays."""
    # With the bound first, CUDA tests only the bound for NaN, which folds away.
    return np.maximum(-1.0, np.minimum(1.0, x))


def _clamp_rounding(x: Value) -> Value:
    """Clamp a user's component. A larger excess is a bug, which `check` must still detect."""
    return np.where(abs(x) < 1.0001, _clamp_to_unit(x), x)


def clamp_direction(components: Iterable[Value]) -> Vec3:
    return Vec3(*map(_clamp_to_unit, components))


def _rotate_about_z(radius: Value, height: Value, u: Value) -> Vec3:
    sin, cos = sincos_uniform(u)
    return Vec3(radius * cos, radius * sin, height)


def orient_sample(angle: Polar, u: Value, axis: Point | None) -> Vec3:
    """Return the direction at `angle` from `axis`, with the azimuth 2π `u`."""
    if axis is None:
        return _rotate_about_z(np.minimum(1.0, angle.sin), _clamp_to_unit(angle.cos), u)
    local = _rotate_about_z(angle.sin, angle.cos, u)
    return clamp_direction(transform_to_world(axis.normalized(), *local))


def declare_direction(distribution: Distribution, name: str, value: object) -> None:
    """Declare a vector parameter of any non-zero length. None becomes an option."""
    if value is None:
        declare_options(distribution, **{name: None})
    else:
        declare_parameter(distribution, Operand(name, value, (3,)), NONZERO)


class AxialLaw(DirectionLaw):
    """Base class for a distribution that is symmetric about an axis.

    It samples the azimuth and rotates the sample to the axis.

    Write `inverse(self, u)`, which returns the `Polar` angle θ with u = ∫₀^θ 2π f(t) sin t dt, and
    `profile(self, angle)`, which returns the density f per steradian at a `Polar` angle. Add
    `log_profile(self, angle)` to keep `logpdf` accurate where f underflows or overflows.

    Args:
        axis: Shape (3,), or (..., 3) for one per sample. Any non-zero length. The default is +z.
    """

    axis: Value = None
    _nan_propagating_parameters = ("axis",)
    #: The forms of the `Polar` from `inverse` that rounding can take past ±1.
    _unbounded_forms: ClassVar[tuple[str, ...]] = ("sin",)

    def __init__(self, *, axis: object = None) -> None:
        declare_direction(self, "axis", axis)

    @abstractmethod
    def inverse(self, u: Value) -> Polar:
        """Return the polar angle at which the CDF is `u`."""

    @abstractmethod
    def profile(self, angle: Polar) -> Value:
        """Return the density per steradian at `angle` from the axis."""

    def log_profile(self, angle: Polar) -> Value:
        """Return the natural logarithm of `profile(angle)`."""
        return np.log(self.profile(angle))

    def _is_sampled_by_inverse(self) -> bool:
        """Return whether a sample is known to be `orient_sample` of `inverse`."""
        return self._is_built_in and type(self)._compute_sample is AxialLaw._compute_sample

    def _get_max_polar_angle(self) -> Value | None:
        """Return the angle above which the density is 0, regardless of `profile`."""
        return None

    def transform(self, u: Point) -> Iterable[Value]:
        return self._compute_sample(u, False)[0]

    def density(self, x: Point) -> Value:
        return self._compute_density(x, 0.0)

    def _clamp_polar(self, angle: Polar) -> tuple[Value, Value]:
        """Return sin θ and cos θ in ±1. About +z that bounds the sample: |sincos_uniform| ≤ 1."""
        if not self._is_built_in:
            return _clamp_rounding(angle.sin), _clamp_rounding(angle.cos)
        sin = np.minimum(1.0, angle.sin) if "sin" in self._unbounded_forms else angle.sin
        return sin, _clamp_to_unit(angle.cos) if "cos" in self._unbounded_forms else angle.cos

    def _compute_sample(self, u: Point, with_density: bool) -> tuple[Point, Value]:
        angle = self.inverse(u[1])
        if not isinstance(angle, Polar):
            raise TypeError(f"inverse must return a Polar, such as Polar(cos=...), not {angle!r}")
        if self.axis is None:
            sample = _rotate_about_z(*self._clamp_polar(angle), u[0])
        else:
            sample = orient_sample(angle, u[0], self.axis)
        # The density comes from the angle itself, so rounding cannot move it out of the support.
        return sample, self.profile(angle) if with_density else None

    def _compute_density(self, x: Point, tolerance: float) -> Value:
        return self._evaluate_on_support(self.profile, 0.0, x, tolerance)

    def _compute_log_density(self, x: Point, tolerance: float) -> Value:
        return self._evaluate_on_support(self.log_profile, -np.inf, x, tolerance)

    def _evaluate_on_support(
        self, function: Callable[[Polar], Value], outside: float, x: Point, tolerance: float
    ) -> Value:
        """Return `function` of the polar angle of `x`, or `outside` above the maximum angle."""
        d = Vec3(*x.normalized())
        if self.axis is None:
            cos, sin, tilt = d.z, np.hypot(d.x, d.y), 0.0
        else:
            axis = Vec3(*self.axis.normalized())
            cos, sin, tilt = d.dot(axis), d.cross(axis).norm(), abs(axis.x) + abs(axis.y)
        density = function(Polar(cos=cos, sin=sin))
        if (max_angle := self._get_max_polar_angle()) is None:
            return density
        # sin(θ - max_angle) ≤ 0 inside; the second test rules out the far side of a narrow cone.
        max_sin, max_cos = sincos_turns(max_angle * (1 / (2 * np.pi)))
        margin = 4 * tolerance * (tilt + max_angle)
        is_inside = (sin * max_cos - cos * max_sin <= margin) & (cos >= max_cos - 0.5)
        return np.where(is_inside, density, np.where(cos == cos, outside, cos))
