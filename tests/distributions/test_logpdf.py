"""`logpdf`: agreement with `pdf`, accuracy where `pdf` is out of range, and users' hooks."""

import mpmath as mp
import numpy as np
import pytest

import gpusample as gs
from tests.support.distributions import Linear, build_distributions, build_walk_distributions

DISTRIBUTIONS = build_distributions() | build_walk_distributions()


@pytest.mark.parametrize("device", ["numpy"])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_logpdf_is_the_logarithm_of_pdf(name, on_device):
    distribution = DISTRIBUTIONS[name]
    samples = gs.Sampler(seed=3, device="numpy", dtype="float64").sample(distribution, 50)
    others = samples.mT if samples.ndim == 3 else -1.25 * samples  # Many are outside the support.
    x = np.concatenate([samples, others])
    with np.errstate(divide="ignore"):
        expected = np.log(distribution.pdf(x))
    np.testing.assert_allclose(distribution.logpdf(x), expected, rtol=1e-12, atol=1e-12)


def make_direction(theta):
    return (np.sin(theta), 0.0, np.cos(theta))


def get_polar_angle(d):
    return mp.atan2(mp.hypot(d[0], d[1]), d[2])


def compute_von_mises_fisher(kappa, d):
    exponent = -2 * kappa * mp.sin(get_polar_angle(d) / 2) ** 2
    return kappa * mp.exp(exponent) / (-2 * mp.pi * mp.expm1(-2 * kappa))


def compute_power_cosine(exponent, max_angle, d):
    mass = 2 * mp.pi * (1 - mp.cos(max_angle) ** (exponent + 1)) / (exponent + 1)
    theta = get_polar_angle(d)
    return mp.cos(theta) ** exponent / mass if theta <= max_angle else 0


def compute_coned_cosine(angle, d):
    rate = mp.pi / (2 * angle)
    mass = 2 * mp.pi * (rate * mp.sin(angle) - 1) / (rate**2 - 1)
    return mp.cos(rate * min(get_polar_angle(d), angle)) / mass * (get_polar_angle(d) < angle)


def compute_cone(angle, d):
    return (get_polar_angle(d) <= angle) / (4 * mp.pi * mp.sin(angle / 2) ** 2)


def compute_henyey_greenstein(g, d):
    return (1 - g * g) / (4 * mp.pi * (1 + g * g - 2 * g * mp.cos(get_polar_angle(d))) ** 1.5)


def compute_tabulated(a, b, x):
    """The density that is linear between (0, a), (1, b) and (2, b)."""
    return (0 <= x <= 2) * (b + (a - b) * max(1 - x, 0)) / ((a + 3 * b) / 2)


#: Name: the constructor, the density in mpmath, and rows of (*parameters, x). Each value is in the
#: range of float32, and most densities are not.
CASES = {
    "von Mises-Fisher": (
        gs.VonMisesFisher,
        compute_von_mises_fisher,
        [(k, make_direction(t)) for k in (1e-30, 1, 1e4, 1e30) for t in (0, 1e-15, 0.5, 3)],
    ),
    "power cosine": (
        lambda exponent, max_angle: gs.PowerCosine(exponent, max_angle=max_angle),
        compute_power_cosine,
        [
            (exponent, max_angle, make_direction(fraction * max_angle))
            for exponent in (0, 1e4, 1e30)
            for max_angle in (1e-30, 1.5)
            for fraction in (0, 0.9, 1.2)
        ],
    ),
    "coned cosine": (
        gs.ConedCosine,
        compute_coned_cosine,
        [(c, make_direction(t * c)) for c in (1e-30, 1.5) for t in (0, 0.7, 1.2)],
    ),
    "cone": (
        gs.UniformCone,
        compute_cone,
        [(c, make_direction(t * c)) for c in (1e-30, 2.5) for t in (0, 0.7, 1.2)],
    ),
    "Henyey-Greenstein": (
        gs.HenyeyGreenstein,
        compute_henyey_greenstein,
        [(g, make_direction(t)) for g in (1 - 2**-24, 2**-24 - 1) for t in (0, 1e-7, np.pi)],
    ),
    "exponential": (
        gs.Exponential,
        lambda scale, x: (x >= 0) * mp.exp(-x / scale) / scale,
        [(scale, x * scale) for scale in (1e-30, 1e30) for x in (-1, 0, 1e4)],
    ),
    "normal": (
        gs.Normal,
        lambda loc, scale, x: mp.npdf(x, loc, scale),
        [(scale, scale, x * scale) for scale in (1e-30, 1e30) for x in (-1e3, 1, 50)],
    ),
    "uniform": (
        gs.Uniform,
        lambda low, high, x: (low <= x <= high) / (high - low),
        [(-scale, scale, x * scale) for scale in (1e-30, 1e38) for x in (-1, 0, 2)],
    ),
    "disk": (
        gs.UniformDisk,
        lambda radius, x: (mp.norm(x) <= radius and x[2] == 0) / (mp.pi * radius**2),
        [(r, (x * r, 0, z * r)) for r in (1e-30, 1e30) for x, z in ((0.5, 0), (2, 0), (0, 0.5))],
    ),
    "ball": (
        gs.UniformBall,
        lambda radius, x: (mp.norm(x) <= radius) * 3 / (4 * mp.pi * radius**3),
        [(r, (0, x * r, 0)) for r in (1e-30, 1e30) for x in (0.5, 2)],
    ),
    "discrete": (
        lambda a, b: gs.Discrete([a, b]),
        lambda a, b, x: {0: a, 1: b}.get(int(x) if x == int(x) else -1, 0) / (a + b),
        [(a, 1e30, x) for a in (0, 1e-30) for x in (0, 1, 0.5, 2)],
    ),
    "tabulated": (
        lambda a, b: gs.Tabulated([0, 1, 2], [a, b, b]),
        compute_tabulated,
        [(1e30, b, x) for b in (0, 1e-30) for x in (0, 1 - 2**-24, 1.5, 3)],
    ),
}


def compute_expected(density, columns):
    with mp.workdps(700):
        rows = zip(*(column.tolist() for column in columns), strict=True)
        arguments = (
            [list(map(mp.mpf, x)) if isinstance(x, list) else mp.mpf(x) for x in row]
            for row in rows
        )
        return np.array([float(mp.log(density(*row))) for row in arguments])


def assert_log_close(actual, expected, dtype):
    tolerance = 16 * np.finfo(dtype).eps
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def evaluate_in_integrand(build, columns, device, dtype):
    """Return `logpdf` for each row, computed per sample in the sampler's dtype."""

    def evaluate(u, *values):
        *parameters, x = (value + 0 * u for value in values)
        log_density = build(*parameters).logpdf(x)
        return np.where(log_density == -np.inf, 0, log_density), log_density == -np.inf

    args = tuple(gs.Vec3(column) if column.ndim == 2 else column for column in columns)
    sampler = gs.Sampler(seed=0, device=device, dtype=dtype)
    estimate = sampler.mean(evaluate, gs.Uniform(), 2, args=args)
    values, is_outside = np.moveaxis(estimate.value, -1, 0)
    return np.where(is_outside, -np.inf, values)


@pytest.mark.parametrize("name", CASES)
def test_accuracy_on_arrays_and_in_integrands(name, dtype):
    build, density, rows = CASES[name]
    columns = [np.array(column, dtype) for column in zip(*rows, strict=True)]
    expected = compute_expected(density, columns)
    actual = build(*columns[:-1]).logpdf(columns[-1])
    assert actual.dtype == dtype
    assert_log_close(actual, expected, dtype)
    device = "cpu" if dtype == np.float32 else "numpy"  # Arrays have tested the float64 kernel.
    assert_log_close(evaluate_in_integrand(build, columns, device, dtype), expected, dtype)


@pytest.mark.parametrize("device", ["numpy", "cuda"])
def test_accuracy_on_other_back_ends(device):
    build, density, rows = CASES["power cosine"]
    columns = [np.array(column, np.float32) for column in zip(*rows, strict=True)]
    actual = evaluate_in_integrand(build, columns, device, np.float32)
    assert_log_close(actual, compute_expected(density, columns), np.float32)


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("von Mises-Fisher", (1e300, make_direction(1e-149))),
        ("power cosine", (1e300, 1e-200, make_direction(5e-201))),
        ("coned cosine", (1e-300, make_direction(5e-301))),
        ("cone", (1e-300, make_direction(5e-301))),
        ("exponential", (1e-310, 1e-305)),
        ("normal", (0, 1e-310, 1e-305)),
        ("uniform", (0, 1e-310, 0)),
        ("ball", (1e200, (0, 0, 1))),
        ("discrete", (1e-300, 1e300, 0)),
        ("tabulated", (1e300, 1e-300, 1.5)),
    ],
)
@pytest.mark.parametrize("device", ["numpy"])
def test_density_outside_the_range_of_float64(name, row, on_device):
    build, density, _ = CASES[name]
    (expected,) = compute_expected(density, [np.array([x], float) for x in row])
    assert_log_close(build(*row[:-1]).logpdf(row[-1]), expected, np.float64)


def test_tables_in_a_float32_integrand():
    x = np.arange(30.0)
    weights = np.exp(-x * x / 2)  # down to 1e-183
    discrete, tabulated = gs.Discrete(weights), gs.Tabulated(x, weights)
    sampler = gs.Sampler(seed=0, device="cpu", dtype="float32")
    actual = sampler.mean(
        lambda u: (discrete.logpdf(29 + 0 * u), tabulated.logpdf(28.5 + 0 * u)), gs.Uniform(), 2
    )
    expected = weights[29] / weights.sum(), weights[28:].mean() / np.trapezoid(weights)
    assert_log_close(actual.value, np.log(expected), np.float32)


@pytest.mark.parametrize("name", ["power cosine", "von Mises-Fisher", "disk", "tabulated"])
def test_nan_sample_gives_nan(name):
    distribution = DISTRIBUTIONS[name]
    assert np.isnan(distribution.logpdf(np.full(distribution.event_shape, np.nan)))


class Peaked(gs.DirectionLaw):
    def transform(self, u):
        return gs.VonMisesFisher(1000).warp(u)

    def density(self, d):
        return np.exp(self.log_density(d))

    def log_density(self, d):
        return np.log(1000 / (2 * np.pi)) + 1000 * (d.z - 1)


class PeakedProfile(gs.VonMisesFisher):
    def log_profile(self, angle):
        return -2 * self.kappa * angle.versine


class Flattened(gs.VonMisesFisher):
    def profile(self, angle):
        return 0.25


@pytest.mark.parametrize(
    ("distribution", "expected"),
    [
        (Peaked(), np.log(1000 / (2 * np.pi)) - 2000),
        (PeakedProfile(1000), -4000),
        (Flattened(1000), np.log(0.25)),
        (Linear(1), -np.inf),
    ],
)
def test_user_subclasses(distribution, expected):
    assert distribution.logpdf((0, 0, -5)) == pytest.approx(expected, rel=1e-15)
