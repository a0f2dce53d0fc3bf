"""A few outliers get a finite error if f / pdf is bounded, and an infinite one otherwise."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpusample as gs
from gpusample.diagnosis import Diagnosis
from tests.support.coverage_cases import LINE, SQUARE, compute_coverage

CENTERS = np.random.default_rng(1).uniform(0.05, 0.95, 40)


def compute_smith_lambda(cos, alpha):
    return (np.sqrt(1 + alpha**2 * (1 / cos**2 - 1)) - 1) / 2


def compute_scale_and_bias(m, view, alpha):
    """The weights of the split-sum table, for visible normals m. Both are at most 1."""
    light_cos, view_lambda = 2 * m.dot(view) * m.z - view.z, compute_smith_lambda(view.z, alpha)
    weight = (1 + view_lambda) / (1 + view_lambda + compute_smith_lambda(light_cos, alpha))
    weight, fresnel = np.where(light_cos > 0, weight, 0), (1 - m.dot(view)) ** 5
    return weight * (1 - fresnel), weight * fresnel


def test_split_sum_table_has_finite_errors():
    cos, alphas = np.linspace(0.1, 0.95, 8), np.linspace(0.05, 0.2, 4)[:, None] ** 2
    views = np.stack([np.sqrt(1 - cos**2), 0 * cos, cos], axis=-1)
    sampler = gs.Sampler(7, device="cpu", sequence="sobol", dtype="float32")
    normals, args = gs.GGXVisibleNormals(alphas, views), (gs.Vec3(views), alphas)
    table, expected = (
        sampler.mean(compute_scale_and_bias, normals, n, args=args) for n in (2**12, 2**18)
    )
    is_widened = table.diagnosis_code == Diagnosis.HEAVY_TAIL
    assert is_widened.mean() > 0.3
    assert (table.stderr < 0.004).all()
    assert (abs(table.value - expected.value) < 2 * table.stderr)[is_widened].mean() > 0.9


@pytest.mark.parametrize("host", [False, True])
def test_error_is_the_rule_of_three_for_the_peak(host):
    sampler, n = gs.Sampler(1, device="cpu"), 4096
    estimate = sampler.mean(lambda u: 5 - 1 / (u[0] + 1e-7), LINE, n, host=host)
    assert estimate.diagnosis_code == Diagnosis.HEAVY_TAIL
    assert_allclose(estimate.stderr, 3e7 / n, rtol=0.01)


def test_bounded_weight_is_covered():
    kappa = np.full(100, 5.0)
    estimate = gs.Sampler(1, device="cpu").integrate(lambda d: 1, gs.VonMisesFisher(kappa), 2**14)
    assert np.isfinite(estimate.stderr).all()
    assert compute_coverage(estimate, 4 * np.pi) > 0.95


@pytest.mark.parametrize(
    "f",
    [
        lambda u, c: u[0] ** -0.99,
        lambda u, c: 1e9 - abs(u[0] - c) ** -0.99,
        lambda u, c: ((u[0] - c) % 1) ** -0.99,
        lambda u, c: (u[0] + 1 - u[1]) ** -1.98,
        lambda u, c: np.hypot(u[0], u[1] - c) ** -1.98,
        lambda u, c: np.hypot(u[0] - c, u[1] - c * c) ** -1.98,
        lambda u, c: 300 * (u[1] < 1e-3) + abs(u[0] - c) ** -0.99,
        lambda u, c: 1 / (u[1] + 1e-5) + abs(u[0] - c) ** -0.99,
    ],
)
def test_singularity_has_infinite_error(f):
    estimate = gs.Sampler(1, device="numpy").mean(f, SQUARE, 4096, args=(CENTERS,))
    assert np.isinf(estimate.stderr).mean() >= 0.95


def test_function_that_refuses_the_search_has_infinite_error():
    def f(u):
        assert np.asarray(u[0]).dtype == np.float32
        return 1 / (u[0] + 1e-7)

    assert gs.Sampler(1, device="cpu", dtype="float32").mean(f, LINE, 4096).stderr == np.inf


def test_peak_does_not_depend_on_other_rows():
    def estimate_errors(offsets):
        sampler = gs.Sampler(1, device="numpy")
        return sampler.mean(lambda u, c: 1 / (u[0] + c), LINE, 4096, args=(offsets,), shared=True)

    assert_array_equal(estimate_errors([0, 1e-7]).stderr[1], estimate_errors([1e-7]).stderr)
