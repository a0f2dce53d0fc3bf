"""The part of CuPy that the product uses. test_real_cupy.py compares it with real CuPy."""

from types import SimpleNamespace

import numpy as np

from tests.support.emulator import memory
from tests.support.emulator.kernels import RawKernel
from tests.support.emulator.memory import current, log, ndarray

__all__ = ["RawKernel", "log", "ndarray"]

broadcast_arrays = np.broadcast_arrays
broadcast_to = np.broadcast_to
repeat = np.repeat
stack = np.stack


def empty(shape, dtype=float):
    return memory.allocate(shape, dtype)


def zeros(shape, dtype=float):
    return memory.upload(np.zeros(shape, dtype))


def asarray(a, dtype=None, order=None, *, copy=None, blocking=False):
    if not isinstance(a, ndarray):
        log.append(("upload",))
        return memory.upload(np.asarray(a, dtype))
    has_dtype = dtype is None or dtype == a.dtype
    if has_dtype and a.device.id == current.device and (order is None or a.flags.c_contiguous):
        return a
    log.append(("copy", a.device.id, current.device))
    return memory.upload(np.asarray(a.host, dtype))


def from_dlpack(array):
    return array.__dlpack__(stream=_streams[-1].ptr)


class _Device:
    def __init__(self, device=None):
        self.id = device
        # A small GPU, so that modest arrays already take several grid strides.
        self.attributes = {"MultiProcessorCount": 3, "MaxThreadsPerMultiProcessor": 256}

    def __enter__(self):
        self._previous_device, current.device = current.device, self.id
        return self

    def __exit__(self, *error):
        current.device = self._previous_device


class _Event(tuple):
    ptr = 1


class _Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr, self._is_capturing = 0 if null else id(self), False

    @classmethod
    def from_external(cls, obj):
        stream = cls()
        stream.ptr = obj.__cuda_stream__()[1]
        return stream

    def __enter__(self):
        _streams.append(self)
        return self

    def __exit__(self, *error):
        _streams.pop()

    def synchronize(self):
        log.append(("synchronize", current.device))

    def begin_capture(self):
        self._is_capturing = True

    def end_capture(self):
        self._is_capturing = False

    def is_capturing(self):
        return self._is_capturing

    def record(self):
        return _Event(("event", self.ptr))

    def wait_event(self, event):
        log.append(("wait", self.ptr, event))


class _CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        self.status = status
        super().__init__(f"CUDA error {status}")


def _get_max_active_blocks(func, blockSize, dynamicSMemSize):
    return 1


_streams = [_Stream(null=True)]
cuda = SimpleNamespace(
    Device=_Device,
    Stream=_Stream,
    get_current_stream=lambda: _streams[-1],
    driver=SimpleNamespace(occupancyMaxActiveBlocksPerMultiprocessor=_get_max_active_blocks),
    runtime=SimpleNamespace(
        CUDARuntimeError=_CUDARuntimeError,
        driverGetVersion=lambda: 13000,
        eventQuery=lambda event: 0,  # Launches are synchronous.
        getDevice=lambda: current.device,
        getDeviceCount=lambda: 2,
        getDeviceProperties=lambda device: {"name": b"an emulated GPU", "totalGlobalMem": 2**31},
    ),
)
