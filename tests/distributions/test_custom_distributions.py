"""A user's subclass of a distribution runs on every device."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import gpusample as gs
from tests.support.distributions import Linear
from tests.support.helpers import assert_within, draw, get_epsilon

SUN = gs.UniformCone(0.00465, axis=(1, 2, 3))


def test_custom_distribution_runs_on_every_device(device, dtype):
    options = {"device": device, "dtype": dtype}
    assert gs.check(Linear(0.6, axis=(1, 0, 1)), 40_000, **options).passed
    slopes = np.array([-0.5, 0.1, 0.9])
    estimate = gs.Sampler(1, **options).mean(lambda d: d.y, Linear(slopes, axis=(0, 2, 0)), 50_000)
    assert_within(estimate, slopes / 3)
    assert estimate.fused == (device != "numpy")
    samples = draw(gs.Mixture([Linear(slopes), SUN], [1, 0]), **options)
    expected = Linear(slopes).warp(draw(gs.UnitCube(3), 3, dtype=dtype)[:, :2])
    assert_allclose(samples, expected, atol=8 * get_epsilon(dtype))


def test_plain_attribute_change_takes_effect(device):
    class Ring(gs.AxialLaw):
        def inverse(self, u):
            return gs.Polar(theta=self.angle + 0 * u)

        def profile(self, angle):
            return 1.0

    distribution, sampler = Ring(), gs.Sampler(1, device=device)
    for distribution.angle in (0.3, 1.1):
        assert_allclose(
            gs.asnumpy(sampler.sample(distribution, 3))[:, 2], np.cos(distribution.angle)
        )


def test_untraceable_distribution_error_suggests_numpy():
    class Special(Linear):
        def inverse(self, u):
            return gs.Polar(theta=special.erfinv(u))

    with pytest.raises(TypeError, match=r"erfinv.* cannot be compiled.*device='numpy'"):
        draw(Special(0), 3, device="cpu")
    assert draw(Special(0), 3, device="numpy").shape == (3, 3)
