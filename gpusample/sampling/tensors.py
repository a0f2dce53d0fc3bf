"""A shortcut for a plain PyTorch tensor as `out`, since PyTorch's DLPack methods are slow."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpusample.util.arrays import get_torch_stream, load_cupy

_TORCH_DTYPE_NAMES = {np.dtype(name): name for name in ("float32", "float64", "int64")}


def view_plain_tensor(
    tensor: Any, gpu_index: int | None, dtype: np.dtype[Any]
) -> NDArray[Any] | None:
    """Return a view of a tensor that is a valid `out`, or None if it needs the general checks."""
    torch = sys.modules.get("torch")
    if torch is None or type(tensor) is not getattr(torch, "Tensor", None):
        return None
    is_plain = (
        tensor.dtype is getattr(torch, _TORCH_DTYPE_NAMES[dtype])
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_neg() or tensor.is_nested or vars(tensor))
        and (tensor.is_cpu if gpu_index is None else tensor.is_cuda)
        and tensor.is_contiguous()
    )
    if not is_plain or not (address := tensor.data_ptr()) or address % dtype.itemsize:
        return None
    if gpu_index is None:
        return np.from_dlpack(tensor)
    cupy = load_cupy()
    # Only DLPack would make CuPy's stream wait for a different stream of PyTorch.
    torch_stream = get_torch_stream(gpu_index)
    if tensor.get_device() != gpu_index or torch_stream != cupy.cuda.get_current_stream().ptr:
        return None
    memory = cupy.cuda.UnownedMemory(address, tensor.nbytes, tensor, gpu_index)
    view: NDArray[Any] = cupy.ndarray(
        tuple(tensor.shape), dtype, cupy.cuda.MemoryPointer(memory, 0)
    )
    return view
