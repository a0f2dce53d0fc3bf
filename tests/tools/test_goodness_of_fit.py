"""`check` passes correct distributions and fails incorrect ones."""

import numpy as np
import pytest
from scipy import stats
from scipy.spatial.transform import Rotation

import gpusample as gs
from tests.support.distributions import build_distributions

PI = np.pi
SUN = gs.UniformCone(0.00465, axis=(1, 2, 3))
EXTREME = {
    "narrow cone": gs.UniformCone(1e-4),
    "narrow fisher": gs.VonMisesFisher(1e15),
    "forward phase": gs.HenyeyGreenstein(0.999),
    "sun and sky": gs.Mixture([SUN, gs.CosineHemisphere()], [1, 4]),
    "tiny rotation": gs.UniformRotation(max_angle=1e-3, scalar_first=False),
}


@pytest.mark.parametrize("name", build_distributions())
def test_built_in_distributions_pass(device, dtype, name):
    distribution = (build_distributions() | build_distributions((0.0015, 0.3, -1)))[name]
    result = gs.check(distribution, 40_000, device=device, dtype=dtype, significance=1e-4)
    assert result.passed, result


@pytest.mark.parametrize("name", EXTREME)
def test_extreme_parameters_pass(name, dtype):
    assert gs.check(EXTREME[name], 100_000, dtype=dtype).passed


def make_sliver(width):
    rotation = Rotation.from_rotvec((0.4, -1.1, 0.7))
    return gs.SphericalTriangle(*rotation.apply([(0, 0, 1), (1, 0, 1), (1, width, 1)]))


class Ring(gs.DirectionLaw):
    """Uniform samples, but a density that varies about the ring by the factor `tilt`."""

    def __init__(self, width, tilt=0.0):
        self.width, self.tilt = width, tilt

    def transform(self, u):
        z, azimuth = 0.5 + self.width * (u[1] - 0.5), 2 * PI * u[0]
        return np.sqrt(1 - z * z) * np.cos(azimuth), np.sqrt(1 - z * z) * np.sin(azimuth), z

    def density(self, d):
        is_inside = abs(d.z - 0.5) <= self.width / 2
        return is_inside * (1 + self.tilt * d.x) / (2 * PI * self.width)


@pytest.mark.parametrize(
    ("distribution", "dtype"),
    [
        (gs.Reflected(gs.UniformCone(1e-5), (0.6, 0, 0.8)), "float32"),
        (gs.VonMisesFisher(1e12, axis=(1, 2, 3)), "float32"),
        (gs.UniformCone(1e-9, axis=(1, 2, 3)), "float32"),
        (gs.UniformCone(1e-14, axis=(1, 2, 3)), "float64"),
        (make_sliver(1e-9), "float32"),
        (Ring(1e-5), "float32"),
    ],
)
@pytest.mark.parametrize("device", ["numpy"])
def test_distribution_near_the_resolution_of_its_dtype_passes(distribution, dtype, device):
    result = gs.check(distribution, 40_000, device=device, dtype=dtype)
    assert result.passed, result


@pytest.mark.parametrize("width", [1e-6, 1e-9])
def test_density_of_a_sliver_integrates_to_one(width):
    result = gs.check(make_sliver(width), 40_000, device="numpy", dtype="float64")
    assert result.passed, result
    assert result.mass == pytest.approx(1, abs=0.02)


def test_incorrect_density_on_a_thin_ring_fails():
    assert gs.check(Ring(1e-5, tilt=0.2), 40_000, device="numpy", dtype="float64").pvalue < 1e-9


def test_pvalues_are_uniform_under_null_hypothesis():
    distribution = gs.UniformCone(1.0, axis=(1, 2, 3))
    pvalues = [gs.check(distribution, 20_000, seed=seed).pvalue for seed in range(100)]
    assert stats.kstest(pvalues, "uniform").pvalue > 1e-3


class UniformTheta(gs.UniformSphere):
    def inverse(self, u):
        return gs.Polar(theta=PI * u)


class EulerAngles(gs.RotationLaw):
    def transform(self, u):
        a, b, c = PI * u[0], PI / 2 * u[1], PI * u[2]  # half-angles about z, y and z
        return (
            *(np.cos(b) * np.cos(a + c), np.sin(b) * np.sin(c - a)),
            *(np.sin(b) * np.cos(c - a), np.cos(b) * np.sin(a + c)),
        )

    def density(self, q):
        return 1.0


class AxisPlusBall(gs.DirectionLaw):
    draws = 3

    def __init__(self, power):
        self.power = power

    def transform(self, u):
        return (gs.UniformSphere().warp(u[:2]) * np.cbrt(u[2]) + (0, 0, 1)).normalized()

    def density(self, d):
        return (self.power + 1) / (2 * PI) * np.maximum(d.z, 0) ** self.power


class Unnormalized(gs.CosineHemisphere):
    def profile(self, angle):
        return 1.05 * super().profile(angle)


class MismatchedKappa(gs.VonMisesFisher):
    def profile(self, angle):
        return gs.VonMisesFisher(self.kappa * 1.05).profile(angle)


@pytest.mark.parametrize(
    "distribution",
    [UniformTheta(), EulerAngles(), AxisPlusBall(1), Unnormalized(), MismatchedKappa(1e6)],
)
def test_incorrect_distributions_fail(distribution):
    result = gs.check(distribution)
    assert not result.passed
    assert result.pvalue < 1e-9
    assert "FAILED" in repr(result)
    assert "FAILED" in result._repr_html_()


def test_axis_plus_ball_has_cubed_cosine_density(device):
    assert gs.check(AxisPlusBall(3), 50_000, device=device).passed


@pytest.mark.parametrize(
    ("transform", "reason"),
    [
        (lambda d: d * np.sqrt(d.z), "not finite"),
        (lambda d: d * 1.01, "do not have length 1"),
        (lambda d: d, "where the density is not positive"),
    ],
)
def test_sample_defects_are_reported(transform, reason):
    class Defective(AxisPlusBall):
        def transform(self, u):
            return transform(gs.UniformSphere().warp(u[:2]))

    assert reason in gs.check(Defective(1), 10_000).reason
