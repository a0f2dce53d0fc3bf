"""Selecting a back end by device name."""

import functools
import re
import warnings

from gpusample.backends.base import Backend, DeviceError
from gpusample.backends.cpu.backend import CpuBackend
from gpusample.backends.cuda import probe
from gpusample.backends.reference import NumpyBackend


def validate_device(device: object) -> str:
    if not isinstance(device, str) or not re.fullmatch(r"auto|cpu|numpy|cuda(:[0-9]+)?", device):
        raise ValueError(
            f"device must be 'auto', 'cuda', 'cuda:N', 'cpu' or 'numpy', not {device!r}"
        )
    return device


@functools.cache
def _auto_uses_gpu() -> bool:
    if not probe.is_gpu_present():
        return False
    try:
        probe.open_gpu(None)
    except DeviceError as error:
        warnings.warn(f"{error} Running on the CPU instead.", RuntimeWarning, stacklevel=2)
        return False
    return True


def open_backend(device: str, threads: int | None = None) -> Backend:
    """Return the back end for a validated `device` name."""
    if device == "numpy":
        return NumpyBackend()
    if device == "cpu" or (device == "auto" and not _auto_uses_gpu()):
        return CpuBackend(threads)
    gpu_index = device.partition(":")[2]
    return probe.open_gpu(int(gpu_index) if gpu_index else None)
