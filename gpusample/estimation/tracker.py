"""An integral's `Tracker`: its tasks, its convergence checks, and the resulting `Estimate`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpusample.estimate import Estimate, format_with_error
from gpusample.estimation.checkpoint import format2
from gpusample.estimation.checkpoint.encoding import Document
from gpusample.estimation.convergence import Assessment, Assessor
from gpusample.estimation.groups import (
    MIN_FUSED_GROUPED_SAMPLE_COUNT,
    UNCORRELATED_CALL,
    compute_groups,
)
from gpusample.estimation.job import Job, Task
from gpusample.estimation.layout import REAL_SCALAR, OutputLayout
from gpusample.estimation.node_means import MIN_GROUPED_SAMPLE_COUNT, compute_node_length
from gpusample.estimation.plan import Plan
from gpusample.estimation.runners import Runner
from gpusample.estimation.state import Results, State
from gpusample.kernel.reducers import Moments
from gpusample.propagation.dependence import Dependence
from gpusample.propagation.sources import Groups, Source, SourceKind
from gpusample.util.arrays import Indices, reshape_result


def _copy_result(array: NDArray[Any], shape: tuple[int, ...]) -> Any:
    """The user may write to an estimate's arrays, which must not change its `Source`."""
    return reshape_result(array.copy() if shape else array, shape)


class IntegralTracker:
    def __init__(
        self, job: Job, plan: Plan, runner: Runner[Task, Moments], state: State | None
    ) -> None:
        self._job, self._plan, self._runner = job, plan, runner
        self._state = state or State(np.arange(job.integrand.row_count))
        self._assessor = Assessor(job, plan)
        self._node_length = 0

    def _can_correlate(self) -> bool:
        """True while a remote job's layout is unknown."""
        return self._job.can_correlate(self._runner.layout != REAL_SCALAR)

    def _keeps_nodes(self) -> bool:
        if self._job.sequence.replicated or not self._can_correlate():
            return False
        min_count = (
            MIN_FUSED_GROUPED_SAMPLE_COUNT if self._runner.fused else MIN_GROUPED_SAMPLE_COUNT
        )
        return self._plan.max_samples_per_stream >= min_count

    @property
    def is_finished(self) -> bool:
        return not len(self._state.active_rows)

    @property
    def total_sample_count(self) -> int | None:
        plan = self._plan
        return None if plan.is_adaptive else plan.max_samples_per_stream * self._job.substream_count

    def generate_tasks(self, get_task_size: Callable[[int], int]) -> Iterator[Task]:
        state, replicate_count = self._state, self._plan.replicate_count
        stop = self._plan.check_schedule[state.check_count]
        substream_count = replicate_count * len(state.active_rows)
        remaining_samples = (stop - state.samples_per_stream) * substream_count
        self._node_length = compute_node_length(stop) if self._keeps_nodes() else 0
        return state.generate_tasks(
            replicate_count,
            stop,
            is_final=stop == self._plan.max_samples_per_stream,
            get_task_size=lambda: get_task_size(remaining_samples),
            node_length=self._node_length,
        )

    def add_result(self, result: Moments) -> None:
        node_length = self._node_length and self._node_length * self._can_correlate()
        self._state = self._state.add_moments(result, self._plan.replicate_count, node_length)

    def encode_state(self) -> Document:
        return format2.encode_state(self._state)

    def _assess_active_rows(self) -> Assessment:
        state, layout = self._state, self._runner.layout
        is_complex = layout is not None and layout.is_complex
        coefficient = state.get_qmc_error_coefficient()
        moments = state.merge_subtrees()
        return self._assessor.assess(moments, state.active_rows, coefficient, is_complex)

    def check_convergence(self) -> None:
        state, plan = self._state, self._plan
        if state.check_count < plan.warmup_check_count:
            moments, coefficient = state.merge_subtrees(), state.get_qmc_error_coefficient()
            self._state = state.record_warmup_check(
                self._assessor.assess_warmup(moments, coefficient)
            )
            return
        assessment = self._assess_active_rows()
        is_stopped, is_last = assessment.finished, state.check_count == len(plan.check_schedule) - 1
        is_replicated = self._job.sequence.replicated
        if is_replicated and self._can_correlate() and (is_last or is_stopped.any()):
            state = state.keep_replicates(plan.replicate_count)
        if is_last:
            self._state = state.record_last_check(assessment, plan.replicate_count)
        else:
            self._state = state.record_check(assessment, is_stopped, plan.replicate_count)

    def get_status(self) -> tuple[int, str]:
        """Return the progress bar's sample count and text."""
        state, row_count = self._state, self._job.integrand.row_count
        latest = self._assess_active_rows() if state.subtree_moments else state.results
        text = format_with_error(latest.value.flat[0], latest.stderr.flat[0]) if latest else ""
        if row_count > 1 and self._plan.is_adaptive:
            text += f", {len(state.active_rows)} of {row_count} rows left"
        return state.count_samples(self._plan.replicate_count), text

    def build_estimate(self) -> Estimate:
        batch_shape = self._job.integrand.batch_shape
        plan, results = self._plan, self._state.results
        fused, fallback_reason = self._runner.fused, self._runner.fallback_reason
        layout = self._runner.layout or OutputLayout(
            () if results is None else results.value.shape[1:], False
        )
        shape = batch_shape + layout.shape
        if results is None:  # The batch is empty.
            value = np.zeros(shape, complex if layout.is_complex else float)
            return Estimate(value, np.zeros(shape), 0, True, fused, 0, fallback_reason)

        n, converged = results.n.item(0), True
        if plan.is_adaptive:
            n, converged = (_copy_result(x, batch_shape) for x in (results.n, results.converged))
        dof = (plan.replicate_count if self._job.sequence.replicated else n) - 1
        source = self._build_source(results, dof if isinstance(dof, int) else dof.ravel())

        def build_part(indices: Indices | None) -> Estimate:
            value, stderr, codes = [
                _copy_result(x if indices is None else x[indices], shape)
                for x in (source.value, source.stderr, source.diagnosis)
            ]
            estimate = Estimate(value, stderr, n, converged, fused, dof, fallback_reason, codes)
            return estimate.attach_dependence(Dependence(source, indices))

        if not layout.is_complex:
            return build_part(None)
        real_indices = np.arange(0, results.value.size, 2)
        return Estimate.from_parts(build_part(real_indices), build_part(real_indices + 1))

    def _build_source(self, results: Results, dof: ArrayLike) -> Source:
        job, n = self._job, results.n
        min_n, max_n = (n.min(), n.max()) if self._plan.is_adaptive else (n.item(0),) * 2
        groups: Callable[[], Groups | str] | str = UNCORRELATED_CALL
        if self._can_correlate():
            # Only a short row needs the runner, which holds the job's device memory.
            runner = self._runner if min_n < MIN_FUSED_GROUPED_SAMPLE_COUNT else None
            groups = partial(compute_groups, job, self._state, runner)
        return Source(
            results.value.ravel(),
            results.stderr.ravel(),
            results.diagnosis.ravel(),
            n,
            dof,
            job.describe_draws(int(max_n)),
            groups,
            SourceKind.GROUPS if job.sequence.replicated else SourceKind.MOMENTS,
            job.float_dtype.epsilon,
        )
