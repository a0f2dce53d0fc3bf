"""Launching the CPU kernels."""

import functools
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpusample.backends.base import BoundKernel, CompiledBackend
from gpusample.backends.cpu import loop_launch, pool
from gpusample.backends.cpu.fill import CheckedFillTemplate, FillTemplate
from gpusample.backends.cpu.ir_builder import IRBuilder
from gpusample.backends.cpu.kernel_template import (
    ARGUMENT_HEADER,
    EXCEPTIONAL_STATUS,
    KernelTemplate,
)
from gpusample.backends.cpu.loop import WAVEFRONT_SIZE
from gpusample.backends.cpu.merge import build_merge_kernel
from gpusample.backends.cpu.processor import Processor
from gpusample.backends.cpu.reduce import ReduceTemplate
from gpusample.kernel.loop import LoopKernel
from gpusample.kernel.reducers import FIELDS, MEAN, REDUCTION_BLOCK_SIZE, Moments, append_node_means
from gpusample.kernel.signature import Kernel, SampleRange
from gpusample.sequences import xorshift_jumps
from gpusample.util.arrays import get_address

#: Up to this size, waking a thread takes longer than the work that it would do.
MAX_SERIAL_SAMPLES = 3 * REDUCTION_BLOCK_SIZE
#: Samples per native call. Each call takes the GIL once, and Ctrl-C acts only between calls.
_MIN_BATCH_SAMPLES, _MAX_BATCH_SAMPLES = REDUCTION_BLOCK_SIZE, 2**21

type _Function = Callable[[bytes], int]
#: The kernel, the addresses of the rows and of the jump tables, and the constants.
type _Launch = tuple[_CompiledKernel, int, int, bytes]


def _compile_builder(build_kernel: Callable[[Processor], IRBuilder]) -> _Function:
    from gpusample.backends.cpu import jit  # LLVM is loaded only when a kernel is needed.

    return jit.JitFunction(build_kernel(jit.PROCESSOR))


@functools.cache
def _compile_merge_kernel() -> _Function:
    return _compile_builder(lambda processor: build_merge_kernel())


class _CompiledKernel:
    """A kernel that stays speculative until it meets an exceptional sample."""

    def __init__(self, template: type[KernelTemplate], kernel: Kernel, may_speculate: bool) -> None:
        self._template, self._kernel = template, kernel
        self.function = _compile_builder(
            lambda x: template(kernel, x, may_speculate).build_kernel()
        )

    def stop_speculating(self) -> None:
        self.function = _compile_kernel(self._template, self._kernel, False).function


_compile_kernel = functools.lru_cache(256)(_CompiledKernel)


@functools.cache
def _get_jump_tables_address() -> int:
    return get_address(xorshift_jumps.get_jump_tables())


def count_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _overlaps_any(out: NDArray[Any], arrays: Sequence[NDArray[Any]]) -> bool:
    return any(np.may_share_memory(out, x) for x in arrays)


def _plan_batches(task_count: int, task_size: int, thread_count: int) -> Iterator[range]:
    """Yield ever smaller batches, so that the threads finish together, however late they wake."""
    min_size, max_size = (max(1, x // task_size) for x in (_MIN_BATCH_SAMPLES, _MAX_BATCH_SAMPLES))
    start = 0
    while start < task_count:
        size = min(max((task_count - start) // (2 * thread_count - 1), min_size), max_size)
        yield range(start, min(start + size, task_count))
        start += size


class SerialFill:
    """A bound fill without draws or rows, which is launched on other arrays in this thread."""

    def __init__(self, bound: BoundKernel, rejects_nan: bool) -> None:
        template = CheckedFillTemplate if rejects_nan else FillTemplate
        self._kernel = _compile_kernel(template, bound.kernel, True)
        array_count = len(bound.kernel.sample_arrays)
        self._tables = bound.arrays[array_count:]  # The constants point to them.
        self._pack = struct.Struct(f"{ARGUMENT_HEADER.format}{array_count}Q").pack
        self._pointer_bytes = 8 * array_count
        self._constants = bound.constants.tobytes()[self._pointer_bytes :]

    def run(
        self,
        arrays: Sequence[NDArray[Any]],
        count: int,
        out: NDArray[Any],
        constants: np.void | None = None,
    ) -> bool:
        """Return False for a rejected NaN or an exceptional sample. `constants` replace the old."""
        task_count = -(-count // REDUCTION_BLOCK_SIZE)
        addresses = map(get_address, arrays)
        head = self._pack(0, task_count, get_address(out), 0, 0, 0, 0, 0, count, *addresses)
        tail = self._constants if constants is None else constants.tobytes()[self._pointer_bytes :]
        return not self._kernel.function(head + tail)


class CpuBackend(CompiledBackend):
    name = "cpu"
    max_chunk_size = 4 * REDUCTION_BLOCK_SIZE

    def __init__(self, thread_count: int | None) -> None:
        self.thread_count = thread_count or count_usable_cores()
        self.initial_task_size = 2**23 << (self.thread_count - 1).bit_length()

    def launch_fill(self, bound: BoundKernel, sample_range: SampleRange, out: NDArray[Any]) -> None:
        self._launch_kernel(FillTemplate, bound, sample_range, out)

    def launch_checked_fill(
        self, bound: BoundKernel, sample_range: SampleRange, out: NDArray[Any]
    ) -> bool:
        """As `launch_fill`, and return whether `out` has a NaN."""
        return bool(self._launch_kernel(CheckedFillTemplate, bound, sample_range, out))

    def launch_reduce(
        self, bound: BoundKernel, sample_range: SampleRange, node_length: int
    ) -> Moments:
        output_count = len(bound.kernel.program.outputs)
        block_count = -(-sample_range.count // REDUCTION_BLOCK_SIZE)
        records = np.empty((bound.row_count, output_count, block_count, len(FIELDS)))
        self._launch_kernel(ReduceTemplate, bound, sample_range, records)
        block_means = records[..., MEAN].copy() if node_length else None
        if block_count > 1:
            series_count = bound.row_count * output_count
            arguments = struct.pack("3Q", get_address(records), series_count, block_count)
            _compile_merge_kernel()(arguments)
        if block_means is None:
            return records[:, :, 0].copy()
        return append_node_means(records[:, :, 0], block_means, REDUCTION_BLOCK_SIZE, node_length)

    @property
    def loop_lane_count(self) -> int:
        return self.thread_count * WAVEFRONT_SIZE

    def compile_loop(self, loop: LoopKernel) -> None:
        loop_launch.compile_loop(loop)

    def launch_loop(
        self,
        loop: LoopKernel,
        bound: BoundKernel,
        origin: int,
        count: int,
        outputs: Sequence[NDArray[Any]],
    ) -> int | None:
        return loop_launch.launch_loop(loop, bound, origin, count, outputs, self.thread_count)

    def _launch_kernel(
        self,
        template: type[KernelTemplate],
        bound: BoundKernel,
        sample_range: SampleRange,
        out: NDArray[Any],
    ) -> int:
        """Return the maximum status of the native calls."""
        # A speculative kernel may have to run again, so it must not overwrite its inputs.
        is_in_place = bool(bound.kernel.sample_arrays) and _overlaps_any(out, bound.arrays)
        key = template, is_in_place
        launch: _Launch | None = bound.launch_cache.get(key)
        if launch is None:
            launch = bound.launch_cache[key] = (
                _compile_kernel(template, bound.kernel, not is_in_place),
                0 if bound.rows is None else get_address(bound.rows),
                _get_jump_tables_address() if bound.kernel.generator_spec else 0,
                bound.constants.tobytes(),
            )
        kernel, rows_address, jump_tables_address, constants = launch
        arguments = (rows_address, jump_tables_address, *sample_range)
        task_count = bound.row_count * -(-sample_range.count // REDUCTION_BLOCK_SIZE)
        sample_count = bound.row_count * sample_range.count
        if sample_count <= MAX_SERIAL_SAMPLES:
            header = ARGUMENT_HEADER.pack(0, task_count, get_address(out), *arguments)
            status = kernel.function(header + constants)
        else:
            status = self._run_on_threads(
                kernel.function, out, arguments, constants, task_count, sample_count
            )
        if status != EXCEPTIONAL_STATUS:
            return status
        kernel.stop_speculating()
        return self._launch_kernel(template, bound, sample_range, out)

    def _run_on_threads(
        self,
        function: _Function,
        out: NDArray[Any],
        arguments: tuple[int, ...],
        constants: bytes,
        task_count: int,
        sample_count: int,
    ) -> int:
        statuses = set()

        def run_tasks(tasks: range) -> None:
            # This closure keeps `out` alive, even if a second Ctrl-C abandons a running thread.
            header = ARGUMENT_HEADER.pack(tasks.start, tasks.stop, get_address(out), *arguments)
            statuses.add(function(header + constants))

        thread_count = min(self.thread_count, sample_count // (MAX_SERIAL_SAMPLES // 2), task_count)
        batches = _plan_batches(task_count, sample_count // task_count, thread_count)
        pool.parallel_for(run_tasks, batches, thread_count)
        return max(statuses)
