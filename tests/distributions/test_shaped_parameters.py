"""Vector and matrix parameters of users' distributions: `parameter(..., shape=)`."""

import pickle

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import gpusample as gs


class AngularGaussian(gs.DirectionLaw):
    """The direction of R (scales * d), for a uniform d and a rotation matrix R."""

    def __init__(self, scales, frame):
        self.parameter("scales", scales, shape=(3,), above=0)
        self.parameter("frame", frame, shape=(3, 3))

    def transform(self, u):
        assert isinstance(self.scales, gs.Vec3)
        return (self.frame @ (self.scales * gs.Vec3(*gs.UniformSphere().transform(u)))).normalized()

    def density(self, d):
        local = (self.frame.T @ d) / self.scales
        return 1 / (4 * np.pi * self.scales.prod() * local.norm() ** 3)


def compute_expected_density(scales, frame, d):
    local = np.einsum("...ji,...j->...i", frame, d) / scales
    return 1 / (4 * np.pi * np.prod(scales, axis=-1) * np.linalg.norm(local, axis=-1) ** 3)


SCALES = np.random.default_rng(0).uniform(0.5, 2, (5, 3))
FRAMES = Rotation.random(5, rng=0).as_matrix()


@pytest.mark.parametrize("device", ["numpy", "cpu"])
@pytest.mark.parametrize("index", [0, slice(3), slice(None)])
def test_single_and_per_sample_values(device, index):
    scales, frame = SCALES[index], FRAMES[index]
    distribution = pickle.loads(pickle.dumps(AngularGaussian(scales, frame.tolist())))
    assert distribution.shape == scales.shape[:-1]
    size = distribution.shape or 4
    actual = gs.Sampler(seed=1, device=device, dtype="float64").sample(distribution, size)
    uniform = gs.Sampler(seed=1, device=device, dtype="float64").sample(gs.UniformSphere(), size)
    expected = np.einsum("...ij,...j->...i", frame, scales * uniform)
    expected /= np.linalg.norm(expected, axis=-1, keepdims=True)
    np.testing.assert_allclose(actual, expected, atol=1e-14)
    expected_density = compute_expected_density(scales, frame, expected)
    np.testing.assert_allclose(distribution.pdf(actual), expected_density, rtol=1e-13)


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_traced_values(device):
    def compute_error(d, t):
        cos, sin = np.cos(t), np.sin(t)
        rows = [[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]
        local = gs.Vec3(cos * d.x + sin * d.y, cos * d.y - sin * d.x, d.z)
        expected = AngularGaussian((1 + t, 2, 3), np.eye(3)).pdf(local)
        identity = np.outer(d, d) * 0 + np.eye(3)
        return (
            abs(AngularGaussian((1 + t, 2, 3), rows).pdf(d) - expected),
            abs(AngularGaussian(gs.Vec3(1 + t, 2, 3), identity).pdf(local) - expected),
        )

    sampler = gs.Sampler(seed=1, device=device, dtype="float64")
    estimate = sampler.mean(compute_error, (gs.UniformSphere(), gs.Uniform()), 100)
    assert np.max(estimate.value) < 1e-14


def test_matrix_times_a_scalar_of_each_sample():
    class Scaled(AngularGaussian):
        def transform(self, u):
            return ((self.frame * (1 + u[0])) @ self.scales).normalized()

    actual = gs.Sampler(seed=1, device="numpy").sample(Scaled((0.5, 1, 1), FRAMES))
    np.testing.assert_allclose(actual, FRAMES @ (1 / 3, 2 / 3, 2 / 3), atol=1e-15)


def test_matrix_of_each_walk():
    def start(p, rng):
        p.d = rng.sample(gs.UniformSphere())

    def step(p, rng, tallies):
        p.d = rng.sample(AngularGaussian(SCALES[0], np.outer(p.d, (1, 2, 3)) + np.eye(3)))
        p.stop(True)

    actual, expected = (
        gs.Sampler(seed=1, device=device).sample_walks(start, step, 10)["d"]
        for device in ("numpy", "cpu")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-13)


def test_batch_of_integrals():
    sampler = gs.Sampler(seed=1, device="cpu")
    estimate = sampler.integrate(lambda d: d.z**2, AngularGaussian(SCALES, FRAMES), 10**4)
    assert np.all(abs(estimate.value - 4 * np.pi / 3) < 4 * estimate.stderr)


def test_entry_changed_to_an_invalid_value_gives_nan():
    frames = FRAMES.copy()
    distribution = AngularGaussian(SCALES[0], frames)
    frames[2, 1, 1] = np.inf
    assert np.isnan(distribution.pdf((0, 0, 1))).tolist() == [False, False, True, False, False]


@pytest.mark.parametrize(
    ("scales", "frame", "message"),
    [
        ((1, -2, 3), np.eye(3), r"scales must be in \(0, inf\), not -2.0 at index 1$"),
        ([(1, 2, 3), (1, 2, 0)], np.eye(3), "not 0 at index 2 in row 1$"),
        ((1, 2, 3), np.diag([1, np.nan, 1]), r"frame must .* not nan at index \(1, 1\)$"),
        ((1, 2), np.eye(3), r"scales must be real numbers of shape \(..., 3\), not shape \(2,\)"),
        ((1, 2, 3), [[1, 0], [0, 1]], r"frame .* shape \(..., 3, 3\), not shape \(2, 2\)"),
    ],
)
def test_invalid_values(scales, frame, message):
    with pytest.raises(ValueError, match=message):
        AngularGaussian(scales, frame)


@pytest.mark.parametrize("shape", [(0,), (2, 2, 2)])
def test_invalid_shape(shape):
    with pytest.raises(ValueError, match="shape must be"):
        gs.UniformSphere().parameter("a", np.ones(shape), shape=shape)


def test_repr():
    expected = "scales=(1.0, 2.0, 3.0), frame=[[1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]"
    assert repr(AngularGaussian((1, 2, 3), np.eye(3))) == f"AngularGaussian({expected})"


def test_block_with_the_shape_of_a_matrix_holds_scalars():
    class Scaled(AngularGaussian):
        def transform(self, u):
            return ((self.frame * (1 + u[0])) @ self.scales).normalized()

    samplers = (gs.Sampler(1, device=x, dtype="float64") for x in ("numpy", "cpu"))
    distribution = Scaled(SCALES[:3], FRAMES[0])  # 3 rows of 3 samples
    actual, expected = (x.mean(lambda d: d.x, distribution, 3).value for x in samplers)
    np.testing.assert_allclose(actual, expected, rtol=1e-13)
