"""What a checkpoint records about a distribution."""

import numpy as np
from numpy.typing import NDArray

from gpusample.distributions import Axial, Distribution, Mixture, Reflected
from gpusample.distributions.parameters import get_declared_parameter_names, get_options

#: Two tabulations of one density each have a CDF that is correct to 1e-8.
_CDF_TOLERANCE = 2e-8
_QUANTILE_GRID_SHAPE = (128, 1024)


def describe_distribution(distribution: Distribution) -> str:
    """Return the class, options and parameter names. Files store this text: it cannot change."""
    if isinstance(distribution, Mixture):
        return f"Mixture({', '.join(map(describe_distribution, distribution.laws))})"
    if isinstance(distribution, Reflected):
        return f"Reflected({describe_distribution(distribution.normals)}, view)"
    options = [f"{name}={value!r}" for name, value in get_options(distribution).items()]
    entries = sorted(options + get_declared_parameter_names(distribution))
    return f"{type(distribution).__name__}({', '.join(entries)})"


def compute_quantile_bounds(distribution: Axial) -> NDArray[np.float64]:
    """Return lower and upper bounds on the mean of θ in equal-probability bins: (2, bins).

    The table identifies an `Axial` better than its `f`, whose variables may have changed since.
    """
    count = np.prod(_QUANTILE_GRID_SHAPE)
    u = (np.arange(count) + 0.5) / count
    angles = [Axial.inverse(distribution, u + sign * _CDF_TOLERANCE).theta for sign in (-1, 1)]
    return np.reshape(angles, (2, *_QUANTILE_GRID_SHAPE)).mean(axis=-1)


def do_bounds_overlap(stored: NDArray[np.float64], current: NDArray[np.float64]) -> bool:
    lower, upper = np.maximum(stored[0], current[0]), np.minimum(stored[1], current[1])
    return bool(np.all(lower <= upper * (1 + 1e-12)))
