"""Orthonormal frames about an axis."""

import numpy as np

from gpusample.compiler.ops import Value
from gpusample.geometry.vectors import Point, Vec3


def transform_to_world(axis: Point, x: Value, y: Value, z: Value) -> Vec3:
    """Convert (x, y, z) from a right-handed orthonormal frame whose third vector is `axis`.

    `axis` has length 1. The frame is that of Duff et al. (2017): a reflection from the nearer
    pole, which avoids cancellation. For `axis` = +z it is the identity.
    """
    ax, ay, az = axis
    sign = np.copysign(1.0, az)
    projection = (sign * ax) * x + ay * y
    axis_weight = z - projection * (1 / (sign + az))
    return Vec3(x + ax * axis_weight, sign * y + ay * axis_weight, az * z - projection)
