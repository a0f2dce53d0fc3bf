"""From moments to a value, a standard error that the samples support, and the decision to stop."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusample.compiler.ops import Value
from gpusample.diagnosis import Diagnosis
from gpusample.estimation import extremes
from gpusample.estimation.job import Job
from gpusample.estimation.peak_search import SAMPLES_PER_SEARCH, PeakSearch
from gpusample.estimation.plan import Plan
from gpusample.estimation.unseen_events import UnseenEvents
from gpusample.kernel.reducers import COUNT, FIELDS, MEAN, Moments, merge_tree, split_fields
from gpusample.util.arrays import Floats, Indices, contains_true

#: Values that differ by at most this many times their rounding error count as equal.
_ROUNDING_MARGIN = 8


class Assessment(NamedTuple):
    """`converged` and `finished` have an entry for each row; the others, for each of its outputs.

    Attributes:
        qmc_error_coefficient: The maximum of std · points^1.5 over the checks so far, where std is
            that of the means of Sobol's replicates.
        finished: Whether the row converged, or reached a rounding error above its tolerance.
    """

    value: Floats
    stderr: Floats
    qmc_error_coefficient: Floats
    diagnosis: NDArray[np.int8]
    converged: NDArray[np.bool_]
    finished: NDArray[np.bool_]


def _compute_scaled_std(sorted_means: Floats) -> Floats:
    """Return the standard deviation over axis 0, with no overflow or underflow of the squares."""
    mean_range = sorted_means[-1] - sorted_means[0]
    scale = np.where(mean_range > 0, mean_range, 1)
    std: Floats = ((sorted_means - sorted_means[0]) / scale).std(axis=0, ddof=1) * scale
    return std


def _update_coefficient(coefficient: Floats | float, std: Floats, point_count: int) -> Floats:
    updated: Floats = np.maximum(coefficient, std * point_count**1.5)
    return updated


def _compute_replicate_stderr(
    means: Floats, step_height: Floats, point_count: int, coefficient: Floats | float
) -> tuple[Floats, Floats]:
    """Return the standard error from Sobol's replicates (axis 0), and the updated `coefficient`.

    Across a step, a replicate's mean is quantized in units of step_height / point_count. Nearly
    all means may then agree, and their standard deviation understates the error. Two lower bounds
    correct that. If one gap between the means is most of their range, it is such a quantum. And no
    integrand's error falls faster than point_count^-1.5, so one far below that rate hides a step.
    """
    sorted_means = np.sort(means, axis=0)
    mean_range, std = sorted_means[-1] - sorted_means[0], _compute_scaled_std(sorted_means)
    max_gap = np.diff(sorted_means, axis=0).max(axis=0)
    quantum = np.where(max_gap > 0.6 * mean_range, max_gap, 0)
    hides_step = std <= coefficient * point_count**-1.5 / 4
    quantum = np.where(hides_step, step_height / point_count, quantum)
    stderr = np.maximum(std, quantum / 2) / np.sqrt(len(means))
    return stderr, _update_coefficient(coefficient, std, point_count)


def _combine_parts[T: np.generic](
    combine: np.ufunc, outputs: NDArray[T], is_complex: bool
) -> NDArray[T]:
    """Set both parts of each complex output to `combine(real part, imaginary part)`."""
    if not is_complex:
        return outputs
    repeated: NDArray[T] = np.repeat(combine(outputs[:, ::2], outputs[:, 1::2]), 2, axis=1)
    return repeated


def _reduce_all_outputs(flags: NDArray[np.bool_]) -> NDArray[np.bool_]:
    return np.asarray(flags.reshape(len(flags), -1).all(axis=1))


class Assessor:
    """Assesses the rows of one job from their substreams' moments."""

    def __init__(self, job: Job, plan: Plan) -> None:
        self._job, self._plan = job, plan
        self._measures = job.integrand.compute_support_measures()
        self._unseen_events: UnseenEvents | None = None
        self._peak_search: PeakSearch | None = None
        if plan.is_adaptive:
            self._limits = extremes.ADAPTIVE_LIMITS
        elif plan.replicate_count > 1:
            self._limits = extremes.REPLICATED_LIMITS
        else:
            self._limits = extremes.FIXED_LIMITS

    def _find_peaks(self, rows: Indices, is_selected: NDArray[np.bool_]) -> Floats:
        if not is_selected.any():
            return np.full(is_selected.shape, np.inf)
        if self._peak_search is None:
            self._peak_search = PeakSearch(self._job.integrand, is_selected[0].size)
        peaks = self._peak_search.find_peaks(rows, is_selected.reshape(len(rows), -1))
        return peaks.reshape(is_selected.shape)

    def _split_replicates(self, moments: Moments) -> Moments:
        """Return the substreams' `moments` with the shape (replicates, rows, ...)."""
        return moments.reshape(-1, self._plan.replicate_count, *moments.shape[1:]).swapaxes(0, 1)

    @np.errstate(all="ignore")
    def assess_warmup(self, moments: Moments, qmc_error_coefficient: Floats | float) -> Floats:
        """Return the `qmc_error_coefficient` of `assess`, which is all that a warm-up needs."""
        std = _compute_scaled_std(np.sort(self._split_replicates(moments)[..., MEAN], axis=0))
        return _update_coefficient(qmc_error_coefficient, std, int(moments.item(COUNT)))

    @np.errstate(all="ignore")
    def assess(
        self,
        moments: Moments,
        rows: Indices,
        qmc_error_coefficient: Floats | float,
        is_complex: bool,
    ) -> Assessment:
        plan, limits = self._plan, self._limits
        if plan.replicate_count > 1:
            moments = merge_tree(replicates := self._split_replicates(moments))
        fields, shape = split_fields(moments), moments.shape[:-1]
        # Arithmetic is several times faster on scalars than on arrays of one element.
        values: Iterable[Value] = fields.flat if fields.size == len(FIELDS) else fields
        _, mean, std, minimum, maximum = values
        count = moments.item(COUNT)  # It is the same for all `rows`.
        sampling_error = std / math.sqrt(count - 1) if count > 1 else np.full(shape, np.inf)
        coefficient = np.zeros(shape)
        if plan.replicate_count > 1:
            point_count = int(count) // plan.replicate_count
            sampling_error, coefficient = _compute_replicate_stderr(
                replicates[..., MEAN], maximum - minimum, point_count, qmc_error_coefficient
            )
        # Each value is rounded, and the uniforms' grid moves a step by up to half an epsilon.
        half_range = maximum / 2 - minimum / 2
        rounding_error = self._job.float_dtype.epsilon * (np.hypot(mean, std) + half_range)
        is_constant = half_range <= _ROUNDING_MARGIN * rounding_error

        diagnosis = np.zeros(shape, np.int8)
        # The range bounds max d, so this cheap test selects every output that could be widened.
        if contains_true(count * (std / half_range) ** 2 < 4 * limits.heavy_tail_hits[1]):
            # Outliers that rounding could explain are not a tail.
            is_widened = ~is_constant & (limits.tail_margin * (half_range / count) > rounding_error)
            can_search = is_widened & (count >= SAMPLES_PER_SEARCH * diagnosis[0].size)
            widened_error, codes = extremes.widen_for_extremes(
                sampling_error,
                fields,
                limits,
                self._job.integrand.needs_pdf,
                lambda mask: self._find_peaks(rows, mask & can_search),
            )
            sampling_error = np.where(is_widened, widened_error, sampling_error)
            diagnosis[is_widened] = codes[is_widened]
        if contains_true(is_constant := _combine_parts(np.minimum, is_constant, is_complex)):
            if self._unseen_events is None:
                self._unseen_events = UnseenEvents(self._job, diagnosis[0].size, plan.is_adaptive)
            unseen_error = self._unseen_events.compute_stderr(fields, is_constant, rows)
            sampling_error = np.maximum(sampling_error, unseen_error)
            diagnosis[unseen_error > 0] = Diagnosis.NO_HITS

        measures = self._measures[rows].reshape(-1, *[1] * (len(shape) - 1))
        value, stderr = mean * measures, np.maximum(sampling_error, rounding_error) * measures
        if not plan.is_adaptive:
            no_rows = np.zeros(len(rows), bool)
            return Assessment(value, stderr, coefficient, diagnosis, no_rows, no_rows)

        modulus, total_stderr, rounding_error, sampling_error = (
            _combine_parts(np.hypot, x, is_complex)
            for x in (abs(value), stderr, rounding_error, sampling_error)
        )
        tolerance = np.maximum(plan.atol, plan.rtol * modulus)
        # A few hits stop a row only if `min_effective_hits` more would stay within the tolerance.
        outlier_effect = np.maximum(maximum - mean, mean - minimum) / count * measures
        outlier_within_tolerance = (diagnosis != Diagnosis.FEW_HITS) | (
            limits.min_effective_hits * outlier_effect <= tolerance
        )
        is_converged = (total_stderr <= tolerance) & outlier_within_tolerance
        is_rounding_limited = (
            (rounding_error * measures > tolerance)
            & (sampling_error < rounding_error / 4)
            & outlier_within_tolerance
        )
        # A row that has not reached the cap is assessed again, which overwrites this code.
        is_unexplained = ~is_converged & (diagnosis == Diagnosis.NONE) & (stderr > 0)
        diagnosis[is_unexplained] = Diagnosis.CAP_REACHED
        diagnosis[is_rounding_limited] = Diagnosis.BELOW_ROUNDING
        converged = _reduce_all_outputs(is_converged)
        finished = _reduce_all_outputs(is_converged | is_rounding_limited)
        return Assessment(value, stderr, coefficient, diagnosis, converged, finished)
