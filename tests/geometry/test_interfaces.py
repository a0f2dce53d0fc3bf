"""Reflection, refraction and Fresnel reflectance, against their trigonometric forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpusample as gs
from gpusample.util.arrays import get_gpu_index
from tests.support.helpers import assert_within, draw, get_epsilon

DIRECTIONS, NORMALS = (draw(gs.UniformSphere(), 500, x, dtype="float64") for x in (1, 2))
COSINES = np.vecdot(DIRECTIONS, NORMALS)
MIRRORED = DIRECTIONS - 2 * COSINES[:, None] * NORMALS


def compute_expected_reflectance(cos_incident, eta):
    incident = np.arccos(abs(cos_incident))
    refracted = np.arcsin(np.minimum(np.sin(incident) / eta, 1))
    s = np.sin(incident - refracted) / np.sin(incident + refracted)
    p = np.tan(incident - refracted) / np.tan(incident + refracted)
    return (s * s + p * p) / 2


def compute_expected_direction(eta):
    tangent = (DIRECTIONS - COSINES[:, None] * NORMALS) / np.reshape(eta, (-1, 1))
    sin = np.linalg.norm(tangent, axis=1, keepdims=True)
    along_normal = np.sign(COSINES)[:, None] * np.cos(np.arcsin(np.minimum(sin, 1)))
    return np.where(sin > 1, MIRRORED, tangent + along_normal * NORMALS)


@pytest.mark.parametrize("normal_length", [1, -3, 1e-25])
def test_reflect_keeps_length_and_dtype(dtype, normal_length):
    vectors, normals = (2 * DIRECTIONS).astype(dtype), (normal_length * NORMALS).astype(dtype)
    actual = gs.Vec3(vectors).reflect(normals).array
    assert actual.dtype == dtype
    assert_allclose(actual, 2 * MIRRORED, atol=16 * get_epsilon(dtype))


@pytest.mark.parametrize("eta", [1.5, 1 / 1.5, 1, np.linspace(0.5, 2, 500)], ids=np.size)
def test_refract_follows_snell_or_reflects_totally(dtype, eta):
    directions, normals = gs.Vec3((5 * DIRECTIONS).astype(dtype)), -NORMALS.astype(dtype)
    actual = directions.refract(normals, eta.astype(dtype) if np.ndim(eta) else eta).array
    assert actual.dtype == dtype
    assert_allclose(actual, compute_expected_direction(eta), atol=200 * get_epsilon(dtype))


def test_single_vectors():
    narrow = gs.Vec3(DIRECTIONS.astype(np.float32))
    assert narrow.reflect((0, 1, 1)).x.dtype == narrow.refract((0, 1, 1), 2).x.dtype == np.float32
    assert tuple(gs.Vec3(3, 0, -4).reflect((0, 0, 1))) == (3, 0, 4)
    assert_allclose(tuple(gs.Vec3(3, 0, -4).refract((0, 0, 1), 0.75)), (0.8, 0, -0.6))


def test_reflectance_of_arrays(dtype):
    eta = np.array([[0.5], [0.9], [1.001], [1.5], [40]], dtype)
    actual = gs.fresnel_reflectance(COSINES.astype(dtype), eta)
    assert actual.dtype == dtype
    expected = compute_expected_reflectance(COSINES, eta.astype(float))
    assert_allclose(actual, expected, rtol=3000 * get_epsilon(dtype))
    assert_array_equal(actual[0, abs(COSINES) < np.sqrt(0.75)], 1)


@pytest.mark.parametrize(
    ("cos_incident", "eta", "expected"),
    [(1, 1.5, 0.04), (-1, 1 / 1.5, 0.04), (0, 1.5, 1), (0, 0.5, 1), (0, 1, 0), (1e-30, 1, 0)],
)
def test_reflectance_at_the_limits(cos_incident, eta, expected):
    assert gs.fresnel_reflectance(cos_incident, eta) == pytest.approx(expected, abs=1e-15)


def test_gpu_arrays_stay_on_their_device():
    xp = gs.Sampler(1, device="cuda").xp
    directions, normals = gs.Vec3(xp.asarray(DIRECTIONS)), xp.asarray(NORMALS)
    for actual, expected in [
        (directions.reflect(normals).array, MIRRORED),
        (directions.refract(normals, 0.7).array, compute_expected_direction(0.7)),
        (
            gs.fresnel_reflectance(directions.dot(normals), 0.7),
            compute_expected_reflectance(COSINES, 0.7),
        ),
    ]:
        assert get_gpu_index(actual) is not None
        assert_allclose(gs.asnumpy(actual), expected, atol=1e-12)


@pytest.mark.parametrize("host", [False, True])
def test_diffuse_transmittance_is_reciprocal(host):
    """The hemispherical transmittance into glass is eta² times that out of it."""

    def compute_outputs(d, eta):
        transmittance = 1 - gs.fresnel_reflectance(d.z, eta)
        return transmittance, d.refract((0, 0, 1), eta).z < 0, d.reflect((0, 0, 1)).z

    sampler, options = gs.Sampler(3, device="cpu"), {"args": ([1.5, 1 / 1.5],), "host": host}
    estimate = sampler.mean(compute_outputs, gs.CosineHemisphere(), 10**5, **options)
    assert estimate.fused != host
    assert_within(estimate, [[0.908222, 0, -2 / 3], [0.908222 / 1.5**2, 1 - 1 / 1.5**2, -2 / 3]])


def test_directions_stay_unit_vectors_in_float32():
    def start(p, rng):
        p.direction, p.normal = rng.sample(gs.UniformSphere()), rng.sample(gs.UniformSphere())

    def step(p, rng, tallies):
        p.direction = p.direction.reflect(p.normal)
        p.stop(p.step_index == 200_000)

    state = gs.Sampler(4, device="cpu", dtype="float32").sample_walks(start, step, 16)
    assert_allclose(np.linalg.norm(state["direction"], axis=-1), 1, atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gs.fresnel_reflectance(30, 1.5), "cos_incident must be in .* not 30"),
        (lambda: gs.fresnel_reflectance(0.5, [1.5, 0]), "eta must be in .* not 0.0 in row 1"),
        (lambda: gs.Vec3(0, 0, 1).refract((0, 0, 1), -1), "eta must be a positive.* not -1"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_invalid_traced_eta_gives_nan():
    def find_nans(d):
        return np.isnan(gs.fresnel_reflectance(d.z, -d.z)), np.isnan(d.refract((0, 0, 1), -d.z).x)

    estimate = gs.Sampler(5, device="cpu").mean(find_nans, gs.CosineHemisphere(), 1000)
    assert_array_equal(estimate.value, 1)
