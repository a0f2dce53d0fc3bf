"""Checks of a peer's output, for `Table.compare(..., check=...)`.

Each `make_*_check` returns a function of the peer's output that raises `PeerOutputError`. An output
is an array of any library, or a tuple with one array for each component.
"""

import math

import numpy as np

import gpusample as gs
from tests.support.distributions import build_distributions, build_walk_distributions

#: Only this many leading rows of an output are checked.
MAX_ROW_COUNT = 2**15
_FALSE_ALARM_PROBABILITY = 1e-9
_ROUNDING_TOLERANCE = 1e-5
_PROJECTION_COUNT = 3
_MAX_STANDARD_ERRORS = 6


class PeerOutputError(Exception):
    """A peer's output is not the result of the work that its row names."""


def copy_leading_rows(output):
    """Return up to `MAX_ROW_COUNT` rows of `output` on the host, with shape (rows, components)."""
    if isinstance(output, tuple):
        return np.hstack([copy_leading_rows(component) for component in output])
    if isinstance(output, float):  # SciPy returns the density of one row as a scalar.
        return np.array([[output]])
    rows = gs.asnumpy(output[: min(len(output), MAX_ROW_COUNT)])
    return rows.reshape(len(rows), -1)


def _read_output(output, expected):
    actual = copy_leading_rows(output)
    if actual.dtype != expected.dtype or actual.shape[1] != expected.shape[1]:
        raise PeerOutputError(
            f"the output has {actual.shape[1]} components of {actual.dtype}, not "
            f"{expected.shape[1]} of {expected.dtype}"
        )
    if not np.isfinite(actual).all():
        raise PeerOutputError("the output has NaN or infinite elements")
    return actual


def _compute_statistics(samples, axes):
    """Return the sorted values of several scalar functions of the samples, by name."""
    width = samples.shape[1]
    weights = np.random.default_rng(1).normal(size=(_PROJECTION_COUNT, width))
    statistics = {f"component {i}": x for i, x in enumerate(samples.T)}
    statistics |= {f"projection {i}": (samples * x).sum(1) for i, x in enumerate(weights)}
    statistics["the length"] = np.linalg.norm(samples, axis=1)
    if axes is not None:
        statistics["the cosine to the axis"] = (samples * axes[: len(samples)]).sum(1)
    return {name: np.sort(x.astype(np.float64)) for name, x in statistics.items()}


def _compute_cdf_excess(first, second, tolerance):
    """Return the maximum of F1(x) - F2(x + tolerance), for two sorted samples."""
    second_cdf = np.searchsorted(second, first + tolerance, "right") / len(second)
    return (np.arange(1, len(first) + 1) / len(first) - second_cdf).max()


def make_distribution_check(reference, axes=None):
    """Require the distribution and the dtype of the samples `reference`.

    It applies two-sample Kolmogorov-Smirnov tests to the components, to random projections and to
    the length. If sample i is drawn about `axes[i]`, it tests the cosine to that axis too.
    """
    reference = copy_leading_rows(reference)
    axes = None if axes is None else copy_leading_rows(axes)
    expected_statistics = _compute_statistics(reference, axes)

    def check_distribution(output):
        samples = _read_output(output, reference)
        inverse_size = 1 / len(samples) + 1 / len(reference)
        limit = math.sqrt(math.log(2 / _FALSE_ALARM_PROBABILITY) / 2 * inverse_size)
        for name, actual in _compute_statistics(samples, axes).items():
            expected = expected_statistics[name]
            # Without a tolerance, a constant such as the length would differ by its rounding.
            tolerance = _ROUNDING_TOLERANCE * np.median(abs(expected))
            distance = max(
                _compute_cdf_excess(actual, expected, tolerance),
                _compute_cdf_excess(expected, actual, tolerance),
            )
            if distance > limit:
                raise PeerOutputError(
                    f"the Kolmogorov-Smirnov distance of {name} is {distance:.3f}, which exceeds "
                    f"{limit:.3f}"
                )

    return check_distribution


def build_distribution(name, axes=None):
    """Return the distribution that the benchmarks call `name`."""
    distributions = build_distributions(axes)
    return distributions[name] if name in distributions else build_walk_distributions()[name]


def make_sample_check(name, dtype, axes=None):
    """Require the distribution `name`, as the NumPy back end draws it."""
    axes = None if axes is None else copy_leading_rows(axes)
    sampler = gs.Sampler(2, device="numpy", dtype=dtype)
    reference = sampler.sample(build_distribution(name, axes), MAX_ROW_COUNT)
    return make_distribution_check(reference, axes)


def make_value_check(expected):
    """Require the values and the dtype of `expected`, within 0.1% of its largest value."""
    expected = copy_leading_rows(expected)

    def check_values(output):
        error = abs(_read_output(output, expected) - expected).max()
        if not error <= (limit := 1e-3 * abs(expected).max()):
            raise PeerOutputError(f"the largest error is {error:.3g}, which exceeds {limit:.3g}")

    return check_values


def make_mean_check(expected, standard_error):
    """Require a scalar near `expected`. Both are estimates with that `standard_error`."""
    # A peer may sum in float32.
    limit = _MAX_STANDARD_ERRORS * math.sqrt(2) * standard_error + 1e-4 * abs(expected)

    def check_mean(output):
        if not abs((actual := float(output)) - expected) <= limit:
            raise PeerOutputError(f"the mean is {actual:.7g}, not {expected:.7g} ± {limit:.2g}")

    return check_mean
