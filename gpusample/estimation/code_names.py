"""The identifiers in the user's code that a function can reach.

They are a heuristic that decides how thorough a check is, such as the one for randomness.
"""

import dis
import functools
import itertools
import random
import types
from collections.abc import Iterable

import numpy as np

_LIBRARIES = ("builtins", "gpusample", "numpy", "scipy", "torch", "jax", "cupy", "random")
_NUMPY_RANDOM = (("np", "random"), ("numpy", "random"))
_GENERATOR_CLASSES = (np.random.Generator, np.random.RandomState, random.Random)


@functools.lru_cache(256)
def _collect_code_names(code: types.CodeType) -> frozenset[str]:
    nested = (_collect_code_names(x) for x in code.co_consts if isinstance(x, types.CodeType))
    names = frozenset(code.co_names + code.co_freevars).union(*nested)
    pairs = itertools.pairwise(x.argval for x in dis.get_instructions(code))
    uses_numpy_random = "random" in names and any(x in _NUMPY_RANDOM for x in pairs)
    return names | {"Generator"} if uses_numpy_random else names


def _is_from_library(definition: object) -> bool:
    return str(getattr(definition, "__module__", "")).partition(".")[0] in _LIBRARIES


def collect_names(user_code: Iterable[object]) -> frozenset[str]:
    """A random number generator counts as the name "Generator", whatever its variable is called."""
    names: set[str] = set()
    pending, visited = list(user_code), set()
    while pending:
        value = pending.pop()
        if id(value) in visited:
            continue
        visited.add(id(value))
        if isinstance(value, types.FunctionType):
            if not _is_from_library(value):
                code_names, namespace = _collect_code_names(value.__code__), value.__globals__
                names |= code_names
                pending += [namespace[name] for name in code_names & namespace.keys()]
                pending += value.__defaults__ or ()
                cells = value.__closure__ or ()
                pending += [cell.cell_contents for cell in cells if cell != types.CellType()]
        elif isinstance(value, functools.partial):
            pending += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, types.MethodType):
            names.add(value.__name__)
            pending += [value.__func__, value.__self__]
        elif isinstance(value, types.BuiltinMethodType):
            pending.append(value.__self__)
        elif isinstance(value, _GENERATOR_CLASSES) or value is random or value is np.random:
            names.add("Generator")
        elif not _is_from_library(type(value)):
            pending += [x for x in vars(type(value)).values() if isinstance(x, types.FunctionType)]
    return frozenset(names)
