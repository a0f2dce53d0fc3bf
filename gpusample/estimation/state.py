"""The progress of an integral, and the division of its remaining samples into tasks."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusample.estimation.convergence import Assessment
from gpusample.estimation.job import Task
from gpusample.estimation.node_means import NodeMeans
from gpusample.kernel.reducers import (
    COUNT,
    FIELDS,
    MEAN,
    REDUCTION_BLOCK_SIZE,
    Moments,
    merge_moments,
)
from gpusample.util.arrays import repeat_scalar
from gpusample.util.integers import floor_power_of_two

_MAX_SUBSTREAMS_PER_TASK = 2**16


def _get_samples_per_stream(moments: Moments) -> int:
    return int(moments.item(COUNT))


def _concatenate_moments(parts: tuple[Moments, ...]) -> Moments:
    if len(parts) == 1:
        return parts[0]
    if len({x.shape[-1] for x in parts}) > 1:  # Another kind of device began this node.
        return np.concatenate([x[..., : len(FIELDS)] for x in parts])
    return np.concatenate(parts)


class Results(NamedTuple):
    """Each row's result at its latest convergence check. Checkpoints store the field names."""

    value: NDArray[np.float64]
    stderr: NDArray[np.float64]
    n: NDArray[np.int64]
    converged: NDArray[np.bool_]
    diagnosis: NDArray[np.int8]  # `Diagnosis` codes, in the shape of `value`


class State(NamedTuple):
    """An immutable snapshot. Each task replaces it, so an interrupt never sees a partial update.

    Attributes:
        active_rows: The rows that have not stopped.
        check_count: The convergence checks that are complete.
        samples_per_stream: The samples that every active substream has.
        subtree_moments: Their moments, as the roots of complete subtrees of the reduction tree,
            largest first, like the digits of a binary counter.
        pending_moments: The next node, for the leading substreams that already have it.
        qmc_error_coefficient: See `Assessment`.
        nodes: The means that the active substreams' groups will come from, if they are kept.
        stopped_nodes: Pairs of rows that stopped together, and their nodes or Sobol's replicates.
    """

    active_rows: NDArray[np.int64]
    check_count: int = 0
    samples_per_stream: int = 0
    subtree_moments: tuple[Moments, ...] = ()
    pending_moments: tuple[Moments, ...] = ()
    qmc_error_coefficient: NDArray[np.float64] | None = None
    results: Results | None = None
    nodes: NodeMeans | None = None
    stopped_nodes: tuple[tuple[NDArray[np.int64], NodeMeans], ...] = ()

    def list_substreams(self, replicate_count: int) -> NDArray[np.int64]:
        if replicate_count == 1:
            return self.active_rows
        return np.ravel(self.active_rows[:, None] * replicate_count + np.arange(replicate_count))

    def count_samples(self, replicate_count: int) -> int:
        """Return the samples evaluated so far, over all rows."""
        count = len(self.active_rows) * self.samples_per_stream * replicate_count
        count += sum(len(x) * _get_samples_per_stream(x) for x in self.pending_moments)
        if self.results is not None:
            count += int(np.delete(self.results.n, self.active_rows).sum(dtype=np.float64))
        return count

    def generate_tasks(
        self,
        replicate_count: int,
        stop: int,
        is_final: bool,
        get_task_size: Callable[[], int],
        node_length: int = 0,
    ) -> Iterator[Task]:
        """Yield the tasks up to sample `stop` in order, each of about `get_task_size()` samples.

        Their ranges are aligned powers of two, so the task size does not change the reduction
        tree. If `is_final`, no sample follows `stop`, and the last range may have any length.
        """
        substreams, start = self.list_substreams(replicate_count), self.samples_per_stream
        index = sum(map(len, self.pending_moments))
        length = _get_samples_per_stream(self.pending_moments[0]) if index else 0
        while start < stop:
            if index == 0:
                length = floor_power_of_two(get_task_size() // len(substreams))
                length = max(REDUCTION_BLOCK_SIZE, length)
                max_length = stop - start if is_final else floor_power_of_two(stop - start)
                alignment = start & -start or length
                length = min(length, alignment, max_length)
            substream_count = min(max(1, get_task_size() // length), _MAX_SUBSTREAMS_PER_TASK)
            yield Task(substreams[index : index + substream_count], start, length, node_length)
            index += substream_count
            if index >= len(substreams):
                index, start = 0, start + length

    def add_moments(self, moments: Moments, replicate_count: int, node_length: int = 0) -> "State":
        """Return the state after the next task, whose result is `moments`.

        The means of its nodes are kept unless `node_length` is 0.
        """
        pending = (*self.pending_moments, moments)
        if sum(map(len, pending)) < len(self.active_rows) * replicate_count:
            return self._replace(pending_moments=pending)
        node, nodes, subtrees = _concatenate_moments(pending), None, list(self.subtree_moments)
        if node_length and not self.samples_per_stream:
            nodes = NodeMeans.from_moments(node)
        elif node_length and self.nodes:
            nodes = self.nodes.extend(NodeMeans.from_moments(node), node_length)
        node = node[..., : len(FIELDS)]
        while subtrees and _get_samples_per_stream(subtrees[-1]) == _get_samples_per_stream(node):
            node = merge_moments(subtrees.pop(), node)
        return State(
            self.active_rows,
            self.check_count,
            self.samples_per_stream + _get_samples_per_stream(moments),
            (*subtrees, node),
            (),
            self.qmc_error_coefficient,
            self.results,
            nodes,
            self.stopped_nodes,
        )

    def get_qmc_error_coefficient(self) -> NDArray[np.float64] | float:
        return 0.0 if self.qmc_error_coefficient is None else self.qmc_error_coefficient

    def merge_subtrees(self) -> Moments:
        return functools.reduce(
            lambda right, left: merge_moments(left, right), reversed(self.subtree_moments)
        )

    def keep_replicates(self, replicate_count: int) -> "State":
        """Return the state whose nodes are the replicates of each row."""
        means = self.merge_subtrees()[..., MEAN]
        means = np.moveaxis(means.reshape(-1, replicate_count, *means.shape[1:]), 1, -1)
        return self._replace(
            nodes=NodeMeans(np.full(replicate_count, self.samples_per_stream), means)
        )

    def _update_results(self, assessment: Assessment, replicate_count: int) -> Results:
        n = repeat_scalar(
            self.samples_per_stream * replicate_count, len(self.active_rows), np.int64
        )
        latest = Results(
            assessment.value, assessment.stderr, n, assessment.converged, assessment.diagnosis
        )
        if self.results is None:
            return latest
        results = Results._make(array.copy() for array in self.results)
        for name in Results._fields:
            getattr(results, name)[self.active_rows] = getattr(latest, name)
        return results

    def record_warmup_check(self, qmc_error_coefficient: NDArray[np.float64]) -> "State":
        check_count = self.check_count + 1
        return self._replace(check_count=check_count, qmc_error_coefficient=qmc_error_coefficient)

    def record_last_check(self, assessment: Assessment, replicate_count: int) -> "State":
        """Return the state with the active rows' results, and with all of them stopped."""
        stopped_nodes = ((self.active_rows, self.nodes),) if self.nodes else ()
        return State(
            self.active_rows[:0],
            self.check_count + 1,
            self.samples_per_stream,
            qmc_error_coefficient=assessment.qmc_error_coefficient[:0],
            results=self._update_results(assessment, replicate_count),
            stopped_nodes=self.stopped_nodes + stopped_nodes,
        )

    def record_check(
        self, assessment: Assessment, is_stopped: NDArray[np.bool_], replicate_count: int
    ) -> "State":
        """Return the state with the active rows' results, and without the rows that stop."""
        if is_stopped.all():
            return self.record_last_check(assessment, replicate_count)
        is_active, nodes, stopped_nodes = ~is_stopped, self.nodes, self.stopped_nodes
        if nodes and is_stopped.any():
            stopped_nodes += ((self.active_rows[is_stopped], nodes.select_streams(is_stopped)),)
            nodes = nodes.select_streams(is_active)
        return State(
            self.active_rows[is_active],
            self.check_count + 1,
            self.samples_per_stream,
            tuple(moments[is_active.repeat(replicate_count)] for moments in self.subtree_moments),
            qmc_error_coefficient=assessment.qmc_error_coefficient[is_active],
            results=self._update_results(assessment, replicate_count),
            nodes=nodes,
            stopped_nodes=stopped_nodes,
        )
