"""The NumPy back end: it calls each formula on arrays, and compiles nothing."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusample.backends.base import Backend
from gpusample.compiler.dtypes import DType, promote_dtypes
from gpusample.compiler.ops import Value
from gpusample.kernel import reducers
from gpusample.kernel.formula import Formula
from gpusample.kernel.reducers import REDUCTION_BLOCK_SIZE, Moments
from gpusample.kernel.signature import GeneratorSpec, InputRole, SampleRange
from gpusample.sequences import xorshift_jumps

_SUBSTREAM_LENGTH = 32  # consecutive samples from one element of a vector of states
_DRAW_BLOCKS_PER_TILE = 96  # a tile's draws, in multiples of REDUCTION_BLOCK_SIZE
_is_active = ContextVar("is_reference_active", default=False)


def is_reference_active() -> bool:
    """Whether the caller runs inside a job of this back end, such as in an integrand."""
    return _is_active.get()


class _BoundNumpyFormula(NamedTuple):
    formula: Formula
    values: Sequence[Value]
    offsets: NDArray[np.uint64]

    def fill(self, sample_range: SampleRange, out: NDArray[Any]) -> None:
        target = np.asarray(out).reshape(len(self.offsets), sample_range.count, -1)
        with np.errstate(all="ignore"):
            for rows, samples, outputs in self._evaluate_blocks(sample_range):
                for component, output in enumerate(outputs):
                    target[rows, None, samples, component] = output

    def reduce(self, sample_range: SampleRange, node_length: int = 0) -> Moments:
        records_by_row: dict[int, list[Moments]] = {}
        with np.errstate(all="ignore"):
            for rows, samples, outputs in self._evaluate_blocks(sample_range):
                shape = (rows.stop - rows.start, 1, samples.stop - samples.start)
                values = np.concatenate([np.broadcast_to(x, shape) for x in outputs], axis=1)
                record = _compute_moments(values.astype(self.formula.float_dtype.numpy, copy=False))
                records_by_row.setdefault(rows.start, []).append(record)
        blocks = np.concatenate([np.array(x) for x in records_by_row.values()], axis=1)
        root = reducers.merge_tree(blocks)
        if not node_length:
            return root
        block_means = np.moveaxis(blocks[..., reducers.MEAN], 0, -1)
        return reducers.append_node_means(root, block_means, REDUCTION_BLOCK_SIZE, node_length)

    def _evaluate_blocks(
        self, sample_range: SampleRange
    ) -> Iterator[tuple[slice, slice, Sequence[Value]]]:
        """Yield the rows, samples and outputs of blocks that fit in the processor's cache."""
        generator_spec, draws = self.formula.generator_spec, None
        tile_size = sample_range.count
        if generator_spec:
            tile_size = REDUCTION_BLOCK_SIZE * max(1, _DRAW_BLOCKS_PER_TILE // generator_spec.draws)
        rows_per_block = max(1, REDUCTION_BLOCK_SIZE // sample_range.count)
        for rows in _split_range(0, len(self.offsets), rows_per_block):
            origins = self.offsets[rows] + np.uint64(sample_range.origin)
            for tile in _split_range(0, sample_range.count, tile_size):
                if generator_spec:
                    skipped = np.uint64((sample_range.first + tile.start) * generator_spec.draws)
                    states = xorshift_jumps.jump_by_each(sample_range.state, origins + skipped)
                    draws = _generate_draws(generator_spec, states, tile.stop - tile.start)
                for samples in _split_range(tile.start, tile.stop, REDUCTION_BLOCK_SIZE):
                    offset, count = samples.start - tile.start, samples.stop - samples.start
                    block_draws = None if draws is None else draws[..., offset : offset + count]
                    context = _ArraySampleContext(
                        origins, sample_range.first + samples.start, count, block_draws
                    )
                    inputs = list(self._slice_inputs(sample_range.count, rows, samples))
                    yield rows, samples, self.formula.function(context, inputs)

    def _slice_inputs(self, count: int, rows: slice, samples: slice) -> Iterator[tuple[Value, ...]]:
        """Yield each input's components for a block. Each row has `count` samples in total."""
        for value, (role, dtype, width) in zip(self.values, self.formula.inputs, strict=True):
            if role is InputRole.SCALAR:
                yield value
            elif role is InputRole.ROW:
                yield tuple(value[rows].T[..., None, None])
            else:
                block = np.moveaxis(value.reshape(-1, count, width)[rows, None, samples], -1, 0)
                if dtype.is_float:
                    dtype = promote_dtypes(dtype, self.formula.float_dtype)
                yield tuple(block.astype(dtype.numpy, order="C"))


def _generate_draws(
    generator_spec: GeneratorSpec, states: NDArray[np.uint64], count: int
) -> NDArray[np.uint64]:
    """Return the draws of `count` samples from each state: shape (draws, states, count)."""
    length = min(_SUBSTREAM_LENGTH, count)
    initial_states = xorshift_jumps.generate_spaced_states(
        states, -(-count // length), length * generator_spec.draws
    )
    # Padded, since a power of two between the planes would make the transposition thrash the cache.
    planes = np.empty((length * generator_spec.draws, initial_states.size + 8), np.uint64)[
        :, : initial_states.size
    ]
    current_states = initial_states.ravel()
    for plane in planes:
        current_states = xorshift_jumps.step_states(current_states)
        np.multiply(current_states, np.uint64(generator_spec.multiplier), out=plane)
    draws = planes.reshape(length, generator_spec.draws, -1).transpose(1, 2, 0)
    return draws.reshape(generator_spec.draws, len(states), -1)[..., :count]


class _ArraySampleContext:
    """A block of samples: each value is an array (rows, 1, samples), or broadcasts to one.

    With three axes it is never mistaken for a user's constant vector or matrix.
    """

    def __init__(
        self, origins: NDArray[np.uint64], first: int, count: int, draws: NDArray[np.uint64] | None
    ) -> None:
        self.origin = origins[:, None, None]
        self._first, self._count, self._draws = first, count, draws

    @functools.cached_property
    def index(self) -> Value:
        return np.arange(self._count, dtype=np.uint64)[None, None] + np.uint64(self._first)

    def get_draw(self, draw_index: int, dtype: DType) -> Value:
        assert self._draws is not None
        draw = self._draws[draw_index, :, None]
        return draw if dtype is DType.UINT64 else (draw >> 32).astype(np.uint32)


def _split_range(start: int, stop: int, size: int) -> Iterator[slice]:
    return (slice(offset, min(offset + size, stop)) for offset in range(start, stop, size))


class NumpyBackend(Backend):
    name = "numpy"
    compiles_kernels = False
    max_chunk_size = initial_task_size = 4 * REDUCTION_BLOCK_SIZE

    @contextmanager
    def use_device(self, shared_arrays: Sequence[object] = ()) -> Iterator[None]:
        token = _is_active.set(True)
        try:
            yield
        finally:
            _is_active.reset(token)

    def bind(
        self, formula: Formula, values: Sequence[Value], offsets: NDArray[np.uint64] | None = None
    ) -> _BoundNumpyFormula:
        return _BoundNumpyFormula(
            formula, values, np.zeros(1, np.uint64) if offsets is None else offsets
        )


def _compute_moments(values: NDArray[Any]) -> Moments:
    """Return the record of each reduction block. Its samples lie along the last axis."""
    minimum, maximum = (extreme.reduce(values, axis=-1) for extreme in (np.fmin, np.fmax))
    scale = reducers.compute_block_scale(minimum, maximum)[0].astype(np.float64)
    shift = values[..., 0].astype(np.float64)
    deviations = values * scale[..., None] - (shift * scale)[..., None]
    count = np.full(shift.shape, float(values.shape[-1]))
    total, square_sum = deviations.sum(axis=-1), (deviations * deviations).sum(axis=-1)
    mean, std = reducers.compute_mean_and_std(count, shift, scale, total, square_sum)
    return np.stack([count, mean, std, minimum, maximum], axis=-1)
