"""The groups of a finished integral, which arithmetic on its `Estimate` asks for."""

from contextlib import closing

import numpy as np

from gpusample.estimation.evaluation import IntegralRunner
from gpusample.estimation.job import Job, Task
from gpusample.estimation.node_means import MIN_GROUPED_SAMPLE_COUNT, compute_group_bounds
from gpusample.estimation.state import State
from gpusample.group_statistics import GROUP_COUNT
from gpusample.kernel.reducers import MEAN, REDUCTION_BLOCK_SIZE
from gpusample.propagation.sources import Groups
from gpusample.util.arrays import Floats, Indices

#: Below this, a group is shorter than the blocks that a fused kernel reports.
MIN_FUSED_GROUPED_SAMPLE_COUNT = GROUP_COUNT * REDUCTION_BLOCK_SIZE

UNCORRELATED_CALL = (
    "they come from calls that share draws, and a scalar result of independent rows keeps no "
    "groups of samples. Use different seeds, or return both from one call"
)
_TOO_FEW_SAMPLES = (
    f"groups of samples are kept only from n = {MIN_GROUPED_SAMPLE_COUNT} up. Raise n or min_n"
)
_OLD_CHECKPOINT = (
    "the job resumed from a checkpoint of format 1, which has no groups of samples. Repeat the "
    "call with a new checkpoint"
)
_REPLAY_FAILED = (
    f"below n = {MIN_FUSED_GROUPED_SAMPLE_COUNT} the samples are evaluated again to find it, and "
    "{}. Combine the estimates directly after the call, or raise n"
)


def _replay_groups(runner: IntegralRunner, rows: Indices, bounds: Indices) -> Floats:
    """Return the means, of shape (rows, outputs, groups), with tasks that lie within one group."""
    sizes, means = np.diff(bounds).tolist(), []
    for start, size in zip(bounds.tolist(), sizes, strict=False):
        step = max(1, runner.get_task_size(size * len(rows)) // size)
        tasks = (Task(rows[i : i + step], start, size) for i in range(0, len(rows), step))
        with closing(runner.run(tasks)) as results:
            means.append(np.concatenate([moments[..., MEAN] for moments in results]))
    return np.stack(means, axis=-1).reshape(len(rows), -1, GROUP_COUNT)


@np.errstate(all="ignore")
def compute_groups(job: Job, state: State, runner: IntegralRunner | None) -> Groups | str:
    """Return the groups, or why there are none. `runner` evaluates those that were not kept."""
    results, is_replicated = state.results, job.sequence.replicated
    assert results is not None
    if results.n.min() < MIN_GROUPED_SAMPLE_COUNT and not is_replicated:
        return _TOO_FEW_SAMPLES
    value, stderr = (x.reshape(len(x), -1) for x in (results.value, results.stderr))
    group_count = job.replicate_count if is_replicated else GROUP_COUNT
    means, sizes = np.empty((*value.shape, group_count)), np.empty((len(value), group_count))
    measures, is_missing = job.integrand.compute_support_measures(), np.ones(len(value), np.bool_)
    for rows, nodes in state.stopped_nodes:
        group_means = nodes.means if is_replicated else nodes.compute_group_means()
        if group_means is not None:
            means[rows], is_missing[rows] = group_means.reshape(len(rows), -1, group_count), False

    for n in np.unique(results.n).tolist():
        bounds = compute_group_bounds(n)
        sizes[results.n == n] = n // group_count if is_replicated else np.diff(bounds)
        if not len(rows := np.flatnonzero(is_missing & (results.n == n))):
            continue
        if runner is None or is_replicated or n >= MIN_FUSED_GROUPED_SAMPLE_COUNT:
            return _OLD_CHECKPOINT
        try:
            means[rows] = _replay_groups(runner, rows, bounds)
        except Exception as error:  # The Dask client may be closed, for example.
            return _REPLAY_FAILED.format(f"that raised {error!r}")
        replayed = means[rows] @ (np.diff(bounds) / n) * measures[rows, None]
        root_mean_square = np.hypot(value[rows], stderr[rows] * n**0.5)
        tolerance = 64 * job.float_dtype.epsilon * root_mean_square
        if not (abs(replayed - value[rows]) <= tolerance).all():
            return _REPLAY_FAILED.format("f or its data have changed since the call")
    return Groups((means * measures[:, None, None]).reshape(-1, group_count), sizes)
