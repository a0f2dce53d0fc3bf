"""The area of a spherical triangle, and an equal-area map onto it.

The map is Arvo's (1995): a great circle through the apex cuts off the required area, and the sample
lies on it. It is derived here in the stereographic projection about the apex, where it has no
arccos, and is well conditioned from tiny triangles to nearly a hemisphere.

Let the edge from the apex to the start vertex have the length s, and the angle at that vertex be A.
Then the point of the opposite edge that cuts off the area E projects to

    w = tan(s/2) - 2 sin(E/2) exp(i (E/2 - A)) / (sin s sin A).

Vertices are unit vectors in float64, since a small triangle's shape is in their differences. Only
the sums that cancel are computed in float64, and the rest in the samples' `dtype`.
"""

from typing import Any, NamedTuple

import numpy as np

from gpusample.compiler.numerics import get_epsilon, sincos_half_turn
from gpusample.compiler.ops import Value
from gpusample.compiler.tracer import make_constant
from gpusample.geometry.vectors import Vec3, select_vector

#: In radians. Rounding errors alone can give collinear vertices a smaller altitude than this.
_MIN_ALTITUDE = 4e-15
#: In epsilons: the largest relative error by which a computed area exceeds the exact one.
_AREA_MARGIN = 1.5


def _subtract_nearer(b: Vec3, a: Vec3) -> Vec3:
    """Return the shorter of b ± a. It can replace b in a cross product with a, and cancels less."""
    return Vec3(*(b - a * np.copysign(1.0, a.dot(b))))


def compute_edge_normal(a: Vec3, b: Vec3) -> Vec3:
    """Return a × b for unit vectors, with a small relative error even if b is near ±a."""
    return a.cross(_subtract_nearer(b, a))


def compute_determinant(a: Vec3, b: Vec3, c: Vec3) -> Value:
    return a.dot(_subtract_nearer(b, a).cross(_subtract_nearer(c, a)))


def compute_vercosine(a: Vec3, b: Vec3) -> Value:
    """Return 1 + a · b for unit vectors, with a small relative error even if b is near -a."""
    return 0.5 * (a + b).dot(a + b)


def _compute_denominator(a: Vec3, b: Vec3, c: Vec3) -> Value:
    """Return 1 + a · b + a · c + b · c from chords, which the vertices' lengths hardly affect."""
    first, last = _subtract_nearer(b, a), _subtract_nearer(c, a)
    first_sign, last_sign = (np.copysign(1.0, a.dot(x)) for x in (b, c))
    first_term = (1 + last_sign) * ((1 + first_sign) - first_sign * first.dot(first))
    last_term = (1 + first_sign) * ((1 + last_sign) - last_sign * last.dot(last))
    return 0.5 * (first_term + last_term) + first.dot(last)


def compute_area(a: Vec3, b: Vec3, c: Vec3, dtype: np.dtype[Any]) -> Value:
    """Return the solid angle, by the formula of Van Oosterom and Strackee (1983)."""
    determinant, denominator = compute_determinant(a, b, c), _compute_denominator(a, b, c)
    return 2 * np.arctan2(abs(determinant.astype(dtype)), denominator.astype(dtype))


def has_area(a: Vec3, b: Vec3, c: Vec3) -> Value:
    """Whether the vertices do not lie on one great circle, to within their rounding errors."""
    first, last = _subtract_nearer(b, a), _subtract_nearer(c, a)
    determinant = compute_determinant(a, b, c)
    return determinant * determinant > _MIN_ALTITUDE**2 * (first.dot(first) + last.dot(last))


class TriangleMap(NamedTuple):
    """The constants of one triangle's map."""

    x: Vec3  # With `y` and the apex it forms a frame, in which the start vertex has azimuth 0.
    y: Vec3
    start: Value  # tan(s/2)
    cos_factor: Value  # 2 cos A / (sin s sin A)
    sin_factor: Value  # 2 / sin s
    area_offset: Value  # E = area_offset + area_sign · area
    area_sign: Value

    def sample(self, apex: Vec3, area: Value, u: Value) -> Vec3:
        """Return the point at the CDF `u` from `apex`, on the arc that cuts off `area`."""
        # Past the last edge w can change by any amount, so E must not round up to beyond the area.
        turns_per_area = (1 - _AREA_MARGIN * get_epsilon(area)) / (4 * np.pi)
        sin, cos = sincos_half_turn((self.area_offset + self.area_sign * area) * turns_per_area)
        wx = self.start - sin * (self.cos_factor * cos + self.sin_factor * sin)
        wy = sin * (self.sin_factor * cos - self.cos_factor * sin)
        # |w| = tan(θ/2) at the opposite edge, so the sample has sin²(θ/2) = u |w|² / (1 + |w|²).
        squared = wx * wx + wy * wy
        inverse = 2 / (1 + squared)
        scale, versine = np.sqrt(u * ((1 - u) * squared + 1)) * inverse, u * squared * inverse
        offset = self.x * (scale * wx) + self.y * (scale * wy) - apex * versine
        return Vec3(*(apex + offset))


def build_triangle_map(apex: Vec3, first: Vec3, last: Vec3, dtype: np.dtype[Any]) -> TriangleMap:
    """Return the map whose `area` is measured from the edge between `apex` and `first`."""
    determinant = compute_determinant(apex, first, last).astype(dtype)
    first_cos, last_cos = (apex.dot(x).astype(dtype) for x in (first, last))
    first_edge, last_edge = (_subtract_nearer(x, apex).astype(dtype) for x in (first, last))
    opposite_normal = first.astype(dtype).cross(_subtract_nearer(last, first).astype(dtype))
    # Starting from the longer edge would cancel in w. The reversed map has the same samples.
    is_reversed = compute_vercosine(apex, last) > compute_vercosine(apex, first)
    area = compute_area(apex, first, last, dtype)
    sign = np.where(is_reversed, make_constant(-1, area), make_constant(1, area))
    normal = apex.astype(dtype).cross(select_vector(is_reversed, last_edge, first_edge))
    sin_side, cos_side = normal.norm(), np.maximum(first_cos, last_cos)
    inverse_sin = 1 / sin_side
    unit_normal = Vec3(*(normal * inverse_sin))
    return TriangleMap(
        x=unit_normal.cross(apex.astype(dtype)),
        y=Vec3(*(unit_normal * np.copysign(1.0, sign * determinant))),
        start=np.where(cos_side > 0, sin_side / (1 + abs(cos_side)), (1 - cos_side) * inverse_sin),
        cos_factor=-2 * sign * unit_normal.dot(opposite_normal) / abs(determinant),
        sin_factor=2 * inverse_sin,
        area_offset=np.where(is_reversed, area, 0.0),
        area_sign=sign,
    )


def select_triangle_map(condition: Value, a: TriangleMap, b: TriangleMap) -> TriangleMap:
    x, y = select_vector(condition, a.x, b.x), select_vector(condition, a.y, b.y)
    return TriangleMap(
        x, y, *(np.where(condition, *pair) for pair in zip(a[2:], b[2:], strict=True))
    )
