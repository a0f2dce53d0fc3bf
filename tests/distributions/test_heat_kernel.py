"""`IsotropicGaussianRotation`, against the series of characters."""

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.spatial.transform import Rotation

import gpusample as gs
from tests.support.directional import CDF_TOLERANCES, build_probabilities
from tests.support.helpers import assert_within, draw, get_epsilon


def compute_angle_cdf(angle, sigma):
    if sigma < 1e-5:
        return stats.maxwell.cdf(angle / sigma)
    degree = np.arange(int(10 / sigma) + 3)[:, None]
    integrals = angle * (np.sinc(degree * angle / np.pi) - np.sinc((degree + 1) * angle / np.pi))
    weights = (2 * degree + 1) * np.exp(-degree * (degree + 1) * sigma**2 / 2)
    return (weights * integrals).sum(axis=0) / np.pi


def test_angle_inverts_cdf_for_each_sigma(dtype):
    sigmas = np.array([1e-30, 1e-6, 0.01, *np.geomspace(0.1, 10, 60), 1e30], dtype)
    u = build_probabilities(dtype)
    q = gs.IsotropicGaussianRotation(sigmas[:, None]).warp(np.stack([u, u, u[::-1]], axis=1))
    q = q.astype(float)
    assert_allclose(np.linalg.norm(q, axis=-1), 1, rtol=4 * get_epsilon(dtype))
    angles = 2 * np.arctan2(np.linalg.norm(q[..., 1:], axis=-1), q[..., 0])
    for sigma, row in zip(sigmas.tolist(), angles, strict=True):
        assert_allclose(compute_angle_cdf(row, sigma), u, rtol=0, atol=CDF_TOLERANCES[dtype])


@pytest.mark.parametrize("sigma", [0.09, 0.5, 1, 1.0001, 2, 10])
def test_logpdf_matches_series(sigma):
    angles = [1e-30, 1e-9, 0.01, 1, 3, np.pi]
    q = [(np.cos(x / 2), 0, np.sin(x / 2), 0) for x in angles]
    with mp.workdps(30 + 3 / sigma**2):  # The terms cancel to exp(-π² / 2σ²).
        odd_numbers = range(1, int(30 / sigma + 8 / sigma**2) + 3, 2)
        weights = {n: n * mp.exp((1 - n * n) * mp.mpf(sigma) ** 2 / 8) for n in odd_numbers}
        halves = [mp.mpf(x) / 2 for x in angles]
        series = (
            mp.fsum(w * mp.sin(n * x) for n, w in weights.items()) / mp.sin(x) for x in halves
        )
        expected = [float(mp.log(x)) for x in series]
    distribution = gs.IsotropicGaussianRotation(sigma)
    assert_allclose(distribution.logpdf(q), expected, rtol=1e-14, atol=1e-14)
    assert_allclose(distribution.pdf(q), np.exp(expected), rtol=1e-12)


@pytest.mark.parametrize("sigma", [1e-9, 1e-30, 1e-150])
def test_narrow_logpdf_is_gaussian(sigma):
    vectors = np.array([[0, 0, 0], [1, -2, 2], [0, 1e3, 0]])
    expected = stats.norm.logpdf(vectors).sum(axis=1) - 3 * np.log(sigma) + np.log(8 * np.pi**2)
    q = np.column_stack([np.ones(3), sigma * vectors / 2])
    assert_allclose(gs.IsotropicGaussianRotation(sigma).logpdf(q), expected, rtol=1e-12)


def test_mean_trace_decays_with_sigma(dtype):
    sigmas = np.array([0.05, 0.7, 1.5, 10])
    distribution = gs.IsotropicGaussianRotation(sigmas)
    estimate = gs.Sampler(1, dtype=dtype).mean(lambda q: 4 * q.w**2 - 1, distribution, 400_000)
    assert_within(estimate, 3 * np.exp(-(sigmas**2)))


def test_composition_adds_variances():
    first, second = (
        draw(gs.IsotropicGaussianRotation(s), 20_000, i) for i, s in enumerate((0.6, 0.8))
    )
    angles = Rotation.from_quat(gs.compose(first, second), scalar_first=True).magnitude()
    assert stats.kstest(angles, lambda x: compute_angle_cdf(x, 1.0)).pvalue > 1e-3


def test_invalid_sigma_names_row():
    with pytest.raises(ValueError, match=r"sigma must be in \[0, inf\), not -0.1 in row 2"):
        gs.IsotropicGaussianRotation([0, 1, -0.1])
