"""Directions that are uniform in the solid angle of a triangle or a rectangle."""

import functools
import itertools
import operator
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from gpusample.array_ops.constraints import NONZERO, JointConstraint, replace_invalid
from gpusample.array_ops.elementwise import apply_elementwise
from gpusample.compiler.dtypes import DType
from gpusample.compiler.fast_paths import is_kernel_value, select_rarely
from gpusample.compiler.numerics import is_float32
from gpusample.compiler.ops import Value
from gpusample.compiler.tracer import is_host_stage
from gpusample.distributions.binding import bind_parameters, get_structure_key, make_template
from gpusample.distributions.directions import BuiltInDirectionLaw, clamp_direction
from gpusample.distributions.parameters import (
    compute_validity,
    declare_joint_constraint,
    declare_parameter,
    get_operands,
)
from gpusample.geometry import spherical_triangles as triangles
from gpusample.geometry.compact_polygons import CompactPolygon
from gpusample.geometry.vectors import Point, Vec3
from gpusample.kernel.operands import Operand

type _Vectors = Sequence[Sequence[Value]]

#: Relative to a polygon's radius. An edge near π amplifies the rounding of its float64 vertices.
_VERTEX_ERROR, _LARGE_POLYGON_VERTEX_ERROR = 1e-13, 1e-10
#: The absolute error in the normal of an edge near π, which is as short as the edge is near π.
_NORMAL_ERROR = 4e-15


class _SphericalPolygon(BuiltInDirectionLaw):
    """A convex, planar polygon, as a fan of triangles about its first vertex."""

    _has_constant_pdf = True
    _is_self_guarding = True
    _parameter_names: ClassVar[tuple[str, ...]]
    _requirement: ClassVar[str]

    def __init__(self, *vectors: object) -> None:
        for name, vector in zip(self._parameter_names, vectors, strict=True):
            declare_parameter(self, Operand(name, vector, (3,)), NONZERO)
        constraint = JointConstraint(self._parameter_names, self._has_area, self._requirement)
        declare_joint_constraint(self, constraint)

    @staticmethod
    def _compute_positions(vectors: list[Vec3]) -> list[Vec3]:
        """Return the vertices in cyclic order, from the parameters."""
        return vectors

    @staticmethod
    def _compute_edges(vectors: list[Vec3]) -> list[Vec3]:
        """Return the vectors from the first vertex to its two neighbours, from the parameters."""
        return [Vec3(*(x - vectors[0])) for x in vectors[1:]]

    @abstractmethod
    def _map_uniforms(self, u: Point, area: Value) -> Vec3:
        """Return the sample of any valid polygon, whose solid angle is `area`."""

    @classmethod
    def _compute_vertices(cls, vectors: _Vectors) -> list[Vec3]:
        """Return the unit vectors to the vertices, in float64."""
        positions = cls._compute_positions([Vec3(*x).astype(np.float64) for x in vectors])
        if all(is_float32(x) for vector in vectors for x in vector):  # No square can overflow.
            return [Vec3(*(x * (1 / x.norm()))) for x in positions]
        return [x.normalized() for x in positions]

    @classmethod
    def _has_area(cls, vectors: _Vectors) -> tuple[Value]:
        apex, *others = cls._compute_vertices(vectors)
        conditions = (triangles.has_area(apex, *pair) for pair in itertools.pairwise(others))
        return (functools.reduce(operator.and_, conditions),)

    def _get_vectors(self) -> list[Value]:
        return [getattr(self, name) for name in self._parameter_names]

    def _get_vertices(self) -> list[Vec3]:
        return self._compute_vertices(self._get_vectors())

    def _build_compact_polygon(self) -> CompactPolygon:
        vectors = [x.astype(np.float32) for x in self._get_vectors()]
        return CompactPolygon(self._compute_positions(vectors), self._compute_edges(vectors))

    def _compute_sample(self, u: Point, with_density: bool) -> tuple[Point, Value]:
        area, is_valid = self._compute_solid_angle(u[0].dtype), compute_validity(self)
        sample = [replace_invalid(x, is_valid) for x in self._map_uniforms(u, area)]
        if is_float32(u[0]) and is_kernel_value(area):
            polygon = self._build_compact_polygon()
            sample = select_rarely(~polygon.is_compact, sample, polygon.sample(*u).components)
        density = replace_invalid(1 / area, is_valid) if with_density else None
        return clamp_direction(sample), density

    def _select_compact_area(self, area: Value) -> Value:
        """Return the kernel value `area` in float32, from the compact polygon if there is one."""
        vectors = [x.astype(np.float64) for x in self._get_vectors()]
        determinant = vectors[0].dot(Vec3.cross(*self._compute_edges(vectors)))  # It may cancel.
        polygon = self._build_compact_polygon()
        usual = polygon.compute_area(determinant.astype(np.float32))
        return select_rarely(~polygon.is_compact, [area], [usual])[0]

    def _compute_solid_angle(self, dtype: np.dtype[Any]) -> Value:
        apex, *others = self._get_vertices()
        areas = (triangles.compute_area(apex, *pair, dtype) for pair in itertools.pairwise(others))
        return functools.reduce(operator.add, areas)

    @property
    def solid_angle(self) -> Value:
        """The solid angle in steradians: a number, an array of shape `shape`, or a traced value."""
        operands, template = get_operands(self), make_template(self)
        is_traced = any(x.is_traced for x in operands)

        def compute(inputs: list[tuple[Value, ...]]) -> tuple[Value]:
            bound = bind_parameters(template, iter(inputs))
            area = bound._compute_solid_angle(np.dtype(np.float64))
            area = replace_invalid(area, compute_validity(bound))
            if is_traced and is_kernel_value(area) and area.graph.float_dtype is DType.FLOAT32:
                return (bound._select_compact_area(area),)
            return (area,)

        if is_traced:
            (area,) = compute([x.get_traced_components() for x in operands])
            return area if is_host_stage(area) else area.cast(area.graph.float_dtype)
        has_float32_arrays = bool(self.shape) and all(x.is_float32 for x in operands if x.shape)
        dtype = DType.FLOAT32 if has_float32_arrays else DType.FLOAT64
        structure_key = get_structure_key(self)
        key = structure_key and ("solid_angle", structure_key)
        host_device = "cpu" if self.shape else "numpy"
        return apply_elementwise(compute, key, operands, (), DType.FLOAT64, dtype, host_device)

    def _compute_density(self, x: Point, tolerance: float) -> Value:
        d = Vec3(*x.normalized())
        density = 1 / self._compute_solid_angle(d.x.dtype)
        is_inside = _is_inside(self._get_vertices(), d, tolerance)
        return np.where(is_inside, density, np.where(d.x == d.x, 0.0, d.x))


def _is_inside(vertices: list[Vec3], d: Vec3, tolerance: float) -> Value:
    """Whether `d` is in the polygon, widened by the rounding errors of its samples."""
    dtype = d.x.dtype
    apex, *others = vertices
    orientation = np.copysign(1.0, triangles.compute_determinant(*vertices[:3]))
    radius = np.sqrt(functools.reduce(np.maximum, ((x - apex).dot(x - apex) for x in others)))
    # A sample is the apex plus an offset, and each has an error in proportion to its size.
    is_small = radius < 1.4  # Every vertex is within 89° of the apex.
    vertex_error = np.where(is_small, _VERTEX_ERROR, _LARGE_POLYGON_VERTEX_ERROR)
    offset_error = (6 * tolerance + vertex_error) * radius
    # A polygon that is thinner than the margins must not include its whole great circle. If a cap
    # smaller than a hemisphere holds the vertices, it holds the polygon.
    min_cos = np.where(is_small, 1 - 0.5 * radius * radius - offset_error - 8 * tolerance, -2.0)
    is_inside = d.dot(apex.astype(dtype)) >= min_cos.astype(dtype)
    for pair in itertools.pairwise([*vertices, apex]):
        normal = triangles.compute_edge_normal(*pair) * orientation
        margin = 2 * tolerance * abs(normal).dot(abs(apex)) + offset_error * normal.norm()
        margin = margin + np.where(Vec3.dot(*pair) < 0, _NORMAL_ERROR, 0.0)
        is_inside = is_inside & (d.dot(normal.astype(dtype)) >= -margin.astype(dtype))
    return is_inside


class SphericalTriangle(_SphericalPolygon):
    """Uniform directions from the origin to a triangle: density 1 / `solid_angle`. Shape (3,).

    u1 sweeps an arc about `a`, from `b` to `c`, and u2 is the CDF of the distance from `a`.

    Args:
        a, b, c: The vertices, relative to the shading point and in either order: each of shape
            (3,), or (..., 3). Their plane must not contain the origin.
    """

    a: Value
    b: Value
    c: Value
    _parameter_names = ("a", "b", "c")
    _requirement = "a, b and c must span a triangle whose plane does not contain the origin"

    def __init__(self, a: object, b: object, c: object) -> None:
        super().__init__(a, b, c)

    def _map_uniforms(self, u: Point, area: Value) -> Vec3:
        (apex, first, last), dtype = self._get_vertices(), u[0].dtype
        triangle_map = triangles.build_triangle_map(apex, first, last, dtype)
        return triangle_map.sample(apex.astype(dtype), u[0] * area, u[1])


class SphericalRectangle(_SphericalPolygon):
    """Uniform directions from the origin to a rectangle: density 1 / `solid_angle`. Shape (3,).

    u1 sweeps an arc about `corner`, from `edge_x` to `edge_y`, and u2 is the CDF of the distance
    from `corner`. The edges need not be perpendicular.

    Args:
        corner: One vertex, relative to the shading point: shape (3,), or (..., 3).
        edge_x, edge_y: The vectors from `corner` to its two neighbours. The rectangle's plane must
            not contain the origin.
    """

    corner: Value
    edge_x: Value
    edge_y: Value
    _parameter_names = ("corner", "edge_x", "edge_y")
    _requirement = (
        "corner, edge_x and edge_y must span a rectangle whose plane does not contain the origin"
    )

    def __init__(self, corner: object, edge_x: object, edge_y: object) -> None:
        super().__init__(corner, edge_x, edge_y)

    @staticmethod
    def _compute_positions(vectors: list[Vec3]) -> list[Vec3]:
        corner, edge_x, edge_y = vectors
        return [corner, corner + edge_x, corner + edge_x + edge_y, corner + edge_y]

    @staticmethod
    def _compute_edges(vectors: list[Vec3]) -> list[Vec3]:
        return vectors[1:]

    def _map_uniforms(self, u: Point, area: Value) -> Vec3:
        (apex, first, diagonal, last), dtype = self._get_vertices(), u[0].dtype
        first_area = triangles.compute_area(apex, first, diagonal, dtype)
        last_area = triangles.compute_area(apex, diagonal, last, dtype)
        swept_area = u[0] * area
        is_first = swept_area < first_area
        triangle_map = triangles.select_triangle_map(
            is_first,
            triangles.build_triangle_map(apex, first, diagonal, dtype),
            triangles.build_triangle_map(apex, diagonal, last, dtype),
        )
        swept_area = np.where(is_first, swept_area, np.fmin(swept_area - first_area, last_area))
        return triangle_map.sample(apex.astype(dtype), swept_area, u[1])
