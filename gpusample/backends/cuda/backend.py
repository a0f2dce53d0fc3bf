"""Launching the CUDA kernels on the current stream."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gpusample.backends.base import BoundKernel, CompiledBackend, KernelType
from gpusample.backends.cuda import source
from gpusample.backends.cuda.abort import run_abortable
from gpusample.backends.cuda.tuning import WARP_SIZE, Tuning, plan_loop, plan_staging
from gpusample.compiler.dtypes import DType
from gpusample.compiler.passes.dead_code import eliminate_dead_code
from gpusample.kernel.loop import LoopKernel
from gpusample.kernel.reducers import FIELDS, MEAN, REDUCTION_BLOCK_SIZE, Moments, append_node_means
from gpusample.kernel.signature import Kernel, SampleRange
from gpusample.sequences import xorshift_jumps
from gpusample.util import arrays
from gpusample.util.integers import floor_power_of_two

_MAX_GRID_ROWS = 65535
_SAMPLE_RANGE_LAYOUT = np.dtype([(name, np.uint64) for name in (*SampleRange._fields, "row_count")])
_ITEM_RANGE_LAYOUT = np.dtype(
    [(name, np.uint64) for name in ("origin", "count", "row_count", "claim_size", "cell_count")]
)
_BUFFER_POINTER_LAYOUT = np.dtype([("buffer", np.uint64)])
#: The number of outputs whose accumulators fit in a thread's registers.
_MAX_OUTPUTS_PER_LAUNCH = {DType.FLOAT32: 12, DType.FLOAT64: 8}


class CudaFunction(Protocol):
    """A kernel that CuPy has loaded."""

    ptr: int

    def __call__(
        self, grid: tuple[int, ...], block: tuple[int, ...], args: tuple[object, ...]
    ) -> None: ...


class _CudaStream(Protocol):
    ptr: int

    def is_capturing(self) -> bool: ...


class _FillLaunch(NamedTuple):
    function: CudaFunction
    items_per_thread: int
    blocks_per_wave: int  # the thread blocks that are resident on the GPU at once


class _LoopLaunch(NamedTuple):
    function: CudaFunction
    blocks_per_wave: int


def _pack_outputs(outputs: Sequence[NDArray[Any]]) -> object:
    """Return the `Outputs` struct of kernels/loop.cu, which has at least one pointer."""
    addresses = tuple(map(arrays.get_address, outputs)) or (0,)
    return np.array(addresses, [(f"output{i}", np.uint64) for i in range(len(addresses))])[()]


@functools.lru_cache(64)
def split_outputs(kernel: Kernel) -> list[Kernel]:
    """Return kernels with the same arguments, each of which computes some consecutive outputs."""
    nodes, outputs = kernel.program
    count = _MAX_OUTPUTS_PER_LAUNCH[kernel.program.output_dtype]
    groups = (outputs[first : first + count] for first in range(0, len(outputs), count))
    return [dataclasses.replace(kernel, program=eliminate_dead_code(nodes, x)) for x in groups]


@contextmanager
def _call_after(function: Callable[[], object]) -> Iterator[None]:
    yield
    function()


def _reject_graph_capture(cupy_stream: _CudaStream, torch_cuda: ModuleType | None) -> None:
    if (cupy_stream.ptr and cupy_stream.is_capturing()) or (
        torch_cuda and torch_cuda.is_current_stream_capturing()
    ):
        raise RuntimeError(
            "gpusample cannot run while a CUDA graph is being captured, because every replay "
            "would repeat the same samples. Call sample(..., out=buffer) before each replay, "
            "or draw inside your own kernel with gpusample.cuda_source"
        )


class CudaBackend(CompiledBackend):
    gpu_index: int
    max_chunk_size = 2**22
    initial_task_size = 2**30
    array_throughput = 1e11

    def __init__(self, gpu_index: int, tuning: Tuning | None = None) -> None:
        self.gpu_index = gpu_index
        self.name = f"cuda:{gpu_index}"
        self.tuning = tuning or Tuning()
        self.xp = arrays.load_cupy()
        self._get_function = functools.lru_cache(256)(self._compile_kernel)
        self._get_fill_launch = functools.lru_cache(256)(self._prepare_fill)
        self._get_loop_launch = functools.lru_cache(64)(self._prepare_loop)
        self._get_jump_matrix = functools.cache(self._upload_jump_matrix)
        with self.xp.cuda.Device(gpu_index) as device:
            self._multiprocessor_count: int = device.attributes["MultiProcessorCount"]
            self._max_multiprocessor_threads: int = device.attributes["MaxThreadsPerMultiProcessor"]
            tables = xorshift_jumps.get_jump_tables()
            self._jump_tables = self.upload_persistent(tables, tables.dtype)
            self._merge_function = self._compile_kernel(KernelType.MERGE, None)

    def use_device(self, shared_arrays: Sequence[object] = ()) -> AbstractContextManager[None]:
        """Make this GPU current. On exit, make the owners of `shared_arrays` wait for CuPy.

        DLPack synchronizes only in the other direction.
        """
        cuda = self.xp.cuda
        if cuda.runtime.getDevice() != self.gpu_index:
            return self._switch_device(shared_arrays)
        cupy_stream, torch_cuda = cuda.get_current_stream(), arrays.get_torch_cuda()
        _reject_graph_capture(cupy_stream, torch_cuda)
        libraries = {*map(arrays.get_library_name, shared_arrays)}
        if "jax" in libraries or "jaxlib" in libraries:
            # JAX hides its stream, and reuses a released array's memory.
            return _call_after(cupy_stream.synchronize)
        if "torch" in libraries and torch_cuda:
            torch_stream = arrays.get_torch_stream(self.gpu_index)
            if torch_stream != cupy_stream.ptr:
                # PyTorch's streams have this method only from version 2.10.
                handle = SimpleNamespace(__cuda_stream__=lambda: (0, torch_stream))
                stream = cuda.Stream.from_external(handle)
                return _call_after(lambda: stream.wait_event(cupy_stream.record()))
        return super().use_device()

    @contextmanager
    def _switch_device(self, shared_arrays: Sequence[object]) -> Iterator[None]:
        with self.xp.cuda.Device(self.gpu_index), self.use_device(shared_arrays):
            yield

    def asarray(self, x: object, dtype: np.dtype[Any] | None = None) -> NDArray[Any]:
        array = arrays.view_array(x)
        if arrays.get_gpu_index(array) is None:
            # CuPy supports neither non-native byte orders nor long doubles.
            array = np.asarray(array, dtype, order="C")
        result: NDArray[Any] = arrays.move_to_current_gpu(array, dtype, "C")
        return result

    def upload_persistent(self, x: object, dtype: np.dtype[Any]) -> NDArray[Any]:
        array = self.asarray(x, dtype)
        self.xp.cuda.get_current_stream().synchronize()  # Other streams may read it next.
        return array

    def _compile_kernel(self, kernel_type: KernelType, kernel: Kernel | None) -> CudaFunction:
        code = source.build_kernel_source(kernel_type, kernel, self.tuning)
        return self._load_function(code, kernel_type.value)

    def _load_function(self, code: str, name: str) -> CudaFunction:
        function: CudaFunction = self.xp.RawKernel(
            code, name, options=source.COMPILE_OPTIONS
        ).kernel
        return function

    def _count_resident_blocks(self, function: CudaFunction, block_size: int) -> int:
        block_count: int = self.xp.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(
            function.ptr, block_size, 0
        )
        return block_count * self._multiprocessor_count

    def _pack_constants(self, bound: BoundKernel) -> object:
        if not source.needs_buffer(bound.kernel):
            return bound.constants
        if "constants" not in bound.launch_cache:  # If threads race, all use the first upload.
            upload = self.asarray(np.frombuffer(bound.constants.data, np.uint8))
            bound.launch_cache.setdefault("constants", (upload,))
        (buffer,) = bound.launch_cache["constants"]
        return np.array((arrays.get_address(buffer),), _BUFFER_POINTER_LAYOUT)[()]

    def _pack_arguments(
        self, bound: BoundKernel, sample_range: SampleRange, out: NDArray[Any]
    ) -> tuple[object, ...]:
        """Return the leading arguments of the kernels that include sample.cuh."""
        # CuPy packs a NumPy scalar 15 times faster than an array.
        range_struct = np.array((*sample_range, bound.row_count), _SAMPLE_RANGE_LAYOUT)[()]
        return self._pack_constants(bound), range_struct, bound.rows, self._jump_tables, out

    def _prepare_fill(self, kernel: Kernel) -> _FillLaunch:
        function = self._compile_kernel(KernelType.FILL, kernel)
        return _FillLaunch(
            function,
            plan_staging(kernel, self.tuning).items_per_thread,
            self._count_resident_blocks(function, self.tuning.block_size),
        )

    def launch_fill(self, bound: BoundKernel, sample_range: SampleRange, out: NDArray[Any]) -> None:
        launch = bound.launch_cache.get(KernelType.FILL)
        if launch is None:
            launch = bound.launch_cache[KernelType.FILL] = self._get_fill_launch(bound.kernel)
        function, items_per_thread, blocks_per_wave = launch
        block_size, generator_spec = self.tuning.block_size, bound.kernel.generator_spec
        grid_rows = min(bound.row_count, _MAX_GRID_ROWS)
        blocks_per_row = -(-sample_range.count // (block_size * items_per_thread))
        # A power of two, so that a few jump matrices serve all sizes.
        wave_count = floor_power_of_two(
            blocks_per_row * grid_rows // (blocks_per_wave * self.tuning.min_grid_strides)
        )
        grid_columns = min(blocks_per_row, -(-blocks_per_wave * wave_count // grid_rows))
        stride_jump_matrix = None
        if generator_spec and grid_columns < blocks_per_row:
            skipped_samples = (grid_columns * block_size - 1) * items_per_thread
            stride_jump_matrix = self._get_jump_matrix(skipped_samples * generator_spec.draws)
        arguments = (*self._pack_arguments(bound, sample_range, out), stride_jump_matrix)
        function((grid_columns, grid_rows), (block_size,), arguments)

    def _upload_jump_matrix(self, distance: int) -> NDArray[np.uint64]:
        """Return the matrix that advances a state by `distance` steps, on the device."""
        identity = xorshift_jumps.get_jump_tables()[0, 0]
        matrix = xorshift_jumps.jump_states(identity, distance)
        return self.upload_persistent(matrix, matrix.dtype)

    def launch_reduce(
        self, bound: BoundKernel, sample_range: SampleRange, node_length: int
    ) -> Moments:
        parts = [self._reduce_outputs(x, bound, sample_range) for x in split_outputs(bound.kernel)]

        def download(part_records: Sequence[Any]) -> Moments:
            shape = (bound.row_count, -1, *part_records[0].shape[1:])
            copies: list[Moments] = [x.get().reshape(shape) for x in part_records]
            return np.concatenate(copies, axis=1) if len(copies) > 1 else copies[0]

        root = download([levels[-1] for levels in parts])[:, :, 0]
        if not node_length:
            return root
        # Each level merges `WARP_SIZE` records. This is the last whose nodes fit `node_length`.
        merge_depth = (node_length // REDUCTION_BLOCK_SIZE).bit_length() - 1
        level = merge_depth // (WARP_SIZE.bit_length() - 1)
        means = download([levels[level] for levels in parts])[..., MEAN]
        return append_node_means(root, means, REDUCTION_BLOCK_SIZE * WARP_SIZE**level, node_length)

    def _reduce_outputs(
        self, kernel: Kernel, bound: BoundKernel, sample_range: SampleRange
    ) -> list[Moments]:
        """Return each level's records (series, nodes, 5) on the device, from blocks to root."""
        series_count = bound.row_count * len(kernel.program.outputs)
        record_count = -(-sample_range.count // REDUCTION_BLOCK_SIZE)
        records: Moments = self.xp.empty((series_count, record_count, len(FIELDS)), np.float64)
        function = self._get_function(KernelType.REDUCE, kernel)
        arguments = self._pack_arguments(bound, sample_range, records)
        self._launch_warps(function, bound.row_count * record_count, arguments)
        levels = [records]
        while record_count > 1:
            merged_count = -(-record_count // WARP_SIZE)
            merged = self.xp.empty((series_count, merged_count, len(FIELDS)), np.float64)
            arguments = (records, np.uint64(series_count), np.uint64(record_count), merged)
            self._launch_warps(self._merge_function, series_count * merged_count, arguments)
            records, record_count = merged, merged_count
            levels.append(records)
        return levels

    def _launch_warps(
        self, function: CudaFunction, warp_count: int, arguments: tuple[object, ...]
    ) -> None:
        block_size = self.tuning.block_size
        function((-(-warp_count * WARP_SIZE // block_size),), (block_size,), arguments)

    @property
    def loop_lane_count(self) -> int:
        """An upper bound: a kernel that needs many registers has fewer resident threads."""
        return self._multiprocessor_count * self._max_multiprocessor_threads

    def _prepare_loop(self, loop: LoopKernel) -> _LoopLaunch:
        with self.xp.cuda.Device(self.gpu_index):
            function = self._load_function(source.build_loop_source(loop, self.tuning), "loop")
            block_count = self._count_resident_blocks(function, self.tuning.loop_block_size)
        return _LoopLaunch(function, block_count)

    def compile_loop(self, loop: LoopKernel) -> None:
        self._get_loop_launch(loop)

    def launch_loop(
        self,
        loop: LoopKernel,
        bound: BoundKernel,
        origin: int,
        count: int,
        outputs: Sequence[NDArray[Any]],
    ) -> int | None:
        function, blocks_per_wave = self._get_loop_launch(loop)
        plan = plan_loop(bound.row_count, count, blocks_per_wave, self.tuning)
        cell_count = outputs[0].shape[1] if loop.accumulates else 0
        item_range = (origin, count, bound.row_count, plan.claim_size, cell_count)
        status, item_counters = (self.xp.zeros(n, np.uint64) for n in (2, bound.row_count))
        abort_flag, failure = status[:1], status[1:]
        arguments = (
            self._pack_constants(bound),
            np.array(item_range, _ITEM_RANGE_LAYOUT)[()],
            bound.rows,
            _pack_outputs(outputs),
            *(abort_flag, failure, item_counters),
        )
        grid, block = (plan.blocks_per_row * bound.row_count,), (self.tuning.loop_block_size,)
        run_abortable(self.xp, lambda: function(grid, block, arguments), abort_flag)
        has_failed, id_complement = arrays.asnumpy(status)
        return int(~id_complement) if has_failed else None
