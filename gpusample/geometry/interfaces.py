"""Reflection, refraction and Fresnel reflectance at the boundary between two dielectrics.

`eta` is the far side's refractive index over the near side's. By Snell's law, the refracted ray
has eta · cos θt = g = √(eta² - 1 + cos² θi). Unlike 1 - sin² θi / eta², this form is accurate at
grazing incidence when eta is near 1.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from gpusample.compiler.ops import Value

if TYPE_CHECKING:
    from gpusample.geometry.vectors import Vec3

#: A squared length this close to 1 is a unit vector's, with float32 rounding errors.
_UNIT_TOLERANCE = 2.0**-19


def _compute_g_squared(cos_incident: Value, eta: Value) -> Value:
    """It is negative under total internal reflection."""
    return (eta - 1) * (eta + 1) + cos_incident * cos_incident


def _normalize(vector: "Vec3") -> "Vec3":
    """One vector becomes Python floats, which do not widen the float32 arrays that they meet."""
    return vector.of(*(float(x) if isinstance(x, np.floating) else x for x in vector.normalized()))


def reflect_vector(vector: "Vec3", normal: "Vec3") -> Iterable[Value]:
    normal = _normalize(normal)
    offset = 2 * vector.dot(normal)
    reflected = vector.of(*(x - offset * n for x, n in zip(vector, normal, strict=True)))
    # One Newton step towards length 1, so that rounding errors do not accumulate over a walk.
    error = 1 - reflected.dot(reflected)
    correction = 0.5 * np.where(abs(error) < _UNIT_TOLERANCE, error, 0.0)
    return (x + correction * x for x in reflected)


@np.errstate(all="ignore")
def refract_direction(direction: "Vec3", normal: "Vec3", eta: Value) -> Iterable[Value]:
    """A float `eta` must be positive. Any other gives NaN where it is not."""
    direction, normal = _normalize(direction), _normalize(normal)
    cos = direction.dot(normal)
    g_squared = _compute_g_squared(cos, eta)
    if not isinstance(eta, float):
        g_squared = np.where(eta > 0, g_squared, np.nan)
    is_reflected = g_squared < 0
    g = np.copysign(np.sqrt(np.maximum(g_squared, 0.0)), cos)
    offset, inverse_eta = np.where(is_reflected, -cos, g) - cos, 1 / eta
    components = (x + offset * n for x, n in zip(direction, normal, strict=True))
    return (np.where(is_reflected, x, x * inverse_eta) for x in components)


def compute_reflectance(cos_incident: Value, eta: Value) -> Value:
    """Return the mean of the s- and p-polarized reflectances."""
    cos = abs(cos_incident)
    g_squared = _compute_g_squared(cos, eta)
    g, scaled_cos = np.sqrt(np.maximum(g_squared, 0.0)), eta * eta * cos
    s, p = (cos - g) / (cos + g), (scaled_cos - g) / (scaled_cos + g)
    # At g = 0 the ratios may be 0 / 0. There reflection is total, unless there is no boundary.
    return np.where(eta == 1, 0.0, np.where(g_squared <= 0, 1.0, 0.5 * (s * s + p * p)))
