"""Standard errors for outputs whose variance rests on a few extreme samples.

With d the deviations from the mean, Σd² / max d² is the effective hit count: the number of samples
that carry the variance. For an indicator it is the number of hits, or of misses. For a tail u^-a
with a ≥ 1/2 it stays near 1 as n grows. docs/error-bars.md gives the measured coverage.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusample.diagnosis import Diagnosis
from gpusample.util.arrays import Floats


class Limits(NamedTuple):
    """The thresholds of the diagnostics. The defaults are those of a fixed n."""

    #: An event is widened below this many effective hits.
    min_effective_hits: int = 10
    #: A tail is widened below √n / 9 of them, clipped to this range. u^-0.2 has about n^0.6 / 8.
    heavy_tail_hits: tuple[int, int] = (10, 10)
    #: Both need fewer than this times √n, since even a bounded f has only n/3 to n/20.
    small_n_factor: float = 1 / 3
    #: Hits of similar height count as an event, and not as a tail, above this many.
    min_event_hits: int = 3
    #: A tail 1/u is classified as having a finite mean with probability exp(-finite_mean_margin).
    finite_mean_margin: int = 5
    #: The unsampled part of a tail counts as this many more copies of the extreme value.
    tail_margin: int = 15


FIXED_LIMITS = Limits()
#: Stratification removes the bulk of the variance, so the tail is a larger part of the error.
REPLICATED_LIMITS = Limits(heavy_tail_hits=(12, 100))
#: Repeated convergence checks select the counts at which a tail appears light by chance.
ADAPTIVE_LIMITS = Limits(
    min_effective_hits=30,
    heavy_tail_hits=(30, 100),
    small_n_factor=1,
    min_event_hits=10,
    finite_mean_margin=15,
    tail_margin=30,
)


def widen_for_extremes(
    stderr: Floats,
    moment_fields: Floats,
    limits: Limits,
    needs_pdf: bool,
    find_peaks: Callable[[NDArray[np.bool_]], Floats],
) -> tuple[Floats, NDArray[np.int64]]:
    """Return the standard error that the samples support, and a `Diagnosis` code for each output.

    `needs_pdf` says that the values are f / pdf, for a pdf that is not constant. `find_peaks`
    returns the extreme value of each output in a mask, or inf if it finds no bound.
    """
    count, mean, std, minimum, maximum = moment_fields
    max_deviation = np.maximum(maximum - mean, mean - minimum)
    opposite_deviation = np.minimum(maximum - mean, mean - minimum)
    effective_hits, root_count = count * (std / max_deviation) ** 2, np.sqrt(count)
    is_extreme = effective_hits < limits.small_n_factor * root_count

    # The variance over its Bhatia-Davis bound: 1 if and only if there are two values.
    saturation = (std / max_deviation) * (
        std / np.maximum(opposite_deviation - 4 * np.spacing(abs(mean)), 0)
    )
    is_two_valued = saturation > 0.9999
    # Otherwise one hit cannot be told from a tail, but several of similar height can.
    is_event = is_two_valued | ((saturation > 0.4) & (effective_hits > limits.min_event_hits))
    is_rare = is_extreme | (is_two_valued & (max_deviation > 3 * opposite_deviation))
    is_few_hits = is_event & is_rare & (effective_hits < limits.min_effective_hits)
    # k hits have the Poisson variance k; k + 3 also covers the upper limit at small k.
    event_stderr = np.hypot(stderr, np.sqrt(3) * (max_deviation / count))

    tail_limit = np.clip(root_count / 9, *limits.heavy_tail_hits)
    is_heavy_tail = ~is_event & is_extreme & (effective_hits < tail_limit)
    # A tail 1/u, whose mean diverges, has n · opposite / max = ln n · Exp(1) if one-sided.
    has_finite_mean = count * (
        opposite_deviation / max_deviation
    ) > limits.finite_mean_margin * np.log(count)
    if not needs_pdf:  # A small n never passes that test, and such tails mostly come from 1 / pdf.
        has_finite_mean |= opposite_deviation > 0.5 * std
    is_one_sided = opposite_deviation < 2 * std
    tail_stderr = np.maximum(stderr, limits.tail_margin * (max_deviation / count))
    needs_bound = is_heavy_tail & ~(has_finite_mean & is_one_sided)
    # A search that ends far below the samples has missed their tail. Otherwise the rule of three
    # applies to its peak.
    peak_deviation = abs(find_peaks(needs_bound) - mean)
    bound = np.where(peak_deviation > max_deviation / 2, 3 * (peak_deviation / count), np.inf)
    tail_stderr = np.where(needs_bound, np.maximum(tail_stderr, bound), tail_stderr)
    return (
        np.where(is_heavy_tail, tail_stderr, np.where(is_few_hits, event_stderr, stderr)),
        is_heavy_tail * Diagnosis.HEAVY_TAIL + is_few_hits * Diagnosis.FEW_HITS,
    )
