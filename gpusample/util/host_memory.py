"""Host arrays that are aligned to a cache line, and whose large buffers are reused.

JAX copies a host array that is not aligned to 64 bytes. The operating system clears each page of
a new large buffer, which can take longer than the kernel that fills it.
"""

import math
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpusample.util.arrays import get_address

CACHE_LINE_BYTES = 64
#: The C library reuses smaller buffers by itself.
MIN_POOLED_BYTES = 2**20
#: A buffer serves a request that it exceeds by at most this factor.
_MAX_OVERSIZE = 1.25
_BYTE = np.dtype(np.uint8)

type _Buffer = NDArray[np.uint8]


class _LeaseReference(weakref.ref["_Lease"]):
    """A weak reference that keeps a buffer after its lease has ended."""

    __slots__ = ("buffer",)
    buffer: _Buffer


class _Lease:
    """The `base` of a pooled array. Every view and export of that array keeps it alive.

    It must not be an array: NumPy would bypass it, and make the buffer the `base` of a view.
    """

    __slots__ = ("__weakref__", "_reference")

    def __init__(self, buffer: _Buffer, idle_buffers: deque[_LeaseReference]) -> None:
        # The callback is a C function, since a Python finalizer would swallow a pending Ctrl-C.
        self._reference = _LeaseReference(self, idle_buffers.append)
        self._reference.buffer = buffer

    def __buffer__(self, flags: int) -> memoryview:
        return self._reference.buffer.data


class _BufferPool:
    """Keeps the `capacity` most recently released buffers, each of at most `max_bytes`.

    It takes no lock, so a fork cannot deadlock it. Each operation on the deque is atomic, and a
    buffer is in the deque only while no array uses it.
    """

    def __init__(self, max_bytes: int, capacity: int) -> None:
        self.max_bytes = max_bytes
        self.idle_buffers: deque[_LeaseReference] = deque(maxlen=capacity)

    def _take_buffer(self, size: int) -> _Buffer | None:
        """Remove a buffer that fits. A pool of one frees its buffer before a miss allocates."""
        for _ in range(len(self.idle_buffers)):
            try:
                reference = self.idle_buffers.pop()
            except IndexError:  # Another thread took it.
                break
            if size <= reference.buffer.size <= size * _MAX_OVERSIZE:
                return reference.buffer
            if self.idle_buffers.maxlen != 1:
                self.idle_buffers.appendleft(reference)
        return None

    def lease_buffer(self, size: int) -> _Lease:
        if (buffer := self._take_buffer(size)) is None:
            buffer = _allocate_aligned((size,), _BYTE, size)
        return _Lease(buffer, self.idle_buffers)


#: Together they keep at most 512 MiB.
_POOLS = (_BufferPool(32 * 2**20, 4), _BufferPool(384 * 2**20, 1))


def _allocate_aligned(shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> NDArray[Any]:
    padded = np.empty(size + CACHE_LINE_BYTES, _BYTE)
    return np.ndarray(shape, dtype, padded, -get_address(padded) % CACHE_LINE_BYTES)


def allocate_aligned_zeros[T: np.generic](byte_count: int, dtype: type[T]) -> NDArray[T]:
    """Return `byte_count` zeroed bytes that start at a cache line, as a flat array of `dtype`."""
    padded = np.zeros(byte_count + CACHE_LINE_BYTES, _BYTE)
    return padded[-get_address(padded) % CACHE_LINE_BYTES :][:byte_count].view(dtype)


def release_idle_buffers() -> None:
    for pool in _POOLS:
        pool.idle_buffers.clear()


def allocate_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return an uninitialized C-contiguous array, whose memory no other live array uses."""
    size = math.prod(shape) * dtype.itemsize
    if size >= MIN_POOLED_BYTES:
        for pool in _POOLS:
            if size <= pool.max_bytes:
                return np.ndarray(shape, dtype, pool.lease_buffer(size))
        release_idle_buffers()
    return _allocate_aligned(shape, dtype, size)
