"""The int64 array that a kernel adds one stream's scores to.

It holds the step count, then a header for each tally with an element for each limb, then for each
grid a plane of cells for each limb in its window. A scalar tally's header holds its sums. A grid's
counts the scores outside its window, and the launch is then repeated with a wider one.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusample.compiler.dtypes import DType
from gpusample.compiler.ops import Value
from gpusample.compiler.tracer import Tracer, make_constant
from gpusample.kernel.exact_sums import (
    EMPTY_SUMS,
    LIMB_COUNTS,
    ExactSums,
    Integers,
    split_into_limbs,
)
from gpusample.kernel.loop import Write
from gpusample.walks.frame import Score
from gpusample.walks.parallel import map_slices
from gpusample.walks.tally import Location, Tally

STEP_COUNT_OFFSET = 0
_SMALL_CELL_COUNT = 1024  # Such a tally gets spare limbs, which save repeated launches.
_CELLS_PER_CHUNK = 2**16
_PARAMETERS_PER_GRID = 3


def _get_header_offset(tally_index: int, float_dtype: DType) -> int:
    return 1 + tally_index * LIMB_COUNTS[float_dtype]


def is_scored(score: Score) -> Value:
    """Whether a score adds anything. Subnormal values count as 0, as a GPU flushes them."""
    return score.enabled & (abs(score.value) >= float(np.finfo(score.value.dtype).tiny))


def count_parameters(tallies: Mapping[str, Tally]) -> int:
    """Return the length of `AccumulatorLayout.get_parameters()`."""
    return _PARAMETERS_PER_GRID * sum(bool(tally.axes) for tally in tallies.values())


def encode_scores(
    scores: Sequence[tuple[Score, Location]],
    tallies: Mapping[str, Tally],
    parameters: Sequence[Value],
) -> Iterator[Write[Value]]:
    """The writes that add traced scores. `parameters` are an `AccumulatorLayout`'s."""
    grid_names = (name for name, tally in tallies.items() if tally.axes)
    grids = dict(zip(grid_names, itertools.batched(parameters, _PARAMETERS_PER_GRID), strict=True))
    for score, location in scores:
        name = score.tally_name
        header_offset = _get_header_offset(list(tallies).index(name), score.value.ir_dtype)
        for limb, addend in split_into_limbs(score.value):
            target, value = limb + header_offset, addend
            if name in grids:
                offset, first_limb, limb_count = grids[name]
                plane = limb - first_limb  # It wraps below the window.
                has_plane = plane < limb_count
                in_plane = plane * tallies[name].cell_count + (offset + location.cell)
                target, value = np.where(has_plane, in_plane, target), np.where(has_plane, value, 1)
            yield Write(is_scored(score), target, value)


def _split_one(float_dtype: DType) -> tuple[int, int]:
    """Return the limb and the addend of 1.0. A float64's other addend is 0."""
    limb, addend = split_into_limbs(float_dtype.numpy.type(1))[-1]
    return int(limb), int(addend)


def encode_count(enabled: Tracer, location: Location) -> Write[Value]:
    """The write that adds 1 to a job's only tally, which needs no test of the window."""
    float_dtype = enabled.graph.float_dtype
    addend = make_constant(_split_one(float_dtype)[1], location.cell.view(np.int32))
    return Write(enabled, location.cell + _get_header_offset(1, float_dtype), addend)


class AccumulatorLayout(NamedTuple):
    """`windows` maps the index of each grid among the tallies to the limbs that have planes."""

    cell_counts: tuple[int, ...]
    float_dtype: DType
    windows: Mapping[int, range]

    @classmethod
    def create_empty(cls, tallies: Mapping[str, Tally], float_dtype: DType) -> "AccumulatorLayout":
        windows = {index: range(0) for index, tally in enumerate(tallies.values()) if tally.axes}
        return cls(tuple(x.cell_count for x in tallies.values()), float_dtype, windows)

    def fit_to_counts(self) -> "AccumulatorLayout":
        """The layout for `encode_count`: one plane, for the only tally."""
        limb = _split_one(self.float_dtype)[0]
        return self._replace(windows={0: range(limb, limb + 1)})

    def _compute_plane_offsets(self) -> list[int]:
        """Return the offset of each grid's planes, and then the end of the last."""
        sizes = (len(window) * self.cell_counts[index] for index, window in self.windows.items())
        first = _get_header_offset(len(self.cell_counts), self.float_dtype)
        return list(itertools.accumulate(sizes, initial=first))

    @property
    def size(self) -> int:
        return self._compute_plane_offsets()[-1]

    def get_parameters(self) -> tuple[np.uint32, ...]:
        """For each grid: its planes' offset, its first limb and its limb count."""
        pairs = zip(self._compute_plane_offsets(), self.windows.values(), strict=False)
        return tuple(np.uint32(x) for offset, w in pairs for x in (offset, w.start, len(w)))

    def _get_header(self, accumulators: Integers, index: int) -> Integers:
        offset = _get_header_offset(index, self.float_dtype)
        return accumulators[:, offset : offset + LIMB_COUNTS[self.float_dtype]]

    def widen_windows(self, accumulators: Integers) -> "AccumulatorLayout | None":
        """The layout with planes for the limbs that `accumulators` lacked, if there are any."""
        windows = dict(self.windows)
        for index, window in self.windows.items():
            missing = np.flatnonzero(self._get_header(accumulators, index).any(axis=0)).tolist()
            if missing:
                limbs, spare = [*missing, *window], self.cell_counts[index] <= _SMALL_CELL_COUNT
                windows[index] = range(max(min(limbs) - spare, 0), max(limbs) + 1)
        return None if windows == self.windows else self._replace(windows=windows)

    def extract_sums(self, accumulators: Integers, thread_count: int) -> Iterator[ExactSums]:
        """Each tally's sums, at index `stream · cell_count + cell`, from (streams, size)."""
        bounds = itertools.pairwise(self._compute_plane_offsets())
        for index, cell_count in enumerate(self.cell_counts):
            planes, first_limb = self._get_header(accumulators, index), 0
            if index in self.windows:
                planes = accumulators[:, slice(*next(bounds))]
                first_limb = self.windows[index].start
            planes = planes.reshape(len(planes), -1, cell_count)
            yield _compress_planes(planes, first_limb, thread_count)


def _compress_planes(planes: Integers, first_limb: int, thread_count: int) -> ExactSums:
    """Select the cells and the range of limbs that are not all 0, from (streams, limbs, cells)."""
    stream_count, _, cell_count = planes.shape
    step = max(1, _CELLS_PER_CHUNK // cell_count)

    def find_nonzero(streams: slice) -> tuple[Integers, NDArray[np.bool_]]:
        is_nonzero = planes[streams] != 0
        return np.flatnonzero(is_nonzero.any(axis=1)), is_nonzero.any(axis=(0, 2))

    chunks, limb_masks = zip(
        *map_slices(find_nonzero, stream_count, step, thread_count), strict=True
    )
    if not (limbs := np.flatnonzero(np.any(limb_masks, axis=0)).tolist()):
        return EMPTY_SUMS
    starts = list(itertools.accumulate(map(len, chunks), initial=0))
    indices = np.empty(starts[-1], np.int64)
    digits = np.zeros((limbs[-1] + 1 - limbs[0], starts[-1]), np.int64)

    def copy_cells(streams: slice) -> None:
        index = streams.start // step
        columns = slice(*starts[index : index + 2])
        np.add(chunks[index], streams.start * cell_count, out=indices[columns])
        for limb in limbs:  # With the default mode, `take` would buffer its output.
            out = digits[limb - limbs[0], columns]
            planes[streams, limb].take(chunks[index], out=out, mode="clip")

    map_slices(copy_cells, stream_count, step, thread_count)
    return ExactSums(indices, first_limb + limbs[0], digits)
