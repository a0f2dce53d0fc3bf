"""The frame of an axis and a tangent."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpusample as gs
from gpusample.distributions.directions import declare_direction
from gpusample.distributions.tangent_frame import build_frame, declare_tangent
from tests.support.helpers import draw, get_epsilon


class FixedInFrame(gs.DirectionLaw):
    """Every sample is (0.6, 0, 0.8) in the frame."""

    def __init__(self, axis=None, tangent=None):
        declare_direction(self, "axis", axis)
        declare_tangent(self, tangent)

    def transform(self, u):
        return build_frame(self.axis, self.tangent).to_world(0.6, 0, 0.8 + 0 * u[0])

    def density(self, d):
        return 1.0


def test_frame_is_orthonormal_for_a_tangent_near_the_axis(dtype):
    rng = np.random.default_rng(1)
    axis = rng.normal(size=(1000, 3))
    tangent = axis + rng.normal(size=(1000, 3)) * np.geomspace(1e-4, 10, 1000)[:, None]
    frame = build_frame(gs.Vec3(axis.astype(dtype)), gs.Vec3(tangent.astype(dtype)))
    rows = np.stack([x.array for x in frame.basis], axis=1).astype(float)
    assert abs(rows @ rows.mT - np.eye(3)).max() < 10 * get_epsilon(dtype)
    assert_allclose(np.linalg.det(rows), 1, rtol=1e-5)
    x, y, _ = frame.to_local(gs.Vec3(tangent))
    assert (x > 0).all()
    assert abs(y).max() < 1e-5


@pytest.mark.parametrize(
    ("axis", "tangent", "expected"),
    [
        (None, None, (0.6, 0, 0.8)),
        (None, (0, -3, 7), (0, -0.6, 0.8)),
        ((2, 0, 0), (5, 0, 1e-3), (0.8, 0, 0.6)),
    ],
)
def test_x_is_the_perpendicular_part_of_tangent(axis, tangent, expected):
    assert_allclose(draw(FixedInFrame(axis, tangent), device="cpu"), expected, atol=1e-12)


def test_parallel_tangent_raises_or_gives_nan():
    with pytest.raises(
        ValueError, match=r"tangent must be at least 1e-06 rad .*\(0.0, 0.0, -2.0\)"
    ):
        FixedInFrame(tangent=(0, 0, -2))
    tangents = np.array([[1, 0, 0], [0, 1, 0], [1, 2, 3.0]])
    with pytest.raises(ValueError, match=r"axis=\(2.0, 4.0, 6.0\) in row 2"):
        FixedInFrame((2, 4, 6), tangents)
    dist = FixedInFrame((2, 4, 6), tangents[:2])
    tangents[1] = tangents[2]
    assert np.isnan(draw(dist, device="cpu")).tolist() == [[False] * 3, [True] * 3]
