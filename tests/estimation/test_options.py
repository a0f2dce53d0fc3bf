"""Validation of the options of `integrate` and `mean`."""

import numpy as np
import pytest

import gpusample as gs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give n"),
        ({"n": 0}, "n must be an integer of at least 1, not 0"),
        ({"n": 1.5}, "n must be an integer"),
        ({"n": 1e30}, "n must be at most"),
        ({"rtol": -1}, "rtol must be a positive"),
        ({"atol": np.nan}, "atol must be a positive"),
        ({"rtol": 1e-17}, "below the rounding"),
        ({"n": 10, "min_n": 5}, "needs rtol or atol"),
        ({"n": 10, "min_n": 50, "rtol": 0.1}, "more than the cap"),
        ({"n": 10, "tol": 0.1}, "no option 'tol'"),
        ({"n": 10, "shared": "yes"}, "shared must be True or False"),
        ({"n": 10, "client": "cluster"}, "client must be"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gs.Sampler(1, device="cpu").mean(lambda d: d.z, gs.UniformSphere(), **options)
