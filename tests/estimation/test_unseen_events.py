"""Outputs whose samples all agree: which are exact, and the error bound of the others."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import gpusample as gs
from gpusample.diagnosis import Diagnosis
from gpusample.estimation import unseen_events

SPHERE, COSINE = gs.UniformSphere(), gs.CosineHemisphere()
SAMPLE_COUNT = 1000


def compute_mean(f, distribution=SPHERE, n=SAMPLE_COUNT, dtype="float64", **options):
    return gs.Sampler(1, device="cpu", dtype=dtype).mean(f, distribution, n, **options)


def get_height(estimate):
    assert np.all(estimate.diagnosis_code == Diagnosis.NO_HITS)
    return estimate.stderr * estimate.n / 3


@pytest.mark.parametrize(
    ("f", "height"),
    [
        (lambda d: np.where(d.z < 0, (d + gs.Vec3(0, 0, 2)).normalized().z, 0), 1),
        (lambda d: np.where(d.z < 0, 50 * (d + gs.Vec3(0, 0, 1e9)).normalized().z, 0), 50),
        (lambda d: gs.Vec3(1, 0, 1.0 * (d.z < 0)).normalized().z, 1),
        (lambda d: (d.z < 0) * 1e9 * d.z / np.maximum(1e9 * d.z, 1), 1),
        (lambda d: np.where(d.z < 0, d.angle_to((0, 0, 1)), 0), 1),
        (lambda d: np.where(d.z < 0, np.exp(100 * d.z), 0), 1),
        (lambda d: np.where(d.z < 0, 100_000, 0), 1e5),
        (lambda d: np.where(d.z < 0, 1e5 * np.exp(-1e3 * (d.x + 1.1)), 0), 1e5),
        (lambda d: 7 * gs.Table(np.ones(3))[d.x] * (d.z < 0), 7),
        (lambda d: gs.UniformCone(0.1, axis=(0, 0, -1)).pdf(d), 31.9),
    ],
)
def test_height_has_scale_of_integrand(f, height, dtype):
    assert_allclose(get_height(compute_mean(f, COSINE, dtype=dtype)), height, rtol=0.1)


@pytest.mark.parametrize("host", [False, True])
@pytest.mark.parametrize(
    ("f", "args"),
    [
        (lambda d, albedo: albedo * np.maximum(d.z, 0), ([0, 1.0],)),
        (lambda d, albedo: np.sqrt(np.where(d.z > 0, albedo, 0) / (2 + d.x)), ([0, 1.0],)),
        (lambda d, is_on: is_on & (d.z > 0), ([False, True],)),
        (lambda d, is_on: np.where(is_on, d.z > 0, 0), ([False, True],)),
        (lambda d, depth: 1 - np.exp(-depth * np.maximum(d.z, 0)), ([0, 1.0],)),
        (lambda d: np.maximum(d.z, 0) * gs.Vec3(1.0, 0, 0), ()),
        (lambda d: (special.j0(d.z), 0.0), ()),
        (lambda d: (1j * special.j0(d.z), 0), ()),
    ],
)
def test_identically_zero_output_meets_rtol(f, args, host):
    estimate = compute_mean(f, n=2**18, rtol=0.01, min_n=2**16, args=args, host=host)
    assert np.all(estimate.converged)
    assert estimate.diagnosis is None
    assert_array_equal(estimate.stderr == 0, estimate.value == 0)


def test_rows_are_analyzed_separately(monkeypatch):
    monkeypatch.setattr(unseen_events, "_MAX_PROBE_VALUES", 500)
    heights = np.array([0, 5, 0, 1e3, 2, 0, 9])
    estimate = compute_mean(lambda d, height: height * (d.z > 2), args=(heights,))
    assert_allclose(estimate.stderr, heights * 3 / SAMPLE_COUNT)


def test_early_scalar_return_is_not_exact():
    def f(d):
        is_hit = np.asarray(d.z) > 2
        return d.z, (1.0 * is_hit if is_hit.any() else 0.0)

    assert get_height(compute_mean(f)[1]) == pytest.approx(1)


@pytest.mark.parametrize(
    ("f", "height"),
    [
        (lambda d: 1 + 1e9 * np.exp(1e8 * (d.z - 1)), 1e9),
        (lambda d: 1 - 1e3 * d.z**1e8, 1e3),
        (lambda d: 2 + 1e3 / np.cosh(1e8 * (d.z - 1)), 1e3),
        (lambda d: 1 / (1 + np.exp(1e8 * (d.z - 1))), 1),
        (lambda d: 1 + 1e3 / (1 + np.exp(1e8 * (1 - d.z))), 1e3),
        (lambda d: np.exp(np.exp(1e8 * (d.z - 1))), 1),
        (lambda d: -np.expm1(1e8 * (d.z - 1)), 1),
    ],
)
def test_peak_absorbed_by_rounding_has_no_hits(f, height, dtype):
    assert get_height(compute_mean(f, dtype=dtype)) == pytest.approx(height)


@pytest.mark.parametrize(
    "f",
    [
        lambda d: np.exp(d.z) * np.exp(-d.z),
        lambda d: np.cosh(d.z) ** 2 / (1 + np.sinh(d.z) ** 2),
        lambda d: 1 + 1e-30 * np.exp(d.z),
    ],
)
def test_smooth_constant_is_exact(f, dtype):
    assert compute_mean(f, dtype=dtype).diagnosis is None


def test_perfectly_sampled_exponential_is_exact(dtype):
    sampler = gs.Sampler(1, device="cpu", dtype=dtype)
    estimate = sampler.integrate(lambda d: np.exp(d.z - 20), gs.VonMisesFisher(1), SAMPLE_COUNT)
    assert estimate.diagnosis is None


def test_table_on_the_sampler_device(device):
    sampler = gs.Sampler(1, device=device, dtype="float32")
    table = gs.Table(sampler.xp.asarray([1.0, 2.0, 3.0]))
    estimate = sampler.mean(lambda d: 7 * table[3 * d.x] * (d.z > 2), SPHERE, SAMPLE_COUNT)
    assert get_height(estimate) == pytest.approx(7)


SKY = gs.EnvironmentMap(np.random.default_rng(0).random((8, 16)) + 0.1)
CONE = gs.UniformCone(0.3, axis=(0.6, 0, 0.8))
SUN = gs.UniformCone(1e-4)


def compute_integral(f, distribution, **options):
    return gs.Sampler(1, device="numpy").integrate(f, distribution, SAMPLE_COUNT, **options)


@pytest.mark.parametrize(
    ("f", "distribution", "expected"),
    [
        (lambda d: d.z * (d.z > 0), COSINE, np.pi),
        (lambda d: d.z > 0, gs.UniformHemisphere(), 2 * np.pi),
        (lambda d: d.dot((0.6, 0, 0.8)) > np.cos(0.3), CONE, 2 * np.pi * (1 - np.cos(0.3))),
        (lambda x: np.exp(-x / 2) * (x > 0), gs.Exponential(2), 2),
        (lambda d: 3 * COSINE.pdf(d), COSINE, 3),
        (lambda d: CONE.pdf(d), CONE, 1),
        (lambda d: SKY.lookup(d) * (SKY.pdf((0, 0, 1)) / SKY.lookup((0, 0, 1))), SKY, 1),
        (lambda d: gs.Mixture([COSINE, CONE]).pdf(d), gs.Mixture([COSINE, CONE]), 1),
    ],
)
def test_integrand_proportional_to_density_is_exact(f, distribution, expected):
    estimate = compute_integral(f, distribution)
    assert estimate.diagnosis is None
    assert estimate.stderr < 1e-14
    assert_allclose(estimate.value, expected, rtol=1e-14)


def test_density_of_each_row_is_exact():
    alphas = np.array([0.3, 0.5])
    estimate = compute_integral(
        lambda d, alpha: (gs.GGX(alpha).pdf(d), gs.GGX(alpha).pdf(d) * (d.x < 0.999999)),
        gs.GGX(alphas),
        args=(alphas,),
    )
    assert_array_equal(estimate.diagnosis_code, [[Diagnosis.NONE, Diagnosis.NO_HITS]] * 2)


@pytest.mark.parametrize(
    ("f", "distribution"),
    [
        (lambda d: d.z * (d.z > 1e-6), COSINE),
        (lambda d: d.z * (d.z > 0) * (d.x < 1 - 1e-9), COSINE),
        (lambda d: SKY.lookup(d) * (d.z < 1 - 1e-9), SKY),
        (lambda d: COSINE.pdf(d) + SUN.pdf(d), gs.Mixture([COSINE, SUN], [1, 1e-9])),
    ],
)
def test_step_inside_the_support_has_no_hits(f, distribution):
    assert compute_integral(f, distribution).diagnosis_code == Diagnosis.NO_HITS


def test_unsampled_pixel_of_another_color_has_no_hits():
    image = np.ones((8, 16, 3))
    image[4, 4] = (1e-6, 0, 0)
    sky = gs.EnvironmentMap(image)
    assert (compute_integral(sky.lookup, sky).diagnosis_code == Diagnosis.NO_HITS).all()
