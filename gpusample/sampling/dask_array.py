"""Samples as a lazy Dask array."""

import copy
import functools
import itertools
import math
import uuid
from types import ModuleType
from typing import Any

import numpy as np

from gpusample.backends.registry import open_backend
from gpusample.distributions.base import Distribution
from gpusample.distributions.binding import replace_operands
from gpusample.distributions.evaluation import get_sample_dtype
from gpusample.distributions.parameters import get_operands
from gpusample.sampling.fill import Filler
from gpusample.sequences import Sequence


def _sample_block(
    shape: tuple[int, ...],
    position: int,
    sequence: Sequence,
    dtype: np.dtype[Any],
    device: str,
    distribution: Distribution,
) -> object:
    backend = open_backend(device, 1)  # Dask runs a block on each of its threads.
    with backend.use_device():
        out = backend.empty(shape + distribution.event_shape, get_sample_dtype(distribution, dtype))
        Filler(backend, sequence, dtype).fill(distribution, shape, position, out)
    return out


def _make_chunks_contiguous(chunks: tuple[tuple[int, ...], ...]) -> tuple[tuple[int, ...], ...]:
    """Return chunks of about the same size, each a contiguous range of samples in C order."""
    shape = tuple(map(sum, chunks))
    split_axes = [axis for axis, lengths in enumerate(chunks) if len(lengths) > 1]
    if not split_axes or all(max(lengths) == 1 for lengths in chunks[: split_axes[-1]]):
        return chunks
    remaining_size, steps = math.prod(map(max, chunks)), []
    for length in reversed(shape):
        steps.append(max(1, min(length, remaining_size)))
        remaining_size //= max(length, 1)
    pairs = zip(shape, reversed(steps), strict=True)
    return tuple(
        tuple(min(step, length - start) for start in range(0, length, step)) or (0,)
        for length, step in pairs
    )


def build_dask_array(
    distribution: Distribution,
    shape: tuple[int, ...],
    chunks: object,
    position: int,
    sequence: Sequence,
    dtype: np.dtype[Any],
    device: str,
    xp: ModuleType,
) -> Any:
    """Return a Dask array of samples. `position` is the index of the first sample's first draw."""
    import dask.array

    event_shape, element_dtype = distribution.event_shape, get_sample_dtype(distribution, dtype)
    if isinstance(chunks, tuple) and len(chunks) == len(shape) + len(event_shape):
        requested_chunks = dask.array.core.normalize_chunks(
            chunks, shape + event_shape, dtype=element_dtype
        )
    else:
        sample_dtype = np.dtype((np.void, element_dtype.itemsize * math.prod(event_shape)))
        requested_chunks = dask.array.core.normalize_chunks(chunks, shape, dtype=sample_dtype)
        requested_chunks += tuple((length,) for length in event_shape)
    contiguous_chunks = _make_chunks_contiguous(requested_chunks[: len(shape)])

    name = f"gpusample-{uuid.uuid4().hex}"
    graph: dict[object, object] = {}
    # Parameters are copied now, so that later changes to them do not reach the lazy array.
    distribution = replace_operands(
        distribution, [copy.deepcopy(x) for x in get_operands(distribution)]
    )
    distribution_key = f"distribution-{name}"
    if not distribution.shape:  # A worker then receives its tables or its mesh once.
        graph[distribution_key] = distribution
    boundaries = [list(itertools.accumulate(lengths, initial=0)) for lengths in contiguous_chunks]
    for block in np.ndindex(*map(len, contiguous_chunks)):
        index = tuple(
            slice(starts[i], starts[i + 1]) for starts, i in zip(boundaries, block, strict=True)
        )
        first_sample = sum(
            axis_slice.start * math.prod(shape[axis + 1 :]) for axis, axis_slice in enumerate(index)
        )
        block_distribution: Distribution | str = distribution_key
        if distribution.shape:
            block_distribution = replace_operands(
                distribution, [x.slice_rows(index) for x in get_operands(distribution)]
            )
        block_shape = tuple(axis_slice.stop - axis_slice.start for axis_slice in index)
        key = (name, *block, *[0] * len(event_shape))
        block_position = position + first_sample * distribution.draws
        arguments = (block_shape, block_position, sequence, dtype, device)
        graph[key] = (functools.partial(_sample_block, *arguments), block_distribution)
    meta = xp.empty((0,) * (len(shape) + len(event_shape)), element_dtype)
    array = dask.array.Array(
        graph, name, contiguous_chunks + tuple((n,) for n in event_shape), meta=meta
    )
    return array.rechunk(requested_chunks)
