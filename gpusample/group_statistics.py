"""Standard errors from the sums of a few groups of samples, as tallies have."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusample.diagnosis import Diagnosis
from gpusample.util.arrays import Floats

GROUP_COUNT = 32
#: With scores in fewer groups than this, their variance is itself uncertain.
_MIN_HIT_GROUPS = 10
#: One of 32 normal group means holds this much of their variance once in 10^4 times.
_DOMINANT_FRACTION = 0.5
#: The unsampled part of a tail counts as this many more copies of the dominant group's excess.
_TAIL_MARGIN = 3


class Summary(NamedTuple):
    value: Floats
    stderr: Floats
    diagnosis: NDArray[np.int8]


@np.errstate(all="ignore")
def _measure_groups(sums: Floats, sizes: Floats) -> tuple[Floats, Floats, Floats, Floats]:
    """Return the mean, its standard error, the largest excess, and the scaled squared excesses."""
    count, group_count = sizes.sum(axis=-1), np.count_nonzero(sizes, axis=-1)
    value = sums.sum(axis=-1) / count
    squares = np.multiply(sizes, value[..., None], out=np.empty_like(sums, np.float64))
    np.abs(np.subtract(sums, squares, out=squares), out=squares)
    largest = squares.max(axis=-1)
    # Scaled by the largest, so that the squares neither underflow nor overflow.
    squares /= np.where(largest > 0, largest, 1)[..., None]
    squares *= squares
    squares *= np.where(sizes > 0, 1 / sizes, 0)
    stderr = largest * np.sqrt(squares.sum(axis=-1) / (group_count - 1) / count)
    return value, np.where(group_count > 1, stderr, np.inf), largest, squares


def compute_group_stderr(sums: Floats, sizes: Floats) -> Floats:
    """The standard error of `summarize_groups`, before any widening."""
    return _measure_groups(sums, sizes)[1]


def summarize_groups(sums: Floats, sizes: Floats) -> Summary:
    """The mean per sample. Groups lie along the last axis, and `sizes` broadcasts to `sums`.

    Where every sum is 0, the caller bounds the error with `bound_missing_hits`.
    """
    count, group_count = sizes.sum(axis=-1), np.count_nonzero(sizes, axis=-1)
    value, stderr, largest, squares = _measure_groups(sums, sizes)
    is_dominated = squares.max(axis=-1) > _DOMINANT_FRACTION * squares.sum(axis=-1)
    is_dominated &= group_count >= 16
    summary = widen_for_few_hits(value, stderr, np.count_nonzero(sums, axis=-1), group_count)
    is_dominated &= (summary.diagnosis == Diagnosis.NONE) & (largest > 1e-12 * abs(value) * count)
    return Summary(
        value,
        np.where(is_dominated, np.maximum(stderr, _TAIL_MARGIN * largest / count), summary.stderr),
        np.where(is_dominated, np.int8(Diagnosis.HEAVY_TAIL), summary.diagnosis),
    )


def widen_for_few_hits(
    value: Floats, stderr: Floats, hit_groups: NDArray[np.integer], group_count: NDArray[np.integer]
) -> Summary:
    """k hits have the Poisson variance k; k + 3 also covers the upper limit at small k."""
    has_few_hits = hit_groups < np.minimum(_MIN_HIT_GROUPS, group_count / 3)
    factor = np.sqrt(1 + 3 / np.maximum(hit_groups, 1))
    diagnosis = np.where(hit_groups == 0, Diagnosis.NO_HITS, has_few_hits * Diagnosis.FEW_HITS)
    return Summary(
        value, np.where(has_few_hits, stderr * factor, stderr), diagnosis.astype(np.int8)
    )


def estimate_hit_size(summary: Summary, count: Floats) -> Floats:
    """Return a hit's typical score, E[x²] / E[x] over the last axis, or 1 if none hit."""
    with np.errstate(all="ignore"):
        root_mean_square = np.hypot(summary.value, summary.stderr * np.sqrt(count))
        unit = root_mean_square.max(axis=-1, keepdims=True)
        squares = ((root_mean_square / unit) ** 2).sum(axis=-1, keepdims=True)
        means = np.maximum(abs(summary.value), summary.stderr).sum(axis=-1, keepdims=True)
        hit_size: Floats = np.where(np.isfinite(squares), unit * (squares * (unit / means)), 1.0)
    return hit_size


def bound_missing_hits(summary: Summary, count: Floats, hit_size: Floats) -> Summary:
    """At 95%, n misses allow a probability of 3/n."""
    bound = np.where(summary.diagnosis == Diagnosis.NO_HITS, 3 * hit_size / count, 0)
    return summary._replace(stderr=np.maximum(summary.stderr, bound))
