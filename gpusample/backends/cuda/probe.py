"""GPU detection, and error messages for a GPU that cannot be used."""

import ctypes
import functools
import sys
from pathlib import Path
from types import ModuleType

from gpusample.backends.base import Backend, DeviceError
from gpusample.util import arrays

_STUB_DRIVER, _OLD_DRIVER, _NO_DEVICE, _MISMATCH, _FORKED = 34, 35, 100, 803, 3
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
_MIN_CUDA13_CAPABILITY = (7, 5)
_CACHE_ADVICE = "Set CUPY_CACHE_DIR to a writable directory."


def _load_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def _initialize_driver() -> int | None:
    """Return the status code of cuInit, or None if there is no driver."""
    driver = _load_driver()
    return None if driver is None else int(driver.cuInit(0))


def _read_compute_capability(device_index: int) -> tuple[int, ...] | None:
    """Return (major, minor), or None if unknown. It uses the driver: CuPy may be absent."""
    driver, device, value = _load_driver(), ctypes.c_int(), ctypes.c_int()
    if not driver or driver.cuInit(0) or driver.cuDeviceGet(ctypes.pointer(device), device_index):
        return None
    capability = []
    for attribute in _CAPABILITY_ATTRIBUTES:
        if driver.cuDeviceGetAttribute(ctypes.pointer(value), attribute, device):
            return None
        capability.append(value.value)
    return tuple(capability)


def _get_install_advice(device_index: int) -> str:
    capability = _read_compute_capability(device_index)
    if capability and capability < _MIN_CUDA13_CAPABILITY:
        return (
            f"GPU {device_index} has compute capability {capability[0]}.{capability[1]}, and below "
            "7.5 it needs CUDA 12. In your clone of gpusample, run `pip install '.[cuda12]'` in an "
            "environment that has no CUDA 13 packages."
        )
    return (
        "In your clone of gpusample, run `pip install '.[cuda13]'`, or `pip install '.[cuda12]'` "
        "if nvidia-smi shows a CUDA version below 13 or the GPU's compute capability is below 7.5."
    )


def is_gpu_present() -> bool:
    """Whether this process can see an NVIDIA GPU, usable or not. It does not import CuPy."""
    status = _initialize_driver()
    if status is not None:
        return status not in (_NO_DEVICE, _STUB_DRIVER)
    return any(
        vendor.read_text().strip() == "0x10de"
        and vendor.with_name("class").read_text().startswith("0x03")  # a display controller
        for vendor in _PCI_DEVICES.glob("*/vendor")
    )


def _create_device_error(reason: str) -> DeviceError:
    return DeviceError(f"CUDA cannot be used: {reason}")


def _explain_runtime_error(cupy: ModuleType, error: Exception) -> str:
    runtime, status = cupy.cuda.runtime, getattr(error, "status", 0)
    if status == _OLD_DRIVER and (version := runtime.driverGetVersion()):
        return (
            f"the NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}, which is "
            "older than this CuPy needs. Update the driver, or uninstall cupy-cuda13x and run "
            "`pip install '.[cuda12]'` in your clone of gpusample."
        )
    reasons = {
        _OLD_DRIVER: "there is no NVIDIA driver. Install one, and check that nvidia-smi runs.",
        _NO_DEVICE: "the driver sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES.",
        _MISMATCH: "the driver's components have different versions. Reboot, or reinstall it.",
        _FORKED: "it did not start, as happens in a process forked after CUDA was in use. "
        "Start workers with multiprocessing's 'spawn' method.",
    }
    return reasons.get(status, f"{error}. Check that nvidia-smi runs.")


def open_gpu(device_index: int | None) -> Backend:
    """Return the back end for GPU `device_index`, by default the current GPU."""
    try:
        cupy = arrays.load_cupy()
    except ImportError as error:
        if error.name == "cupy" and not is_gpu_present():
            raise _create_device_error(
                "this machine shows no NVIDIA GPU. Use device='cpu'."
            ) from None
        advice = _get_install_advice(device_index or 0)
        raise _create_device_error(
            f"CuPy does not import ({str(error).strip()}). {advice}"
        ) from None
    except OSError as error:
        raise _create_device_error(f"CuPy does not import ({error}). {_CACHE_ADVICE}") from None
    try:
        device_count = cupy.cuda.runtime.getDeviceCount()
        device_index = cupy.cuda.runtime.getDevice() if device_index is None else device_index
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise _create_device_error(_explain_runtime_error(cupy, error)) from None
    if device_index >= device_count:
        raise DeviceError(
            f"device 'cuda:{device_index}' does not exist: the last is 'cuda:{device_count - 1}'."
        )
    return _create_backend(device_index)


@functools.cache
def _create_backend(device_index: int) -> Backend:
    from gpusample.backends.cuda.backend import CudaBackend

    try:
        return CudaBackend(device_index)  # It compiles a kernel, which tests NVRTC.
    except MemoryError:
        raise _create_device_error(
            f"GPU {device_index} has no free memory. See nvidia-smi for what holds it."
        ) from None
    except OSError as error:
        raise _create_device_error(f"{error}. {_CACHE_ADVICE}") from error
    except Exception as error:  # CuPy's compiler errors have no narrower base class.
        detail = " ".join(str(error).split())[:300]
        advice = _get_install_advice(device_index)
        reason = f"GPU {device_index} could not load a kernel ({detail}). {advice}"
        raise _create_device_error(reason) from error
