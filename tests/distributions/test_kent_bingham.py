"""`Kent`, `Bingham`, `MatrixFisher` and their von Mises angle, against SciPy and mpmath."""

import math

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats
from scipy.spatial.transform import Rotation

import gpusample as gs
from gpusample.distributions import von_mises
from tests.support.directional import CDF_TOLERANCES, MATRIX, build_probabilities, compute_cdf
from tests.support.helpers import assert_within, draw, get_epsilon

PI = np.pi


def compute_azimuth_cdf(sin, cos, concentration):
    """Return the CDF on [-π/2, π/2] of the density exp(-k sin² φ)."""
    angles = np.arctan2(sin.astype(float), cos.astype(float))
    return compute_cdf(
        lambda x: math.exp(-concentration * math.sin(x) ** 2), angles, -PI / 2, PI / 2
    )


@pytest.mark.parametrize("concentration", [0, 1e-9, 0.3, 2.68, 7.65, 21, 300, 1e6, 4e12])
def test_von_mises_angle_inverts_cdf(concentration, dtype):
    centered = build_probabilities(dtype) - dtype(0.5)
    sin, cos = von_mises.invert_half_circle(centered, dtype(concentration))
    actual = compute_azimuth_cdf(sin, cos, concentration)
    assert_allclose(actual, centered + 0.5, rtol=0, atol=CDF_TOLERANCES[dtype])


def test_von_mises_angle_matches_scipy():
    u = np.linspace(0.001, 0.999, 999)[:, None]
    concentrations = np.geomspace(0.01, 80, 40)
    angles = np.unwrap(np.arctan2(*von_mises.invert_circle(u, concentrations)), axis=0)
    # SciPy's CDF continues to increase beyond π, by 1 in each period.
    assert abs(stats.vonmises.cdf(2 * angles, concentrations / 2) / 2 - 0.25 - u).max() < 1e-8


@pytest.mark.parametrize(
    ("kappa", "beta"),
    [(0, 0), (0, 5), (3, 1), (20, 10), (30, 200), (1e4, 4999), (1e12, 5e11), (1e12, 1e3)],
)
def test_kent_inverts_marginal_and_conditional_cdfs(kappa, beta, dtype):
    u = build_probabilities(dtype)
    d = gs.Kent(kappa, beta).warp(np.stack([np.full_like(u, 0.2), u], axis=1))
    assert_allclose(np.linalg.norm(d.astype(float), axis=1), 1, rtol=4 * get_epsilon(dtype))
    radius = np.hypot(d[:, 0], d[:, 1]).astype(float)
    peak = max(1 - kappa / (2 * beta), 0) if beta else 0

    def compute_marginal(theta):
        sin, versine = math.sin(theta), 2 * math.sin(theta / 2) ** 2
        exponent = (2 * beta - kappa) * (versine - peak) - beta * (versine**2 - peak**2)
        return sin * math.exp(exponent) * special.i0e(beta * sin * sin)

    cdf = compute_cdf(compute_marginal, np.arctan2(radius, d[:, 2]), 0, PI, math.acos(1 - peak))
    assert_allclose(cdf, u, rtol=0, atol=2 * CDF_TOLERANCES[dtype])
    conditional = compute_azimuth_cdf(d[6:7, 1], d[6:7, 0], 2 * beta * radius[6] ** 2)
    assert conditional == pytest.approx(0.9, abs=CDF_TOLERANCES[dtype])


@pytest.mark.parametrize(("kappa", "beta"), [(1e-3, 0), (3, 1), (5, 30), (900, 400), (1e12, 1e11)])
@mp.workdps(40)
def test_kent_logpdf_matches_bessel_series(kappa, beta):
    half = mp.mpf(0.5)
    terms = (
        mp.gamma(j + half) / mp.factorial(j) * (2 * mp.mpf(beta) / kappa) ** (2 * j)
        * mp.besseli(2 * j + half, kappa)
        for j in range(20 if kappa > 1e6 else 110)
    )  # fmt: skip
    log_mass = mp.log(2 * mp.pi * mp.sqrt(2 / mp.mpf(kappa)) * mp.fsum(terms))
    distribution = gs.Kent(kappa, beta)
    d = np.vstack([draw(distribution, 5), [(0, 0, -1), (0, 1, 0), (1, 2, 3)]])
    units = ([x / mp.norm(row) for x in row] for row in d.tolist())
    expected = [float(kappa * z + beta * (x * x - y * y) - log_mass) for x, y, z in units]
    assert_allclose(distribution.logpdf(d), expected, rtol=1e-12, atol=1e-12)


def test_kent_without_beta_matches_von_mises_fisher():
    expected = draw(gs.VonMisesFisher(7, axis=(1, 2, -3)), 1000)
    assert_allclose(draw(gs.Kent(7, 0, axis=(1, 2, -3)), 1000), expected, rtol=0, atol=1e-7)


def test_kent_follows_per_sample_axis_and_tangent():
    frames = Rotation.random(50, rng=1).as_matrix()
    axis, tangent = frames[..., 2], frames[..., 0]
    rotated, local = gs.Kent(9, 4, axis=3 * axis, tangent=tangent + axis), gs.Kent(9, 4)
    expected = np.einsum("nij,nj->ni", frames, draw(local, 50))
    assert_allclose(draw(rotated), expected, atol=1e-14)
    assert_allclose(rotated.pdf(expected), local.pdf(draw(local, 50)), rtol=1e-13)


@pytest.mark.parametrize("k", [(0, 0), (0, 40), (3, 8), (25, 25), (1, 1e12), (1e12, 1e12)])
def test_bingham_inverts_marginal_cdf(k, dtype):
    u = build_probabilities(dtype)
    d = gs.Bingham(-np.diag([0, *k])).warp(np.stack([u[::-1], u], axis=1)).astype(float)
    assert_allclose(np.linalg.norm(d, axis=1), 1, rtol=4 * get_epsilon(dtype))

    def compute_marginal(z):
        return math.exp(-k[1] * z * z) * special.i0e(k[0] * (1 - z * z) / 2)

    cdf = compute_cdf(compute_marginal, -d[:, 2], -1, 1)
    assert_allclose(cdf, u, rtol=0, atol=CDF_TOLERANCES[dtype])


def test_bingham_matches_lebedev_quadrature():
    matrix, (points, weights) = MATRIX + MATRIX.T, integrate.lebedev_rule(131)
    density = np.exp(np.einsum("in,ij,jn->n", points, matrix, points))
    density /= density @ weights
    assert_allclose(gs.Bingham(matrix + 7 * np.eye(3)).pdf(2 * points.T), density, rtol=1e-12)
    estimate = gs.Sampler(1).mean(lambda d: np.outer(d, d), gs.Bingham(matrix), 10**6)
    assert_within(estimate, (points * density * weights) @ points.T)


@pytest.mark.parametrize("kappa", [-1e12, -50, 0, 2, 800, 1e12])
def test_bingham_logpdf_matches_watson_normalizer(kappa):
    with mp.workdps(40):
        log_mass = mp.log(4 * mp.pi * mp.hyp1f1(0.5, 1.5, kappa))
        expected = [float(kappa - log_mass), float(-log_mass)]
    actual = gs.Bingham(np.diag([0, kappa, 0])).logpdf([(0, -1, 0), (1, 0, 1)])
    assert_allclose(actual, expected, rtol=1e-13)


@pytest.mark.parametrize("kappa", [-1e11, -300, -1, 0, 1e-9, 4, 900, 1e11])
def test_matrix_fisher_logpdf_matches_isotropic_normalizer(kappa):
    """A negative κ gives a negative determinant."""
    with mp.workdps(60):
        log_mass = kappa + mp.log(mp.besseli(0, 2 * kappa) - mp.besseli(1, 2 * kappa))
        expected = [float(3 * kappa - log_mass), float(-kappa - log_mass)]
    actual = gs.MatrixFisher(kappa * np.eye(3)).logpdf([(-1, 0, 0, 0), (0, 1, 1, 0)])
    assert_allclose(actual, expected, rtol=1e-13, atol=1e-14)


@pytest.mark.parametrize("matrix", [MATRIX, -MATRIX, np.outer([1, 2, 0], [0, 3, -1])])
def test_matrix_fisher_matches_euler_angle_quadrature(matrix):
    cos, weights = np.polynomial.legendre.leggauss(32)
    turns = np.arange(48) * (2 * PI / 48)
    angles = np.stack(np.meshgrid(turns, np.arccos(cos), turns), axis=-1).reshape(-1, 3)
    rotations = Rotation.from_euler("ZYZ", angles).as_matrix()
    weights = np.repeat(weights, 48**2) / (2 * 48**2)
    density = np.exp((matrix * rotations).sum(axis=(1, 2)))
    density /= density @ weights
    distribution = gs.MatrixFisher(matrix, form="matrix")
    assert_allclose(distribution.pdf(rotations[::97]), density[::97], rtol=1e-11)
    samples = draw(distribution, 200_000)
    error = samples.mean(axis=0) - np.tensordot(density * weights, rotations, 1)
    assert (abs(error) < 4.5 * stats.sem(samples)).all()


@pytest.mark.parametrize(
    "s", [(0, 0, 0), (5, 2, -1), (40, 40, -40), (300, 0, 0), (1e12, 3, 1), (1e12, 1e12, 1e12)]
)
def test_matrix_fisher_inverts_marginal_cdf(s, dtype):
    u = build_probabilities(dtype)
    q = gs.MatrixFisher(np.diag(s)).warp(np.stack([u, u[::-1], u], axis=1)).astype(float)
    assert_allclose(np.linalg.norm(q, axis=1), 1, rtol=4 * get_epsilon(dtype))

    def compute_marginal(angle):
        sin, cos = math.sin(angle), math.cos(angle)
        factors = special.i0e([(s[1] + s[2]) * cos * cos, (s[1] - s[2]) * sin * sin])
        return sin * cos * math.exp(-2 * (s[0] + s[2]) * sin * sin) * factors.prod()

    angles = np.arctan2(np.hypot(q[:, 2], q[:, 3]), np.hypot(q[:, 0], q[:, 1]))
    cdf = compute_cdf(compute_marginal, angles, 0, PI / 2)
    assert_allclose(cdf, u, rtol=0, atol=CDF_TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: gs.Kent(-1, 0), r"kappa must be in \[0, 1e\+12\], not -1"),
        (lambda: gs.Kent(1, np.nan), "beta must be in .* not nan"),
        (lambda: gs.Kent([1, 2], 0), r"kappa must be one constant, not an array of shape \(2,\)"),
        (lambda: gs.Kent(1, 0, tangent=[(1, 0, 0), (0, 0, 2)]), "tangent must be .* in row 1"),
        (lambda: gs.Bingham(MATRIX), r"symmetric, not 6.0 at index \(0, 1\) and 7.0 at \(1, 0\)"),
        (lambda: gs.Bingham(np.eye(4)), r"matrix must be .* 3, 3\), not shape \(4, 4\)"),
        (lambda: gs.MatrixFisher(np.diag([1, np.inf, 1])), r"not inf at index \(1, 1\)"),
        (lambda: gs.MatrixFisher(np.ones((2, 3, 3))), "one constant 3 × 3 matrix, not an array"),
        (
            lambda: gs.Sampler(1).mean(lambda u: gs.Kent(u[0], 0).warp(u), gs.UnitCube(2), 99),
            "kappa must be one constant, .* Kent builds a table",
        ),
    ],
)
def test_invalid_arguments_raise(construct, message):
    with pytest.raises(ValueError, match=message):
        construct()
