"""A chi-square test of a distribution's samples against its own density.

The density is integrated over small cells at random points, and neighbouring cells are pooled into
bins. The variances of the integration and of the samples' rounding are added to each bin's, so a
density that is hard to integrate or to resolve reduces the test's power but not its validity.
"""

import html
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpusample.distributions.base import Distribution, validate_distribution
from gpusample.distributions.evaluation import get_sample_class, unpack_sample
from gpusample.distributions.positions import PositionLaw
from gpusample.distributions.scalars import ScalarLaw
from gpusample.distributions.surface import UniformSurface
from gpusample.geometry.vectors import Point
from gpusample.sampler import Sampler, Seed
from gpusample.tools.cells import (
    INTEGRATION_POINTS_PER_CELL,
    MAX_PILOT_POINTS_PER_CELL,
    Array,
    Cells,
    Chart,
    compute_point_volumes,
    fit_ridge_kernels,
    integrate_density,
    subdivide_cells,
)
from gpusample.util.arrays import asnumpy
from gpusample.util.validation import Count, validate_integer, validate_positive

_MIN_RIDGE_CONTRAST = 16  # one integration point's estimate of a cell's mass, over that mass
_MAX_BINS = 200
_MIN_EPSILON = 2.0**-48  # A float64 density widens its support by up to this much.
#: Of the samples with no density, this many are perturbed, each this often.
_MAX_PERTURBED_SAMPLES, _PERTURBATION_COUNT = 256, 128


@dataclass(frozen=True)
class CheckResult:
    """The outcome of `check`. It is true if the distribution passed.

    Attributes:
        passed: Whether `pvalue` reached the significance level.
        pvalue: The probability that a correct distribution would fit at least this badly.
        statistic, dof: χ² and its degrees of freedom.
        mass: The integral of the density, which should be 1.
        reason: The defect in the samples, if one was found before the χ² test.
    """

    passed: bool
    pvalue: float
    statistic: float = math.inf
    dof: int = 0
    mass: float = math.nan
    reason: str = ""

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        fit = (
            f"p = {self.pvalue:.3g} (χ² = {self.statistic:.1f} on {self.dof} degrees of freedom; "
            f"the density integrates to {self.mass:.3f})"
        )
        return f"{'passed' if self.passed else 'FAILED'}: {self.reason or fit}"

    def _repr_html_(self) -> str:
        verdict, _, detail = repr(self).partition(":")
        color = "#1a7f37" if self.passed else "#cf222e"
        return f'<b style="color: {color}">{verdict}</b>:{html.escape(detail)}'


class _Samples(NamedTuple):
    """`points` is in float64, and `densities` allows for the rounding error `epsilon`."""

    points: Array
    densities: Array
    epsilon: float


def _count_unsupported(
    distribution: Distribution, samples: _Samples, rng: np.random.Generator
) -> float:
    """Estimate how many samples have no density, not even within a few rounding errors."""
    points = samples.points[~(samples.densities > 0)]
    if not len(tested := points[:_MAX_PERTURBED_SAMPLES]):
        return 0
    scales = samples.epsilon * np.geomspace(0.25, 4, _PERTURBATION_COUNT)[:, None]
    nearby = tested[:, None] + scales * rng.normal(size=(_PERTURBATION_COUNT, points.shape[1]))
    is_supported = (distribution.pdf(get_sample_class(distribution)(nearby)) > 0).any(axis=1)
    return float(len(points) * np.mean(~is_supported))


def _diagnose_samples(
    distribution: Distribution, samples: _Samples, rng: np.random.Generator
) -> str:
    """Describe the first defect that makes the χ² test unnecessary, if there is one."""
    points = samples.points

    def describe(mask: Array, defect: str) -> str:
        return f"{mask.mean():.3%} of the samples {defect}, such as {points[mask][0].tolist()}"

    if (mask := ~np.isfinite(points).all(axis=1)).any():
        return describe(mask, "are not finite")
    is_unit = get_sample_class(distribution) is not Point
    if is_unit and (mask := abs(np.linalg.norm(points, axis=1) - 1) > 1e-4).any():
        return describe(mask, "do not have length 1")
    # An ill-conditioned map can put a few samples farther outside the support.
    if _count_unsupported(distribution, samples, rng) > 1e-4 * len(points):
        return describe(~(samples.densities > 0), "lie where the density is not positive")
    return ""


def _estimate_masses(
    distribution: Distribution,
    chart: Chart,
    cells: Cells,
    pilot: _Samples,
    cell_indices: Array,
    rng: np.random.Generator,
) -> tuple[Array, Array]:
    """Return each cell's probability, and its variance. `cell_indices` are those of `pilot`."""
    faces, coordinates = chart.project(pilot.points)
    kernels = fit_ridge_kernels(cells, faces, coordinates, pilot.epsilon)
    first, second = (integrate_density(distribution, chart, cells, kernels, rng) for _ in range(2))

    # Both estimates can miss a ridge. The samples lie on it, and so estimate that variance, ∫ f².
    volumes = compute_point_volumes(cells, kernels, cell_indices, coordinates[:, None])[:, 0]
    point_masses = pilot.densities * chart.unproject(faces, coordinates)[1] * volumes
    is_missed = point_masses > _MIN_RIDGE_CONTRAST * np.maximum(first, second)[cell_indices]
    terms = np.where(is_missed & (point_masses < np.inf), point_masses, 0)
    pilot_count, cell_count = len(faces), len(first)
    missed = np.bincount(cell_indices, terms, cell_count) / pilot_count
    variances = (first - second) ** 2 / 4 + missed / (2 * INTEGRATION_POINTS_PER_CELL)

    # A singular peak has mass at scales below the smallest cell, which the density's integral
    # misses. There the pilot sample estimates the mass, provided that the density is singular too.
    counts = np.bincount(cell_indices, minlength=cell_count)
    peak_masses = np.fmax(first, np.bincount(cell_indices, point_masses, cell_count) / counts)
    is_singular = (counts > MAX_PILOT_POINTS_PER_CELL) & (peak_masses > 1e-4 * counts / pilot_count)
    return (
        np.where(is_singular, counts / pilot_count, (first + second) / 2),
        np.where(is_singular, counts / pilot_count**2, variances),
    )


def _test_fit(
    distribution: Distribution, samples: _Samples, pilot_count: int, rng: np.random.Generator
) -> tuple[float, int, float]:
    """Return χ², its degrees of freedom and the mass, for the samples after `pilot_count`."""
    points, densities, epsilon = samples
    pilot = _Samples(points[:pilot_count], densities[:pilot_count], epsilon)
    perturbed = pilot.points + rng.uniform(-epsilon, epsilon, pilot.points.shape)
    chart = Chart(get_sample_class(distribution), points.shape[1])
    projection = chart.project(np.concatenate([points, perturbed]))
    cells, cell_indices = subdivide_cells(chart, *projection, pilot_count, epsilon)
    pilot_cells, test_cells, perturbed_cells = np.split(cell_indices, [pilot_count, len(points)])
    masses, variances = _estimate_masses(distribution, chart, cells, pilot, pilot_cells, rng)

    cumulative_counts = np.cumsum(np.bincount(pilot_cells, minlength=len(masses)))
    target_bin_count = min(_MAX_BINS, pilot_count // 250)
    bins = np.unique(
        np.maximum(cumulative_counts - 1, 0) * target_bin_count // pilot_count, return_inverse=True
    )[1]
    bin_count, test_count = int(bins[-1]) + 1, len(test_cells)
    observed = np.bincount(bins[test_cells], minlength=bin_count)
    expected = test_count * np.bincount(bins, masses)
    # Rounding can bias a bin by a fraction of the samples that a perturbation moves out of it.
    is_moved = bins[pilot_cells] != bins[perturbed_cells]
    rounding_errors = np.bincount(bins[pilot_cells], is_moved, bin_count) / (2 * pilot_count)
    variance = expected + test_count**2 * (np.bincount(bins, variances) + rounding_errors**2)
    statistic = ((observed - expected) ** 2 / np.maximum(variance, 1)).sum()
    return float(statistic), max(bin_count - 1, 1), float(masses.sum())


def check(
    dist: Distribution,
    n: Count = 400_000,
    *,
    seed: Seed = 0,
    significance: float = 1e-3,
    **options: Any,
) -> CheckResult:
    """Test whether a distribution's samples follow its `pdf`, and whether that integrates to 1.

    Args:
        dist: A distribution of directions or rotations, or a `UnitCube`, with one value for each
            parameter.
        n: The samples to test, from 10^4 to 10^7. Another n / 4 determine the bins.
        seed: The seed of the samples.
        significance: The fraction of seeds at which a correct distribution fails.
        options: `device`, `dtype` and the other options of `Sampler`.
    """
    from scipy.special import chdtrc

    if isinstance(validate_distribution("dist", dist), ScalarLaw | PositionLaw | UniformSurface):
        raise TypeError(
            f"dist must be a distribution of directions or rotations, or a UnitCube, not {dist!r}. "
            "For a scalar, compare its samples with a CDF by scipy.stats.kstest"
        )
    if dist.shape:
        raise ValueError(f"dist has parameters of shape {dist.shape}: check one row at a time")
    if (n := validate_integer("n", n, 10**4)) > 10**7:
        raise ValueError(f"n must be at most 10^7, not {n}")
    if validate_positive("significance", significance) >= 1:
        raise ValueError(f"significance must be between 0 and 1, not {significance!r}")
    pilot_count, sampler = n // 4, Sampler(seed, **options)
    array = asnumpy(sampler.sample(dist, pilot_count + n))
    rng = np.random.default_rng(sampler.seed)
    with np.errstate(all="ignore"):
        points = unpack_sample(dist, tuple(array.reshape(len(array), -1).T.astype(float))).array
        samples = _Samples(
            points, dist.pdf(array), max(float(np.finfo(array.dtype).eps), _MIN_EPSILON)
        )
        if reason := _diagnose_samples(dist, samples, rng):
            return CheckResult(False, 0.0, reason=reason)
        statistic, dof, mass = _test_fit(dist, samples, pilot_count, rng)
    pvalue = float(chdtrc(dof, statistic)) if math.isfinite(statistic) else 0.0
    return CheckResult(pvalue >= significance, pvalue, statistic, dof, mass)
