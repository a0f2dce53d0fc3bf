"""`UniformRotation`, against SciPy and mpmath."""

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

import gpusample as gs
from tests.support.helpers import assert_within, draw, get_epsilon

PI = np.pi


@pytest.mark.parametrize("scalar_first", [True, False])
def test_max_angle_matches_scipy_magnitude(device, dtype, scalar_first):
    options = {"device": device, "dtype": dtype}
    q = draw(gs.UniformRotation(max_angle=0.1, scalar_first=scalar_first), 500, **options)
    rotations = Rotation.from_quat(q.astype(float), scalar_first=scalar_first)
    assert 0.09 < rotations.magnitude().max() <= 0.1 + get_epsilon(dtype)
    matrices = draw(gs.UniformRotation(max_angle=0.1, form="matrix"), 500, **options)
    assert_allclose(matrices, rotations.as_matrix(), rtol=0, atol=3 * get_epsilon(dtype))


def test_matrix_and_canonical_forms_give_same_rotations(device, dtype):
    q, canonical, matrices = (
        draw(gs.UniformRotation(**form), 999, device=device, dtype=dtype)
        for form in ({}, {"canonical": True}, {"form": "matrix"})
    )
    assert_array_equal(canonical, np.where(q[:, :1] < 0, -q, q))
    expected = Rotation.from_quat(q.astype(float), scalar_first=True).as_matrix()
    assert_allclose(matrices, expected, rtol=0, atol=8 * get_epsilon(dtype))


def test_angle_moments_match_haar_measure(device, dtype):
    sampler = gs.Sampler(2, device=device, dtype=dtype)

    def compute_angle(q):
        return 2 * np.arctan2(np.sqrt(q.x**2 + q.y**2 + q.z**2), abs(q.w))

    estimate = sampler.mean(
        lambda q: (compute_angle(q), compute_angle(q) < PI / 2), gs.UniformRotation(), 200_000
    )
    assert_within(estimate, [PI / 2 + 2 / PI, 0.1816901138])
    small = gs.UniformRotation(max_angle=PI / 6)
    assert_within(sampler.mean(compute_angle, small, 200_000), 0.3920986189)
    assert sampler.integrate(lambda q: 1, small, 10).value == pytest.approx(
        (PI / 6 - 0.5) / PI, 1e-14
    )


@pytest.mark.usefixtures("on_device")
@mp.workdps(150)
def test_max_angle_cdf_is_accurate_over_full_range(dtype):
    quantiles = np.array([0, 2.0**-32, 1e-3, 0.3, 0.77, 0.999, 1], dtype)
    u = np.stack([quantiles, quantiles, quantiles[::-1]], axis=1)
    for max_angle in (1e-25, 1e-4, 0.3, 1.5, 3.0, PI):
        distribution = gs.UniformRotation(max_angle=max_angle)
        q = gs.asnumpy(distribution.warp(u))
        assert_allclose(np.linalg.norm(q.astype(float), axis=1), 1, rtol=3 * get_epsilon(dtype))
        total_mass = max_angle - mp.sin(max_angle)
        for quantile, (w, *vector) in zip(quantiles.tolist(), q.tolist(), strict=True):
            angle = 2 * mp.atan2(mp.norm(vector), w)
            assert (
                abs((angle - mp.sin(angle)) / total_mass - quantile)
                <= 20 * get_epsilon(dtype) * quantile
            )
        if max_angle > 1e-12:
            assert_allclose(
                gs.asnumpy(distribution.pdf(q)),
                float(mp.pi / total_mass),
                rtol=4 * get_epsilon(dtype),
            )


@pytest.mark.parametrize("form", [{}, {"scalar_first": False}, {"form": "matrix"}])
def test_pdf_is_zero_above_max_angle(form):
    rotations = Rotation.random(2000, rng=1)
    x = rotations.as_matrix() if "form" in form else rotations.as_quat(scalar_first=not form)
    expected = np.where(rotations.magnitude() < 2.9, PI / (2.9 - np.sin(2.9)), 0)
    assert_allclose(gs.UniformRotation(max_angle=2.9, **form).pdf(x), expected, rtol=1e-14)
    assert_array_equal(gs.UniformRotation(**form).pdf(x), np.ones(2000))


@pytest.mark.parametrize("diagonal", [(0, 0, 0), (1, 1, -1), (-1, -1, -1), (2, 2, 2), (1, 1, 0)])
@pytest.mark.parametrize("form", ["quaternion", "matrix"])
def test_density_rejects_matrices_that_are_not_rotations(diagonal, form):
    uniform = gs.UniformRotation(form=form)
    for evaluate in (uniform.pdf, gs.Mixture([uniform]).logpdf):
        with pytest.raises(ValueError, match=r"x must be a rotation matrix.* in row 1"):
            evaluate(np.array([np.eye(3), np.diag(diagonal)]))


@pytest.mark.parametrize("form", ["quaternion", "matrix"])
def test_density_takes_quaternions_and_matrices_in_either_form(form):
    rotations, matrix = Rotation.random(3, rng=1), np.arange(9.0).reshape(3, 3)
    fisher = gs.MatrixFisher(matrix, form=form, scalar_first=False)
    expected = (rotations.as_matrix() * matrix).sum(axis=(1, 2)) - np.trace(matrix)
    for x in (rotations.as_quat(), rotations.as_matrix()):
        assert_allclose(fisher.logpdf(x) - fisher.logpdf(np.eye(3)), expected, atol=1e-12)


@pytest.mark.parametrize("host", [False, True])
def test_density_takes_a_matrix_in_an_integrand(host):
    noise = gs.IsotropicGaussianRotation(1.0)

    def evaluate_half_turn(d):
        return noise.pdf(2 * np.outer(d, d) - np.eye(3))

    estimate = gs.Sampler(1, device="cpu").mean(
        evaluate_half_turn, gs.UniformSphere(), 9, host=host
    )
    assert estimate.fused != host
    assert_allclose(estimate.value, noise.pdf((0, 1, 0, 0)))


@pytest.mark.parametrize("layout", ["wxyz", "xyzw", "Quat", "matrix"])
@pytest.mark.parametrize("count", [None, 50])
def test_mean_is_applied_after_noise(layout, count):
    rotation, scalar_first = Rotation.random(count, rng=1), layout == "wxyz"
    mean = {
        "matrix": rotation.as_matrix(),
        "Quat": gs.Quat(rotation.as_quat(scalar_first=True)),
    }.get(layout, 3 * rotation.as_quat(scalar_first=scalar_first))
    options = {"max_angle": 0.2, "scalar_first": scalar_first}
    centered = gs.UniformRotation(mean=mean, canonical=True, **options)
    noise = draw(gs.UniformRotation(**options), 50, device="numpy")
    expected = rotation * Rotation.from_quat(noise, scalar_first=scalar_first)
    samples = draw(centered, 50, device="numpy")
    assert_allclose(
        samples, expected.as_quat(canonical=True, scalar_first=scalar_first), atol=1e-14
    )
    assert_allclose(centered.pdf(samples), PI / (0.2 - np.sin(0.2)))
    assert not centered.pdf(noise).any()


def test_narrow_logpdf_does_not_overflow():
    actual = gs.UniformRotation(max_angle=1e-200).logpdf([(1, 0, 4e-201, 0), (1, 0, 6e-201, 0)])
    assert_allclose(actual, [np.log(6 * PI) + 600 * np.log(10), -np.inf])


@pytest.mark.parametrize(
    ("mean", "message"),
    [
        ([(1, 0, 0, 0), (0, 0, 0, 0)], "mean must be finite and not zero, .* in row 1"),
        (-np.eye(3), "mean must be a rotation matrix"),
        ((0, 0, 1), r"mean must be .* \(..., 4\) or \(..., 3, 3\)"),
    ],
)
def test_invalid_mean_raises(mean, message):
    with pytest.raises(ValueError, match=message):
        gs.UniformRotation(max_angle=1, mean=mean)
