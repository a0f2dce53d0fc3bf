"""The interface of a back end: arrays, a fill, a reduction and a loop."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import Enum
from types import ModuleType
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from gpusample.compiler.dtypes import DType
from gpusample.compiler.lookup_table import LookupTable
from gpusample.compiler.ops import Value
from gpusample.kernel.formula import Formula
from gpusample.kernel.loop import LoopKernel
from gpusample.kernel.operands import Operand
from gpusample.kernel.reducers import Moments
from gpusample.kernel.signature import InputRole, InputSpec, Kernel, SampleRange
from gpusample.util.arrays import asnumpy, get_address
from gpusample.util.host_memory import allocate_array

_NULL_CONTEXT = nullcontext()


class DeviceError(RuntimeError):
    """A device cannot be used. The message says why, and how to fix it."""


class KernelType(Enum):
    """A kernel template. The value is the name of its CUDA kernel and of its file in kernels/."""

    FILL = "fill"  # stores a formula's outputs
    REDUCE = "reduce"  # computes their moments for each reduction block
    MERGE = "merge"  # merges the blocks' moments; it has no formula

    __hash__ = object.__hash__  # Enum's own is written in Python, and every launch hashes one.


class BoundFormula(Protocol):
    """A formula with its inputs, on one device."""

    def fill(self, sample_range: SampleRange, out: NDArray[Any]) -> None:
        """Write the outputs into the C-contiguous `out`, as [row][sample][output]."""

    def reduce(self, sample_range: SampleRange, node_length: int = 0) -> Moments:
        """Return the outputs' moments on the host: shape (rows, outputs, 5).

        With `node_length`, a power of two of blocks that is less than the range, each record is
        followed by the means of its nodes of that many samples.
        """


class Backend(ABC):
    """A device. An `NDArray` in this interface is an array of `xp`: NumPy or CuPy."""

    name: str
    xp: ModuleType = np
    gpu_index: int | None = None
    #: The host threads that a call may use.
    thread_count = 1
    #: Whether an integrand is compiled into the reduction.
    compiles_kernels = True
    #: The sample count of a chunk of stored arrays, and of the first task of a fused job.
    max_chunk_size: int
    initial_task_size: int
    #: The approximate operations per second of array code, to decide whether compiling pays.
    array_throughput = 2e9

    @property
    def loop_lane_count(self) -> int:
        """The items that a loop kernel has in flight on the whole device."""
        return 0

    def use_device(self, shared_arrays: Sequence[object] = ()) -> AbstractContextManager[None]:
        """Return the context for work on this device that reads or writes `shared_arrays`."""
        return _NULL_CONTEXT

    def asarray(self, x: object, dtype: np.dtype[Any] | None = None) -> NDArray[Any]:
        """Return `x` on this device, aligned and C-contiguous."""
        array = np.asarray(asnumpy(x), dtype, order="C")
        return array if array.flags.aligned else array.copy()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        size = math.prod(shape) * dtype.itemsize
        try:
            if size >= 2**62:  # CuPy's byte count would overflow.
                raise MemoryError
            allocate = allocate_array if self.gpu_index is None else self.xp.empty
            array: NDArray[Any] = allocate(shape, dtype)
        except MemoryError:
            raise MemoryError(
                f"size is too large: an array of shape {shape} in {dtype} takes {size >> 30:,} "
                f"GiB, which device {self.name!r} cannot allocate. Draw it in several smaller "
                "calls, which give the same samples, or use integrate or sample_dask"
            ) from None
        return array

    def prepare_operand(self, operand: Operand, shape: tuple[int, ...]) -> tuple[InputSpec, Value]:
        """Return the spec and the value to bind, for a formula that runs over `shape`."""
        if not operand.shape:
            return InputSpec(InputRole.SCALAR, DType.FLOAT64, operand.width), operand.components
        dtype = DType.FLOAT32 if operand.is_float32 else DType.FLOAT64
        array = self.asarray(operand.source, dtype.numpy)
        if operand.shape != shape:
            array = self.asarray(self.xp.broadcast_to(array, (*shape, *operand.event_shape)))
        return InputSpec(InputRole.SAMPLE_ARRAY, dtype, operand.width), array

    @abstractmethod
    def bind(
        self, formula: Formula, values: Sequence[Value], offsets: NDArray[np.uint64] | None = None
    ) -> BoundFormula:
        """Bind `values` to the inputs of `formula`. Row r of a batch starts at draw offsets[r]."""


@dataclass(slots=True)
class BoundKernel:
    """A kernel and its arguments."""

    backend: "CompiledBackend"
    kernel: Kernel
    constants: np.void  # one struct, on the host
    rows: NDArray[np.uint64] | None  # an array of structs, on the device
    row_count: int
    arrays: list[NDArray[Any]]  # the arrays that `constants` points to, kept alive
    #: What the back end prepared for the first launch of each type.
    launch_cache: dict[Hashable, tuple[Any, ...]] = field(default_factory=dict)

    def fill(self, sample_range: SampleRange, out: NDArray[Any]) -> None:
        self.backend.launch_fill(self, sample_range, out)

    def reduce(self, sample_range: SampleRange, node_length: int = 0) -> Moments:
        return self.backend.launch_reduce(self, sample_range, node_length)


class CompiledBackend(Backend):
    """The base of the CPU and CUDA back ends, which packs a kernel's arguments."""

    def bind(
        self, formula: Formula, values: Sequence[Value], offsets: NDArray[np.uint64] | None = None
    ) -> BoundKernel:
        trace = formula.trace
        kernel = trace.kernel
        parameters = trace.host(values, trace.captured)
        arrays = [
            x
            for x, spec in zip(values, formula.inputs, strict=True)
            if spec.role is InputRole.SAMPLE_ARRAY
        ]
        arrays += [self._upload_table(table, dtype) for table, dtype in trace.tables]
        fields = (*map(get_address, arrays), *parameters[: len(kernel.parameters)], False)
        constants: Value = np.array(fields, kernel.constants_layout)[()]
        if offsets is None:
            return BoundKernel(self, kernel, constants, None, 1, arrays)
        rows = np.zeros(len(offsets), kernel.row_layout)
        row_fields = (offsets, *parameters[len(kernel.parameters) :])
        for name, array in zip(kernel.row_layout.names or (), row_fields, strict=True):
            rows[name] = array
        return BoundKernel(
            self, kernel, constants, self.asarray(rows.view(np.uint64)), len(rows), arrays
        )

    @abstractmethod
    def launch_fill(
        self, bound: BoundKernel, sample_range: SampleRange, out: NDArray[Any]
    ) -> None: ...

    @abstractmethod
    def launch_reduce(
        self, bound: BoundKernel, sample_range: SampleRange, node_length: int
    ) -> Moments: ...

    @abstractmethod
    def compile_loop(self, loop: LoopKernel) -> None:
        """Compile now what `launch_loop` would compile on first use."""

    @abstractmethod
    def launch_loop(
        self,
        loop: LoopKernel,
        bound: BoundKernel,
        origin: int,
        count: int,
        outputs: Sequence[NDArray[Any]],
    ) -> int | None:
        """Run `count` items of each row to their end. If one fails, stop and return its id."""

    def _upload_table(self, table: LookupTable, dtype: DType) -> NDArray[Any]:
        if (self.name, dtype) not in table.copies:
            upload = self.upload_persistent if table.persistent else self.asarray
            with np.errstate(over="ignore"):
                table.copies[self.name, dtype] = upload(table.array, dtype.numpy)
        array: NDArray[Any] = table.copies[self.name, dtype]
        return array

    def upload_persistent(self, x: object, dtype: np.dtype[Any]) -> NDArray[Any]:
        """As `asarray`, for an array that later calls also read."""
        return self.asarray(x, dtype)
