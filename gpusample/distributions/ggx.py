"""The GGX distribution of microfacet normals, and its part that is visible from a direction.

A GGX surface is a hemisphere, scaled so that its normal h becomes m ∝ (αx hx, αy hy, hz). Both
distributions sample h and apply that map. Formulas are in the frame of `axis` and `tangent`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpusample.array_ops.constraints import NONZERO, JointConstraint
from gpusample.compiler.numerics import clamp_below_one, sincos_uniform
from gpusample.compiler.ops import Value
from gpusample.distributions.base import Distribution
from gpusample.distributions.directions import (
    FLOAT32_WIDTHS,
    AxialLaw,
    BuiltInDirectionLaw,
    clamp_direction,
    declare_direction,
)
from gpusample.distributions.parameters import (
    declare_joint_constraint,
    declare_options,
    declare_parameter,
)
from gpusample.distributions.polar import Polar
from gpusample.distributions.tangent_frame import Frame, build_frame, declare_tangent
from gpusample.geometry.vectors import Point, Vec3
from gpusample.kernel.operands import Operand

_MAX_ALPHA = 1e6
_FLOAT32_ALPHAS = (("alpha", FLOAT32_WIDTHS), ("alpha_y", FLOAT32_WIDTHS))
_HORIZON_TOLERANCE = 1e-6  # the relative rounding error of a float32 dot product


class _Surface(NamedTuple):
    """The formulas that depend on the roughness and the frame."""

    alpha_x: Value
    alpha_y: Value
    frame: Frame

    def divide_by_alphas(self, weight: Value, scale: Value) -> Value:
        """Return weight · scale² / (αx αy), in an order that does not overflow before it does."""
        return (scale * (1 / self.alpha_x)) * (weight * (scale * (1 / self.alpha_y)))

    def compute_weighted_distribution(self, weight: Value, m: Vec3) -> Value:
        """Return weight · D(m), with D = 1 / (π αx αy ((mx / αx)² + (my / αy)² + mz²)²)."""
        # With √(αx αy) inside the square, nothing overflows before the result does.
        mean_alpha = np.sqrt(self.alpha_x) * np.sqrt(self.alpha_y)
        slopes = Vec3(m.x * (1 / self.alpha_x), m.y * (1 / self.alpha_y), m.z)
        denominator = slopes.dot(slopes * mean_alpha)
        return weight / denominator / (np.pi * denominator)

    def compute_log_distribution(self, m: Vec3) -> Value:
        """Return log D(m), for any positive αx and αy."""
        log_x, log_y = np.log(self.alpha_x), np.log(self.alpha_y)
        logs = np.log(abs(m.x)) - log_x, np.log(abs(m.y)) - log_y, np.log(abs(m.z))
        peak = np.maximum(np.maximum(logs[0], logs[1]), logs[2])
        log_sum = 2 * peak + np.log(sum(np.exp(2 * (x - peak)) for x in logs))
        return -(np.log(np.pi) + log_x + log_y) - 2 * log_sum


def _declare_alpha_y(distribution: Distribution, alpha_y: object) -> None:
    if alpha_y is None:
        declare_options(distribution, alpha_y=None)
    else:
        distribution.parameter("alpha_y", alpha_y, above=0, at_most=_MAX_ALPHA)


def _build_surface(distribution: "GGX | GGXVisibleNormals") -> _Surface:
    alpha_y = distribution.alpha if distribution.alpha_y is None else distribution.alpha_y
    return _Surface(
        distribution.alpha, alpha_y, build_frame(distribution.axis, distribution.tangent)
    )


class GGX(AxialLaw):
    """Microfacet normals of the Trowbridge-Reitz distribution: density D(m) cos θ. Shape (3,).

    D = 1 / (π αx αy ((mx / αx)² + (my / αy)² + mz²)²), above the horizon.

    Args:
        alpha: The roughness along `tangent`, 0 < α ≤ 1e6. At 1 it is the cosine distribution.
        alpha_y: The roughness along `axis` × `tangent`. The default is `alpha`.
        axis: The surface's normal: shape (3,), or (..., 3). The default is +z.
        tangent: Its part perpendicular to `axis` is the x direction. About +z the default is +x.
    """

    alpha: Value
    alpha_y: Value = None
    tangent: Value = None
    _float32_density_ranges = _FLOAT32_ALPHAS

    def __init__(
        self, alpha: object, *, alpha_y: object = None, axis: object = None, tangent: object = None
    ) -> None:
        self.parameter("alpha", alpha, above=0, at_most=_MAX_ALPHA)
        _declare_alpha_y(self, alpha_y)
        super().__init__(axis=axis)
        declare_tangent(self, tangent)

    def _get_isotropic_alpha(self) -> Value:
        if self.alpha_y is not None:
            raise ValueError("a GGX with alpha_y is not a function of θ alone: use warp and pdf")
        return self.alpha

    def inverse(self, u: Value) -> Polar:
        alpha, v = self._get_isotropic_alpha(), 1 - clamp_below_one(u)  # tan² θ = α² u / v
        inverse = 1 / (v + (alpha * alpha) * u)
        return Polar(cos=np.sqrt(v * inverse), sin=alpha * np.sqrt(u * inverse))

    def profile(self, angle: Polar) -> Value:
        alpha = self._get_isotropic_alpha()
        denominator = alpha * angle.cos * angle.cos + angle.sin * (angle.sin * (1 / alpha))
        return np.maximum(angle.cos, 0) / denominator / (np.pi * denominator)

    def log_profile(self, angle: Polar) -> Value:
        alpha = self._get_isotropic_alpha()
        m = Vec3(angle.sin, np.zeros_like(angle.sin), angle.cos)
        return _compute_log_projected_density(_Surface(alpha, alpha, Frame(None)), m)

    def _is_sampled_by_inverse(self) -> bool:
        return self._is_built_in and self.alpha_y is None and self.tangent is None

    def _compute_sample(self, u: Point, with_density: bool) -> tuple[Point, Value]:
        if self.alpha_y is None and self.tangent is None:
            return super()._compute_sample(u, with_density)
        sin, cos = sincos_uniform(u[0])
        # h = (√u cos φ, √u sin φ, √v) has the cosine distribution. Normalising inside the two
        # square roots saves a third.
        surface, v = _build_surface(self), 1 - clamp_below_one(u[1])
        x, y = surface.alpha_x * cos, surface.alpha_y * sin
        squared_norm = u[1] * (x * x + y * y) + v
        inverse = 1 / squared_norm
        radius, height = np.sqrt(u[1] * inverse), np.sqrt(v * inverse)
        normal = clamp_direction(surface.frame.to_world(radius * x, radius * y, height))
        if not with_density:
            return normal, None
        return normal, surface.divide_by_alphas(height * (1 / np.pi), squared_norm)

    def _compute_density(self, x: Point, tolerance: float) -> Value:
        if self.alpha_y is None:
            return super()._compute_density(x, tolerance)
        surface = _build_surface(self)
        m = surface.frame.to_local(x.normalized())
        return surface.compute_weighted_distribution(np.maximum(m.z, 0), m)

    def _compute_log_density(self, x: Point, tolerance: float) -> Value:
        if self.alpha_y is None:
            return super()._compute_log_density(x, tolerance)
        surface = _build_surface(self)
        return _compute_log_projected_density(surface, surface.frame.to_local(x.normalized()))


def _compute_log_projected_density(surface: _Surface, m: Vec3) -> Value:
    return np.log(np.maximum(m.z, 0)) + surface.compute_log_distribution(m)


def _is_above_horizon(inputs: Sequence[tuple[Value, ...]]) -> tuple[Value]:
    if len(inputs) == 1:
        return (inputs[0][2] >= 0,)
    products = Vec3(*inputs[0]).normalized() * Vec3(*inputs[1]).normalized()
    return (sum(products) >= -_HORIZON_TOLERANCE * sum(abs(products)),)


_ABOVE_HORIZON = JointConstraint(
    ("view", "axis"), _is_above_horizon, "view must be on or above the horizon (view · axis ≥ 0)"
)


class GGXVisibleNormals(BuiltInDirectionLaw):
    """The GGX normals seen from v: density G₁(v) max(v · m, 0) D(m) / cos θ_v. Shape (3,).

    G₁ is Smith's masking function. The map is that of Dupuy and Benyoub (2023), by spherical caps.

    Args:
        alpha: The roughness along `tangent`, 0 < α ≤ 1e6.
        view: The direction v from the surface towards the viewer, in world coordinates and not
            below the horizon: shape (3,), or (..., 3). Any non-zero length.
        alpha_y: The roughness along `axis` × `tangent`. The default is `alpha`.
        axis: The surface's normal: shape (3,), or (..., 3). The default is +z.
        tangent: Its part perpendicular to `axis` is the x direction. About +z the default is +x.
    """

    alpha: Value
    view: Value
    alpha_y: Value
    axis: Value
    tangent: Value
    _nan_propagating_parameters = ("view",)
    _float32_density_ranges = _FLOAT32_ALPHAS

    def __init__(
        self,
        alpha: object,
        view: object,
        *,
        alpha_y: object = None,
        axis: object = None,
        tangent: object = None,
    ) -> None:
        self.parameter("alpha", alpha, above=0, at_most=_MAX_ALPHA)
        declare_parameter(self, Operand("view", view, (3,)), NONZERO)
        _declare_alpha_y(self, alpha_y)
        declare_direction(self, "axis", axis)
        declare_tangent(self, tangent)
        declare_joint_constraint(self, _ABOVE_HORIZON)

    def _compute_views(self, surface: _Surface) -> tuple[Vec3, Vec3]:
        """Return the local unit view vector, and its image on the hemisphere, not normalised."""
        x, y, z = surface.frame.to_local(self.view.normalized())
        z = np.maximum(z, 0)
        return Vec3(x, y, z), Vec3(surface.alpha_x * x, surface.alpha_y * y, z)

    def _compute_sample(self, u: Point, with_density: bool) -> tuple[Point, Value]:
        surface = _build_surface(self)
        v = self._compute_views(surface)[1].normalized()
        # h = v + c, where c is uniform on the cap cz ≥ -vz. Then 1 - cz and 1 + cz are sums of
        # positive terms, as is hz.
        cap_height = 1 + v.z
        height = (1 - clamp_below_one(u[1])) * cap_height
        radius = np.sqrt(u[1] * (height * cap_height + (v.x * v.x + v.y * v.y)))
        sin, cos = sincos_uniform(u[0])
        h = Vec3(radius * cos + v.x, radius * sin + v.y, height)
        scaled = Vec3(surface.alpha_x * h.x, surface.alpha_y * h.y, h.z)
        norm = scaled.norm()
        normal = clamp_direction(surface.frame.to_world(*(scaled * (1 / norm))))
        if not with_density:
            return normal, None
        # h / |h| has the density |h| / (π (1 + vz)), and the map's Jacobian is αx αy (|h| / norm)³.
        weight = norm / (h.dot(h) * (np.pi * cap_height))
        return normal, surface.divide_by_alphas(weight, norm)

    def _compute_visibility(self, surface: _Surface, m: Vec3, tolerance: float) -> Value:
        """Return the density over D(m)."""
        view, scaled_view = self._compute_views(surface)
        projected_area = 0.5 * (view.z + scaled_view.dot(scaled_view.normalized()))
        weight = np.maximum(m.dot(view), 0) / projected_area
        return np.where(m.z < (0 if self.axis is None else -4 * tolerance), 0.0, weight)

    def _compute_density(self, x: Point, tolerance: float) -> Value:
        surface = _build_surface(self)
        m = surface.frame.to_local(x.normalized())
        return surface.compute_weighted_distribution(
            self._compute_visibility(surface, m, tolerance), m
        )

    def _compute_log_density(self, x: Point, tolerance: float) -> Value:
        surface = _build_surface(self)
        m = surface.frame.to_local(x.normalized())
        visibility = self._compute_visibility(surface, m, tolerance)
        return np.log(visibility) + surface.compute_log_distribution(m)
