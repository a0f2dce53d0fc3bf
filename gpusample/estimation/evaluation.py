"""Turning a task into moments on one device: fused if the integrand traces, else in chunks."""

import numpy as np

from gpusample.backends.base import Backend
from gpusample.estimation.chunked import ChunkedIntegrand
from gpusample.estimation.fused import FusedIntegrand, explain_trace_failure
from gpusample.estimation.invalid_samples import SupportCheck, explain_non_finite
from gpusample.estimation.job import Job, Task
from gpusample.estimation.job_sampler import JobSampler
from gpusample.estimation.layout import REAL_SCALAR, OutputLayout
from gpusample.estimation.runners import Runner
from gpusample.kernel.reducers import (
    FIELDS,
    MEAN,
    REDUCTION_BLOCK_SIZE,
    Moments,
    get_node_means,
    merge_moments,
)

type IntegralRunner = Runner[Task, Moments]


class Evaluator:
    """Computes a task's moments: shape (streams, 5) for a real scalar, else (streams, outputs, 5).

    Attributes:
        fallback_reason: Why f runs on chunks, or None if it is fused.
    """

    min_task_size = REDUCTION_BLOCK_SIZE
    min_task_seconds = 0.0

    def __init__(self, job: Job, backend: Backend) -> None:
        self.job, self._backend = job, backend
        self._sampler = JobSampler(job, backend)
        self._support_check = SupportCheck(self._sampler) if job.integrand.checks_density else None
        with backend.use_device():
            self._traced, self.fallback_reason = self._trace()
            self._path: FusedIntegrand | ChunkedIntegrand | None = self._traced
            if self.fallback_reason and job.substream_count:
                is_widened = self._traced is not None and self._traced.is_widened
                self._path = ChunkedIntegrand(self._sampler, self._traced is not None, is_widened)

    @property
    def layout(self) -> OutputLayout | None:
        """None only for an empty batch of an untraced integrand."""
        return None if self._path is None else self._path.layout

    @property
    def initial_task_size(self) -> int:
        backend = self._backend
        return backend.max_chunk_size if self.fallback_reason else backend.initial_task_size

    def _trace(self) -> tuple[FusedIntegrand | None, str | None]:
        if self.job.integrand.host:
            return None, "host=True"
        try:
            traced = FusedIntegrand(self._sampler)
        except Exception as error:
            return None, explain_trace_failure(error)
        traced.check_repeatable()
        return traced, traced.find_fallback_reason()

    def __call__(self, task: Task) -> Moments:
        if task.node_length and not self.job.can_correlate(self.layout != REAL_SCALAR):
            task = task._replace(node_length=0)
        with self._backend.use_device():
            moments = self._reduce(task)
            if np.count_nonzero(np.isfinite(means := moments[..., MEAN])) < means.size:
                nodes = self._traced.kernel.program.nodes if self._traced else ()
                ops = {node.op.name.lower() for node in nodes}
                raise explain_non_finite(self._sampler, self._reduce, task, moments, ops)
            if self._support_check:
                self._support_check.check_task(task, moments[:, -1, MEAN].max())
                moments = moments[:, :-1]
        return moments[:, 0] if self.layout == REAL_SCALAR else moments

    def _reduce(self, task: Task) -> Moments:
        assert self._path is not None
        if task.sample_count <= self._path.max_task_size:
            return self._path.reduce(task)
        if len(task.substreams) > 1:
            parts = np.array_split(task.substreams, 2)
            return np.concatenate([self._reduce(task._replace(substreams=part)) for part in parts])
        left, right = map(self._reduce, task.split_range())
        merged = merge_moments(left[..., : len(FIELDS)], right[..., : len(FIELDS)])
        if not task.block_node_length:
            return merged
        return np.concatenate([merged, get_node_means(left), get_node_means(right)], axis=-1)
