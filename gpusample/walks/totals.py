"""A tally's sums so far, for every row, and the statistics that follow from them."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusample import group_statistics
from gpusample.compiler.dtypes import DType
from gpusample.diagnosis import Diagnosis
from gpusample.group_statistics import Summary
from gpusample.kernel.exact_sums import ExactSums
from gpusample.util.arrays import Floats, Indices
from gpusample.walks.parallel import map_slices

#: Above this, each cell keeps two moments in place of a sum for each group.
MAX_GROUPED_CELL_COUNT = 2**20 + 1
_SUMS_PER_CHUNK = 2**16  # Their temporaries stay in the cache.
_CELLS_PER_SCAN = 2**14
_CONSTANT_RELATIVE_ERROR = 1e-15  # the rounding of the group means


class Update(NamedTuple):
    """New values for some elements. Applying it twice does no harm, unlike an addition."""

    array: NDArray[np.generic]
    indices: Indices
    values: NDArray[np.generic]


def apply_updates(updates: Sequence[Update], thread_count: int) -> None:
    """No two updates may write the same element."""

    def apply_update(index: slice) -> None:
        array, indices, values = updates[index.start]
        array.reshape(-1)[indices] = values

    chunk_count = sum(len(update.indices) for update in updates) // _SUMS_PER_CHUNK
    map_slices(apply_update, len(updates), 1, min(thread_count, 1 + chunk_count))


class Totals:
    """The arrays of one tally, by the names that checkpoints store.

    `group_sums` has shape (rows, groups, cells). For a large tally it has only two cells, for the
    inside and the outside, and each cell has instead, over the parts of groups between two checks:
    `sums`, `root_squares` (√Σ sum² / size) and `hit_counts`, each of shape (rows, cells).
    """

    def __init__(self, shape: tuple[int, int, int], float_dtype: DType, thread_count: int) -> None:
        row_count, group_count, cell_count = shape
        self._float_dtype, self._thread_count = float_dtype, thread_count
        self._cell_count, self.is_large = cell_count, cell_count > MAX_GROUPED_CELL_COUNT
        shapes = {"group_sums": (row_count, group_count, 2 if self.is_large else cell_count)}
        if self.is_large:
            shapes |= dict.fromkeys(("sums", "root_squares", "hit_counts"), (row_count, cell_count))  # type: ignore[arg-type]
        try:
            self.arrays = {
                name: np.zeros(shape, np.uint8 if name == "hit_counts" else np.float64)
                for name, shape in shapes.items()
            }
        except MemoryError:
            raise MemoryError(
                f"a tally of {cell_count:,} cells for each of {row_count:,} rows is too large for "
                "the host's memory: use fewer bins, or divide args among several calls"
            ) from None

    def plan_updates(self, substreams: Indices, sizes: Indices, sums: ExactSums) -> list[Update]:
        """The updates that add one part of each substream. A large tally takes one at a time.

        Raises:
            OverflowError: A sum exceeds the range of float64.
        """
        chunking = len(sums.indices), _SUMS_PER_CHUNK, self._thread_count
        if self.is_large:
            values = np.hstack([[], *map_slices(partial(self._round_sums, sums), *chunking)])
            return self._plan_moments(substreams[0], sizes[0], sums.indices, values)
        group_sums = self.arrays["group_sums"]
        starts = np.arange(len(substreams) + 1) * self._cell_count
        shifts = substreams * self._cell_count - starts[:-1]

        def plan_chunk(columns: slice) -> Update:
            indices, values = sums.indices[columns], self._round_sums(sums, columns)
            targets = indices + shifts.repeat(np.diff(indices.searchsorted(starts)))
            return Update(group_sums, targets, group_sums.take(targets) + values)

        return map_slices(plan_chunk, *chunking)

    def _round_sums(self, sums: ExactSums, columns: slice) -> Floats:
        values = sums.select(columns).round_to_float64(self._float_dtype)
        if not np.isfinite(values).all():
            raise OverflowError
        return values

    def _plan_moments(
        self, substream: int, size: int, cells: Indices, sums: Floats
    ) -> list[Update]:
        group_sums = self.arrays["group_sums"]
        is_outside = cells == self._cell_count - 1
        pair = 2 * substream + np.arange(2)
        parts = [sums[~is_outside].sum(), sums[is_outside].sum()]
        targets = substream // group_sums.shape[1] * self._cell_count + cells
        totals, roots, hits = (self.arrays[x] for x in ("sums", "root_squares", "hit_counts"))
        return [
            Update(group_sums, pair, group_sums.take(pair) + parts),
            Update(totals, targets, totals.take(targets) + sums),
            Update(roots, targets, np.hypot(roots.take(targets), sums / np.sqrt(size))),
            # Whether a cell whose scores cancel is among `cells` depends on the split into tasks.
            Update(hits, targets, np.minimum(hits.take(targets), 254) + (sums != 0)),
        ]

    def summarize_cells(self, rows: Indices, sizes: Floats, part_counts: Indices) -> Summary:
        """Statistics of shape (rows, cells). `sizes` has each row's group sizes: (rows, groups)."""
        is_computed = self._find_hit_cells()
        empty_cell = int(is_computed.argmin())  # It stands for all the empty ones.
        is_computed[empty_cell] = True
        cells = np.flatnonzero(is_computed)
        sums_per_cell = len(rows) * (1 if self.is_large else sizes.shape[1])
        chunks = map_slices(
            lambda chunk: self._summarize_chunk(rows, cells[chunk], sizes, part_counts),
            len(cells),
            max(1, _SUMS_PER_CHUNK // max(sums_per_cell, 1)),
            self._thread_count,
        )
        summary = Summary(*map(np.hstack, zip(*chunks, strict=True)))
        del chunks  # before the peak of a large tally's memory
        summary = _bound_unseen_events(summary, sizes.sum(axis=1, keepdims=True))
        rounding = self._float_dtype.epsilon * abs(summary.value)
        np.maximum(summary.stderr, rounding, out=summary.stderr)

        def expand_cells[T: np.generic](array: NDArray[T]) -> NDArray[T]:
            expanded = np.empty((len(rows), self._cell_count), array.dtype)
            expanded[:] = array[:, [cells.searchsorted(empty_cell)]]
            expanded[:, cells] = array
            return expanded

        value, stderr, diagnosis = summary
        return Summary(expand_cells(value), expand_cells(stderr), expand_cells(diagnosis))

    def _find_hit_cells(self) -> NDArray[np.bool_]:
        name = "hit_counts" if self.is_large else "group_sums"
        hits = self.arrays[name].reshape(-1, self._cell_count)

        def find_hits(cells: slice) -> NDArray[np.bool_]:
            return np.asarray((hits[:, cells] != 0).any(axis=0))

        chunks = map_slices(find_hits, self._cell_count, _CELLS_PER_SCAN, self._thread_count)
        return np.concatenate(chunks)

    @np.errstate(all="ignore")
    def _summarize_chunk(
        self, rows: Indices, cells: Indices, sizes: Floats, part_counts: Indices
    ) -> Summary:
        if not self.is_large:
            substreams = rows[:, None] * sizes.shape[1] + np.arange(sizes.shape[1])
            # With the cells adjacent in memory, a reduction over groups runs on whole vectors.
            offsets = substreams[..., None] * self._cell_count + cells
            sums = self.arrays["group_sums"].take(offsets).swapaxes(1, 2)
            return group_statistics.summarize_groups(sums, sizes[:, None])
        offsets = rows[:, None] * self._cell_count + cells
        count, parts = sizes.sum(axis=1, keepdims=True), part_counts[:, None]
        value = self.arrays["sums"].take(offsets) / count
        root = self.arrays["root_squares"].take(offsets) / np.sqrt(count)
        deviation = np.sqrt(np.maximum(root - abs(value), 0)) * np.sqrt(root + abs(value))
        stderr = np.where(parts > 1, deviation / np.sqrt(parts - 1), np.inf)
        hits = self.arrays["hit_counts"].take(offsets)
        return group_statistics.widen_for_few_hits(value, stderr, hits, parts)


def _bound_unseen_events(summary: Summary, count: Floats) -> Summary:
    """Bound the error of a cell that no item hit, or whose groups all have the same mean."""
    hit_size = group_statistics.estimate_hit_size(summary, count)
    is_constant = summary.stderr < _CONSTANT_RELATIVE_ERROR * abs(summary.value)
    summary.diagnosis[is_constant] = Diagnosis.NO_HITS
    hit_size = np.where(is_constant, abs(summary.value), hit_size)
    return group_statistics.bound_missing_hits(summary, count, hit_size)
