"""Fibonacci and super-Fibonacci grids."""

import mpmath as mp
import numpy as np
import pytest
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

import gpusample as gs
from gpusample.array_ops import grids


def compute_sphere_point(index, count):
    z, azimuth = 1 - mp.mpf(2 * index + 1) / count, index * mp.pi * (3 - mp.sqrt(5))
    return mp.sqrt(1 - z * z) * mp.cos(azimuth), mp.sqrt(1 - z * z) * mp.sin(azimuth), z


def compute_rotation_point(index, count):
    s, psi = mp.mpf(index) + 0.5, mp.findroot(lambda x: x**4 - x - 4, 1.5)
    return [
        mp.sqrt(fraction) * function(2 * mp.pi * s / period)
        for fraction, period in ((s / count, mp.sqrt(2)), (1 - s / count, psi))
        for function in (mp.sin, mp.cos)
    ]


def assert_last_points_are_exact(count, device, dtype):
    indices = range(max(0, count - 20), count)
    for function, options, compute_expected in (
        (grids._compute_sphere_point, (), compute_sphere_point),
        (grids._compute_rotation_point, ("quaternion", True), compute_rotation_point),
    ):
        with mp.workdps(50):
            expected = np.array([compute_expected(i, count) for i in indices], float)
        actual = grids._fill_grid(
            function, options, expected.shape[1:], count, device, dtype, indices[0]
        )
        # The first two components are compared relative to their radius, which is small at a pole.
        scale = np.ones_like(expected)
        scale[:, :2] = np.hypot(expected[:, :1], expected[:, 1:2])
        assert actual.dtype == dtype
        assert np.all(abs(gs.asnumpy(actual) - expected) <= 5 * np.finfo(dtype).eps * scale)


@pytest.mark.parametrize("count", [1, 19, 10**9, 2**35])
@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_points_match_mpmath(count, device, dtype):
    assert_last_points_are_exact(count, device, dtype)


def test_late_float32_points_on_cuda():
    assert_last_points_are_exact(10**9, "cuda", np.float32)


def compute_covering_angle(points):
    """Return the radius of the largest empty cap, which lies over a facet of the convex hull."""
    return np.degrees(np.arccos(-ConvexHull(points).equations[:, -1].max()))


def test_covering_radii():
    assert compute_covering_angle(gs.make_sphere_grid(4096)) < 2.45
    q = gs.make_rotation_grid(4096)
    assert 2 * compute_covering_angle(np.concatenate([q, -q])) < 15


def test_rotation_forms_agree():
    expected = Rotation.from_quat(gs.make_rotation_grid(50), scalar_first=True)
    options = {"n": 50, "device": "numpy"}
    actual_matrices = gs.make_rotation_grid(form="matrix", **options)
    np.testing.assert_allclose(actual_matrices, expected.as_matrix(), atol=1e-14)
    actual_quaternions = gs.make_rotation_grid(scalar_first=False, **options)
    np.testing.assert_allclose(actual_quaternions, expected.as_quat(), atol=1e-14)


def test_empty_grid():
    assert gs.make_sphere_grid(0).shape == (0, 3)


@pytest.mark.parametrize(
    "arguments", [{"n": -1}, {"n": 2.5}, {"n": 2**40}, {"form": "euler"}, {"dtype": "int32"}]
)
def test_invalid_arguments(arguments):
    with pytest.raises(ValueError, match=f"{next(iter(arguments))} must be"):
        gs.make_rotation_grid(**{"n": 5} | arguments)
