"""The general inverse transform, against closed forms."""

import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate

import gpusample as gs
from gpusample.array_ops.elementwise import apply_elementwise
from gpusample.compiler.dtypes import IR_DTYPES
from gpusample.distributions.guide_table import GuideTable
from gpusample.kernel.operands import Operand
from tests.support.directional import build_probabilities, compute_cdf
from tests.support.helpers import assert_within, draw, get_epsilon

PI = np.pi


def integrate_sine(theta, low, high):
    """Return ∫ sin over the part of (low, high) below theta."""
    theta = np.clip(theta, low, high)
    return 2 * np.sin((theta + low) / 2) * np.sin((theta - low) / 2)


def build_spike(centre, width):
    """Return a Gaussian in θ, divided by sin θ, and its mass, which is an error function."""
    erf = np.vectorize(math.erf)
    return (
        lambda t: np.exp(-(((t - centre) / width) ** 2)) / np.sin(t),
        lambda t: erf((t - centre) / width) + 1,
    )


#: The density, the mass below θ, and options.
CASES = {
    "constant": (lambda t: 7, lambda t: integrate_sine(t, 0, PI), {}),
    "rayleigh": (lambda t: 1 + np.cos(t) ** 2, lambda t: 4 - 3 * np.cos(t) - np.cos(t) ** 3, {}),
    "cosine": (np.cos, lambda t: np.sin(t) ** 2, {"max_angle": PI / 2}),
    "forward peak": (
        lambda t: np.exp(-2e14 * np.sin(t / 2) ** 2),
        lambda t: -np.expm1(-2e14 * np.sin(t / 2) ** 2),
        {},
    ),
    "backward peak": (
        lambda t: np.exp(-2e10 * np.cos(t / 2) ** 2),
        lambda t: np.exp(-2e10 * np.cos(t / 2) ** 2),
        {},
    ),
    "steps and zeros": (
        lambda t: 1.0 * (t < 0.3) + 40 * ((t > 2) & (t < 2.01)),
        lambda t: integrate_sine(t, 0, 0.3) + 40 * integrate_sine(t, 2, 2.01),
        {},
    ),
    "narrowest unlisted ring": (
        lambda t: 1 + 1e4 * (abs(t - 1.2345) < 1e-4),
        lambda t: integrate_sine(t, 0, PI) + 1e4 * integrate_sine(t, 1.2344, 1.2346),
        {},
    ),
    "spike": (*build_spike(0.7, 1e-3), {}),
    "listed spike": (*build_spike(2.2, 1e-6), {"points": [2.2]}),
    "singular": (lambda t: 1 / np.sin(t), lambda t: t, {"max_angle": 2.0}),
    "steep peak": (lambda t: np.sin(t / 2) ** -1.9, lambda t: np.sin(t / 2) ** 0.1, {}),
    "scalar function": (
        lambda t: 2.0 if t < 1 else math.pi,
        lambda t: 2 * integrate_sine(t, 0, 1) + PI * integrate_sine(t, 1, PI),
        {},
    ),
}


@pytest.mark.usefixtures("on_device")
@pytest.mark.parametrize("name", CASES)
def test_cdf_is_accurate_to_1e_8(name):
    f, mass, options = CASES[name]
    quantiles = np.concatenate([np.linspace(0, 1, 4001), np.geomspace(1e-15, 1e-3, 50)])
    d = gs.asnumpy(gs.Axial(f, **options).warp(np.stack([quantiles, quantiles], axis=1)))
    assert_allclose(np.linalg.norm(d, axis=1), 1, rtol=1e-15)
    theta = np.arctan2(np.hypot(d[:, 0], d[:, 1]), d[:, 2])
    assert abs(mass(theta) / mass(options.get("max_angle", PI)) - quantiles).max() < 1e-8


@pytest.mark.parametrize("name", CASES)
def test_samples_match_pdf(name, dtype):
    f, _, options = CASES[name]
    distribution = gs.Axial(f, **options)
    lengths = np.linalg.norm(draw(distribution, 100_000, dtype=dtype).astype(float), axis=1)
    assert_allclose(lengths, 1, rtol=3 * get_epsilon(dtype))
    if dtype is np.float64 and name not in ("listed spike", "narrowest unlisted ring"):
        assert gs.check(distribution, 100_000).passed


@pytest.mark.parametrize("power", [1.9, 1.99])
def test_steep_integrable_peak(device, dtype, power):
    dist = gs.Axial(lambda t: np.sin(t / 2) ** -power)
    options = {"device": device, "dtype": dtype}
    u, d = draw(gs.UnitCube(2), 20_000, **options), draw(dist, 20_000, **options).astype(float)
    theta = np.arctan2(np.hypot(d[:, 0], d[:, 1]), d[:, 2])
    # Smaller angles are out of the range of float32, or of the table.
    min_angle = 1e-33 if dtype is np.float32 else 1e-134
    actual = np.sin(np.maximum(theta, min_angle) / 2) ** (2 - power)
    expected = np.maximum(u[:, 1].astype(float), (min_angle / 2) ** (2 - power))
    assert_allclose(actual, expected, rtol=0, atol=1e-8 + 4 * get_epsilon(dtype))
    assert_within(gs.Sampler(1, **options).integrate(lambda d: 1, dist, 10**5), 4 * PI)


def test_pdf_of_nan_is_nan():
    assert np.isnan(gs.Axial(np.sin).pdf([np.nan, 0, 1]))


def test_pdf_is_jacobian_of_warp():
    distribution = gs.Axial(lambda t: np.exp(np.sin(9 * t)))
    for low, high in ((0.1, 0.1001), (0.62, 0.6203)):
        z = np.linspace(*distribution.warp([[0, high], [0, low]])[:, 2], 20_001)
        densities = distribution.pdf(np.stack([np.sqrt(1 - z * z), 0 * z, z], axis=1))
        assert 2 * PI * integrate.trapezoid(densities, z) == pytest.approx(high - low, rel=1e-9)


def test_zero_density_intervals_are_never_sampled(device, dtype):
    distribution = gs.Axial(CASES["steps and zeros"][0])
    theta = np.arccos(draw(distribution, 50_000, device=device, dtype=dtype)[:, 2])
    assert ((theta < 0.3 + 1e-6) | (abs(theta - 2.005) < 0.005 + 1e-6)).all()
    assert distribution.pdf([[1, 0, 0], [0, 0, -1]]).tolist() == [0, 0]
    area = gs.Sampler(1, device=device, dtype=dtype).integrate(lambda d: 1, distribution, 50_000)
    assert_within(area, 2 * PI * (integrate_sine(PI, 0, 0.3) + integrate_sine(PI, 2, 2.01)))


def test_pickle_omits_density_function():
    distribution = gs.Axial(lambda t: t, axis=(1, 1, 0))
    assert_array_equal(draw(pickle.loads(pickle.dumps(distribution)), 9), draw(distribution, 9))


@pytest.mark.parametrize(
    ("f", "options", "message"),
    [
        (np.cos, {}, r"f must be a finite density of at least 0, not -.* at θ = 1\.570"),
        (lambda t: np.sqrt(1 - t), {}, "not nan at θ = 1"),
        (lambda t: 0 * t, {}, "positive, finite integral.*points="),
        (lambda t: t**-2.0, {}, "near θ = 0.*diverges"),
        (lambda t: np.sin(t / 2) ** -2.01, {}, "near θ = 0.*diverges"),
        (lambda t: 7.3 * np.sin(t / 2) ** -2, {}, "near θ = 0.*diverges"),
        (lambda t: 1 / (t * t * np.log(9 / t)), {}, "near θ = 0.*diverges"),
        (lambda t: (1 - np.cos(t)) ** -0.5, {}, r"not inf at θ = .*2 \* sin"),
        (lambda t: np.random.default_rng(0).random(t.shape), {}, "noisy"),
        (lambda t: t[:3], {}, "one real number for each angle"),
        (3.0, {}, "f must be a function"),
        (np.sin, {"max_angle": 4}, "max_angle"),
        (np.sin, {"points": [1, 30]}, r"points .* not 30"),
    ],
)
def test_invalid_arguments_raise(f, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gs.Axial(f, **options)


@pytest.mark.parametrize("name", ["forward peak", "steps and zeros", "steep peak"])
def test_guide_table_matches_binary_search(name, dtype):
    cells = gs.Axial(CASES[name][0])._tables.cells
    cdf = np.cumsum([0, *(cells.height * cells.width)])
    entries = (cdf[:-1] / cdf[-1]).astype(dtype)
    guide = GuideTable(cdf[:-1] / cdf[-1])
    u = np.concatenate(
        [entries, np.nextafter(entries, 0), np.linspace(0, 1, 2**15 + 1, dtype=dtype)]
    )
    # In a sorted array, few vectors take the binary search on behalf of another lane.
    operands, ir_dtype = [Operand("u", u := np.sort(u))], IR_DTYPES[np.dtype(dtype)]
    actual = apply_elementwise(
        lambda x: [guide.search(x[0][0], 15)], None, operands, (), ir_dtype, ir_dtype
    )
    assert_array_equal(actual, np.searchsorted(entries, u, "right") - 1)


@pytest.mark.parametrize("step", [1, -1], ids=["ascending", "descending"])
def test_from_table_is_linear_between_points(step):
    theta, values = np.array([0.01, 0.02, 0.5, 0.5, 2, 3]), np.array([900, 70, 3, 0, 0, 1])
    distribution = gs.Axial.from_table(theta[::step], values[::step])
    u = build_probabilities(np.float64)
    d = distribution.warp(np.stack([0 * u, u], axis=1))
    angles = np.concatenate([np.arctan2(d[:, 0], d[:, 2]), theta])
    cdf = compute_cdf(lambda t: np.interp(t, theta, values) * np.sin(t), angles, 0.01, 3)
    assert_allclose(cdf[: len(u)], u, rtol=0, atol=1e-8)
    angles = np.array([0.005, 0.015, 0.3, 1, 2.5, 3.1])
    densities = distribution.pdf(np.stack([np.sin(angles), 0 * angles, np.cos(angles)], axis=1))
    expected = np.interp(angles, theta, values, 0, 0)
    assert_allclose(densities / densities[2], expected / expected[2], rtol=1e-4)


def test_from_table_accepts_rounded_pi():
    assert gs.Axial.from_table([0, 3.1416], [1, 1]).pdf((0, 0, -1)) == pytest.approx(1 / (4 * PI))


@pytest.mark.parametrize(
    ("theta", "values", "message"),
    [
        ([0, 90, 180], [1, 2, 3], r"not 90.0 at index 1. For degrees, pass np.radians\(theta\)"),
        ([1, 0, -1], [1, 2, 3], r"not -1.0 at index 2. For cosines, pass np.arccos"),
        ([0, 2, 1], [1, 2, 3], "theta must be ascending or descending, not 1.0 at index 2"),
        ([0, np.nan], [1, 2], "theta must be finite, not nan at index 1"),
        ([0, 1, 2], [1, -2, 3], "values must be .* not -2.0 at index 1"),
        ([0, 1], [0, 0], "values must be .* not all 0"),
        ([1, 1], [1, 2], "values must have a positive integral"),
        ([0, 1], [1, 2, 3], "same length, not 2 and 3"),
        ([[0, 1]], [1, 2], r"theta must be one column .* not shape \(1, 2\)"),
    ],
)
def test_from_table_rejects_invalid_columns(theta, values, message):
    with pytest.raises(ValueError, match=message):
        gs.Axial.from_table(theta, values)
