"""Distributions of rotations."""

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from gpusample.array_ops import rotations
from gpusample.array_ops.constraints import NONZERO
from gpusample.compiler.numerics import (
    compute_chebyshev_nodes,
    evaluate_long_polynomial,
    evaluate_polynomial,
    is_float32,
    sincos_quarter_turn,
    sincos_turns,
    sincos_uniform,
)
from gpusample.compiler.ops import Value
from gpusample.distributions.base import Distribution
from gpusample.distributions.fitting import fit_polynomial, solve_by_bisection
from gpusample.distributions.parameters import declare_options, declare_parameter
from gpusample.distributions.uniform import UniformSphere
from gpusample.geometry import quaternions
from gpusample.geometry.matrices import Matrix
from gpusample.geometry.vectors import Point, Quat
from gpusample.kernel.operands import Operand
from gpusample.util.quantities import convert_to_radians
from gpusample.util.validation import validate_bool, validate_choice


class RotationLaw(Distribution):
    """Base class for a distribution of rotations.

    Write `transform(self, u)`, which maps `draws` uniforms (3 unless you set it) to a unit
    (w, x, y, z), and `density(self, q)` at the `Quat` q, relative to the Haar measure. q and -q
    are the same rotation, and must have the same density.

    Args:
        canonical: Negate quaternions whose w is negative.
        scalar_first: Arrays hold (w, x, y, z). If False, they hold (x, y, z, w).
        form: "quaternion" for shape (4,), or "matrix" for the (3, 3) R that rotates v to R @ v.
    """

    draws = 3
    event_shape: tuple[int, ...] = (4,)
    _sample_class = Quat
    _has_unit_samples = True
    _sample_constraint = NONZERO
    canonical, scalar_first, form = False, True, "quaternion"

    def __init__(
        self, *, canonical: bool = False, scalar_first: bool = True, form: str = "quaternion"
    ) -> None:
        declare_options(
            self,
            canonical=validate_bool("canonical", canonical),
            scalar_first=validate_bool("scalar_first", scalar_first),
            form=validate_choice("form", form, rotations.ROTATION_FORMS),
        )
        if form == "matrix":
            vars(self)["event_shape"] = (3, 3)

    def _compute_rotation(self, u: Point, with_density: bool) -> tuple[Point, Value]:
        """Return the result of `_compute_sample`, with either sign of the quaternion."""
        return super()._compute_sample(u, with_density)

    def _compute_sample(self, u: Point, with_density: bool) -> tuple[Point, Value]:
        q, density = self._compute_rotation(u, with_density)
        return Quat(*(np.where(q[0] < 0, -x, x) for x in q)) if self.canonical else q, density

    def _compute_density(self, x: Point, tolerance: float) -> Value:
        return self.density(x.normalized())

    def _validate_samples(self, samples: Operand, density: Value) -> None:
        rotations.validate_rotations([samples], density)

    def _pack_sample(self, sample: Point) -> Sequence[Value]:
        q = Quat(*sample)
        if self.form == "matrix":
            return quaternions.convert_to_matrix(q)
        return quaternions.pack_quaternion(q, self.scalar_first)

    def _unpack_sample(self, elements: tuple[Value, ...]) -> Point:
        return rotations.unpack_rotation(elements, self.scalar_first)


class CenteredRotation(RotationLaw):
    """A distribution of `mean` times a rotation whose density depends only on its angle."""

    mean: Value = None

    def __init__(self, *, mean: object, canonical: bool, scalar_first: bool, form: str) -> None:
        super().__init__(canonical=canonical, scalar_first=scalar_first, form=form)
        if mean is None:
            declare_options(self, mean=None)
            return
        if isinstance(mean, Quat) and not scalar_first:  # A Quat names its components.
            mean = Point.of(*quaternions.pack_quaternion(mean, scalar_first))
        operand = rotations.build_rotation_operand("mean", mean)
        declare_parameter(self, operand, rotations.get_rotation_constraint(operand))

    def _get_mean_quaternion(self) -> Quat:
        if isinstance(self.mean, Matrix):
            return quaternions.convert_from_matrix(self.mean.flatten().components)
        return quaternions.unpack_quaternion(self.mean.components, self.scalar_first).normalized()

    def _apply_mean(self, q: Quat) -> Quat:
        return q if self.mean is None else Quat(*(self._get_mean_quaternion() * q))

    def _get_mean_error(self, tolerance: float) -> float:
        """Return a bound on the error in sin(ω/2) from rounding a product with `mean`."""
        return 0.0 if self.mean is None else 4 * tolerance

    def _measure_half_angle(self, x: Point) -> tuple[Value, Value]:
        """Return sin and cos of half the angle ω in [0, π] between `mean` and the rotation `x`."""
        q = Quat(*x.normalized())
        q = q if self.mean is None else self._get_mean_quaternion().inverse() * q
        return np.hypot(np.hypot(q.x, q.y), q.z), abs(q.w)


def build_rotation(half_sin: Value, half_cos: Value, u1: Value, u2: Value) -> Quat:
    """Return the rotation by ω about a uniform axis, from sin(ω/2), cos(ω/2) and two uniforms."""
    axis = UniformSphere().transform(Point.of(u1, u2))
    return Quat(abs(half_cos), *(half_sin * x for x in axis))


_MAX_ROOT_SQUARED = (6 * math.pi) ** (2 / 3)


def _compute_sine_remainder(angle: Value) -> Value:
    """Return 6 (θ - sin θ) / θ³ by its series, since the difference cancels."""
    return evaluate_polynomial(
        angle * angle, [(-1) ** k * 6 / math.factorial(2 * k + 3) for k in range(14)]
    )


@functools.cache
def _fit_angle(use_float32: bool) -> list[float]:
    """Fit θ / s as a polynomial in s² (scaled to [-1, 1]), where s³ = 6 (θ - sin θ)."""
    root = np.sqrt((compute_chebyshev_nodes(96) + 1) / 2 * _MAX_ROOT_SQUARED)
    angle = solve_by_bisection(lambda x: x * np.cbrt(_compute_sine_remainder(x)), root, math.pi)
    return list(map(float, fit_polynomial(angle / root, 12 if use_float32 else 26)))


class UniformRotation(CenteredRotation):
    """Uniformly distributed rotations (the Haar measure). Shape (4,), or (3, 3) as a matrix.

    (w, x, y, z) = (√(1-u1) cos 2πu2, √(1-u1) sin 2πu2, √u1 sin 2πu3, √u1 cos 2πu3).

    Args:
        canonical: Negate quaternions whose w is negative.
        scalar_first: Arrays hold (w, x, y, z). If False, they hold (x, y, z, w).
        form: "quaternion", or "matrix" for the R that rotates v to R @ v.
        max_angle: The maximum rotation angle m in radians, 0 ≤ m ≤ π. If it is set, u1 determines
            the angle, u2 and u3 the axis, and the density is π / (m - sin m).
        mean: The rotation from which `max_angle` is measured: a quaternion in the order of
            `scalar_first`, a rotation matrix, or an array of either. The default is the identity.
    """

    _has_constant_pdf = True
    max_angle: Value = None

    def __init__(
        self,
        *,
        canonical: bool = False,
        scalar_first: bool = True,
        form: str = "quaternion",
        max_angle: object = None,
        mean: object = None,
    ) -> None:
        super().__init__(mean=mean, canonical=canonical, scalar_first=scalar_first, form=form)
        if max_angle is None:
            declare_options(self, max_angle=None)
        else:
            max_angle = convert_to_radians("max_angle", max_angle)
            self.parameter("max_angle", max_angle, at_least=0, at_most=np.pi)

    def transform(self, u: Point) -> Iterable[Value]:
        return self._apply_mean(self._transform_about_identity(u))

    def _transform_about_identity(self, u: Point) -> Quat:
        if self.max_angle is None:
            (sin2, cos2), (sin3, cos3) = sincos_uniform(u[1]), sincos_uniform(u[2])
            first, second = np.sqrt(1 - u[0]), np.sqrt(u[0])
            return Quat(first * cos2, first * sin2, second * sin3, second * cos3)
        max_angle = np.fmin(self.max_angle, np.pi)
        root = np.cbrt(u[0]) * (max_angle * np.cbrt(_compute_sine_remainder(max_angle)))
        scaled = root * root * (2 / _MAX_ROOT_SQUARED) - 1
        coefficients = _fit_angle(is_float32(u[0]))
        angle = np.fmin(root * evaluate_long_polynomial(scaled, coefficients), max_angle)
        return build_rotation(*sincos_quarter_turn(angle * (1 / (4 * np.pi))), u[1], u[2])

    def _compute_factors(self) -> tuple[Value, Value]:
        """Return m, and the density times m³."""
        max_angle = np.fmin(self.max_angle, np.pi)
        return max_angle, 6 * np.pi / _compute_sine_remainder(max_angle)

    def density(self, x: Point) -> Value:
        """Return the density within `max_angle`."""
        if self.max_angle is None:
            return 1.0
        max_angle, scaled_density = self._compute_factors()
        return scaled_density / (max_angle * max_angle * max_angle)

    def _is_inside(self, x: Point, tolerance: float) -> Value:
        half_sin, half_cos = self._measure_half_angle(x)
        sin, cos = sincos_turns(np.fmin(self.max_angle, np.pi) * (1 / (4 * np.pi)))
        margin = 4 * tolerance * self.max_angle + self._get_mean_error(tolerance)
        return half_sin * cos - half_cos * sin <= margin

    def _compute_density(self, x: Point, tolerance: float) -> Value:
        if self.max_angle is None:
            return 1.0
        return np.where(self._is_inside(x, tolerance), self.density(x), 0.0)

    def _compute_log_density(self, x: Point, tolerance: float) -> Value:
        if self.max_angle is None:
            return 0.0
        max_angle, scaled_density = self._compute_factors()
        log_density = np.log(scaled_density) - 3 * np.log(max_angle)
        return np.where(self._is_inside(x, tolerance), log_density, -np.inf)
