"""What the distributions of directional statistics share: back ends, integrals and walks."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpusample as gs
from gpusample.backends.cpu import backend
from tests.support.directional import MATRIX, MEAN, build_directional_distributions
from tests.support.helpers import assert_within, draw, get_epsilon

NAMES = list(build_directional_distributions())


@pytest.mark.parametrize("name", NAMES)
def test_samples_match_reference_and_pass_check(name, dtype):
    distribution = pickle.loads(pickle.dumps(build_directional_distributions()[name]))
    actual, expected = (draw(distribution, 999, device=x, dtype=dtype) for x in ("cpu", "numpy"))
    assert_allclose(actual, expected, rtol=0, atol=64 * get_epsilon(dtype))
    if dtype is np.float32:
        assert gs.check(distribution, 40_000, dtype=dtype).passed


@pytest.mark.parametrize(
    ("dtype", "names"), [(np.float32, NAMES[:4]), (np.float64, NAMES[4:])], ids=["32", "64"]
)
def test_cuda_mixture_matches_reference(dtype, names):
    """One kernel holds several distributions, since each takes a compilation."""
    distributions = build_directional_distributions()
    layout = {"form": "matrix", "scalar_first": True} if dtype is np.float64 else {}
    mixture = gs.Mixture([distributions[name] for name in names], **layout)
    actual, expected = (draw(mixture, 999, device=x, dtype=dtype) for x in ("cuda", "numpy"))
    assert_allclose(actual, expected, rtol=0, atol=64 * get_epsilon(dtype))


@pytest.mark.parametrize("name", NAMES)
def test_density_of_own_sample_matches_pdf(name):
    distribution = build_directional_distributions()[name]
    estimate = gs.Sampler(1, device="numpy").integrate(distribution.pdf, distribution, 999)
    assert estimate.value == pytest.approx(1, rel=1e-12)


def test_walk_with_traced_axis_and_sigma():
    def start(p, rng):
        p.d, p.q, p.count = gs.Vec3(0.0, 0.0, 1.0), gs.Quat(1.0, 0.0, 0.0, 0.0), 0

    def step(p, rng, tallies):
        p.d = rng.sample(gs.Kent(4, 0, axis=p.d))
        p.q = rng.sample(gs.IsotropicGaussianRotation(0.3 * p.count, mean=p.q))
        p.count = p.count + 1
        p.stop(p.count == 3)

    final = gs.Sampler(1).sample_walks(start, step, 40_000)
    assert final["d"][:, 2].mean() == pytest.approx((1 / np.tanh(4) - 1 / 4) ** 3, abs=0.01)
    assert (4 * final["q"][:, 0] ** 2 - 1).mean() == pytest.approx(3 * np.exp(-0.45), abs=0.02)


def test_sweep_of_tabulated_parameters_compiles_once():
    def sample_each(x):
        for distribution in (gs.Kent(x, 2 * x), gs.MatrixFisher(x * MATRIX)):
            draw(distribution, 10, device="cpu")

    sample_each(1)
    compile_count = backend._compile_kernel.cache_info().misses
    sample_each(2.5)
    assert backend._compile_kernel.cache_info().misses == compile_count


AXIS = np.array([2, -1, 2]) / 3
ZERO_WIDTHS = {
    "cone": (lambda: gs.UniformCone(0, axis=AXIS), AXIS),
    "coned cosine": (lambda: gs.ConedCosine(0, axis=AXIS), AXIS),
    "power cosine": (lambda: gs.PowerCosine(5, max_angle=0, axis=AXIS), AXIS),
    "axial": (lambda: gs.Axial(np.sin, max_angle=0, axis=AXIS), AXIS),
    "rotation": (lambda: gs.UniformRotation(max_angle=0, mean=MEAN), MEAN),
    "isotropic Gaussian": (lambda: gs.IsotropicGaussianRotation(0, mean=MEAN), MEAN),
}


@pytest.mark.parametrize("name", ZERO_WIDTHS)
def test_zero_width_samples_center(name):
    construct, center = ZERO_WIDTHS[name]
    distribution = construct()
    for device, dtype in (("cpu", np.float32), ("numpy", np.float64)):
        samples = draw(distribution, 50, device=device, dtype=dtype)
        assert abs(samples - center).max() <= get_epsilon(dtype)
    points = [samples[0], np.roll(center, 1)]
    assert_array_equal(distribution.pdf(points), [np.inf, 0])
    assert_array_equal(distribution.logpdf(points), [np.inf, -np.inf])
    sampler = gs.Sampler(1, device="numpy", dtype=np.float32)
    assert sampler.mean(lambda x: x[0], distribution, 99).value == pytest.approx(center[0])
    assert sampler.integrate(lambda x: x[0], distribution, 99).value == 0


def test_float32_integral_refuses_tiny_sigma_but_not_zero():
    distribution = gs.IsotropicGaussianRotation([0, 1e-13, 1])
    with pytest.raises(ValueError, match="sigma=1e-13 in row 1"):
        gs.Sampler(1, dtype=np.float32).integrate(lambda q: 1, distribution, 99)


def test_check_passes_thin_ring():
    """Most cells' integration points miss the ring."""
    assert gs.check(gs.Bingham(-1e8 * np.outer((1, 2, 3), (1, 2, 3))), 20_000).passed


def test_zero_width_component_adds_nothing_to_integral():
    mixture = gs.Mixture([gs.UniformCone(0), gs.UniformSphere(), gs.UniformCone(0)], [1, 1, 0])
    assert_within(gs.Sampler(1, device="numpy").integrate(lambda d: 1, mixture, 10**4), 4 * np.pi)
    assert mixture.pdf((0, 0, 1)) == mixture.logpdf((0, 0, 1)) == np.inf
