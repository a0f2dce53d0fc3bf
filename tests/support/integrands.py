"""Integrands that cover every traced operation."""

import numpy as np

KNOTS = np.array([-0.9, -0.5, -0.5, 0.1, 0.2, 0.7])
TENSOR = np.array([[1, 2, 0], [0, 3, -1], [4, 0, 0.5]])
HEIGHTS = np.array([3, 1, 4, 1, 5, 9])


def accumulate_in_place(d):
    total = 0
    for k in range(1, 4):
        total += d.z**k / k
    total *= 2
    return total


TRACED = {
    "arithmetic": lambda d: (
        (2 - d.x) * d.y / (3 + d.z) - -d.x + abs(d.y) + 2**d.z + (d.z + 2) ** -1.5
    ),
    "logic": lambda d: ((d.x > 0) & ~(d.y <= 0.2)) | (d.z >= 0.9) ^ (d.x < -0.5),
    "booleans as numbers": lambda d: (
        (d.x > 0) * d.y + ((d.z > 0) + (d.y > 0)) * 2 + (d.x > 0) * (d.y > 0)
    ),
    "where": lambda d: np.where(d.z > 0, np.log(d.z), 1) + np.where(d.x > 0, 1.0, 0.0) * np.sqrt(2),
    "clip": lambda d: (
        np.clip(d.x, -0.2, 0.4) + d.y.clip(0) + np.clip(d.z, None, 0) + np.minimum(d.x, d.y)
    ),
    "select": lambda d: np.select([d.z > 0.5, d.z > 0], [d.x, 2], -1),
    "sinc": lambda d: np.sinc(7 * d.x) + np.sinc(np.maximum(d.z, 0)),
    "angles": lambda d: np.arctan2(d.y, d.x) % (2 * np.pi) + np.degrees(np.arccos(d.z)) // 10,
    "integers": lambda d: (d.x * 5).astype(int) % 3 + np.round(d.y, 1) + np.sign(d.z),
    "interp": lambda d: (
        np.interp(d.z, KNOTS, HEIGHTS) + np.interp(d.x, [0, 0.5], [1, 2], left=7, right=8)
    ),
    "constant arrays": lambda d: (
        np.ones_like(d.x) + np.zeros_like(d.y) + np.full_like(d.z, 0.25) * d.z
    ),
    "vectors": lambda d: (d.cross((1, 2, 3)) + 2 * d - np.array([1, 0, 1])).dot(
        d / (3 + d.z) - (1, 0, 0)
    ),
    "numpy on vectors": lambda d: (
        np.dot(np.where(d.z > 0, d, -d), [1, 2, 3]) + np.cross(d, (0, 1, 0)) @ (d + 1)
    ),
    "indexing": lambda d: d[0] + d[..., 1] * d[:, 2] + sum(d) + (d + 1).normalized().x,
    "searchsorted": lambda d: np.searchsorted(KNOTS, d.z) * d.x,
    "polyval": lambda d: np.polyval([3, -1, 0.5], d.z),
    "matrices": lambda d: (
        d @ TENSOR @ d + (TENSOR @ d).y + np.array([1, 2, 3]) @ d + (TENSOR[:2] @ d)[1]
    ),
    "vector reductions": lambda d: (
        np.linalg.norm(d + 1) + np.sum(d * d, axis=-1) * np.max(abs(d)) + np.prod(d)
    ),
    "in place": accumulate_in_place,
}
