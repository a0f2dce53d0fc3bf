"""Resuming a job that fills tallies, after checking that the file is that job's."""

from collections.abc import Callable
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from gpusample.estimation.checkpoint import Checkpoint, format2
from gpusample.estimation.checkpoint.encoding import (
    MismatchError,
    compute_checksum,
    decode_array,
    encode_array,
)
from gpusample.walks.job import TallyJob, TallyRunner, TallyTask
from gpusample.walks.tracker import TallyTracker

_PROBE_ITEM_COUNT = 256


def _compute_probe(tracker: TallyTracker, runner: TallyRunner) -> NDArray[np.float64]:
    """Return each tally's total over the first items of the last row, in 8 parts."""
    job = tracker.job
    substream = np.array([(job.row_count - 1) * job.group_count])
    size = _PROBE_ITEM_COUNT // 8
    stop = min(_PROBE_ITEM_COUNT * job.group_count, tracker.plan.max_samples_per_stream)
    tasks = (TallyTask(substream, 0, stop, first, size) for first in range(0, 8 * size, size))
    with closing(runner.run(tasks)) as results:
        totals = [[x.round_to_float64(job.float_dtype).sum() for x in r.sums] for r in results]
    return np.array(totals)


def _check_probe(stored: NDArray[np.float64], current: NDArray[np.float64]) -> None:
    """On another device, rounding may separate the walks, so only a gross change is certain."""
    tolerance = np.ptp(stored, axis=0) + np.ptp(current, axis=0)
    expected, actual = stored.mean(axis=0), current.mean(axis=0)
    if (abs(actual - expected) > tolerance + 1e-4 * abs(expected)).any():
        raise MismatchError("is from a job with other functions: their scores differ")


def resume_tally_job(
    checkpoint: Checkpoint,
    tracker: TallyTracker,
    runner: TallyRunner,
    start_runner: Callable[[TallyJob], TallyRunner],
    *,
    seed: object,
    min_n: int | None,
) -> None:
    """Restore the tracker's plan and state, if the file exists."""
    job, saved = tracker.job, checkpoint.saved
    bins = {
        name: [axis.count if axis.edges is None else encode_array(axis.edges) for axis in x.axes]
        for name, x in job.tallies.items()
    }
    fields = format2.describe_job(job, tracker.plan, min_n) | {
        "tallies": list(job.tallies),
        "bins": compute_checksum(bins),
        "converge_on": list(tracker.converge_on),
        "group_count": job.group_count,
    }
    with checkpoint.build_header(fields, seed) as header:
        if saved and saved["version"] != format2.VERSION:
            raise MismatchError(f"is from an integral, not from {job.method}")
        if saved:
            format2.check_job(saved, fields)
        # The probe comes first, so that what the user's code initializes lazily is initialized.
        header["reference_totals"] = encode_array(totals := _compute_probe(tracker, runner))
        header["identities"] = format2.encode_identities(
            job.list_identifying_values(), lambda: _compute_probe(tracker, start_runner(job))
        )
        if saved:
            format2.check_identities(saved, header)
            _check_probe(decode_array(saved["reference_totals"]), totals)
            tracker.restore_state(saved["state"])
            tracker.plan = format2.restore_plan(saved, tracker.plan, has_pending_merges=False)
        header["plan"] = format2.describe_plan(tracker.plan)
    checkpoint.is_finished = saved is not None and tracker.is_finished
