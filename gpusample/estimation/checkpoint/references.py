"""Resolving a function's accesses to values, without running any of the user's code."""

import builtins
import functools
import importlib
import importlib.util
import inspect
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from gpusample.estimation.checkpoint.accesses import Access, Mode, Step
from gpusample.estimation.checkpoint.bytecode import walk_code
from gpusample.estimation.checkpoint.libraries import (
    is_library_class,
    is_library_file,
    is_library_module,
    is_own_module,
)
from gpusample.estimation.checkpoint.object_state import is_array, is_handle, unwrap_member

#: The id of an object, and one of its attribute names or keys, or None for all of its contents.
type Location = tuple[int, Hashable]

UNDEFINED = object()
_DYNAMIC_LOOKUPS = {"eval", "exec", "globals"}
_LOG_METHODS = {"add", "append", "appendleft", "extend", "update"}


class Reference(NamedTuple):
    """The value that a prefix of an access's path leads to."""

    value: object
    location: Location | None
    remaining_path: tuple[Step, ...]


def get_closure(function: FunctionType) -> dict[str, Reference]:
    references = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        value = UNDEFINED
        with suppress(ValueError):  # The cell is empty.
            value = cell.cell_contents
        references[name] = Reference(value, (id(cell), name), ())
    return references


def get_external_variables(function: FunctionType, accesses: list[Access]) -> dict[str, Reference]:
    """Return the free variables and globals in `accesses`, in order. Builtins are left out."""
    closure, namespace = get_closure(function), function.__globals__
    owner = _get_namespace_id(namespace)
    names = [access.variable for access in accesses if not access.is_parameter]
    return {
        name: closure.get(name) or Reference(namespace.get(name, UNDEFINED), (owner, name), ())
        for name in names
        if name in closure or name in namespace or not hasattr(builtins, name)
    }


def _get_namespace_id(owner: object) -> int:
    return id(vars(owner) if isinstance(owner, ModuleType) else owner)


def get_location(owner: object, key: Hashable) -> Location:
    return _get_namespace_id(owner), key


def _get_attribute(owner: object, name: str) -> object:
    """Return `owner.name`, with a property as its bound getter, or UNDEFINED if it is opaque."""
    if isinstance(owner, ModuleType):
        return UNDEFINED if is_library_module(owner.__name__) else vars(owner).get(name, UNDEFINED)
    cls = owner if isinstance(owner, type) else type(owner)
    if is_own_module(cls.__module__) or is_handle(owner) or name == "__dict__":
        return UNDEFINED
    member = inspect.getattr_static(cls, name, UNDEFINED)
    if not isinstance(member, property | functools.cached_property):
        value = inspect.getattr_static(owner, name, UNDEFINED)
        if value is not member:
            return value
    definer = next((base for base in cls.__mro__ if name in vars(base)), object)
    if is_library_class(definer):
        return UNDEFINED
    if not hasattr(type(member), "__get__"):
        return member
    if isinstance(member, MemberDescriptorType):
        return getattr(owner, name, UNDEFINED)
    function = unwrap_member(member)[0]
    if not isinstance(function, FunctionType):
        return UNDEFINED
    if isinstance(member, classmethod):
        return MethodType(function, cls)
    is_unbound = isinstance(member, staticmethod) or owner is cls
    return function if is_unbound else MethodType(function, owner)


def _get_item(owner: Any, key: str | int | None) -> object:
    if type(owner) in (dict, defaultdict, OrderedDict) and key is not None:
        return owner.get(key, UNDEFINED)
    if type(owner) in (list, tuple) and key is not None:
        with suppress(LookupError, TypeError):
            return owner[key]
    return UNDEFINED


def resolve_path(variable: Reference, path: tuple[Step, ...]) -> Reference:
    """Follow `path` from `variable` for as many steps as lead to stored values."""
    value, location, _ = variable
    for index, (is_attribute, key) in enumerate(path):
        child = _get_attribute(value, str(key)) if is_attribute else _get_item(value, key)
        if child is UNDEFINED:
            return Reference(value, location, path[index:])
        value, location = child, get_location(value, key)
    return Reference(value, location, ())


def is_log_method(owner: object, name: object) -> bool:
    return isinstance(owner, list | set | deque | Counter | bytearray) and name in _LOG_METHODS


def find_dynamic_globals(function: FunctionType, values: Iterable[object]) -> dict[str, object]:
    """Return the globals that `eval` or `globals()` may read: those that a string or code names.

    `values` are the values that `function` refers to.
    """
    codes = list(walk_code(function.__code__))
    if all(_DYNAMIC_LOOKUPS.isdisjoint(code.co_names) for code in codes):
        return {}
    names: set[str] = set()
    for value in (*values, *(constant for code in codes for constant in code.co_consts)):
        if isinstance(value, str):
            names.update(re.findall(r"\w+", value))
        elif isinstance(value, CodeType) and value not in codes:
            names.update(name for code in walk_code(value) for name in code.co_names)
    return {name: function.__globals__[name] for name in names & function.__globals__.keys()}


def find_written_location(reference: Reference, mode: Mode) -> Location | None:
    """Return the counter, log or cache that an access writes to, if there is one."""
    value, location, path = reference
    if mode in (Mode.READ, Mode.TEST_NONE):
        return (id(value), None) if path and is_log_method(value, path[0].key) else None
    if mode is Mode.SCATTER:
        return (id(value), None) if not path and is_array(value) else None
    if not path:
        return location
    if len(path) > 1 and path[0].key is not None and not isinstance(value, Mapping):
        return None
    if is_array(value):  # After `table[0] = 0` the other elements still matter.
        return (id(value), None) if mode is Mode.ACCUMULATE else None
    return get_location(value, path[0].key)


def import_user_module(name: str, function: FunctionType) -> ModuleType | None:
    """Import a module that `function` imports when it runs, unless it is a library."""
    with suppress(ImportError, ValueError):
        name = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
        package = name.partition(".")[0]
        spec = None if is_library_module(package) else importlib.util.find_spec(package)
        if spec and not (spec.origin and is_library_file(spec.origin)):
            return importlib.import_module(name)
    return None
