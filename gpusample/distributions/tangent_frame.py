"""The frame of a distribution that has the parameters `axis` and `tangent`.

Call `declare_direction(self, "axis", axis)` and `declare_tangent(self, tangent)` in `__init__`, and
`build_frame(self.axis, self.tangent)` in a formula.
"""

from typing import NamedTuple

import numpy as np

from gpusample.array_ops.constraints import JointConstraint
from gpusample.compiler.ops import Value
from gpusample.distributions.base import Distribution
from gpusample.distributions.directions import declare_direction
from gpusample.distributions.parameters import (
    declare_joint_constraint,
    get_declared_parameter_names,
)
from gpusample.geometry.frames import transform_to_world
from gpusample.geometry.vectors import Point, Vec3

# The cross product of parallel float32 vectors is below this, whatever its rounding errors.
_MIN_TANGENT_ANGLE = 1e-6


class Frame(NamedTuple):
    """A right-handed orthonormal frame. `basis=None` is the identity."""

    basis: tuple[Vec3, Vec3, Vec3] | None

    def to_world(self, x: Value, y: Value, z: Value) -> Vec3:
        if self.basis is None:
            return Vec3(x, y, z)
        return Vec3(*(a * x + b * y + c * z for a, b, c in zip(*self.basis, strict=True)))

    def to_local(self, vector: Point) -> Vec3:
        vector = Vec3(*vector)
        return vector if self.basis is None else Vec3(*map(vector.dot, self.basis))


def build_frame(axis: Point | None, tangent: Point | None) -> Frame:
    """Return the frame with z along `axis`, and x along the perpendicular part of `tangent`.

    Neither needs length 1. `axis=None` is +z. `tangent=None` gives `transform_to_world`'s frame.
    """
    if axis is None and tangent is None:
        return Frame(None)
    z = Vec3(*np.array([0.0, 0.0, 1.0]) if axis is None else axis.normalized())
    x, y = transform_to_world(z, 1.0, 0.0, 0.0), transform_to_world(z, 0.0, 1.0, 0.0)
    if tangent is None:
        return Frame((x, y, z))
    # Unlike Gram-Schmidt, a rotation about z stays orthonormal for a tangent near the axis.
    direction = Vec3(*tangent.normalized())
    cos, sin = direction.dot(x), direction.dot(y)
    inverse_norm = 1 / np.sqrt(cos * cos + sin * sin)
    cos, sin = cos * inverse_norm, sin * inverse_norm
    rotated_x = Vec3(*(cos * a + sin * b for a, b in zip(x, y, strict=True)))
    rotated_y = Vec3(*(cos * b - sin * a for a, b in zip(x, y, strict=True)))
    return Frame((rotated_x, rotated_y, z))


def _is_transverse(inputs: list[tuple[Value, ...]]) -> tuple[Value]:
    tangent, axis = (Vec3(*x).normalized() for x in inputs)
    normal = tangent.cross(axis)
    return (normal.dot(normal) >= _MIN_TANGENT_ANGLE**2,)


_TRANSVERSE = JointConstraint(
    ("tangent", "axis"),
    _is_transverse,
    f"tangent must be at least {_MIN_TANGENT_ANGLE:g} rad from ±axis",
)


def declare_tangent(distribution: Distribution, tangent: object) -> None:
    """Declare `tangent`, which may be None, after `axis`. With a tangent, +z becomes explicit."""
    if tangent is not None and "axis" not in get_declared_parameter_names(distribution):
        declare_direction(distribution, "axis", (0.0, 0.0, 1.0))
    declare_direction(distribution, "tangent", tangent)
    if tangent is not None:
        declare_joint_constraint(distribution, _TRANSVERSE)
