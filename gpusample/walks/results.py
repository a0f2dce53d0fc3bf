"""The estimates of a finished job that fills tallies."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpusample.diagnosis import Diagnosis
from gpusample.estimate import Estimate
from gpusample.group_statistics import Summary
from gpusample.propagation.dependence import Dependence
from gpusample.util.arrays import reshape_result
from gpusample.walks.sources import build_source
from gpusample.walks.tracker import TallyTracker


@dataclass(frozen=True, repr=False, eq=False)
class WalkResult(Mapping[str, Estimate]):
    """For each tally's name, the `Estimate` of its mean score per walk.

    Attributes:
        n: The walks of each row. For a batch that ran to a tolerance, an array of its shape.
        step_count: The steps of all walks in all rows.
        converged: Whether the tolerance was met, in the shape of `n`. True if there was none.
        fused: Whether the walks ran in one kernel, and not on arrays.
        fallback_reason: Why they were not fused, or None.
    """

    estimates: dict[str, Estimate]
    n: int | NDArray[np.int64]
    step_count: int
    converged: bool | NDArray[np.bool_]
    fused: bool
    fallback_reason: str | None

    def __getitem__(self, name: str) -> Estimate:
        if name not in self.estimates:
            raise KeyError(f"there is no tally {name!r}; the tallies are {', '.join(self)}")
        return self.estimates[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.estimates)

    def __len__(self) -> int:
        return len(self.estimates)

    def __repr__(self) -> str:
        lines = [f"{np.max(self.n, initial=0):,} walks, {self.step_count:,} steps"]
        for name, estimate in self.items():
            shape = np.shape(estimate.value)
            is_short = np.prod(shape) <= 8
            lines.append(f"  {name}: {estimate if is_short else f'<Estimate of shape {shape}>'}")
        return "\n".join(lines)


def build_result(tracker: TallyTracker, fallback_reason: str | None) -> WalkResult:
    job, plan, state = tracker.job, tracker.plan, tracker.state
    batch_shape, rows = job.batch_shape, np.arange(job.row_count)
    sizes = tracker.compute_group_sizes(state.check_counts)[0]
    counts = sizes.astype(np.int64).sum(axis=1)
    n: Any = plan.max_samples_per_stream * plan.replicate_count
    converged: Any = True
    if plan.is_adaptive:
        n = reshape_result(counts, batch_shape)
        converged = reshape_result(state.converged, batch_shape)
    dof = int(np.count_nonzero(sizes, axis=1).min(initial=job.group_count)) - 1
    fused = fallback_reason is None
    draws = job.describe_draws(int(counts.max(initial=0)), plan.check_schedule)

    def build_estimate(
        name: str, summary: Summary, cells: slice, outside: Estimate | None = None
    ) -> Estimate:
        """`cells` are the tally's bins if it is given their `outside`."""
        tally, has_bins = job.tallies[name], outside is not None
        shape, edges = (tally.shape, tally.edges) if has_bins else ((), None)
        value, stderr, codes = (reshape_result(x[:, cells], batch_shape + shape) for x in summary)
        fields = (value, stderr, n, converged, fused, dof, fallback_reason, codes)
        source = build_source(
            tracker, name, summary, cells, has_bins, sizes=sizes, dof=dof, draws=draws
        )
        return Estimate(*fields, edges=edges, outside=outside).attach_dependence(Dependence(source))

    estimates = {}
    for name, tally in job.tallies.items():
        summary = tracker.summarize_tally(name, rows, state.check_counts)
        if plan.is_adaptive and name in tracker.converge_on:
            is_unconverged = tracker.find_unconverged(name, summary)
            is_unexplained = is_unconverged & (summary.diagnosis == Diagnosis.NONE)
            summary.diagnosis[is_unexplained] = Diagnosis.CAP_REACHED
            is_limited = is_unconverged & tracker.is_rounding_limited(summary)
            summary.diagnosis[is_limited] = Diagnosis.BELOW_ROUNDING

        if not tally.axes:
            estimates[name] = build_estimate(name, summary, np.s_[:])
            continue
        outside = build_estimate(name, summary, np.s_[-1:])
        estimates[name] = build_estimate(name, summary, np.s_[:-1], outside)
    return WalkResult(estimates, n, state.step_count, converged, fused, fallback_reason)
