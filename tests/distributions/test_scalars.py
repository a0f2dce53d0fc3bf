"""The distributions of scalars and positions, against SciPy and closed forms."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

import gpusample as gs
from tests.support.distributions import build_walk_distributions
from tests.support.helpers import (
    assert_within,
    draw,
    get_epsilon,
    import_or_skip,
    summarize_estimate,
)

CASES = build_walk_distributions()
SCIPY_CASES = {
    "uniform": stats.uniform(-0.3, 2),
    "exponential": stats.expon(scale=0.3),
    "normal": stats.norm(0.5, 0.7),
}
#: Each maps a value to a distribution: (constructor, a valid value, invalid values).
PARAMETER_CASES = {
    "exponential": (gs.Exponential, 2, [0, -1]),
    "normal loc": (gs.Normal, -1, [np.inf]),
    "normal scale": (lambda a: gs.Normal(0, a), 2, [0, -1, np.inf]),
    "uniform": (lambda a: gs.Uniform(a, 3), 2, [3, 4, -np.inf]),
    "discrete": (lambda a: gs.Discrete([a, 0, 2 * a]), 2, [0, -1, np.inf]),
    "tabulated x": (lambda a: gs.Tabulated([0, a, 3], [1, 2, 0]), 2, [-1, 4]),
    "tabulated density": (lambda a: gs.Tabulated([0, 1, 1], [a, a, 1]), 2, [0, -1, np.inf]),
    "disk": (gs.UniformDisk, 2, [0, -1, np.inf]),
    "ball": (gs.UniformBall, 2, [0, -1, np.inf]),
    "Henyey-Greenstein": (gs.HenyeyGreenstein, 0.5, [2, 1, -1]),
    "axis": (lambda a: gs.HenyeyGreenstein(0.5, axis=(a, 0, a)), 2, [0, np.inf]),
    "von Mises-Fisher": (gs.VonMisesFisher, 2, [-1, np.inf]),
    "cone": (gs.UniformCone, 2, [-1e-9, 4]),
}


@pytest.mark.parametrize("name", SCIPY_CASES)
def test_samples_and_pdf_match_scipy(name, device, on_device, dtype):
    samples = draw(CASES[name], 20_000, device=device, dtype=dtype)
    assert (samples.shape, samples.dtype) == ((20_000,), dtype)
    assert stats.kstest(samples, SCIPY_CASES[name].cdf).pvalue > 1e-3
    x = np.append(samples[:100], [-5, 5, np.inf, -np.inf, np.nan]).astype(dtype)
    expected = SCIPY_CASES[name].pdf(x.astype(float))
    assert_allclose(gs.asnumpy(CASES[name].pdf(x)), expected, rtol=64 * get_epsilon(dtype))


@pytest.mark.parametrize("name", ["discrete", "discrete table"])
def test_discrete_inverts_its_cdf(name, device, on_device, dtype):
    distribution = CASES[name]
    probabilities = distribution.weights / distribution.weights.sum()
    samples = draw(distribution, 2000, device=device, dtype=dtype)
    u = draw(gs.UnitCube(1), 2000, dtype=dtype)[:, 0]
    assert samples.dtype == np.int64
    assert_array_equal(samples, np.searchsorted(np.cumsum(probabilities), u, "right"))
    extremes = gs.asnumpy(distribution.warp(np.array([[0], [1]], dtype)))
    assert_array_equal(extremes, np.flatnonzero(probabilities)[[0, -1]])
    x = np.append(np.arange(len(probabilities)), [-1, 1.5, len(probabilities), np.nan])
    expected = np.append(probabilities, [0, 0, 0, np.nan])
    assert_allclose(
        gs.asnumpy(distribution.pdf(x.astype(dtype))), expected, rtol=4 * get_epsilon(dtype)
    )


@pytest.mark.parametrize("name", ["tabulated", "tabulated table"])
def test_tabulated_inverts_its_cdf(name, device, on_device, dtype):
    distribution = CASES[name]
    x, density = distribution.x, distribution.density
    mass = integrate.trapezoid(density, x)
    u = np.linspace(0, 1, 42, dtype=dtype)
    samples = gs.asnumpy(distribution.warp(u[:, None]))
    cdf = []
    for sample in samples.astype(float):
        points = np.append(x[x < sample], sample)
        heights = np.append(density[x < sample], np.interp(sample, x, density))
        cdf.append(integrate.trapezoid(heights, points) / mass)
    assert_allclose(cdf, u, atol=8 * get_epsilon(dtype))
    points = np.append(samples, [-2, 0.75, 4, np.nan]).astype(dtype)
    expected = np.interp(points, x, density, 0, 0) / mass
    assert_allclose(gs.asnumpy(distribution.pdf(points)), expected, atol=8 * get_epsilon(dtype))


@pytest.mark.parametrize(("name", "dimension_count"), [("disk", 2), ("ball", 3)])
def test_positions_are_uniform(name, dimension_count, device, dtype):
    samples = draw(CASES[name], 20_000, device=device, dtype=dtype)
    distances = np.linalg.norm(samples, axis=1)
    uniforms = [
        (distances / 1.5) ** dimension_count,
        np.arctan2(samples[:, 1], samples[:, 0]) / (2 * np.pi) + 0.5,
        (samples[:, 2] / distances + 1) / 2,
    ][:dimension_count]
    counts = np.histogramdd(uniforms, 6, [(0, 1)] * dimension_count)[0]
    assert stats.chisquare(counts.ravel()).pvalue > 1e-3
    density = 1 / (np.pi * 1.5**2) if name == "disk" else 3 / (4 * np.pi * 1.5**3)
    u = draw(gs.UnitCube(dimension_count), 1000, dtype=dtype)
    u[:, -1] = 1
    assert_allclose(CASES[name].pdf(CASES[name].warp(u)), density, rtol=4 * get_epsilon(dtype))
    expected = [0, density * (name == "ball"), np.nan]
    assert_allclose(CASES[name].pdf([(1.51, 0, 0), (0, 0, 1), (0, 0, np.nan)]), expected)


def test_tails_are_finite_and_accurate(device, on_device, dtype):
    u = np.array([0, 2.0**-32, 3 * 2.0**-32, 1e-5, 1 - get_epsilon(dtype) / 2], dtype)
    lengths = gs.asnumpy(gs.Exponential(2).warp(u[:, None]))
    assert 70 < lengths[0] < 80
    assert_allclose(
        lengths[1:], stats.expon(scale=2).isf(u[1:].astype(float)), 4 * get_epsilon(dtype)
    )
    assert (gs.asnumpy(gs.Exponential(np.inf).warp(u[:, None])) == np.inf).all()
    tails = gs.Normal().warp(np.array([[0, 2.0**-32], [0.5, 2.0**-32], [0, 0]], dtype))
    assert_allclose(gs.asnumpy(tails), [6.66044, -6.66044, 8.65216], rtol=1e-5)


INTEGRALS = {
    "uniform": (lambda x: x * x, (1.7**3 + 0.3**3) / 3),
    "exponential": (lambda x: x * np.exp(-5 * x), 1 / 25),
    "normal": (lambda x: np.exp(-2 * x * x), np.sqrt(np.pi / 2)),
    "discrete": (lambda i: gs.Table(np.arange(6.0) ** 2)[i], 1 + 9 + 16),
    "discrete table": (lambda i: i, sum(i for i in range(40) if i % 3)),
    "tabulated": (lambda x: np.maximum(x - 1, 0) ** 2, 1 / 3),
    "tabulated table": (lambda x: x, (9 - 0.25) / 2),
    "disk": (lambda p: p.dot(p), np.pi * 1.5**4 / 2),
    "ball": (lambda p: p.z**2, 4 * np.pi * 1.5**5 / 15),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("device", "dtype", "sequence"),
    [
        ("numpy", "float32", "philox"),
        ("cpu", "float64", "sobol"),
        ("cuda", "float32", "xorshift64*"),
    ],
)
def test_integrals_match_closed_forms(name, device, dtype, sequence):
    f, expected = INTEGRALS[name]
    sampler = gs.Sampler(2, device=device, dtype=dtype, sequence=sequence)
    estimate = sampler.integrate(f, CASES[name], 2**15)
    assert_within(estimate, expected)
    assert estimate.stderr < 0.02 * expected


def test_untraceable_function_receives_plain_arrays(device):
    def f(x, index):
        assert x.ndim == 1
        return np.asarray(x) * np.array([1, 10])[np.asarray(index).astype(int)]

    distributions = (gs.Exponential(2), gs.Discrete([3, 1]))
    estimate = gs.Sampler(1, device=device).mean(f, distributions, 20_000, host=True)
    assert_within(estimate, 2 * (0.75 + 2.5))


def test_array_parameters_give_batches_and_per_sample_values(device):
    sampler, values = gs.Sampler(1, device=device), np.array([1.0, 3.0])
    for distribution, expected in [
        (gs.Exponential(values), values),
        (gs.Uniform(-1, values), (values - 1) / 2),
        (gs.Discrete([[1, 1], [1, 3]]), [0.5, 0.75]),
        (gs.Discrete([np.ones(2), np.array([3, 4])]), [0.75, 0.8]),
        (gs.Tabulated([[0, 1], [0, 3]], [0, 1]), 2 * values / 3),
    ]:
        assert_within(sampler.mean(lambda x: x, distribution, 10_000), expected)
        samples = gs.asnumpy(sampler.sample(distribution, (10_000, 2)))
        assert_allclose(samples.mean(axis=0), expected, rtol=0.04, atol=0.02)


@pytest.mark.parametrize("name", PARAMETER_CASES)
@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_invalid_traced_parameter_gives_nan(name, device):
    build, valid, invalid = PARAMETER_CASES[name]

    def flag_nan(u, value):
        distribution = build(value + 0 * u[0])
        sample = distribution.warp(u[: distribution.draws])
        components = sample if distribution.event_shape else [sample]
        return [np.isnan(x) for x in (*components, distribution.pdf(sample))]

    sampler = gs.Sampler(1, device=device, dtype="float32")
    estimate = sampler.mean(flag_nan, gs.UnitCube(3), 64, args=np.array([valid, np.nan, *invalid]))
    assert estimate.fused == (device == "cpu")
    assert (estimate.value[0] == 0).all()
    assert (estimate.value[1:] == 1).all()


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_distributions_built_inside_a_function(device):
    def f(u):
        return (
            gs.Discrete([u[1], 1 - u[1]]).warp(u[:1]) * u[1],
            gs.Discrete([u[1] < 0.25, u[1] >= 0.25]).warp(u[:1]),
            gs.Discrete(np.ones(21)).warp(u[:1]),
            gs.Tabulated(np.arange(21), np.arange(21)).warp(u[:1]),
            gs.Tabulated([0, 1], [0, 1]).pdf(u[0]),
        )

    estimate = gs.Sampler(1, device=device, dtype="float32").mean(f, gs.UnitCube(2), 10_000)
    assert estimate.fused == (device == "cpu")
    assert_within(estimate, [1 / 6, 0.75, 10, 40 / 3, 1])


def test_discrete_out_is_int64_and_marks_invalid_rows(device):
    sampler = gs.Sampler(1, device=device, dtype="float32")
    weights, out = sampler.xp.asarray(np.eye(3)), sampler.xp.empty((3,), np.int64)
    distribution = gs.Discrete(weights)
    weights[1] = 0
    assert_array_equal(gs.asnumpy(sampler.sample(distribution, out=out)), [0, -1, 2])
    with pytest.raises(TypeError, match="samples' dtype int64, not float32"):
        sampler.sample(distribution, out=sampler.xp.empty((3,), np.float32))


@pytest.mark.parametrize("name", CASES)
def test_pickled_and_dask_samples_are_equal(name):
    import_or_skip("dask.array")
    expected = draw(CASES[name], 50)
    assert_array_equal(draw(pickle.loads(pickle.dumps(CASES[name])), 50), expected)
    lazy = gs.Sampler(1).sample_dask(CASES[name], 50, chunks=20)
    assert lazy.dtype == expected.dtype
    assert_array_equal(lazy.compute(scheduler="synchronous"), expected, strict=True)


@pytest.mark.parametrize("length", [3, 20])
@pytest.mark.parametrize("build", [gs.Discrete, lambda a: gs.Tabulated(range(len(a)), a)])
def test_checkpoint_identifies_entries(build, length, tmp_path):
    def run_job(last_weight):
        distribution = build([1] * (length - 1) + [last_weight])
        sampler = gs.Sampler(1, device="numpy")
        return summarize_estimate(
            sampler.mean(lambda x: x, distribution, 1000, checkpoint=tmp_path / "job")
        )

    assert run_job(1) == run_job(1)
    with pytest.raises(ValueError, match="checkpoint"):
        run_job(1 + 1e-12)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: gs.Exponential(0), r"scale must be in \(0, inf\], not 0.0"),
        (lambda: gs.Exponential([1, np.nan]), "not nan in row 1"),
        (lambda: gs.Uniform(2), "not low=2.0 and high=1.0"),
        (lambda: gs.Uniform([0, 1, 2], 1), "not low=1.0 and high=1.0 in row 1"),
        (lambda: gs.Discrete([]), "weights must have 1 to"),
        (lambda: gs.Discrete(3), "weights must be a sequence"),
        (lambda: gs.Discrete([0, 0]), "not all 0"),
        (lambda: gs.Discrete([1] * 30 + [-1]), "not -1.0 at index 30"),
        (lambda: gs.Discrete(np.ones((2, 65))), "at most 64 entries, not 65"),
        (lambda: gs.Tabulated([0, 1], [1, 1, 1]), "same length, not 2 and 3"),
        (lambda: gs.Tabulated([0, 2, 1], [1, 1, 1]), "ascending, not 1.0 at index 2"),
        (lambda: gs.Tabulated([[0, 1], [1, 0]], [1, 1]), "ascending, .* in row 1"),
        (lambda: gs.Tabulated([0, 1, 1], [0, 0, 1]), "positive, finite integral"),
        (lambda: gs.check(gs.Normal()), "directions or rotations"),
        (lambda: gs.check(gs.UniformBall()), "directions or rotations"),
        (lambda: gs.Mixture([gs.UniformDisk()]), "direction distributions"),
        (lambda: gs.Sampler(1).mean(np.log, gs.Uniform(-2, -1), 10), r"which is -1\.\d+\."),
    ],
)
def test_errors_name_the_argument(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
