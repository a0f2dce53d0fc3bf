"""Device arrays as strict as CuPy's, with guard bytes around each allocation."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

GUARD_BYTES = 512
#: The device memory of one test process, so that parallel processes fit a card of 16 GB.
MEMORY_LIMIT = 2**30
_allocations = weakref.WeakValueDictionary()
current = SimpleNamespace(device=0)
#: The recorded events, in order: ("launch", ...), ("download",), ("synchronize", gpu) and so on.
log = []

#: NumPy functions that CuPy implements, as far as the product and the tests use them.
DISPATCHED_FUNCTIONS = {
    *("broadcast_arrays", "broadcast_to", "clip", "concatenate", "moveaxis", "ndim", "repeat"),
    *("searchsorted", "shape", "sinc", "sort", "stack", "sum", "where"),
}
METHODS = {
    *("all", "any", "argmax", "argmin", "astype", "copy", "max", "mean", "min", "ravel"),
    *("reshape", "sum", "take", "view"),
}


class OutOfMemoryError(MemoryError):
    pass


class MemoryPointer:
    def __init__(self, address):
        self.ptr = address


def _exceeds_limit(size):
    return size + sum(key[1] for key in list(_allocations)) > MEMORY_LIMIT


def allocate(shape, dtype):
    dtype = np.dtype(dtype)
    size = int(np.prod(shape, dtype=object)) * dtype.itemsize
    assert size < 2**63, "CuPy's byte count overflows"
    if _exceeds_limit(size):
        gc.collect()  # as CuPy does before it raises
    if _exceeds_limit(size):
        raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
    if not dtype.isnative or dtype.kind not in "biufc" or dtype.char == "g":
        raise ValueError(f"Unsupported dtype {dtype}")
    block = np.full(size + 3 * GUARD_BYTES, 0xFF, np.uint8)  # All ones is NaN.
    start = GUARD_BYTES + -block.ctypes.data % GUARD_BYTES
    _allocations[block.ctypes.data + start, size, current.device] = block
    return ndarray(block[start : start + size].view(dtype).reshape(shape), current.device)


def find_allocation(address):
    """Return the bytes of the allocation that holds `address`, after checking its guard bytes."""
    for (start, size, device), block in list(_allocations.items()):
        if start <= address < start + max(size, 1):
            offset = start - block.ctypes.data
            assert (block[:offset] == 0xFF).all(), "a write before the start of an array"
            assert (block[offset + size :] == 0xFF).all(), "a write past the end of an array"
            return ndarray(block[offset : offset + size], device)
    raise AssertionError(f"{address:#x} is not in device memory")


def upload(values):
    array = allocate(values.shape, values.dtype)
    array.host[...] = values
    return array


def unwrap(x):
    if isinstance(x, tuple | list):
        return type(x)(map(unwrap, x))
    if isinstance(x, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return x.host if isinstance(x, ndarray) else x


def _wrap(result, source):
    if isinstance(result, tuple | list):
        return type(result)(_wrap(x, source) for x in result)
    if isinstance(result, np.ndarray) and np.may_share_memory(result, source.host):
        return ndarray(result, source.device.id)
    if not isinstance(result, np.ndarray | np.generic):
        return result
    if source.device.id != current.device:
        raise ValueError("The device where the array resides is different from the current device")
    return upload(np.asarray(result))


class ndarray(NDArrayOperatorsMixin):
    def __init__(self, host, device):
        self.host, self.device = host, SimpleNamespace(id=device)
        self.data = MemoryPointer(host.ctypes.data)
        self.flags = SimpleNamespace(c_contiguous=host.flags.c_contiguous)

    def __getattr__(self, name):
        if name in ("shape", "dtype", "ndim", "size", "nbytes", "strides", "T", "real", "imag"):
            return _wrap(getattr(self.host, name), self)
        if name in METHODS:
            method = getattr(self.host, name)
            return lambda *args, **options: _wrap(method(*unwrap(args), **options), self)
        raise AttributeError(name)

    def get(self):
        assert self.device.id == current.device, "CuPy would copy on another GPU's stream"
        log.append(("download",))
        return np.array(self.host, order="C")

    def set(self, arr, stream=None):
        assert (type(arr), arr.shape, arr.dtype) == (np.ndarray, self.shape, self.dtype)
        self.host[...] = arr

    def item(self):
        return self.get().item()

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __len__(self):
        return len(self.host)

    def __getitem__(self, index):
        return _wrap(self.host[unwrap(index)], self)

    def __setitem__(self, index, value):
        self.host[unwrap(index)] = unwrap(value)

    def __array__(self, *args, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        is_foreign = any(hasattr(x, "components") for x in inputs)  # CuPy defers to other types.
        if method != "__call__" or "where" in options or is_foreign:
            return NotImplemented
        options = {name: unwrap(value) for name, value in options.items()}
        return _wrap(ufunc(*unwrap(inputs), **options), self)

    def __array_function__(self, function, types, args, options):
        if function.__name__ not in DISPATCHED_FUNCTIONS:
            return NotImplemented
        if function is np.where and not isinstance(args[0], ndarray):
            raise AttributeError("'bool' object has no attribute 'astype'")
        return _wrap(function(*unwrap(args), **options), self)

    def __dlpack_device__(self):
        return 2, self.device.id

    def __dlpack__(self, **options):
        return self
