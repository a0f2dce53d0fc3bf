"""A digest of the user's code and data that are reachable from a value.

Library code counts by name only. Code and `Axial` tables cannot be compared by one hash, so they
are collected in lists, and the digest contains their indices.
"""

import functools
import gc
import itertools
import os
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from numpy.typing import NDArray

from gpusample.distributions import Axial, Distribution
from gpusample.distributions.environment_tables import EnvironmentTables
from gpusample.distributions.parameters import get_declared_parameter_names, get_options
from gpusample.estimate import Estimate
from gpusample.estimation.checkpoint import distributions, libraries, object_state, references
from gpusample.estimation.checkpoint.accesses import (
    Access,
    Step,
    find_accesses,
    find_imports,
)
from gpusample.estimation.checkpoint.bytecode import (
    get_constants,
    get_parameter_names,
    read_instructions,
    walk_code,
)
from gpusample.estimation.checkpoint.code_identity import CodeIdentity, hash_text, identify_code
from gpusample.estimation.checkpoint.references import UNDEFINED, Reference
from gpusample.estimation.checkpoint.writes import Writes
from gpusample.geometry.vectors import Point
from gpusample.kernel.table import Table
from gpusample.meshes.mesh import Mesh, get_digest

#: Deeper objects are queued, so that a long chain cannot exceed Python's recursion limit.
_MAX_DEPTH = 40
#: Libraries call these methods of a user's object.
_ENTRY_METHODS = ("__call__", "forward", "transform", "density", "inverse", "profile")
_SCALAR_TYPES = (bool, int, float, complex, str, bytes)


class Call(NamedTuple):
    """A callable, and those of its arguments that are known. Others are UNDEFINED."""

    function: object
    arguments: Sequence[object] = ()


class Identity(NamedTuple):
    digest: str
    functions: list[CodeIdentity]
    axial_quantiles: list[NDArray[np.float64]]


def identify_values(
    values: Mapping[str, object], run_functions: Callable[[], object]
) -> dict[str, Identity]:
    """Identify each value. What any of their functions writes to is left out of all of them."""
    writes = Writes()
    for pass_index in itertools.count():
        write_count = len(writes)
        identities = {name: _Digester(writes).identify(value) for name, value in values.items()}
        if pass_index == 0:
            run_functions()
            writes.record_changes()
        if len(writes) == write_count:  # Otherwise a value was digested before its write was known.
            break
    return identities


class _Digester:
    def __init__(self, writes: Writes, records_writes: bool = True) -> None:
        self._writes, self._records_writes = writes, records_writes
        self._digests: dict[object, tuple[object, str]] = {}  # The value keeps its id valid.
        self._queue: deque[object] = deque()
        self._depth = 0
        self._may_be_uncalled = False
        self._code_indices: dict[tuple[int, tuple[str, ...]], int] = {}
        self._code: list[tuple[CodeType, tuple[str, ...]]] = []
        self._keywords: set[object] = set()
        self._quantiles: list[NDArray[np.float64]] = []

    def identify(self, value: object) -> Identity:
        parts: list[object] = [self._digest(value)]
        self._may_be_uncalled = True
        while self._queue:
            parts.append(self._describe(self._queue.popleft()))
        # A parameter's name matters only if a caller may pass it by keyword.
        parts += [
            (code_index, index, name)
            for code_index, (code, _) in enumerate(self._code)
            for nested in walk_code(code)
            for index, name in enumerate(get_parameter_names(nested))
            if name in self._keywords and nested.co_name != "__annotate__"
        ]
        functions = [identify_code(*entry) for entry in self._code]
        return Identity(hash_text(parts), functions, self._quantiles)

    def _digest(self, value: object) -> str:
        if value is None or value is Ellipsis or type(value) in _SCALAR_TYPES:
            return hex(value) if type(value) is int else ascii(value)
        if type(value) is np.float64:
            return ascii(float(value))
        if value is UNDEFINED or (id(value), None) in self._writes:
            return "omitted"
        key: tuple[int, ...] = (id(value),)
        if isinstance(value, MethodType):  # Each attribute lookup makes a new one.
            key = id(value.__func__), id(value.__self__)
        if callable(value):  # Its writes are recorded on the visit that is sure to call it.
            key += (self._may_be_uncalled,)
        if key not in self._digests:
            if self._depth >= _MAX_DEPTH:
                self._digests[key] = value, f"queued {len(self._queue)}"
                self._queue.append(value)
            else:
                self._digests[key] = value, f"cycle {self._depth}"
                self._depth += 1
                self._digests[key] = value, hash_text(self._describe(value))
                self._depth -= 1
        return self._digests[key][1]

    def _digest_each(self, values: Iterable[object]) -> list[str]:
        return [self._digest(value) for value in values]

    def _digest_items(
        self, owner: object, items: Iterable[tuple[Hashable, object]]
    ) -> list[object]:
        """Digest the attributes or entries of `owner` that no function writes to."""
        return [
            (self._digest(key), self._digest(value))
            for key, value in items
            if references.get_location(owner, key) not in self._writes
        ]

    def _digest_attributes(self, owner: object, attributes: Mapping[str, object]) -> list[object]:
        self._writes.snapshot_container(owner, getattr(owner, "__dict__", {}))
        return self._digest_items(owner, sorted(attributes.items(), key=lambda item: item[0]))

    def _describe(self, value: Any) -> list[object]:
        if type(value) is Call:
            return self._describe_call(value.function, value.arguments, {})
        if isinstance(value, FunctionType | MethodType | functools.partial):
            return self._describe_call(value, (), {})
        if isinstance(value, CodeType):
            return ["code", self._register_code(value, ())]
        if isinstance(value, ModuleType):
            if libraries.is_library_module(value.__name__):
                return [libraries.get_public_module(value.__name__)]
            return self._digest_attributes(value, object_state.get_attributes(value))
        if isinstance(value, type):
            return self._describe_class(value)
        if object_state.is_handle(value):
            return ["handle"]
        if not isinstance(value, Point) and object_state.is_array(value):
            return self._describe_array(value)
        if libraries.get_public_name(type(value)) == "numpy.ufunc":  # or CuPy's
            # Only the garbage collector can reach the function of `np.frompyfunc`.
            referents = gc.get_referents(value) if "(vectorized)" in value.__name__ else ()
            return [value.__name__, self._digest_each(filter(callable, referents))]
        if callable(value) and libraries.is_exported(value):
            return [libraries.get_public_name(value)]
        parts = self._describe_contents(value)
        if not libraries.is_library_class(type(value)):
            return self._describe_user_object(value, parts or [])
        parts = self._describe_library_object(value) if parts is None else parts
        return [libraries.get_public_name(type(value)), parts]

    def _describe_array(self, value: object) -> list[object]:
        try:
            array = object_state.convert_array(value)
        except Exception:  # It is closed, deleted or ragged, and each library has its own error.
            return self._describe_library_object(value)
        labels = self._digest_each(object_state.get_array_labels(value))
        if array.dtype.names:
            return [labels, [(name, self._digest(array[name])) for name in array.dtype.names]]
        if array.dtype.kind in "OT":
            return [labels, array.shape, self._digest_each(array.flat)]
        digest = object_state.hash_array(array)
        self._writes.snapshot_array(value, array, digest)
        return [labels, digest]

    def _describe_contents(self, value: object) -> list[object] | None:
        """Describe an instance of a known type, or of a subclass. Return None for other types."""
        if isinstance(value, Distribution):
            return self._describe_distribution(value)
        if isinstance(value, EnvironmentTables):
            return [repr(value)]
        if isinstance(value, Table):
            return [self._digest(value._operand.array)]
        if isinstance(value, Mesh):
            return [get_digest(value)]
        if isinstance(value, Point):
            return [*self._digest_each(value.components)]
        if isinstance(value, Estimate):
            return [*self._digest_each((value.value, value.stderr))]
        if isinstance(value, Enum):
            return [value.name, self._digest(value.value)]
        if isinstance(value, list | deque | set | dict):
            self._writes.snapshot_container(value, value)
        if isinstance(value, list | tuple | deque):
            return self._digest_items(value, enumerate(list(value)))
        if isinstance(value, set | frozenset):
            return [*sorted(self._digest_each(sorted(value, key=_get_sort_key)))]
        if isinstance(value, dict | MappingProxyType):
            items = list(value.items())
            self._keywords.update(key for key, _ in items)
            if not isinstance(value, OrderedDict):  # A dict built from a set has the set's order.
                items.sort(key=lambda item: _get_sort_key(item[0]))
            factory = value.default_factory if isinstance(value, defaultdict) else None
            return [self._digest_items(value, items), self._digest(factory)]
        if isinstance(value, os.PathLike):
            return [os.fspath(value)]
        if isinstance(value, Decimal | Fraction | range | np.dtype):
            return [str(value)]
        for scalar_type in _SCALAR_TYPES:
            if isinstance(value, scalar_type):
                return [scalar_type.__repr__(value)]
        return None

    def _describe_distribution(self, distribution: Distribution) -> list[object]:
        names = get_declared_parameter_names(distribution)
        attributes = {name: getattr(distribution, name) for name in names}
        attributes |= get_options(distribution)
        parts = self._digest_attributes(distribution, attributes)
        if isinstance(distribution, Axial):
            parts.append(len(self._quantiles))
            self._quantiles.append(distributions.compute_quantile_bounds(distribution))
        return parts

    def _describe_class(self, cls: type) -> list[object]:
        if libraries.is_library_class(cls):
            return [libraries.get_public_name(cls)]
        members = object_state.get_class_members(cls)
        # A setter that is never called must not hide the variable that it assigns.
        previous, self._may_be_uncalled = self._may_be_uncalled, True
        parts = [self._digest_each(cls.__bases__), self._digest_attributes(cls, members)]
        self._may_be_uncalled = previous
        return [*parts]

    def _describe_user_object(self, value: object, contents: list[object]) -> list[object]:
        methods = [self._digest(_get_user_method(value, name)) for name in _ENTRY_METHODS]
        attributes = {} if isinstance(value, Enum) else object_state.get_user_attributes(value)
        if isinstance(value, Distribution):
            for name in ("shape", *get_declared_parameter_names(value)):
                attributes.pop(name, None)
            attributes = {k: x for k, x in attributes.items() if x is not None}
        cls = self._digest(type(value))
        return [cls, methods, contents, self._digest_attributes(value, _drop_empty(attributes))]

    def _describe_library_object(self, value: Any) -> list[object]:
        if libraries.is_own_module(type(value).__module__):  # Attribute names are internal.
            return [*self._digest_each(object_state.get_attributes(value).values())]
        if isinstance(value, BuiltinFunctionType | MethodWrapperType):
            owner: object = value.__self__
            if isinstance(owner, ModuleType) or references.is_log_method(owner, value.__name__):
                owner = None
            return [libraries.get_public_name(value), self._digest(owner)]
        if isinstance(value, property | functools.cached_property | staticmethod | classmethod):
            return [*self._digest_each(object_state.unwrap_member(value))]
        if isinstance(value, np.vectorize):
            return [*self._digest_each((value.pyfunc, value.otypes, value.signature))]
        if libraries.get_public_name(type(value)).startswith(("torch.jit.", "torch.ScriptF")):
            return [self._digest(object_state.get_torchscript_state(value))]
        if callable(value) and "__wrapped__" in dir(value):  # a cache or a JIT compiler
            return [self._digest(value.__wrapped__)]
        state, attributes = object_state.get_pickle_state(value)
        return [self._digest_each(state), self._digest_attributes(value, _drop_empty(attributes))]

    def _describe_call(
        self, callee: object, arguments: Sequence[object], keywords: Mapping[str, object]
    ) -> list[object]:
        """Describe `callee`. The arguments serve only to find the writes to them."""
        if isinstance(callee, functools.partial):
            arguments, keywords = (*callee.args, *arguments), {**callee.keywords, **keywords}
            parts = self._describe_call(callee.func, arguments, keywords)
            return [parts, self._digest(callee.args), self._digest(callee.keywords)]
        if isinstance(callee, MethodType):
            function, instance = callee.__func__, callee.__self__
            if _is_user_function(function) and function.__code__.co_argcount:
                return self._describe_function(function, (instance, *arguments), keywords, True)
            return [*self._digest_each((function, instance))]
        if isinstance(callee, FunctionType):
            if libraries.is_library_function(callee):
                return self._describe_library_function(callee)
            return self._describe_function(callee, arguments, keywords, False)
        if method := _get_user_method(callee, "__call__"):
            return self._describe_call(method, arguments, keywords)
        return [self._digest(callee)]

    def _describe_library_function(self, function: FunctionType) -> list[object]:
        if libraries.is_exported(function) or "<locals>" not in function.__code__.co_qualname:
            return [libraries.get_public_name(function)]
        # A decorator or a factory made it, and its closure holds the user's arguments.
        closure, module = references.get_closure(function), function.__globals__["__name__"]
        names = dict.fromkeys(access.variable for access in find_accesses(function.__code__))
        values = [closure[name].value for name in names if name in closure]
        name = "" if libraries.is_own_module(module) else function.__code__.co_qualname
        defaults = self._digest(function.__defaults__)
        return [libraries.get_public_module(module), name, self._digest_each(values), defaults]

    def _describe_function(
        self,
        function: FunctionType,
        arguments: Sequence[object],
        keywords: Mapping[str, object],
        is_method: bool,
    ) -> list[object]:
        code = function.__code__
        accesses = find_accesses(code)
        externals = references.get_external_variables(function, accesses)
        parameters = _bind_parameters(function, arguments, keywords)
        resolved = [
            (access, references.resolve_path(variables[access.variable], access.path))
            for access in accesses
            if access.variable in (variables := parameters if access.is_parameter else externals)
        ]

        def compute_current_digest(access: Access) -> str:
            variables = references.get_external_variables(function, accesses)
            variable = (parameters if access.is_parameter else variables)[access.variable]
            value = references.resolve_path(variable, access.path).value
            return _Digester(Writes(), records_writes=False).identify(value).digest

        if self._records_writes and not self._may_be_uncalled:
            self._writes.record_accesses(resolved, compute_current_digest)

        parts: list[object] = [self._register_code(code, tuple(externals))]
        # A method depends on the attributes of `self` that it uses, not on all of them.
        variable_keys = [(name, False) for name in externals]
        variable_keys += [(name, True) for name in code.co_varnames[:is_method]]
        for key in variable_keys:
            paths = {x.path: reference for x, reference in resolved if x[:2] == key}
            parts.append([self._digest_reference(paths[x]) for x in sorted(paths, key=repr)])
        # An argument is digested whole elsewhere, but the methods called on it may write to it.
        methods = [x.value for _, x in resolved if isinstance(x.value, MethodType)]
        parts.append(sorted(set(self._digest_each(sorted(methods, key=_get_sort_key)))))
        dynamic = references.find_dynamic_globals(function, (x.value for _, x in resolved))
        parts += self._digest_attributes(function.__globals__, dynamic)
        parts += self._digest_each((function.__defaults__, function.__kwdefaults__))
        parts += self._digest_attributes(function, object_state.get_attributes(function))
        for name, imported_names in find_imports(code):
            if module := references.import_user_module(name, function):
                parts += self._digest_each(
                    [vars(module).get(x, module) for x in imported_names] or [module]
                )
        return parts

    def _digest_reference(self, reference: Reference) -> str:
        value, location, path = reference
        child_location = references.get_location(value, path[0].key) if path else None
        if location in self._writes or child_location in self._writes:
            return "omitted"
        return self._digest(value)

    def _register_code(self, code: CodeType, external_names: tuple[str, ...]) -> int:
        key = id(code), external_names
        if key not in self._code_indices:
            self._code_indices[key] = len(self._code)
            self._code.append((code, external_names))
            for nested in walk_code(code):
                for instruction in read_instructions(nested):
                    self._keywords.update(get_constants(instruction))
        return self._code_indices[key]


def _is_user_function(value: object) -> TypeGuard[FunctionType]:
    return isinstance(value, FunctionType) and not libraries.is_library_function(value)


def _get_user_method(value: object, name: str) -> MethodType | None:
    method = references.resolve_path(Reference(value, None, ()), (Step(True, name),))
    if not method.remaining_path and isinstance(method.value, MethodType):
        return method.value
    return None


def _bind_parameters(
    function: FunctionType, arguments: Sequence[object], keywords: Mapping[str, object]
) -> dict[str, Reference]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    values = dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
    values |= {**(function.__kwdefaults__ or {}), **keywords}
    values |= zip(names, arguments, strict=False)
    return {name: Reference(x, None, ()) for name, x in values.items() if x is not UNDEFINED}


def _get_sort_key(value: object) -> str:
    """Order set elements and dict keys without using their hashes or addresses."""
    if isinstance(value, tuple | frozenset):
        keys = [_get_sort_key(item) for item in value]
        return str(keys if isinstance(value, tuple) else sorted(keys))
    if isinstance(value, (*_SCALAR_TYPES, Enum, np.generic)):
        return repr(value)
    return str(getattr(value, "__qualname__", type(value).__qualname__))


def _drop_empty(attributes: dict[str, object]) -> dict[str, object]:
    """Drop private attributes that hold nothing. Library versions differ in which they have."""
    return {
        name: value
        for name, value in attributes.items()
        if name[:1] != "_" or not (value is None or (isinstance(value, dict | set) and not value))
    }
