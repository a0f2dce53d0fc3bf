"""`histogram` bins the samples that `sample` and `mean` draw."""

import numpy as np
import pytest
from scipy import special

import gpusample as gs
from tests.support.helpers import assert_within


@pytest.mark.parametrize("sequence", ["xorshift64*", "philox"])
def test_counts_equal_those_of_the_samples(device, dtype, sequence):
    first, second = (
        gs.Sampler(1, device=device, dtype=dtype, sequence=sequence).skip(6) for _ in "ab"
    )
    estimate = first.histogram(lambda u: u[1], gs.UnitCube(2), 5003, bins=9, range=(0.1, 1))
    u = gs.asnumpy(second.sample(gs.UnitCube(2), 5003))[:, 1].astype(float)
    counts, edges = np.histogram(u, 9, (0.1, 1))
    assert np.array_equal(estimate.value, counts / 5003)
    assert np.array_equal(estimate.edges, edges)
    assert estimate.outside.value == (u < 0.1).sum() / 5003
    assert (first.position, estimate.fused) == (second.position, device != "numpy")


@pytest.mark.parametrize("sequence", ["xorshift64*", "sobol"])
@pytest.mark.parametrize("shared", [False, True])
def test_weighted_batch_has_the_draws_of_mean(device, sequence, shared):
    first, second = (gs.Sampler(1, device=device, sequence=sequence) for _ in "ab")
    dist, options = gs.HenyeyGreenstein([0.1, 0.8]), {"args": ([[2.0], [-3.0]],), "shared": shared}
    estimate = first.histogram(
        lambda d, a: d.z, dist, 1024, bins=[-1, 0.3, 1], weights=lambda d, a: a * d.x, **options
    )
    expected = second.mean(
        lambda d, a: (a * d.x * (d.z < 0.3), a * d.x * (d.z >= 0.3)), dist, 1024, **options
    )
    np.testing.assert_allclose(estimate.value, expected.value, atol=1e-14)
    assert first.position == second.position


def test_constant_coordinate(dtype):
    sampler = gs.Sampler(1, device="cpu", dtype=dtype)
    estimate = sampler.histogram(lambda x: 0.3, gs.Normal(), 99, bins=2, range=(0, 1))
    assert estimate.value.tolist() == [1, 0]


def test_density_in_two_dimensions():
    bins = ([-1, 0, 0.5, 1], [-np.pi, 1, np.pi])
    estimate = gs.Sampler(1, device="cpu").histogram(
        lambda d: (d.z, np.arctan2(d.y, d.x)),
        gs.UniformSphere(),
        bins=bins,
        density=True,
        rtol=1e-3,
    )
    assert_within(estimate, np.full((3, 2), 1 / (4 * np.pi)))
    assert estimate.converged
    assert estimate.stderr.max() <= 1e-3 * estimate.value.max()


def test_bins_of_histogram2d():
    estimate = gs.Sampler(1, device="numpy").histogram(
        lambda u: u, gs.UnitCube(2), 10, bins=[2, 3], range=np.array([[0, 1], [0, 1]])
    )
    assert estimate.value.shape == (2, 3)


def test_sobol_error_of_a_bin_with_small_weights():
    estimate = gs.Sampler(1, device="cpu", sequence="sobol").histogram(
        lambda u: u,
        gs.Uniform(),
        2**14,
        bins=[0, 0.3, 1],
        weights=lambda u: np.where(u < 0.3, 1e-20, 1),
    )
    assert_within(estimate, [0.3e-20, 0.7])
    assert (estimate.stderr < 1e-3 * estimate.value).all()


def test_untraceable_function():
    estimate = gs.Sampler(1, device="cpu").histogram(
        lambda u: special.ndtri(u[0]), gs.UnitCube(1), 10**5, bins=4, range=(-2, 2)
    )
    assert not estimate.fused
    assert_within(estimate, np.diff(special.ndtr(estimate.edges)))


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda d: np.sqrt(d.z), r"f is NaN.*at sample \d+"),
        (lambda d: d, "3 coordinates, but bins has 1"),
    ],
)
def test_invalid_function(device, f, message):
    sampler = gs.Sampler(1, device=device)
    with pytest.raises((TypeError, ValueError), match=message):
        sampler.histogram(f, gs.UniformSphere(), 100, bins=4, range=(0, 1))
    assert sampler.position == 0
