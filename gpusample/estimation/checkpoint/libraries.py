"""Distinguishing library code from the user's, and naming it stably across upgrades."""

import functools
import itertools
import sys
import sysconfig
from pathlib import Path
from types import FunctionType

PACKAGE = __name__.partition(".")[0]


@functools.lru_cache(1024)
def is_library_file(filename: str) -> bool:
    path = Path(filename).resolve()
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_installed or path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())


def is_own_module(name: object) -> bool:
    return str(name).partition(".")[0] == PACKAGE


def is_library_module(name: object) -> bool:
    """Whether a module belongs to gpusample, the standard library or an installed package."""
    if not isinstance(name, str) or name in ("__main__", "__mp_main__"):
        return False
    if is_own_module(name) or get_public_module(name) == "numpy":
        return True
    package = name.partition(".")[0]
    # Extension types may name a module that has no file, or that does not exist.
    for module in (sys.modules.get(name), sys.modules.get(package)):
        if isinstance(filename := getattr(module, "__dict__", {}).get("__file__"), str):
            return is_library_file(filename)
    return package in sys.stdlib_module_names


def is_library_function(function: FunctionType) -> bool:
    """It tests `__globals__`, because decorators overwrite `__module__`."""
    name = function.__globals__.get("__name__", "")
    namespace = getattr(sys.modules.get(name), "__dict__", None)
    return namespace is function.__globals__ and is_library_module(name)


def is_library_class(cls: type) -> bool:
    if not cls.__flags__ & (1 << 9):  # Without Py_TPFLAGS_HEAPTYPE it is an extension type.
        return True
    # `exec` and class factories give a user's class the `__module__` of a library.
    return is_library_module(cls.__module__) and (
        is_exported(cls)
        or cls.__module__ not in ("builtins", "abc", "types")
        or not any(
            isinstance(member, FunctionType) and not is_library_function(member)
            for member in vars(cls).values()
        )
    )


def is_exported(value: object) -> bool:
    """Whether `value` can be imported from a library under its own name."""
    module_name, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not (is_library_module(module_name) and isinstance(name, str)):
        return False
    owner: object = sys.modules.get(str(module_name))
    for part in name.split("."):
        owner = getattr(owner, part, None)
    return owner is value


def get_public_module(name: str) -> str:
    """Drop private submodules. CuPy counts as NumPy, so that `sampler.xp` suits any device."""
    package, *submodules = name.removeprefix("cupyx.").split(".")
    if package == PACKAGE:
        return PACKAGE
    if submodules[-1:] == ["cupy"]:
        return "numpy"
    package = "numpy" if package == "cupy" else package.lstrip("_")
    return ".".join([package, *itertools.takewhile(lambda x: x[:1] != "_", submodules)])


def get_public_name(value: object) -> str:
    """Return the qualified name of a library's class or function."""
    module = get_public_module(getattr(value, "__module__", None) or "")
    name = str(getattr(value, "__qualname__", None) or getattr(value, "__name__", ""))
    if module == PACKAGE:  # Internal names, and the class that defines a method, may change.
        owner, _, name = name.rpartition(".")
        if name[:1] == "_" or not (owner or name in sys.modules[PACKAGE].__all__):
            return PACKAGE
    return f"{module}.{name}"
