"""The timed walks, their parameters for the peers, and the check of a peer's answer."""

import math
from typing import NamedTuple

import numpy as np

from tests.support import walks

ROULETTE_THRESHOLD, ROULETTE_SURVIVAL = 1e-4, 0.1
DEPTH_BIN_COUNT = 100
#: cube60 in mm. Its voxels are 1 mm wide.
CUBE_SIZE, CUBE_SOURCE, CUBE_MAX_PATH = 60, 29, 5e-9 * 299_792_458e3 / 1.37
MAX_STANDARD_ERRORS = 4


class Medium(NamedTuple):
    """A slab whose tally covers [0, tally_depth), or cube60."""

    albedo: float
    g: float
    mean_free_path: float = 1.0
    thickness: float = math.inf
    tally_depth: float = CUBE_SIZE
    is_cube: bool = False

    @property
    def tally_shape(self):
        return (CUBE_SIZE,) * 3 if self.is_cube else (DEPTH_BIN_COUNT,)


class Case(NamedTuple):
    """`walk` and `medium` describe one problem. `walk_counts` has the timed n of each device."""

    name: str
    walk: walks.WalkCase
    medium: Medium
    walk_counts: dict


class Answer(NamedTuple):
    """A peer's mean scores per walk. `rtol` is a tolerance in addition to the standard error."""

    absorbed: np.ndarray
    reflected: float = 0.0
    transmitted: float = 0.0
    rtol: float = 0.0


SLAB = Case(
    "slab",
    walks.SLAB,
    Medium(0.9, 0.75, thickness=2.0, tally_depth=2.0),
    {"cpu": 4 * 10**6, "cuda": 10**8},
)
HALF_SPACE = Case(
    "half-space",
    walks.LONG_HALF_SPACE,
    Medium(0.99, 0.9, tally_depth=100.0),
    {"cpu": 5 * 10**4, "cuda": 10**7},
)
CUBE = Case(
    "cube60, 60³ bins",
    walks.build_cube60(),
    Medium(1 / 1.005, 0.01, mean_free_path=1 / 1.005, is_cube=True),
    {"cpu": 5 * 10**5, "cuda": 10**8},
)
CASES = (SLAB, HALF_SPACE, CUBE)


def _bound_stderr(mean, n):
    """A walk's total score is in [0, 1], so its variance is at most mean (1 - mean)."""
    return np.sqrt(np.maximum(mean * (1 - mean), 1 / n) / n)


def _compute_partial_sums(values):
    """Return the cumulative sums along each axis of a tally, summed over its other axes."""
    values = np.atleast_1d(values)
    profiles = [np.moveaxis(values, axis, 0) for axis in range(values.ndim)]
    return np.concatenate([x.reshape(len(x), -1).sum(1).cumsum() for x in profiles])


def compute_peer_deviation(result, answer):
    """Return the largest difference between two runs of equal n, in its standard errors."""
    deviations = []
    for name, estimate in result.items():
        expected, actual = map(_compute_partial_sums, (estimate.value, getattr(answer, name)))
        difference = np.maximum(abs(actual - expected) - answer.rtol * expected, 0)
        deviations.append(np.max(difference / (2**0.5 * _bound_stderr(expected, result.n))))
    return np.max(deviations)


def compute_reference_deviation(case, result):
    """Return the largest difference from a reference value in standard errors, or None."""
    reference_stderr = 6e-5 if case.medium.is_cube else 0.0
    deviations = [
        abs(np.sum(result[name].value) - expected)
        / math.hypot(_bound_stderr(expected, result.n), reference_stderr)
        for name, expected in case.walk.expected.items()
    ]
    return np.max(deviations) if deviations else None
