"""What arithmetic on a tally's estimates needs: its draws and the means of its groups."""

from dataclasses import replace
from functools import partial

import numpy as np

from gpusample.group_statistics import Summary, summarize_groups
from gpusample.propagation.sources import Draws, Groups, Source, SourceKind
from gpusample.util.arrays import Floats
from gpusample.walks.totals import MAX_GROUPED_CELL_COUNT
from gpusample.walks.tracker import TallyTracker

_TOO_MANY_BINS = (
    f"a tally of more than {MAX_GROUPED_CELL_COUNT - 1:,} bins keeps groups only for the sum of "
    "all of them. Use .sum() over every bin, add a Tally for the region or for coarser bins, or "
    "use .value for an operand whose error is negligible"
)


def _compute_groups(sums: Floats, sizes: Floats, scales: Floats | None) -> Groups:
    """`sums` has shape (rows, groups, cells)."""
    means = np.divide(sums.swapaxes(1, 2), np.maximum(sizes, 1)[:, None], order="C")
    if scales is not None:
        means *= scales[:, None]
    return Groups(means.reshape(-1, sizes.shape[1]), sizes)


def build_source(
    tracker: TallyTracker,
    name: str,
    summary: Summary,
    cells: slice,
    has_bins: bool,
    *,
    sizes: Floats,
    dof: int,
    draws: Draws,
) -> Source:
    """`cells` selects the bins, the outside, or the only cell. `sizes` are (rows, groups)."""
    totals = tracker.totals[name]
    sums = totals.arrays["group_sums"][..., cells]
    scales = None if tracker.cell_scales is None else tracker.cell_scales[cells]
    value, stderr, diagnosis = summary
    source = Source(
        value[:, cells].ravel(),
        stderr[:, cells].ravel(),
        diagnosis[:, cells].ravel(),
        sizes.astype(np.int64).sum(axis=1),
        dof,
        draws,
        partial(_compute_groups, sums, sizes, scales),
        SourceKind.BINS if has_bins else SourceKind.GROUPS,
        tracker.job.float_dtype.epsilon,
    )
    if not (has_bins and totals.is_large):
        return source
    total = replace(
        source,
        **summarize_groups(sums[..., 0], sizes)._asdict(),
        groups=_compute_groups(sums, sizes, None),
        key=source.key + b"total",
    )
    weights = None if scales is None else 1 / scales
    return replace(source, groups=_TOO_MANY_BINS, total=total, total_weights=weights)
