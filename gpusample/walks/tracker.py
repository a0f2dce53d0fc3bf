"""The progress of a job that fills tallies: its tasks, its convergence checks and its state."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusample.diagnosis import Diagnosis
from gpusample.estimate import format_with_error
from gpusample.estimation.checkpoint.encoding import Document, decode_array, encode_array
from gpusample.estimation.plan import Plan
from gpusample.group_statistics import Summary
from gpusample.kernel.exact_sums import ExactSums
from gpusample.util.arrays import Floats, Indices
from gpusample.walks.job import TallyJob, TallySums, TallyTask
from gpusample.walks.totals import Totals, Update, apply_updates

#: The cells of the substreams that run together. Above it, a tally keeps no group sums.
_MAX_CELLS_PER_TASK = 2**20
_CELLS_PER_TALLY = 32  # an allowance for its limb counters


class _State(NamedTuple):
    """An immutable snapshot, so that an interrupt never sees a partial update.

    The items up to the next check are taken for one block of substreams at a time. A block's sums
    stay exact until it is complete, so the task size changes no bit.

    Attributes:
        check_counts: For each row, the convergence checks that are complete.
        first_substream: The block in progress, as an index among the active substreams.
        item_count: The items that each of its substreams has in `pending`.
        updates: What the last complete block adds to the totals, in case that was interrupted.
    """

    active_rows: Indices
    check_counts: Indices
    converged: NDArray[np.bool_]
    step_count: int = 0
    first_substream: int = 0
    item_count: int = 0
    pending: TallySums | None = None
    updates: Sequence[Update] = ()


class TallyTracker:
    """A tolerance applies to the tallies in `converge_on`.

    For a density, `volumes` divide the bins of the only tally.
    """

    def __init__(
        self,
        job: TallyJob,
        plan: Plan,
        converge_on: Sequence[str],
        thread_count: int,
        volumes: Floats | None = None,
    ) -> None:
        self.cell_scales = None if volumes is None else np.append(1 / volumes, 1)
        self.job, self.plan, self.converge_on = job, plan, converge_on
        rows, self._thread_count = job.row_count, thread_count
        self.state = _State(np.arange(rows), np.zeros(rows, np.int64), np.zeros(rows, np.bool_))
        self.totals = {
            name: Totals((rows, job.group_count, tally.cell_count), job.float_dtype, thread_count)
            for name, tally in job.tallies.items()
        }
        cell_count = sum(x.cell_count + _CELLS_PER_TALLY for x in job.tallies.values())
        self._block_size = max(1, _MAX_CELLS_PER_TASK // cell_count)
        self._tasks: list[TallyTask] = []
        self._status_text = ""

    @property
    def is_finished(self) -> bool:
        return not len(self.state.active_rows)

    @property
    def total_sample_count(self) -> int | None:
        if self.plan.is_adaptive:
            return None
        return self.plan.max_samples_per_stream * self.plan.replicate_count * self.job.row_count

    def _get_interval(self) -> tuple[int, int]:
        """The indices from the last check to the next, which all active rows share."""
        index = self.state.check_counts[self.state.active_rows[0]]
        return (0, *self.plan.check_schedule)[index], self.plan.check_schedule[index]

    def generate_tasks(self, get_task_size: Callable[[int], int]) -> Iterator[TallyTask]:
        state, group_count = self.state, self.job.group_count
        substreams = np.ravel(state.active_rows[:, None] * group_count + np.arange(group_count))
        start, stop = self._get_interval()
        item_count, first_item = int(self.job.locate_groups(start, stop)[1].max()), state.item_count
        self._tasks = []
        for index in range(state.first_substream, len(substreams), self._block_size):
            block = substreams[index : index + self._block_size]
            while first_item < item_count:
                size = max(1, get_task_size(item_count * len(substreams)) // len(block))
                # Equal tasks, so that the last is not a small remainder.
                remaining = item_count - first_item
                size = -(-remaining // max(1, round(remaining / size)))
                self._tasks.append(task := TallyTask(block, start, stop, first_item, size))
                yield task
                first_item += size
            first_item = 0

    def add_result(self, result: TallySums) -> None:
        state, task = self.state, self._tasks.pop(0)
        pending = state.pending.merge(result) if state.pending else result
        sizes = self.job.locate_groups(task.start, task.stop)[1]
        if (item_count := task.first_item + task.items_per_stream) < sizes.max():
            self.state = state._replace(item_count=item_count, pending=pending)
            return
        sizes, updates = sizes[task.substreams % self.job.group_count], []
        for (name, totals), sums in zip(self.totals.items(), pending.sums, strict=True):
            try:
                updates += totals.plan_updates(task.substreams, sizes, sums)
            except OverflowError:
                raise ValueError(
                    f"the sum of the scores of tally {name!r} overflows: scale them down"
                ) from None
        self.state = state._replace(
            step_count=state.step_count + pending.step_count,
            first_substream=state.first_substream + len(task.substreams),
            item_count=0,
            pending=None,
            updates=updates,
        )
        self._apply_updates()

    def _apply_updates(self) -> None:
        apply_updates(self.state.updates, self._thread_count)
        self.state = self.state._replace(updates=())

    def compute_group_sizes(self, check_counts: Indices) -> tuple[Floats, Indices]:
        """After these checks: the groups' sizes (rows, groups), and the parts that they came in."""
        bounds = (0, *self.plan.check_schedule[: check_counts.max(initial=0)])
        parts = [self.job.locate_groups(*pair)[1] for pair in itertools.pairwise(bounds)]
        sizes = np.array([np.zeros(self.job.group_count), *parts], np.float64)
        part_counts = np.count_nonzero(sizes, axis=1).cumsum()
        return sizes.cumsum(axis=0)[check_counts], part_counts[check_counts]

    def summarize_tally(self, name: str, rows: Indices, check_counts: Indices) -> Summary:
        """Return statistics of shape (rows, cells). After any bins, the last is the outside."""
        sizes, part_counts = self.compute_group_sizes(check_counts)
        summary = self.totals[name].summarize_cells(rows, sizes, part_counts)
        if self.plan.replicate_count > 1:
            summary = self._bound_quantization(summary, sizes)
        if (scales := self.cell_scales) is None:
            return summary
        return summary._replace(value=summary.value * scales, stderr=summary.stderr * scales)

    @staticmethod
    def _bound_quantization(summary: Summary, sizes: Floats) -> Summary:
        # Sobol's replicates may all agree, though one point more or less changes a bin by this.
        quantum = abs(summary.value).sum(axis=1, keepdims=True) / sizes[:, :1]
        # A bin below one such point has smaller weights, and keeps its own error.
        quantum = np.where(abs(summary.value) * 2 * sizes.shape[1] < quantum, 0, quantum)
        return summary._replace(
            stderr=np.maximum(summary.stderr, quantum / (2 * sizes.shape[1] ** 0.5))
        )

    def find_unconverged(self, name: str, summary: Summary) -> NDArray[np.bool_]:
        """The cells that miss the tolerance. `rtol` is relative to the tally's largest bin."""
        bins = np.s_[:, :-1] if self.job.tallies[name].axes else np.s_[:]
        peak = abs(summary.value[bins]).max(axis=1, keepdims=True)
        is_unconverged = ~(summary.stderr <= np.maximum(self.plan.atol, self.plan.rtol * peak))
        if not self.plan.atol:  # A few hits give an error that only looks small enough.
            is_unsettled = np.isin(summary.diagnosis, (Diagnosis.FEW_HITS, Diagnosis.HEAVY_TAIL))
            is_unconverged |= is_unsettled & (abs(summary.value) == peak)
        is_unconverged[:, is_unconverged[bins].shape[1] :] = False
        return is_unconverged

    def is_rounding_limited(self, summary: Summary) -> NDArray[np.bool_]:
        return summary.stderr <= self.job.float_dtype.epsilon * abs(summary.value)

    def check_convergence(self) -> None:
        state, plan = self.state, self.plan
        rows, check_counts = state.active_rows, state.check_counts.copy()
        check_counts[rows] += 1
        converged = state.converged.copy()
        converged[rows], is_stopped = True, np.ones(len(rows), np.bool_)
        for name in self.converge_on if plan.is_adaptive else ():
            summary = self.summarize_tally(name, rows, check_counts[rows])
            is_unconverged = self.find_unconverged(name, summary)
            converged[rows] &= ~is_unconverged.any(axis=1)
            is_stopped &= ~(is_unconverged & ~self.is_rounding_limited(summary)).any(axis=1)
            index = abs(summary.value[0]).argmax()
            self._status_text = format_with_error(summary.value[0, index], summary.stderr[0, index])
        check_count = check_counts[rows[0]]
        is_stopped &= check_count > plan.warmup_check_count
        is_stopped |= check_count == len(plan.check_schedule)
        self.state = _State(rows[~is_stopped], check_counts, converged, state.step_count)

    def get_status(self) -> tuple[int, str]:
        state = self.state
        count = int(self.compute_group_sizes(state.check_counts)[0].sum())
        if not self.is_finished:
            item_count = int(self.job.locate_groups(*self._get_interval())[1].min())
            count += state.first_substream * item_count
            remaining = len(state.active_rows) * self.job.group_count - state.first_substream
            count += min(self._block_size, remaining) * state.item_count
        return count, self._status_text

    def encode_state(self) -> Document:
        self._apply_updates()
        state = self.state
        return {
            **{name: encode_array(getattr(state, name)) for name in state._fields[:3]},
            **{name: getattr(state, name) for name in state._fields[3:6]},
            "block_size": self._block_size,
            "pending_step_count": state.pending and state.pending.step_count,
            "pending_sums": state.pending
            and [(encode_array(x), limb, encode_array(y)) for x, limb, y in state.pending.sums],
            "totals": [
                {name: encode_array(array) for name, array in totals.arrays.items()}
                for totals in self.totals.values()
            ],
        }

    def restore_state(self, stored: Document) -> None:
        pending = None
        if stored["pending_sums"] is not None:
            sums = (
                ExactSums(decode_array(x), limb, decode_array(y))
                for x, limb, y in stored["pending_sums"]
            )
            pending = TallySums(stored["pending_step_count"], tuple(sums))
        self.state = _State(
            decode_array(stored["active_rows"]),
            decode_array(stored["check_counts"]),
            decode_array(stored["converged"]),
            stored["step_count"],
            stored["first_substream"],
            stored["item_count"],
            pending=pending,
        )
        self._block_size = stored["block_size"]
        for totals, arrays in zip(self.totals.values(), stored["totals"], strict=True):
            totals.arrays = {name: decode_array(entry).copy() for name, entry in arrays.items()}
