"""The emulator's interface is a subset of real CuPy's."""

import inspect
import re
from types import SimpleNamespace

import numpy as np
import pytest

from gpusample.sampling import tensors
from tests.support.emulator import cupy as emulated_cupy
from tests.support.emulator import memory
from tests.support.helpers import import_or_skip


def iterate_public_names(emulated, real, path="cupy"):
    """Yield each public name of the emulator, with its emulated and its real value."""
    for name, value in vars(emulated).items():
        is_local = getattr(value, "__module__", "tests.").startswith(("tests.", "numpy", "types"))
        if name[0] == "_" or inspect.ismodule(value) or not is_local or value is SimpleNamespace:
            continue
        if name not in ("log", "current"):
            yield f"{path}.{name}", value, getattr(real, name)
            if isinstance(value, SimpleNamespace) or (
                isinstance(value, type) and name != "ndarray"
            ):
                yield from iterate_public_names(value, getattr(real, name), f"{path}.{name}")


def get_parameter_names(function):
    try:
        return list(inspect.signature(function).parameters)
    except (TypeError, ValueError):  # Cython puts the signature in the docstring.
        line = re.match(r"[\w.]+\((.*?)\)(?: ->.*)?$", function.__doc__ or "", re.MULTILINE)
        return line and [
            part.split("=")[0].split(":")[0].split()[-1] for part in line[1].split(",") if part
        ]


def test_names_and_signatures_match_cupy():
    cupy, compared_count = import_or_skip("cupy"), 0
    for path, emulated, real in iterate_public_names(emulated_cupy, cupy):
        if (
            callable(emulated)
            and emulated.__module__.startswith("tests.")
            and emulated is not memory.ndarray
        ):
            real_names = [name for name in get_parameter_names(real) or () if name != "self"]
            emulated_names = [name for name in get_parameter_names(emulated) if name != "self"]
            if real_names and "args" not in real_names:
                assert emulated_names == real_names[: len(emulated_names)], path
                compared_count += 1
    assert compared_count >= 8


def test_array_interface_matches_cupy():
    cupy = import_or_skip("cupy")
    assert all(hasattr(cupy, name) for name in memory.DISPATCHED_FUNCTIONS)
    assert all(
        hasattr(cupy.ndarray, name)
        for name in (*memory.METHODS, "get", "item", "__dlpack_device__")
    )
    assert issubclass(cupy.cuda.memory.OutOfMemoryError, MemoryError)
    assert hasattr(cupy.cuda.function.Function, "ptr")
    # A real array at an arbitrary address needs no driver.
    pointer = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(4096, 48, None, 0), 0)
    real, emulated = cupy.ndarray((2, 3), float, pointer), emulated_cupy.empty((2, 3))
    for array in (real, emulated):
        assert (array.flags.c_contiguous, array[1:].data.ptr - array.data.ptr) == (True, 24)
        assert not hasattr(array.flags, "writeable")
        with pytest.raises(TypeError, match="Implicit conversion"):
            array.__array__()


def test_plain_tensor_is_viewed_directly_only_on_cupys_stream(monkeypatch):
    cupy, torch = import_or_skip("cupy"), import_or_skip("torch")
    tensor, handles = torch.empty((5, 3))[1:], [0, 0]
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda self: 1)
    monkeypatch.setattr(tensors, "get_torch_stream", handles.__getitem__)
    monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda: SimpleNamespace(ptr=0))
    monkeypatch.setattr(tensors, "load_cupy", lambda: cupy)
    float32 = np.dtype(np.float32)
    view = tensors.view_plain_tensor(tensor, 1, float32)
    assert (view.data.ptr, view.shape, view.dtype) == (tensor.data_ptr(), (4, 3), float32)
    assert (view.device.id, view.flags.c_contiguous) == (1, True)
    assert tensors.view_plain_tensor(tensor, 0, float32) is None
    handles[1] = 7
    assert tensors.view_plain_tensor(tensor, 1, float32) is None
