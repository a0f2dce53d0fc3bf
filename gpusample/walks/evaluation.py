"""Summing a task's scores, by a loop kernel or on arrays. Walks and histograms share this."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from gpusample.backends.base import Backend
from gpusample.estimation.layout import OutputLayout
from gpusample.kernel.exact_sums import EMPTY_SUMS, MAX_TERMS_PER_LIMB, ExactSums
from gpusample.util.arrays import Indices, asnumpy
from gpusample.walks.accumulator import STEP_COUNT_OFFSET, AccumulatorLayout, is_scored
from gpusample.walks.frame import Score
from gpusample.walks.job import Segments, TallyJob, TallySums, TallyTask
from gpusample.walks.tally import Location

_MAX_BUFFERED_TERMS = 2**20
_MAX_CHUNK_SIZE = 2**15  # items on arrays at a time
_PILOT_SEGMENTS, _PILOT_ITEMS = 4, 256
#: The host takes about 20 ns to read and merge an accumulator. Tasks last 25 times as long as that.
_TASK_SECONDS_PER_ACCUMULATOR, _MAX_TASK_SECONDS = 5e-7, 2.0


class ScoreBuffer:
    """Sums the scores of array code. It buffers them, since each exact sum has an overhead."""

    def __init__(self, job: TallyJob) -> None:
        self._tallies = job.tallies
        self._sums = dict.fromkeys(job.tallies, EMPTY_SUMS)
        self._terms: dict[str, list[tuple[Indices, NDArray[np.floating]]]] = {}
        self._term_count = 0

    def add_scores(self, scores: Iterable[tuple[Score, Location]], segments: Indices) -> None:
        """`segments` gives each element's index among the task's segments."""
        for score, location in scores:
            chosen = np.flatnonzero(is_scored(score))
            indices = segments * self._tallies[score.tally_name].cell_count + location.cell
            terms = indices[chosen], score.value[chosen]
            self._terms.setdefault(score.tally_name, []).append(terms)
            self._term_count += len(chosen) + 100  # Empty arrays take memory too.
        if self._term_count > _MAX_BUFFERED_TERMS:
            self.flush_sums()

    def flush_sums(self) -> tuple[ExactSums, ...]:
        for name, terms in self._terms.items():
            sums = ExactSums.from_terms(*map(np.concatenate, zip(*terms, strict=True)))
            self._sums[name] = self._sums[name].merge(sums)
        self._terms, self._term_count = {}, 0
        return tuple(self._sums.values())


def iterate_chunks(segments: Segments) -> Iterator[tuple[Indices, Indices]]:
    """Yield some items at a time: each one's index among the segments, and its index in its row."""
    stops = np.cumsum(segments.counts)
    for start in range(0, int(stops[-1]), _MAX_CHUNK_SIZE):
        items = np.arange(start, min(start + _MAX_CHUNK_SIZE, int(stops[-1])))
        owners = stops.searchsorted(items, "right")
        offsets = items - (stops - segments.counts)[owners]
        yield owners, segments.first[owners] + offsets * segments.index_stride


class TallyEvaluator(ABC):
    """Gives a task's `TallySums`.

    Attributes:
        fallback_reason: Why the job runs on arrays, or None if it is fused.
        adds_per_step: The most scores that one step adds to one tally.
    """

    fallback_reason: str | None
    layout = OutputLayout((), False)
    adds_per_step = 1
    min_task_seconds = 0.0

    def __init__(self, job: TallyJob, backend: Backend) -> None:
        self._job, self.backend = job, backend
        self._layout = AccumulatorLayout.create_empty(job.tallies, job.float_dtype)
        self._needs_pilot = True
        self._max_items = MAX_TERMS_PER_LIMB // 2

    @property
    def min_task_size(self) -> int:
        """Enough items to fill the device, and to outweigh reading the tallies back."""
        if self.fallback_reason:
            return _MAX_CHUNK_SIZE // 8
        cell_count = sum(self._layout.cell_counts)
        return max(8 * self.backend.loop_lane_count, cell_count)

    @property
    def initial_task_size(self) -> int:
        return max(self.min_task_size, 2**15)

    @abstractmethod
    def run_arrays(self, segments: Segments) -> TallySums: ...

    @abstractmethod
    def launch_kernel(
        self, segments: Segments, layout: AccumulatorLayout, accumulators: NDArray[np.int64]
    ) -> None:
        """Add the segments' scores to the device array (segments, layout.size), or raise."""

    def __call__(self, task: TallyTask) -> TallySums:
        segments = self._job.locate_segments(task)
        if not segments.counts.any():  # There are fewer items than groups.
            return TallySums(0, (EMPTY_SUMS,) * len(self._job.tallies))
        with self.backend.use_device():
            if self.fallback_reason:
                return self.run_arrays(segments)
            if self._needs_pilot:  # It finds most limbs, so that few whole tasks are repeated.
                self._run_kernel(
                    segments.select(np.s_[:_PILOT_SEGMENTS]).slice_items(0, _PILOT_ITEMS)
                )
                self._needs_pilot = False
            sums = self._sum_scores(segments)
        seconds = len(segments.rows) * self._layout.size * _TASK_SECONDS_PER_ACCUMULATOR
        self.min_task_seconds = min(seconds, _MAX_TASK_SECONDS)
        return sums

    def _sum_scores(self, segments: Segments) -> TallySums:
        count, limit = int(segments.counts.max()), self._max_items
        if count > limit:
            parts = (segments.slice_items(start, limit) for start in range(0, count, limit))
            return functools.reduce(TallySums.merge, map(self._sum_scores, parts))
        layout, accumulators = self._run_kernel(segments)
        step_counts = accumulators[:, STEP_COUNT_OFFSET]
        term_count = int(step_counts.max()) * self.adds_per_step
        if term_count > MAX_TERMS_PER_LIMB and count > 1:  # A limb may have overflowed.
            self._max_items = max(1, count * MAX_TERMS_PER_LIMB // (2 * term_count))
            return self._sum_scores(segments)
        sums = layout.extract_sums(accumulators, self.backend.thread_count)
        return TallySums(int(step_counts.sum()), tuple(sums))

    def _run_kernel(self, segments: Segments) -> tuple[AccumulatorLayout, NDArray[np.int64]]:
        while True:
            layout = self._layout  # Dask's threads share this evaluator, and may replace it.
            accumulators = self._allocate_accumulators(len(segments.rows), layout)
            self.launch_kernel(segments, layout, accumulators)
            accumulators = asnumpy(accumulators)
            if (widened := layout.widen_windows(accumulators)) is None:
                return layout, accumulators
            self._layout = widened
            del accumulators  # before the wider ones are allocated

    def _allocate_accumulators(self, count: int, layout: AccumulatorLayout) -> NDArray[np.int64]:
        try:
            if layout.size >= 2**32:
                raise MemoryError
            return self.backend.xp.zeros((count, layout.size), np.int64)  # type: ignore[no-any-return]
        except MemoryError:
            size = 8 * count * layout.size
            raise MemoryError(
                f"the tallies' {sum(layout.cell_counts):,} bins need {size >> 20:,} "
                f"MiB, which is too large for device {self.backend.name!r}: use fewer bins, or "
                "narrow the range of the scores with rng.apply_roulette"
            ) from None
