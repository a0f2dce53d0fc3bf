"""Reading format 1, which release 0.1.0 wrote.

Its digest of the integrand hashed that release's traced operations, so it cannot be reproduced.
Some of the stored moments are recomputed instead.
"""

import bisect
import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpusample.compiler.dtypes import DType
from gpusample.diagnosis import Diagnosis
from gpusample.estimation.checkpoint import probe
from gpusample.estimation.checkpoint.encoding import (
    Document,
    MismatchError,
    check_fields,
    decode_array,
)
from gpusample.estimation.convergence import Assessment, Assessor
from gpusample.estimation.evaluation import IntegralRunner
from gpusample.estimation.job import Job
from gpusample.estimation.plan import Plan
from gpusample.estimation.state import Results, State
from gpusample.kernel.reducers import (
    COUNT,
    FIELDS,
    MAX,
    MEAN,
    MIN,
    REDUCTION_BLOCK_SIZE,
    STD,
    Moments,
    merge_tree,
)
from gpusample.util.arrays import Indices

VERSION = 1
_REDUCTION_BLOCK_SIZE = _PROBE_SAMPLE_COUNT = 2**14
#: The samples to recompute, for a fused and for a chunked integrand: about a second's work.
_SAMPLE_BUDGET = {True: 2**28, False: 2**24}
_MAX_STANDARD_ERRORS = 6


def _hash_values(values: Iterable[ArrayLike]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(np.ascontiguousarray(value, "<f8").tobytes() + b"\0")
    return digest.hexdigest()[:32]


def check_job(stored: Document, job_fields: Document, job: Job, plan: Plan) -> None:
    """Match every field but `integrand`. `job_fields` are those of format 2."""
    integrand, fields = job.integrand, dict(stored["job"])
    fields["distribution"], fields["batch_shape"] = fields["law"], fields["batch shape"]
    fields["distribution_parameters"] = fields["law parameters"]
    digests = {
        "distribution_parameters": _hash_values(
            integrand.operand_values[: integrand.parameter_count]
        ),
        "args": _hash_values(integrand.operand_values[integrand.parameter_count :]),
    }
    min_n = plan.min_samples_per_stream * plan.replicate_count
    check_fields(fields, job_fields | digests | {"min_n": min_n}, ("seed", *digests))


def check_probe(stored: Document, probe_runner: IntegralRunner, float_dtype: DType) -> None:
    """Compare the stored mean and standard deviation of row 0 on the probe's draws."""
    moments = probe.compute_moments(probe_runner, np.zeros(1, np.int64), 0, _PROBE_SAMPLE_COUNT)
    expected = moments.reshape(-1, moments.shape[-1]).copy()
    if len(stored["probe"]) != 2 * len(expected):
        raise MismatchError(probe.VALUES_DIFFER)
    expected[:, [MEAN, STD]] = np.reshape(stored["probe"], (-1, 2))
    probe.check_moments(expected.reshape(moments.shape), moments, float_dtype)


def decode_state(entry: Document, plan: Plan, output_shape: tuple[int, ...]) -> State:
    """`output_shape` is that of this release's moments, between their first and last axes."""

    def decode_outputs(array: Document, *field_axis: int) -> NDArray[np.float64]:
        return decode_array(array).reshape(array["shape"][0], *output_shape, *field_axis)

    active, sample_count, results = decode_array(entry["active"]), entry["done"], None
    if len(active) and REDUCTION_BLOCK_SIZE != _REDUCTION_BLOCK_SIZE:
        raise MismatchError("has another reduction block size: finish the job with release 0.1.0")
    if columns := entry["results"]:
        value, stderr = decode_outputs(columns["value"]), decode_outputs(columns["stderr"])
        n, converged = decode_array(columns["n"]), decode_array(columns["converged"])
        results = Results(value, stderr, n, converged, np.zeros(value.shape, np.int8))
    # The stored index refers to a check schedule that the file does not contain.
    check_count = bisect.bisect_left(plan.check_schedule, sample_count)
    if results and results.n.max() == sample_count * plan.replicate_count:
        check_count = bisect.bisect_right(plan.check_schedule, sample_count)
    return State(
        active,
        check_count,
        sample_count,
        tuple(decode_outputs(moments, len(FIELDS)) for moments in entry["stack"]),
        tuple(decode_outputs(moments, len(FIELDS)) for moments in entry["pending"]),
        entry["trend"] and decode_outputs(entry["trend"]),
        results,
    )


def _select_within_budget(
    is_informative: NDArray[np.bool_], costs: Indices, budget: int
) -> Indices:
    """Return indices whose `costs` fit `budget`, informative ones first, and at least one."""
    selected = np.empty(0, np.int64)
    for group in np.flatnonzero(is_informative), np.flatnonzero(~is_informative):
        if len(group):
            within_budget = group[costs[group] <= max(budget, int(costs[group].min()))]
            count = max(budget // int(costs[within_budget].max()), int(not len(selected)))
            group_selection = probe.select_evenly(within_budget, count)
            selected = np.concatenate([selected, group_selection])
            budget -= int(costs[group_selection].sum())
    return np.sort(selected)


def _find_required_parts(parts: list[Moments]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return which parts to recompute for each substream, and which substreams' values vary.

    For each output that is the smallest part that spans half of the range of all stored values, so
    that it contains any rare hits. A constant output identifies nothing, and needs every part.
    """
    minima = np.full((len(parts), len(parts[0]), parts[0][0, ..., 0].size), np.nan)
    maxima = minima.copy()
    for index, part in enumerate(parts):
        minima[index, : len(part)] = part[..., MIN].reshape(len(part), -1)
        maxima[index, : len(part)] = part[..., MAX].reshape(len(part), -1)
    total_range = np.nanmax(maxima, axis=0) - np.nanmin(minima, axis=0)
    sizes = np.array([_get_sample_count(part) for part in parts])[:, None, None]
    is_large_enough = sizes >= min(_REDUCTION_BLOCK_SIZE, sizes[0])
    is_representative = (maxima - minima >= total_range / 2) & (total_range > 0) & is_large_enough
    costs = np.where(is_representative, sizes, np.inf)
    is_required = (is_representative & (costs == costs.min(axis=0))).any(axis=2)
    is_informative = is_required.any(axis=0)
    return is_required | (~is_informative & ~np.isnan(minima[..., 0])), is_informative


def _get_sample_count(moments: Moments) -> int:
    return int(moments[..., COUNT].flat[0])


def _verify_active_rows(state: State, job: Job, runner: IntegralRunner) -> bool:
    """Recompute stored moments. Return whether they were able to identify the integrand."""
    # `pending` has entries for the first few substreams only.
    parts = [
        *state.subtree_moments,
        *([np.concatenate(state.pending_moments)] if state.pending_moments else []),
    ]
    if not parts:
        return False
    sizes = np.array([_get_sample_count(part) for part in parts])
    is_required, is_informative = _find_required_parts(parts)
    budget = _SAMPLE_BUDGET[runner.fused]
    selected = _select_within_budget(is_informative, sizes @ is_required, budget)
    substreams = state.list_substreams(job.replicate_count)
    for index, part in enumerate(parts):
        if len(indices := selected[is_required[index, selected]]):
            first, size = int(sizes[:index].sum()), int(sizes[index])
            moments = probe.compute_moments(runner, substreams[indices], first, size)
            probe.check_moments(part[indices], moments, job.float_dtype)
    return bool(is_informative.any())


def _verify_row_values(
    results: Results, rows: Indices, sample_count: int, moments: Moments, job: Job
) -> None:
    """Compare the values of `rows`, which have equal `n`, with their first samples' `moments`."""
    moments = merge_tree(moments.reshape(len(rows), -1, *moments.shape[1:]).swapaxes(0, 1))
    measures = job.integrand.compute_support_measures()[rows].reshape(-1, *[1] * (moments.ndim - 2))
    tolerance = probe.get_mean_tolerance(moments, job.float_dtype) * measures
    if (ratio := results.n[rows[0]] / sample_count) > 1:
        # The stored error accounts for rare hits that the recomputed samples may lack.
        stored_error = results.stderr[rows] * ratio ** (1 if job.replicate_count > 1 else 0.5)
        current_error = moments[..., STD] * measures / np.sqrt(sample_count)
        error = np.where(stored_error > 0, np.maximum(stored_error, current_error), 0)
        tolerance = tolerance + _MAX_STANDARD_ERRORS * error
    if not np.all(abs(moments[..., MEAN] * measures - results.value[rows]) <= tolerance):
        raise MismatchError(probe.VALUES_DIFFER)


def _add_diagnoses(results: Results, rows: Indices, assessment: Assessment) -> Results:
    """Apply the diagnostics, which release 0.1.0 lacked, to the stored results of `rows`."""
    results = Results._make(column.copy() for column in results)
    is_diagnosed = assessment.diagnosis != Diagnosis.NONE
    results.diagnosis[rows] = assessment.diagnosis
    results.stderr[rows] = np.maximum(
        results.stderr[rows], np.where(is_diagnosed, assessment.stderr, 0)
    )
    results.converged[rows] &= assessment.converged | ~is_diagnosed.reshape(len(rows), -1).any(1)
    return results


def _verify_stopped_rows(
    state: State, job: Job, plan: Plan, runner: IntegralRunner
) -> tuple[State, bool]:
    """Recompute stored results, and diagnose the rows that are recomputed in full.

    Return the new state, and whether there was such a row.
    """
    rows = np.delete(np.arange(job.integrand.row_count), state.active_rows)
    if state.results is None or not len(rows):
        return state, False
    results, budget = state.results, _SAMPLE_BUDGET[runner.fused]
    value, stderr = (x[rows].reshape(len(rows), -1) for x in (results.value, results.stderr))
    # A constant's standard error is its rounding.
    rounding = 2 * job.float_dtype.epsilon * abs(value)
    is_informative = ((value != 0) & (stderr > rounding)).any(axis=1)
    rows = rows[_select_within_budget(is_informative, results.n[rows], budget)]
    for n in np.unique(results.n[rows]).tolist():
        group, sample_count = rows[results.n[rows] == n], min(n, budget)
        substreams = State(group).list_substreams(job.replicate_count)
        moments = probe.compute_moments(runner, substreams, 0, sample_count // job.replicate_count)
        _verify_row_values(results, group, sample_count, moments, job)
        if sample_count == n:  # Format 1 has real outputs, and no QMC coefficient for these rows.
            assessment = Assessor(job, plan).assess(moments, group, 0.0, False)
            results = _add_diagnoses(results, group, assessment)
    return state._replace(results=results), bool(results.n[rows].min() <= budget)


def verify_state(
    state: State, job: Job, plan: Plan, runner: IntegralRunner
) -> tuple[State, str | None]:
    """Raise if the stored values are another integrand's. Return the state and any caveat."""
    verified_active = _verify_active_rows(state, job, runner)
    state, verified_stopped = _verify_stopped_rows(state, job, plan, runner)
    if verified_active or verified_stopped or len(state.active_rows) == job.integrand.row_count:
        return state, None
    return state, (
        "has format 1, and its finished rows are too long to recompute. They agree with f on the "
        f"first {_SAMPLE_BUDGET[runner.fused]:,} samples, but a small change to f would go "
        "undetected, and so would a heavy tail. If f has changed, delete the file"
    )
