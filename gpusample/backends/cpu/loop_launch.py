"""Compiling a loop kernel, and running its items on the thread pool."""

import functools
import itertools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusample.backends.base import BoundKernel
from gpusample.backends.cpu import pool, sum_cache
from gpusample.backends.cpu.loop import WAVEFRONT_SIZE, Field, LoopArguments, LoopTemplate
from gpusample.kernel.loop import LoopKernel
from gpusample.util.arrays import get_address
from gpusample.util.host_memory import allocate_aligned_zeros

#: Iterations times program nodes in one native call, which then takes about 10 ms.
_NODES_PER_CALL = 2**21
#: A batch ends with a partly empty wavefront, which costs little beside this many items.
_MIN_EFFICIENT_BATCH_SIZE = 32 * WAVEFRONT_SIZE
#: The longest row of accumulators that each thread copies: 8 MiB.
_MAX_COPY_SIZE = 2**20
#: A copy of a row of up to this size costs little.
_SMALL_COPY_SIZE = 2**15


class CompiledLoop(NamedTuple):
    function: Callable[[bytes], int]
    workspace_bytes: int
    max_iterations: int


@functools.lru_cache(64)
def compile_loop(loop: LoopKernel) -> CompiledLoop:
    from gpusample.backends.cpu import jit  # LLVM is loaded only when a kernel is needed.

    template = LoopTemplate(loop, jit.PROCESSOR)
    function = jit.JitFunction(template.build_kernel())
    return CompiledLoop(
        function, template.workspace_bytes, -(-_NODES_PER_CALL // template.node_count)
    )


def _plan_batches(
    row_count: int, count: int, accumulator_size: int, thread_count: int
) -> list[range]:
    """Divide the positions into batches. Each is whole rows, or lies within one row."""
    # With 16 batches per thread, no thread is idle for long at the end.
    batch_count = 16 * thread_count if thread_count > 1 else 1
    efficient_size = max(_MIN_EFFICIENT_BATCH_SIZE, min(accumulator_size, _MAX_COPY_SIZE) // 16)
    batch_count = min(batch_count, row_count * count // efficient_size)
    batch_count = thread_count * max(1, batch_count // thread_count)
    if accumulator_size > _SMALL_COPY_SIZE and row_count % thread_count == 0:
        batch_count = min(batch_count, row_count)  # No thread then copies or shares a row.
    if row_count >= batch_count:
        bounds = [row_count * i // batch_count * count for i in range(batch_count + 1)]
    else:
        part_count = -(-batch_count // row_count)
        bounds = [count * i // part_count for i in range(row_count * part_count + 1)]
    return list(itertools.starmap(range, itertools.pairwise(bounds)))


def launch_loop(
    loop: LoopKernel,
    bound: BoundKernel,
    origin: int,
    count: int,
    outputs: Sequence[NDArray[np.generic]],
    thread_count: int,
) -> int | None:
    """Run `count` items of each row. Return the smallest id seen to fail, if any did."""
    assert bound.rows is not None
    function, workspace_bytes, max_iterations = compile_loop(loop)
    rows_address = get_address(bound.rows)
    row_size = outputs[0].shape[1] if loop.accumulates else 0
    thread_count = min(thread_count, -(-bound.row_count * count // WAVEFRONT_SIZE))
    batches = _plan_batches(bound.row_count, count, row_size, thread_count)
    stop_event, merge_lock = threading.Event(), threading.Lock()
    failed_ids: list[int] = []

    def run_items(
        positions: range, targets: Sequence[NDArray[np.generic]], size: int, has_cache: bool
    ) -> None:
        byte_count = workspace_bytes + has_cache * sum_cache.CACHE_BYTES
        workspace = allocate_aligned_zeros(byte_count, np.uint64)
        workspace[Field.POSITION], workspace[Field.END_POSITION] = positions.start, positions.stop
        workspace[Field.ROW], workspace[Field.FAILED_ID] = positions.start // count, 2**64 - 1
        address = get_address(workspace)
        cache = address + workspace_bytes if has_cache else 0
        header = LoopArguments(address, rows_address, origin, count, max_iterations, size, cache)
        words = (*header, *map(get_address, targets))
        arguments = struct.pack(f"{len(words)}Q", *words) + bound.constants.tobytes()
        while not (workspace[Field.IS_COMPLETE] or stop_event.is_set()):
            function(arguments)
            if workspace[Field.HAS_FAILED]:
                failed_ids.append(int(workspace[Field.FAILED_ID]))
                stop_event.set()

    def run_batch(positions: range) -> None:
        is_shared = loop.accumulates and len(positions) < count
        if not is_shared or row_size > _MAX_COPY_SIZE:
            run_items(positions, outputs, row_size, is_shared)
            return
        run_items(positions, [sums := np.zeros(row_size, np.int64)], 0, False)
        row = outputs[0][positions.start // count]
        with merge_lock:
            row += sums

    pool.parallel_for(run_batch, batches, thread_count, stop_event)
    return min(failed_ids, default=None)
