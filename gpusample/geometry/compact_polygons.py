"""The map of `spherical_triangles` in float32, for polygons whose vertices differ for each sample.

A sample is a combination of its triangle's vertices, with positive weights that depend only on the
cosines of the edges and on the area. Those need no relative precision, so a tiny or grazing polygon
needs no float64. A polygon is compact if no edge is near π, and each triangle is below π/2 sr.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gpusample.compiler.ops import Value
from gpusample.geometry.vectors import Vec3

_MAX_DISTANCE = 2.0**25  # The determinant is a normal float32 from its reciprocal up to it.
_MAX_DISTANCE_RATIO = 4.0
_MIN_ALTITUDE = 2e-6  # In radians. The determinant's rounding errors are below it.
_MIN_DENOMINATOR = 0.9  # It keeps each edge below 145°.


@functools.cache
def _fit_quotient(function: Callable[[Value], Value], limit: float, degree: int) -> list[float]:
    """Return function(x) / x as a polynomial in x², for |x| ≤ `limit`."""
    series = np.polynomial.Chebyshev.interpolate(
        lambda z: function(np.sqrt(z)) / np.sqrt(z), degree, (0, limit * limit)
    )
    return [float(x) for x in series.convert(kind=np.polynomial.Polynomial).coef]


def _evaluate_odd_polynomial(x: Value, coefficients: list[float]) -> Value:
    """Return c[0] x + c[1] x³ + ..., by Horner's rule in x⁴, whose chain is half as long."""
    square = x * x
    fourth = square * square
    total = coefficients[-1]
    for low, high in reversed(list(itertools.batched(coefficients[:-1], 2))):
        total = total * fourth + (high * square + low)
    return x * total


def _compute_arctan(x: Value) -> Value:
    return _evaluate_odd_polynomial(x, _fit_quotient(np.arctan, 1.0, 8))


def _compute_tan(x: Value) -> Value:
    return _evaluate_odd_polynomial(x, _fit_quotient(np.tan, np.pi / 4, 6))


class _Vertex(NamedTuple):
    x: Value
    y: Value
    z: Value
    inverse_norm: Value
    apex_cos: Value


class _Triangle(NamedTuple):
    """A triangle of the fan. Its area E has tan(E/2) = determinant / denominator."""

    opposite_vercosine: Value  # 1 + the cosine of the edge opposite the apex
    determinant: Value
    denominator: Value


def _select_fields[T: (_Vertex, _Triangle)](condition: Value, a: T, b: T) -> T:
    return type(a)(*(np.where(condition, x, y) for x, y in zip(a, b, strict=True)))


class CompactPolygon:
    """A triangle or a parallelogram. Its results hold only where `is_compact` does.

    Args:
        positions: The vertices in cyclic order, in float32. The first is the apex.
        edges: The vectors from the apex to its two neighbours, in float32.
    """

    def __init__(self, positions: Sequence[Vec3], edges: Sequence[Vec3]) -> None:
        # A CPU issues in this order, so other products separate the square roots and divisions.
        apex, *others = positions
        apex_norm = apex.norm()
        determinant = abs(apex.dot(edges[0].cross(edges[1])))
        self._apex, self._vertices = _Vertex._make((*apex, 1 / apex_norm, 1.0)), []
        for position in others:
            norm, projection = position.norm(), apex.dot(position) * self._apex.inverse_norm
            self._vertices.append(_Vertex._make((*position, 1 / norm, projection * (1 / norm))))
        squared_size = edges[0].dot(edges[0]) + edges[1].dot(edges[1])
        self._triangles = self._build_triangles(determinant)

        inverse_norms = [x.inverse_norm for x in (self._apex, *self._vertices)]
        largest, smallest = (functools.reduce(f, inverse_norms) for f in (np.fmax, np.fmin))
        height = determinant * (smallest * smallest)
        conditions = (
            height * height > _MIN_ALTITUDE**2 * squared_size,
            smallest > 1 / _MAX_DISTANCE,
            largest < np.fmin(_MAX_DISTANCE_RATIO * smallest, _MAX_DISTANCE),
            *(x.denominator > np.fmax(x.determinant, _MIN_DENOMINATOR) for x in self._triangles),
        )
        self.is_compact = functools.reduce(operator.and_, conditions)

    def _build_triangles(self, determinant: Value) -> list[_Triangle]:
        """Both halves of a parallelogram have the `determinant` of its apex and edges."""
        triangles = []
        for b, c in itertools.pairwise(self._vertices):
            scale = b.inverse_norm * c.inverse_norm
            vercosine = 1 + Vec3(*b[:3]).dot(Vec3(*c[:3])) * scale
            unit_determinant = determinant * self._apex.inverse_norm * scale
            triangles.append(
                _Triangle(vercosine, unit_determinant, vercosine + (b.apex_cos + c.apex_cos))
            )
        return triangles

    def compute_area(self, determinant: Value) -> Value:
        """Return the solid angle, with the relative error of `determinant`."""
        triangles = self._build_triangles(abs(determinant))
        return 2 * functools.reduce(operator.add, map(_compute_half_area, triangles))

    def sample(self, u1: Value, u2: Value) -> Vec3:
        half_areas = [_compute_half_area(x) for x in self._triangles]
        total = functools.reduce(operator.add, half_areas)
        half_area = u1 * total
        triangle, (first, last, *others) = self._triangles[0], self._vertices
        if others:  # The second triangle is swept backwards, so that both end at the diagonal.
            is_first = half_area < half_areas[0]
            half_area = np.where(is_first, half_area, total - half_area)
            triangle = _select_fields(is_first, *self._triangles)
            first = _select_fields(is_first, first, others[0])
        first_weight, last_weight = _compute_edge_weights(triangle, first.apex_cos, half_area)
        # The sample is on the arc from the apex to that point, with 1 - z = u2 (1 - cos).
        cos = first_weight * first.apex_cos + last_weight * last.apex_cos
        z = 1 - u2 * (1 - cos)
        scale = np.sqrt((u2 + u2 * z) / (1 + cos))
        weights = scale * first_weight, scale * last_weight, z - scale * cos
        terms = (
            Vec3(*vertex[:3]) * (weight * vertex.inverse_norm)
            for vertex, weight in zip((first, last, self._apex), weights, strict=True)
        )
        return Vec3(*functools.reduce(operator.add, terms))


def _compute_half_area(triangle: _Triangle) -> Value:
    return _compute_arctan(triangle.determinant / triangle.denominator)


def _compute_edge_weights(
    triangle: _Triangle, first_cos: Value, half_area: Value
) -> tuple[Value, Value]:
    """Return the weights of the unit vertices B and C in the point that cuts off 2 `half_area`.

    That point is the reflection of B about p B + q (B + C) (Peters, 2021).
    """
    tan = _compute_tan(half_area)
    p, q = np.fmax(triangle.determinant - triangle.denominator * tan, 0.0), tan + first_cos * tan
    double_q, vercosine = q + q, triangle.opposite_vercosine
    inverse = 1 / (p * p + (double_q * vercosine) * (p + q))
    return p * (p + double_q) * inverse, double_q * (p + q * vercosine) * inverse
