"""Arrays from any library: their devices, and views of them through DLPack."""

import ctypes
import functools
import importlib
import sys
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

_DLPACK_CUDA = (2, 13)  # device memory and managed memory
_OBJECT_HEADER_BYTES = object.__basicsize__
_view_pointer = ctypes.c_size_t.from_address

type Floats = NDArray[np.float64]
type Indices = NDArray[np.int64]


@functools.cache
def load_cupy() -> ModuleType:
    """Import CuPy on first use: that takes 0.3 s, and it may not be installed."""
    return importlib.import_module("cupy")


def get_library_name(x: Any) -> str:
    """Return "torch", "jax" or "jaxlib" if it defines the type of x or a base of it, else ""."""
    return _find_library_name(x.__class__)


@functools.lru_cache(64)
def _find_library_name(cls: type) -> str:
    names = (base.__module__.partition(".")[0] for base in cls.__mro__)
    return next((name for name in names if name in ("torch", "jax", "jaxlib")), "")


def _is_sharded(x: object) -> bool:
    """Whether x is a JAX array on several devices, which DLPack cannot export."""
    sharding = getattr(x, "sharding", None) if get_library_name(x).startswith("jax") else None
    return sharding is not None and len(sharding.device_set) > 1


def has_lazy_sign(x: Any) -> bool:
    """Whether x is a tensor with a pending negation or conjugation, which its memory lacks."""
    return get_library_name(x) == "torch" and hasattr(x, "is_neg") and (x.is_neg() or x.is_conj())


def make_viewable(x: Any) -> Any:
    """Return x, or a copy if DLPack cannot share its values."""
    if _is_sharded(x):
        return np.asarray(x)
    return x.resolve_conj().resolve_neg() if has_lazy_sign(x) else x


def mark_modified(x: Any) -> None:
    """Tell autograd that a tensor was overwritten, so that a stale backward pass raises."""
    if get_library_name(x) == "torch" and hasattr(x, "is_inference") and not x.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(x)


def get_torch_cuda() -> ModuleType | None:
    """Return `torch.cuda` if the process has initialized it."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch is not None and torch.cuda.is_initialized() else None


def get_torch_stream(gpu_index: int) -> int:
    """Return the handle of PyTorch's current stream. `torch.cuda` must be initialized."""
    handle: int = sys.modules["torch"].cuda.current_stream(gpu_index).cuda_stream
    return handle


def get_gpu_index(x: object) -> int | None:
    """Return the index of the GPU that holds x, or None for host data."""
    if type(x) is np.ndarray or not hasattr(x, "__dlpack_device__") or _is_sharded(x):
        return None
    device_type, device_index = x.__dlpack_device__()
    return int(device_index) if device_type in _DLPACK_CUDA else None


def use_device_of(x: object) -> AbstractContextManager[object]:
    """Return a context in which CuPy works on the GPU that holds x."""
    gpu_index = get_gpu_index(x)
    return nullcontext() if gpu_index is None else load_cupy().cuda.Device(gpu_index)


def view_array(x: Any) -> NDArray[Any]:
    """Return x as a NumPy or CuPy array on its device, sharing its memory if it has any."""
    if type(x) is np.ndarray:
        return x
    x = make_viewable(x)
    if (gpu_index := get_gpu_index(x)) is None:
        is_foreign = hasattr(x, "__dlpack__") and not isinstance(x, np.ndarray | np.generic)
        return np.from_dlpack(x) if is_foreign else np.asarray(x)
    cupy = load_cupy()
    if isinstance(x, cupy.ndarray):
        return cast("NDArray[Any]", x)
    with cupy.cuda.Device(gpu_index):
        return cast("NDArray[Any]", cupy.from_dlpack(x))


def get_array_module(x: object) -> ModuleType:
    """Return `cupy` for an array on a GPU, else `numpy`."""
    return np if get_gpu_index(x) is None else load_cupy()


def asnumpy(x: object) -> NDArray[Any]:
    """Return x as a NumPy array of the same shape, copied to the host if it is on a GPU.

    It takes NumPy, CuPy, PyTorch and JAX arrays, and anything that `numpy.asarray` takes.
    """
    if type(x) is np.ndarray:
        return x
    array: Any = view_array(detach_tensor(x))
    with use_device_of(array):  # CuPy would copy on the stream of whichever GPU is current.
        return cast("NDArray[Any]", array if get_gpu_index(array) is None else array.get())


def detach_tensor(x: Any) -> Any:
    return x.detach() if getattr(x, "requires_grad", False) else x


def move_to_current_gpu(
    array: object, dtype: DTypeLike | None = None, order: str | None = None
) -> Any:
    """Return a NumPy or CuPy `array` on the current GPU, copying it only if necessary."""
    cupy = load_cupy()
    if (gpu_index := get_gpu_index(array)) is None:
        # CuPy reads pinned memory asynchronously, after its owner may have overwritten it.
        return cupy.asarray(array, dtype, order, blocking=True)
    if gpu_index == cupy.cuda.runtime.getDevice():
        return cupy.asarray(array, dtype, order)
    # CuPy orders a copy between GPUs with neither the source's writers nor its next owner.
    with use_device_of(array):
        array = cupy.asarray(array, dtype, "C")
        cupy.cuda.get_current_stream().synchronize()
    copy = cupy.asarray(array)
    cupy.cuda.get_current_stream().synchronize()
    return copy


def move_to_device_of(x: object, other: object) -> Any:
    """Return x as an array on the device that holds `other`."""
    with use_device_of(other):
        return asnumpy(x) if get_gpu_index(other) is None else move_to_current_gpu(view_array(x))


def get_address(array: Any) -> int:
    """Return the address of the first element of a NumPy or CuPy array."""
    if not isinstance(array, np.ndarray):
        return int(array.data.ptr)
    # This is the C API's `PyArray_DATA`, and 10 times as fast as `array.ctypes.data`.
    return _view_pointer(id(array) + _OBJECT_HEADER_BYTES).value


def repeat_scalar(value: float, length: int, dtype: DTypeLike) -> NDArray[Any]:
    """Return `np.full(length, value, dtype)`, which is slower for a short array."""
    array = np.empty(length, dtype)
    array.fill(value)
    return array


def contains_true(flags: NDArray[np.bool_] | np.bool_) -> bool:
    """Return `flags.any()`, which takes microseconds even for one flag."""
    return bool(flags if flags.size == 1 else np.count_nonzero(flags))


def reshape_result(array: NDArray[Any], shape: tuple[int, ...]) -> Any:
    """Return `array` in `shape`, or a Python scalar if `shape` is ()."""
    return array.reshape(shape) if shape else array.item()
