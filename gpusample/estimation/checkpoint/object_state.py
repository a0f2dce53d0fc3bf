"""The data in arrays, classes and instances, without caches and handles."""

import dataclasses
import functools
import hashlib
import inspect
import io
import itertools
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpusample.estimation.checkpoint.bytecode import walk_code
from gpusample.estimation.checkpoint.libraries import (
    get_public_module,
    get_public_name,
    is_library_class,
    is_library_function,
    is_own_module,
)
from gpusample.util.arrays import asnumpy

#: Their instances differ between runs of one job, and do not define an integrand.
_HANDLE_PACKAGES = {
    *("asyncio", "concurrent", "distributed", "logging", "multiprocessing", "queue", "random"),
    *("socket", "sqlite3", "subprocess", "tempfile", "thread", "threading", "weakref"),
    *("IPython", "ipykernel", "ipywidgets", "loguru", "rich", "tqdm"),
}
_HANDLE_CLASSES = {
    *("gpusample.Sampler", "matplotlib.artist.Artist", "numpy.cuda.device.Device"),
    *("numpy.random.Generator", "numpy.random.RandomState", "numpy.random.mtrand.RandomState"),
    *("os._Environ", "torch.Generator", "torch.device"),
}
_HASH_BUFFER_SIZE = 2**18  # elements


def is_handle(value: object) -> bool:
    """Whether `value` is a lock, file, logger, sampler, iterator or the like."""
    cls = type(value)
    if not is_library_class(cls):
        return False
    return isinstance(value, io.IOBase | Iterator) or any(
        get_public_name(base) in _HANDLE_CLASSES
        or get_public_module(base.__module__).partition(".")[0] in _HANDLE_PACKAGES
        for base in cls.__mro__
    )


def is_array(value: object) -> bool:
    cls = type(value)
    if hasattr(cls, "__dask_graph__") and not hasattr(cls, "coords"):
        return False  # Conversion would compute it.
    return hasattr(cls, "__dlpack__") or (hasattr(cls, "__array__") and is_library_class(cls))


def convert_array(value: object) -> NDArray[Any]:
    """Return the elements of any library's array on the host."""
    if isinstance(value, np.ma.MaskedArray):
        return np.asarray(value.filled())
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    try:
        return np.asarray(asnumpy(value))
    except (BufferError, RuntimeError, TypeError, ValueError):  # DLPack cannot transfer it.
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            dense = value.detach().to_dense()
            return np.asarray(dense.to(torch.complex128).numpy(force=True))
        return np.asarray(value)


def get_array_labels(value: object) -> list[object]:
    """Return the mask, unit and axis labels, which conversion to NumPy drops."""
    labels: list[object] = [np.ma.getmaskarray(value)] if np.ma.isMaskedArray(value) else []
    labels += [str(unit) for name in ("unit", "units") if (unit := getattr(value, name, None))]
    if hasattr(type(value), "iloc"):  # pandas
        labels += [np.asarray(axis) for axis in getattr(value, "axes", ())]
    elif hasattr(type(value), "coords"):  # xarray
        labels.append({name: np.asarray(x) for name, x in getattr(value, "coords", {}).items()})
    return labels


def hash_array(array: NDArray[Any]) -> str:
    """Hash dtype, shape and elements in bounded memory, whatever the strides and byte order."""
    dtype = array.dtype.newbyteorder("<")
    if dtype.char in "gG":  # A long double has uninitialized padding.
        dtype = np.dtype("<c16")
    digest = hashlib.sha256(f"{dtype.str} {array.shape}".encode())
    for block in np.nditer(
        array,
        ("external_loop", "buffered", "zerosize_ok"),
        op_dtypes=[dtype],
        order="C",
        casting="same_kind",
        buffersize=_HASH_BUFFER_SIZE,
    ):
        digest.update(np.asarray(block).tobytes())
    return digest.hexdigest()[:32]


def get_user_classes(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if not is_library_class(base)]


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _filter_own_attributes(cls: type, attributes: dict[str, object]) -> dict[str, object]:
    """Drop what a gpusample base class set: private data that the user's methods never name."""
    if not any(is_own_module(base.__module__) for base in cls.__mro__):
        return attributes
    used_names = {
        name
        for base in get_user_classes(cls)
        for member in vars(base).values()
        for function in map(inspect.unwrap, unwrap_member(member))
        if isinstance(function, FunctionType)
        for code in walk_code(function.__code__)
        for name in code.co_names
    }
    return {
        name: value
        for name, value in attributes.items()
        if name[0] != "_" or name in used_names or isinstance(value, FunctionType)
    }


def unwrap_member(member: object) -> list[Any]:
    """Return the functions behind a descriptor, or else `member` itself."""
    if isinstance(member, property):
        return [function for function in (member.fget, member.fset) if function]
    if isinstance(member, functools.cached_property):
        return [member.func]
    return [member.__func__ if isinstance(member, staticmethod | classmethod) else member]


def _is_user_member(name: str, member: object) -> bool:
    """Exclude what Python generates, which differs between versions."""
    function = unwrap_member(member)[0]
    if isinstance(function, FunctionType):
        is_generated = function.__code__.co_qualname.startswith("__create_fn__")
        is_generated |= function.__globals__.get("__name__", "").startswith("namedtuple_")
        if is_generated or name.startswith(("__annotate", "__repr__")):
            return False
        return name == "__call__" or not (name[0] == "_" and is_library_function(function))
    if _is_dunder(name):
        return name == "__call__"
    is_slot = isinstance(member, MemberDescriptorType | GetSetDescriptorType)
    is_slot |= type(member).__name__ == "_tuplegetter"
    return not (is_slot or name == "_abc_impl" or name[0] == name[-1] == "_")


def get_class_members(cls: type) -> dict[str, object]:
    members = {name: x for name, x in vars(cls).items() if _is_user_member(name, x)}
    if dataclasses.is_dataclass(cls):
        members["dataclass fields"] = [
            [x for x in (f.name, f.default, f.default_factory) if x is not dataclasses.MISSING]
            for f in dataclasses.fields(cls)
        ]
    return _filter_own_attributes(cls, members)


def get_attributes(value: object) -> dict[str, object]:
    """Return an instance's `__dict__` and slots, without cached properties."""
    cls = type(value)
    attributes = dict(getattr(value, "__dict__", {}))
    for base in cls.__mro__:
        for name, member in vars(base).items():
            if isinstance(member, functools.cached_property):
                attributes.pop(name, None)
            elif isinstance(member, MemberDescriptorType) and "__slots__" in vars(base):
                with suppress(AttributeError):
                    attributes[name] = member.__get__(value)
    return {name: x for name, x in attributes.items() if not _is_dunder(name)}


def get_user_attributes(value: object) -> dict[str, object]:
    return _filter_own_attributes(type(value), get_attributes(value))


def get_torchscript_state(value: Any) -> list[object]:
    """Return the code and weights of a TorchScript module or function, which has no pickle."""
    modules = value.modules() if hasattr(value, "modules") else [value]
    code = [re.sub(r"___torch_mangle_\d+\.", "", getattr(x, "code", "")) for x in modules]
    return [code, getattr(value, "state_dict", dict)()]


def get_pickle_state(value: object) -> tuple[list[object], dict[str, object]]:
    """Return a library object's positional state and its attributes, as pickle would save them."""
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # Each library raises its own type for an object that cannot be pickled.
        return [], get_attributes(value)
    if isinstance(reduced, str):
        return [reduced], {}
    _, arguments, state, *iterators = (*reduced, None)[:5]
    items = list(itertools.chain.from_iterable(x for x in iterators if x is not None))
    if isinstance(state, dict) and all(isinstance(name, str) for name in state):
        cached = getattr(value, "__dict__", {}).keys() - get_attributes(value).keys()
        return [arguments, items], {name: x for name, x in state.items() if name not in cached}
    return [arguments, items, state], {}
