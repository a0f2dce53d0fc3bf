"""Textbook formulas, in the functions of any array namespace `xp`."""

import functools
import math

import numpy as np

TAU = 2 * math.pi
TABLE_INTERVAL_COUNT = 4096
_MAX_ROTATION_ANGLE = 0.6


def _append_sine(xp, cos):
    return cos, xp.sqrt(xp.maximum(1 - cos * cos, 0 * cos))


def _invert_henyey_greenstein(xp, u, g=0.63):
    s = (1 - g * g) / (1 + g - 2 * g * u)
    return _append_sine(xp, (1 + g * g - s * s) / (2 * g))


@functools.cache
def tabulate_cosine(name, dtype):
    """Return cos θ at equally spaced values of the CDF, so that a lookup needs no search."""
    if name == "axial":
        theta = np.linspace(0, math.pi, 2**16)
        cdf = 4 - 3 * np.cos(theta) - np.cos(theta) ** 3
    else:
        theta, k = np.linspace(0, 0.7, 2**16), math.pi / (2 * 0.7)
        cdf = sum(s * (1 - np.cos((k + s) * theta)) / (k + s) for s in (1, -1))
    levels = np.linspace(0, cdf[-1], TABLE_INTERVAL_COUNT + 1)
    return np.interp(levels, cdf, np.cos(theta)).astype(dtype)


def _invert_by_table(name, xp, u):
    scaled = u * TABLE_INTERVAL_COUNT
    floor = xp.floor(scaled)
    if hasattr(xp, "gather_neighbors"):
        low, high = xp.gather_neighbors(name, floor)
    else:
        table, index = xp.asarray(tabulate_cosine(name, u.dtype)), floor.astype(np.int32)
        low, high = table[index], table[index + 1]
    return _append_sine(xp, low + (high - low) * (scaled - floor))


#: cos θ and sin θ from a uniform, for the parameters in `build_distributions`.
INVERSE_CDFS = {
    "sphere": lambda xp, u: _append_sine(xp, 1 - 2 * u),
    "hemisphere": lambda xp, u: _append_sine(xp, 1 - u),
    "cosine": lambda xp, u: (xp.sqrt(1 - u), xp.sqrt(u)),
    "power cosine": lambda xp, u: _append_sine(xp, u ** (1 / 18.3)),
    "coned cosine": functools.partial(_invert_by_table, "coned cosine"),
    "cone": lambda xp, u: _append_sine(xp, 1 - u * (1 - math.cos(0.37))),
    "von Mises-Fisher": lambda xp, u: _append_sine(xp, 1 + xp.log1p(u * math.expm1(-22)) / 11),
    "Henyey-Greenstein": _invert_henyey_greenstein,
    "GGX": lambda xp, u: _append_sine(xp, xp.sqrt((1 - u) / (1 + (0.27**2 - 1) * u))),
    "axial": functools.partial(_invert_by_table, "axial"),
}
INVERSE_CDFS["cosine by sum"] = INVERSE_CDFS["cosine"]


def _compute_quaternion(xp, u):
    a, b = xp.sqrt(1 - u[0]), xp.sqrt(u[0])
    first_angle, second_angle = TAU * u[1], TAU * u[2]
    return (
        a * xp.cos(first_angle),
        a * xp.sin(first_angle),
        b * xp.sin(second_angle),
        b * xp.cos(second_angle),
    )


def _compute_rotation_matrix(xp, u):
    w, x, y, z = _compute_quaternion(xp, u)
    x2, y2, z2 = x + x, y + y, z + z
    xx, yy, zz, xy, xz, yz = x * x2, y * y2, z * z2, x * y2, x * z2, y * z2
    wx, wy, wz = w * x2, w * y2, w * z2
    return (
        *(1 - yy - zz, xy - wz, xz + wy),
        *(xy + wz, 1 - xx - zz, yz - wx),
        *(xz - wy, yz + wx, 1 - xx - yy),
    )


def _compute_small_rotation(xp, u):
    """Invert s³ = 6 (θ - sin θ) by its series, which is within 1e-9 up to θ = 0.6."""
    s = xp.cbrt(u[0] * (6 * (_MAX_ROTATION_ANGLE - math.sin(_MAX_ROTATION_ANGLE))))
    s2 = s * s
    series = 1 / 60 + s2 * (1 / 1400 + s2 * (1 / 25200 + s2 * (43 / 17248000)))
    half_angle = 0.5 * s * (1 + s2 * series)
    sin = xp.sin(half_angle)
    return xp.cos(half_angle), *(sin * x for x in compute_components(xp, "sphere", u[1:]))


def compute_normal_pair(xp, u):
    radius, phi = 0.7 * xp.sqrt(-2 * xp.log(1 - u[0])), TAU * u[1]
    return 0.5 + radius * xp.cos(phi), 0.5 + radius * xp.sin(phi)


def _compute_disk_point(xp, u):
    radius, phi = 1.5 * xp.sqrt(u[1]), TAU * u[0]
    return radius * xp.cos(phi), radius * xp.sin(phi), 0 * phi


def _compute_ball_point(xp, u):
    radius = 1.5 * xp.cbrt(u[2])
    return tuple(radius * x for x in compute_components(xp, "sphere", u))


#: The draw count and the formula of each distribution that is not of directions.
_OTHER_FORMULAS = {
    "rotation": (3, _compute_quaternion),
    "rotation matrix": (3, _compute_rotation_matrix),
    "small rotation": (3, _compute_small_rotation),
    "unit cube": (5, lambda xp, u: tuple(u)),
    "uniform": (1, lambda xp, u: (2 * u[0] - 0.3,)),
    "exponential": (1, lambda xp, u: (-0.3 * xp.log(1 - u[0]),)),
    "normal": (2, lambda xp, u: compute_normal_pair(xp, u)[:1]),
    "disk": (2, _compute_disk_point),
    "ball": (3, _compute_ball_point),
}
DISTRIBUTION_NAMES = (*INVERSE_CDFS, "mixture", *_OTHER_FORMULAS)


def count_draws(name):
    return _OTHER_FORMULAS[name][0] if name in _OTHER_FORMULAS else 3 if name == "mixture" else 2


def compute_components(xp, name, u, normals=None):
    """Return the components of a sample from the rows of `u`. `normals` must have length 1."""
    if name in _OTHER_FORMULAS:
        return _OTHER_FORMULAS[name][1](xp, u)
    if name == "mixture":
        cap = _append_sine(xp, 1 - u[1] * (1 - math.cos(0.1)))
        z, r = (
            xp.where(u[2] < 0.75, a, b)
            for a, b in zip(INVERSE_CDFS["cosine"](xp, u[1]), cap, strict=True)
        )
    else:
        z, r = INVERSE_CDFS[name](xp, u[1])
    phi = TAU * u[0]
    x, y = r * xp.cos(phi), r * xp.sin(phi)
    if normals is None:
        return x, y, z
    nx, ny, nz = normals
    sign = xp.copysign(1 + 0 * nz, nz)
    projection = sign * nx * x + ny * y
    offset_z = z - projection / (sign + nz)
    return x + nx * offset_z, sign * y + ny * offset_z, nz * z - projection


def warp_cosine(xp, *u):
    return compute_components(xp, "cosine", u)


def evaluate_fisher_density(xp, x, y, z):
    """The density of `VonMisesFisher(11, axis=(0.6, 0, 0.8))`, at a unit vector."""
    return (11 / TAU / -math.expm1(-22) * xp.exp(6.6 * x + 8.8 * z - 11),)


def rotate_vector(xp, w, qx, qy, qz, x, y, z):
    """Rotate by a unit quaternion."""
    tx, ty, tz = 2 * (qy * z - qz * y), 2 * (qz * x - qx * z), 2 * (qx * y - qy * x)
    return (
        x + w * tx + (qy * tz - qz * ty),
        y + w * ty + (qz * tx - qx * tz),
        z + w * tz + (qx * ty - qy * tx),
    )


def multiply_quaternions(xp, pw, px, py, pz, qw, qx, qy, qz):
    return (
        pw * qw - px * qx - py * qy - pz * qz,
        pw * qx + px * qw + py * qz - pz * qy,
        pw * qy - px * qz + py * qw + pz * qx,
        pw * qz + px * qy - py * qx + pz * qw,
    )


def apply_to_columns(xp, formula, *arrays):
    """Apply `formula` to the columns of 2D `arrays`, and stack its results as columns."""
    results = formula(xp, *(array[:, i] for array in arrays for i in range(array.shape[1])))
    return results[0] if len(results) == 1 else xp.stack(results, -1)
