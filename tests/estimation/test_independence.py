"""Integrands that mix samples or draw random numbers are refused, and similar valid ones run."""

import itertools
import math
import random

import numpy as np
import pytest
from scipy import integrate, optimize, special

import gpusample as gs
from tests.support.helpers import assert_within

SPHERE, COSINE = gs.UniformSphere(), gs.CosineHemisphere()
RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _reseed():
    RNG.bit_generator.state = np.random.PCG64(0).state
    random.seed(0)


@pytest.fixture(params=[("cpu", False), ("cpu", True), ("cuda", False), ("numpy", False)], ids=str)
def compute_mean(request):
    device, host = request.param
    return lambda f, distribution=SPHERE, n=10**5, **options: gs.Sampler(1, device=device).mean(
        f, distribution, n, host=host, **options
    )


@pytest.mark.parametrize(
    "f",
    [
        lambda d: d.z**2 / np.linalg.norm(np.stack([d.x, d.y, d.z - 2])),
        lambda d: 1e-30 * d.z**2 * np.max([d.x, d.y]),
        lambda d: d.z + 0.01 * np.min([d.x, d.y]),
        lambda d: np.where(np.all([d.x > 0, d.y > 0]), d.z**2, 0),
        lambda d: d.z + np.all([d.x > 0.8, d.y > 0.3]),
        lambda d: d.z * np.any([d.x > 0.9999, d.y > 0.9999]),
        lambda d: np.where(d.z > 0.9999, d.z / d.z.max() * d.x.max(), 0),
        lambda d: d.z / np.max(d.z),
        lambda d: d.z - d.z.mean(),
        lambda d: np.roll(d.z, 1) * d.z,
        lambda d: d.z.cumsum(),
        lambda d: d.z / len(d.z),
        lambda d: np.linalg.norm(d.array),
        lambda d: np.random.default_rng(0).random(len(d.z)) < d.z,
        lambda d: RNG.random(len(d.z)) / np.linalg.norm([d.x, d.y]),
    ],
)
def test_mixing_samples_is_refused(compute_mean, f):
    with pytest.raises(ValueError, match="f mixes different samples"):
        compute_mean(f)


def test_mixing_rows_is_refused(compute_mean):
    with pytest.raises(ValueError, match="f mixes different samples"):
        compute_mean(lambda d, a: d.z * a / a.max(), args=([1, 2],))


def solve_kepler(d):
    """Newton's method stops when every sample has converged, which moves the last digits."""
    anomaly = np.asarray(d.z) + 2
    return optimize.newton(lambda x: x - 0.5 * np.sin(x) - anomaly, anomaly, tol=1e-7) - anomaly


def validate_then_square(d):
    if np.any(abs(d.z) > 1):
        raise ValueError
    return d.z**2


def overwrite_input(d):
    z = np.asarray(d.z)
    z *= z
    return z


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda d: np.linalg.norm([d.x, d.y], axis=0), np.pi / 4),
        (lambda d: np.all([d.x > 0, d.y > 0], axis=0), 1 / 4),
        (lambda d: np.exp(d.z - np.max(d.z)) * np.exp(np.max(d.z)), np.sinh(1)),
        (lambda d: special.j0(0 * d.z), 1),
        (validate_then_square, 1 / 3),
        (overwrite_input, 1 / 3),
        (solve_kepler, integrate.quad(lambda z: solve_kepler(gs.Vec3(0, 0, z)) / 2, -1, 1)[0]),
        (lambda d: RNG.normal(np.asarray(d.z) ** 2), 1 / 3),
        (lambda d: RNG.random(d.z.shape) < d.z, 1 / 4),
        (lambda d: (d.z**2, RNG.random(len(d.z)) < 0.01), [1 / 3, 0.01]),
    ],
)
def test_elementwise_functions_are_accepted(compute_mean, f, expected):
    assert_within(compute_mean(f), expected)


def test_rounding_noise_is_not_mistaken_for_mixing():
    def f(d):
        noise = np.finfo(float).eps * (len(d.z) % 3)  # as BLAS rounds by the array's length
        return (d.z + noise) - d.z

    assert abs(gs.Sampler(1, device="cpu").mean(f, SPHERE, 10**4).value) < 1e-15


class Noisy:
    def __call__(self, d):
        return self.flip() * d.z

    def flip(self):
        return random.choice([-1, 1])


@pytest.mark.parametrize(
    "f",
    [
        lambda d: RNG.random() < d.z,
        lambda d: d.dot(RNG.normal(size=3)),
        lambda d: d.z if RNG.random() < 0.5 else 0 * d.z,
        lambda d: special.j0(RNG.random() * d.z),
        lambda d: RNG.random(len(d.z)) + RNG.random(),
        lambda d: np.interp(d.z, [0, 1], RNG.random(2)),
        lambda d: gs.Sampler(RNG.integers(2**32), device="cpu").sample(gs.UnitCube(1))[0] * d.z,
        Noisy(),
    ],
)
def test_scalar_randomness_is_refused(compute_mean, f):
    with pytest.raises(ValueError, match=r"different values on each call.*UnitCube\(1\)"):
        compute_mean(f, COSINE)


@pytest.mark.parametrize("probability", [0.5, 0.01])
def test_array_randomness_is_refused_with_a_checkpoint(tmp_path, probability):
    sampler, path = gs.Sampler(1, device="cpu"), tmp_path / "job.json"
    with pytest.raises(ValueError, match=r"cannot be used with checkpoint=.*UnitCube"):
        sampler.mean(lambda d: RNG.random(len(d.z)) < probability, SPHERE, 10**4, checkpoint=path)
    assert (sampler.position, path.exists()) == (0, False)


def compute_cpu_mean(f, n, seed=1, **options):
    return gs.Sampler(seed, device="cpu").mean(f, SPHERE, n, **options)


@pytest.mark.parametrize(
    ("f", "n"),
    [
        (lambda d, source: special.j0(d.z) * (source.random() < 0.99) / 0.99, 10**5),
        (lambda d, source: special.j1(d.z) * (source.uniform() < 0.95), 10**4),
        (lambda d, source: source.random(len(d.z)) * (source.random() < 0.99), 10**5),
        (lambda d, source: source.normal(size=len(d.z)) + source.normal(0, 0.03), 10**6),
    ],
)
def test_rare_or_small_scalar_randomness_is_refused(f, n):
    for seed in range(10):
        with pytest.raises(ValueError, match="different values on each call"):
            compute_cpu_mean(f, n, seed, args=(np.random.default_rng(seed),))


@pytest.mark.parametrize("probability", [0.5, 0.05, 1e-3])
def test_array_randomness_is_accepted_for_every_seed(probability):
    for seed in range(10):
        estimate = compute_cpu_mean(lambda d: RNG.random(len(d.z)) < probability, 10**4, seed)
        assert_within(estimate, probability)


def compute_transmittance(d, **tolerances):
    rate = 1 + np.asarray(d.z)
    solution = integrate.solve_ivp(lambda t, y: -rate * y, (0, 1), np.ones(len(rate)), **tolerances)
    return solution.y[:, -1]


def test_solver_error_is_compared_with_the_standard_error():
    expected = (1 - math.exp(-2)) / 2
    assert_within(compute_cpu_mean(compute_transmittance, 10**4), expected)
    with pytest.raises(ValueError, match=r"tighten its tolerances.*rtol=1e-8, atol=1e-10"):
        compute_cpu_mean(compute_transmittance, 10**6)
    accurate = compute_cpu_mean(
        lambda d: compute_transmittance(d, rtol=1e-8, atol=1e-10), 10**6, rtol=0.1, min_n=1000
    )
    assert_within(accurate, expected)


def compute_clamped_root(z):
    return math.sqrt(z) if z > 0 else 0


@pytest.mark.parametrize("seed", range(8))
def test_vectorize_never_truncates_silently(seed):
    """Its dtype is that of a chunk's first value, and the second chunk is not the probe's."""
    try:
        estimate = compute_cpu_mean(lambda d: np.vectorize(compute_clamped_root)(d.z), 70_000, seed)
    except ValueError as error:
        assert "otypes=[float]" in str(error)  # noqa: PT017
    else:
        assert_within(estimate, 1 / 3)


@pytest.mark.parametrize("array_dtype", [np.float32, np.float64])
@pytest.mark.parametrize("host", [False, True])
def test_in_place_normalization_is_not_randomness(array_dtype, host):
    for vector in np.random.default_rng(0).normal(size=(30, 3)).astype(array_dtype):

        def project(d, normal=vector):
            normal /= np.linalg.norm(normal)
            residual = (
                1 - float(np.sum(normal.astype(float) ** 2)) if array_dtype is np.float64 else 0
            )
            return d.dot(normal) ** 2 + residual + 0 * np.interp(d.z, [-1, 0, 1], normal)

        assert_within(compute_cpu_mean(project, 1000, host=host), 1 / 3)


def test_tiny_changing_constant_is_not_rounding():
    counter = itertools.count(1)
    with pytest.raises(ValueError, match="different values on each call"):
        compute_cpu_mean(lambda d: 1e-30 * next(counter) * d.z, 1000)


def test_repeated_call_is_traced_once_and_still_detects_a_changing_constant():
    sampler, constants, calls = gs.Sampler(1, device="cpu"), [0.5], []

    def f(d):
        calls.append(None)
        return d.z * constants[len(calls) % len(constants)]

    for expected_call_count in (2, 3):
        sampler.mean(f, gs.CosineHemisphere(), 100)
        assert len(calls) == expected_call_count
    constants[:] = 0.25, 0.5
    with pytest.raises(ValueError, match="different values on each call"):
        sampler.mean(f, gs.CosineHemisphere(), 100)
