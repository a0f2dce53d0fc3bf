"""The watertight ray-triangle test of Woop, Benthin and Wald (JCGT 2(1), 2013).

A shear maps the ray to the z axis, and each vertex is sheared alike in every face that shares it.
The signs of the three edge functions are then exact, so no ray passes between two faces.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpusample.compiler.ops import Op, Value
from gpusample.compiler.tracer import apply_op
from gpusample.geometry.vectors import Vec3


class ShearedRay(NamedTuple):
    """A ray, with the axes permuted cyclically so that its direction is largest along z.

    Attributes:
        axis_x, axis_y, axis_z: The original index of each axis, as uint32.
        shear_x, shear_y: The direction's x and y over its z, negated.
    """

    axis_x: Value
    axis_y: Value
    axis_z: Value
    start_x: Value
    start_y: Value
    start_z: Value
    shear_x: Value
    shear_y: Value
    direction_z: Value


def shear_ray(origin: Vec3, direction: Vec3) -> ShearedRay:
    x, y, z = abs(direction)
    is_along_x, is_along_y = (x >= y) & (x >= z), (y > x) & (y >= z)

    def permute_axes(vector: Sequence[Value]) -> list[Value]:
        return [
            np.where(is_along_x, vector[i - 2], np.where(is_along_y, vector[i - 1], vector[i]))
            for i in range(3)
        ]

    offset = is_along_x.astype(np.uint32) + 2 * is_along_y.astype(np.uint32)
    axes = (np.where(offset + i < 3, offset + i, offset + i - 3) for i in range(3))
    dx, dy, dz = permute_axes(direction.components)
    slope = -1.0 / dz
    return ShearedRay._make((*axes, *permute_axes(origin.components), dx * slope, dy * slope, dz))


def multiply_add(a: Value, b: Value, c: Value) -> Value:
    """Return a · b + c, with an exact product on every target."""
    return apply_op(Op.FMA, a, b, c)


def _compute_edge_function(p: Vec3, q: Vec3) -> Value:
    """Return p.x q.y - p.y q.x by Kahan's method: within 2 ulp, so its sign and zero are exact."""
    product = p.y * q.x
    return multiply_add(p.x, q.y, -product) - multiply_add(p.y, q.x, -product)


def shear_vertex(ray: ShearedRay, vertex: Vec3) -> Vec3:
    """Return `vertex`, which has the permuted axes of `ray`, in the ray's frame."""
    z = vertex.z - ray.start_z
    x = multiply_add(z, ray.shear_x, vertex.x - ray.start_x)
    return Vec3.of(x, multiply_add(z, ray.shear_y, vertex.y - ray.start_y), z)


def _have_one_sign(u: Value, v: Value, w: Value) -> Value:
    return (np.fmin(np.fmin(u, v), w) >= 0) | (np.fmax(np.fmax(u, v), w) <= 0)


def may_intersect_triangle(a: Vec3, b: Vec3, c: Vec3) -> Value:
    """Return a cheap condition that holds wherever the ray's line meets the sheared triangle.

    Rounding is monotonic, so a difference of unfused products has the exact sign, or is 0.
    """
    return _have_one_sign(*(p.x * q.y - p.y * q.x for p, q in ((b, c), (c, a), (a, b))))


def intersect_triangle(ray: ShearedRay, a: Vec3, b: Vec3, c: Vec3) -> tuple[Value, Value]:
    """Return the positive distance or inf, and whether the ray meets the front.

    The vertices are sheared. Edges and vertices belong to the triangle.
    """
    u, v, w = (_compute_edge_function(p, q) for p, q in ((b, c), (c, a), (a, b)))
    denominator = (u + v + w) * ray.direction_z  # It has the sign of normal · direction.
    distance = multiply_add(u, a.z, multiply_add(v, b.z, w * c.z)) / denominator
    return np.where(_have_one_sign(u, v, w) & (distance > 0), distance, np.inf), denominator < 0
