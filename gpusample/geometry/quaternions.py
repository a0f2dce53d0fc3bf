"""Quaternion formulas: component order, matrices, composition and interpolation."""

import operator

import numpy as np

from gpusample.compiler.fast_paths import is_kernel_value
from gpusample.compiler.numerics import (
    compute_max_abs,
    compute_safe_scale,
    is_float32,
    select_if_extreme,
)
from gpusample.compiler.ops import Value
from gpusample.compiler.tracer import is_host_stage
from gpusample.geometry.vectors import Point, Quat, Vec3

_MATRIX_TOLERANCE = 0.02


def pack_quaternion(q: Quat, scalar_first: bool) -> tuple[Value, ...]:
    """Return the components in the order of an array's last axis."""
    return q.components if scalar_first else (q.x, q.y, q.z, q.w)


def unpack_quaternion(components: tuple[Value, ...], scalar_first: bool) -> Quat:
    return Quat(*components) if scalar_first else Quat(components[3], *components[:3])


def convert_to_matrix(q: Quat) -> tuple[Value, ...]:
    """Return the matrix R with R @ v = q.apply(v), row by row."""
    w, x, y, z = q
    x2, y2, z2 = x + x, y + y, z + z
    xx, yy, zz, xy, xz, yz = x * x2, y * y2, z * z2, x * y2, x * z2, y * z2
    wx, wy, wz = w * x2, w * y2, w * z2
    return (
        *(1 - (yy + zz), xy - wz, xz + wy),
        *(xy + wz, 1 - (xx + zz), yz - wx),
        *(xz - wy, yz + wx, 1 - (xx + yy)),
    )


def build_trace_form(
    entries: tuple[Value, ...], shift: float = 0.0
) -> tuple[tuple[Value, ...], ...]:
    """Return the rows of the K with qᵀ K q = `shift` + tr(Fᵀ R(q)), for F's entries row by row."""
    a, b, c, d, e, f, g, h, i = entries
    return (
        (shift + a + e + i, h - f, c - g, d - b),
        (h - f, shift + a - e - i, b + d, c + g),
        (c - g, b + d, shift - a + e - i, f + h),
        (d - b, c + g, f + h, shift - a - e + i),
    )


def convert_from_matrix(entries: tuple[Value, ...]) -> Quat:
    """Return the row of 4 q qᵀ with the largest diagonal entry, normalized, which is ±q."""
    rows = build_trace_form(entries, shift=1.0)
    best_row, max_diagonal = list(rows[0]), rows[0][0]
    for index, row in enumerate(rows[1:], 1):
        is_larger = row[index] > max_diagonal
        best_row = [np.where(is_larger, new, old) for new, old in zip(row, best_row, strict=True)]
        max_diagonal = np.maximum(row[index], max_diagonal)
    return Quat(*best_row).normalized()


def is_rotation_matrix(entries: tuple[Value, ...]) -> Value:
    """Return whether the rows are orthonormal and right-handed, to the precision of bfloat16."""
    a, b, c = (Vec3.of(*entries[i : i + 3]) for i in (0, 3, 6))
    errors = Point.of(a.dot(a) - 1, b.dot(b) - 1, a.dot(b), *map(operator.sub, a.cross(b), c))
    return errors.dot(errors) < _MATRIX_TOLERANCE**2


def _rescale_quaternion(q: Quat) -> Quat:
    """Return a multiple of q whose products with another can be squared without overflow.

    It is cheaper than `q.normalized()`: one division, and no square root.
    """
    if all(map(is_host_stage, q)):  # It is computed once, and may be rounded to float32.
        return q.normalized()
    max_abs = compute_max_abs(*q)
    # The clamp keeps the reciprocal finite and normal, since GPUs flush subnormal values to 0.
    limit = 2.0**126 if is_float32(max_abs) else 2.0**1022
    scale = 1.0 / np.fmin(np.fmax(max_abs, 1 / limit), limit)
    return Quat(*(x * scale for x in q))


def compose_quaternions(p: Quat, q: Quat) -> Quat:
    """Return the Hamilton product p q, normalized so that a chain accumulates no length error."""
    product = _rescale_quaternion(p) * _rescale_quaternion(q)
    inverse_norm = 1.0 / product.norm()
    result = [x * inverse_norm for x in product]
    if is_kernel_value(inverse_norm):  # Only a product of extreme length needs the scales.
        p, q = (x.normalized() if all(map(is_host_stage, x)) else x for x in (p, q))
        product = p * q
        norm = product.norm()
        inverse_norm = 1.0 / norm
        usual = [x * inverse_norm for x in product]
        result = select_if_extreme(norm, inverse_norm, result, usual)
    return Quat(*result)


def rotate_vector(q: Quat, v: tuple[Value, ...]) -> Vec3:
    if all(map(is_host_stage, q)):  # Its float64 length may be out of a float32 kernel's range.
        return q.normalized().apply(Vec3(*v))
    scale = compute_safe_scale(compute_max_abs(*q))
    result = Quat(*(x * scale for x in q)).apply(Vec3(*v))
    if is_kernel_value(scale) and all(map(is_kernel_value, result)):
        squared_norm = q.dot(q)
        factor, unscaled = 2.0 / squared_norm, q.apply(Vec3(*v))  # `apply` computes `factor` too.
        return Vec3(*select_if_extreme(squared_norm, factor, [*result], [*unscaled]))
    return result


def interpolate_quaternions(p: Quat, q: Quat, fraction: tuple[Value, ...]) -> Quat:
    (t,) = fraction
    p, q = p.normalized(), q.normalized()
    sign = np.copysign(1.0, p.dot(q))
    q = Quat(*(sign * x for x in q))
    # The angle / π. Chords keep their precision where p and q nearly agree; arccos would not.
    angle = np.arctan2((p - q).norm(), (p + q).norm()) * (2 / np.pi)
    a, b = (weight * np.sinc(weight * angle) / np.sinc(angle) for weight in (1 - t, t))
    return Quat(*(a * x + b * y for x, y in zip(p, q, strict=True)))
