"""Checking the coverage of intervals on 1000 replications in one batch."""

import numpy as np

#: For a uniform u, the values `u * multiplier % 1` are uniform and practically independent. So one
#: call with shared=True holds 1000 replications.
MULTIPLIERS = np.random.default_rng(0).integers(2**24, 2**25, 1000).astype(float)


def assert_coverage(estimate, expected):
    low, high = estimate.interval()
    assert 0.93 <= np.mean((low <= expected) & (expected <= high)) <= 0.97
