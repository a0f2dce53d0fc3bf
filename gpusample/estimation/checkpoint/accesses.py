"""Which variables a function reads and writes, found in its bytecode so that no source is needed.

The result is the same under every Python version, because it is ordered by source position.
"""

from collections.abc import Iterator
from enum import Enum, auto
from types import CodeType
from typing import NamedTuple

import numpy as np

from gpusample.estimation.checkpoint.bytecode import (
    Instruction,
    get_nested_code,
    get_parameter_names,
    read_instructions,
    walk_code,
)

_ADDITIONS = ("+", "-", "+=", "-=")
#: `peak = max(peak, sample)` is a running statistic, although it rarely changes.
_RUNNING_OPERATIONS = {"max", "min", "maximum", "minimum", "fmax", "fmin", "any", "all", "|", "&"}


class Mode(Enum):
    READ = auto()
    TEST_NONE = auto()  # x is None
    ASSIGN = auto()
    ACCUMULATE = auto()  # x += y, or x = x + y
    CONVERT = auto()  # x = g(x)
    SCATTER = auto()  # np.add.at(x, ...)
    REBIND = auto()  # A parameter is assigned, and no longer refers to its argument.


class Step(NamedTuple):
    """`.key` or `[key]`. A subscript that is not a constant has the key None."""

    is_attribute: bool
    key: str | int | None


class Access(NamedTuple):
    """A use of `variable.a["b"].c`. The variable is a global, a free variable or a parameter."""

    variable: str
    is_parameter: bool
    path: tuple[Step, ...]
    mode: Mode


def _get_store_mode(preceding: list[Instruction]) -> Mode:
    """Classify a store by the operator that produced the stored value."""
    operations = [x for x in preceding[-5:] if x.operation != "SWAP"]
    if not operations or operations[-1].operation != "BINARY_OP":
        return Mode.ASSIGN
    # After `weights /= total` or `x = x + 0.0` the old value still matters.
    operand, operator = operations[-2:]
    adds_zero = operand.operation == "LOAD_CONST" and operand.argument == 0
    return Mode.ACCUMULATE if operator.argument in _ADDITIONS and not adds_zero else Mode.READ


def _read_path(instructions: list[Instruction], start: int) -> tuple[tuple[Step, ...], int]:
    """Return the steps after the load at `start`, and the index of the next instruction."""
    load, index = instructions[start], start + 1
    path: list[Step] = []
    while index + 1 < len(instructions):
        first, second = instructions[index : index + 2]
        if first.operation == "LOAD_ATTR":
            step, length = Step(True, first.argument), 1
        elif _is_constant_key(first) and second.operation == "BINARY_SUBSCR":
            step, length = Step(False, first.argument), 2
        else:
            break
        # In `(a if c else b).x`, only some versions place `.x` directly after `a`.
        expression = instructions[index + length - 1]
        if load.operation != "LOAD_FAST" and expression.span[:2] != load.span[:2]:
            break
        path.append(step)
        index += length
    return tuple(path), index


def _is_constant_key(instruction: Instruction) -> bool:
    return instruction.operation == "LOAD_CONST" and type(instruction.argument) in (int, str)


def _find_store(instructions: list[Instruction], start: int) -> tuple[Step, int, bool] | None:
    """Find a store into the object that is on top of the stack at index `start`.

    Return its step, the index of the store instruction, and whether the assignment is augmented.
    """
    depth, is_augmented = 0, False
    for index in range(start, len(instructions)):
        operation, argument, effect, _ = instructions[index]
        if operation == "STORE_ATTR" and depth == is_augmented:
            return Step(True, argument), index, is_augmented
        if operation == "STORE_SUBSCR" and depth == 1 + is_augmented:
            first, second = instructions[start : start + 2]
            is_constant = _is_constant_key(first) and second.operation in ("COPY", "STORE_SUBSCR")
            key = first.argument if is_constant else None
            return Step(False, key), index, is_augmented
        if operation == "COPY" and argument == depth + 1:
            following = instructions[index + 1]
            is_augmented |= following.operation == ("COPY" if depth else "LOAD_ATTR")
        depth += effect
        if depth <= 0:
            break
    return None


def _is_scatter_target(instructions: list[Instruction], start: int) -> bool:
    """Whether the load at `start` begins the first argument of a ufunc's `at` method."""
    if start < 2 or instructions[start - 1][:2] != ("LOAD_ATTR", "at"):
        return False
    return isinstance(vars(np).get(str(instructions[start - 2].argument)), np.ufunc)


def _find_value_instructions(instructions: list[Instruction], store_index: int) -> set[int]:
    """Return the indices of the instructions that compute a stored value, through locals too."""
    indices: set[int] = set()
    pending, visited_locals = [store_index], set()
    while pending:
        store = pending.pop()
        for index in range(store):
            operation, name, _, span = instructions[index]
            # The right-hand side follows the target in the source, and runs before it.
            if span[:2] <= instructions[store].span[:2]:
                continue
            indices.add(index)
            if operation in ("LOAD_FAST", "LOAD_DEREF") and name not in visited_locals:
                visited_locals.add(name)
                stores = ("STORE_FAST", name), ("STORE_DEREF", name)
                pending += [i for i, x in enumerate(instructions[:store]) if x[:2] in stores]
    return indices


def _is_conversion(
    code: CodeType, instructions: list[Instruction], store_index: int, target: Access
) -> bool:
    """Whether the value that is stored in `target` is computed from the value that it replaces."""
    reads_target = calls_owner = reads_argument = has_running_operation = False
    for index in _find_value_instructions(instructions, store_index):
        operation, name, _, _ = instructions[index]
        has_running_operation |= isinstance(name, str) and name in _RUNNING_OPERATIONS
        if operation not in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST"):
            continue
        path, end = _read_path(instructions, index)
        if name != target.variable:
            reads_argument |= name in get_parameter_names(code)
        elif not _find_store(instructions, end):
            reads_target |= all(a == b for a, b in zip(path, target.path, strict=False))
            is_method_call = bool(path) and instructions[end - 1].stack_effect > 0
            calls_owner |= is_method_call and path[:-1] == target.path[:-1]
    if reads_argument:  # It may be the sample.
        return reads_target and not has_running_operation
    return reads_target or calls_owner


def _classify_store(
    code: CodeType,
    instructions: list[Instruction],
    value_end: int,
    store_index: int,
    target: Access,
) -> Access:
    """Set the mode of `target`, whose new value is computed before index `value_end`."""
    mode = _get_store_mode(instructions[:value_end])
    is_constant_path = all(step.key is not None for step in target.path)
    if mode is Mode.ASSIGN and is_constant_path:
        mode = Mode.CONVERT if _is_conversion(code, instructions, store_index, target) else mode
    return target._replace(mode=mode)


def _classify_load(
    code: CodeType, instructions: list[Instruction], start: int, is_parameter: bool
) -> Access:
    path, end = _read_path(instructions, start)
    access = Access(instructions[start].argument, is_parameter, path, Mode.READ)
    if store := _find_store(instructions, end):
        step, store_index, is_augmented = store
        target = access._replace(path=(*path, step))
        value_end = store_index if is_augmented else start
        return _classify_store(code, instructions, value_end, store_index, target)
    if instructions[end].operation in ("POP_JUMP_IF_NONE", "POP_JUMP_IF_NOT_NONE"):
        return access._replace(mode=Mode.TEST_NONE)
    return access._replace(mode=Mode.SCATTER) if _is_scatter_target(instructions, start) else access


def _scan_code(
    code: CodeType, free_variables: set[str], parameters: set[str]
) -> Iterator[tuple[tuple[int, ...], Access]]:
    instructions = read_instructions(code)
    for index, (operation, name, _, span) in enumerate(instructions):
        action, _, scope = operation.partition("_")
        if action not in ("LOAD", "STORE") or scope not in ("GLOBAL", "DEREF", "FAST"):
            continue
        is_parameter = scope != "GLOBAL" and name in parameters
        if not (is_parameter or scope == "GLOBAL" or (scope == "DEREF" and name in free_variables)):
            continue
        if scope == "FAST" and name in code.co_cellvars + code.co_freevars:
            continue  # It loads the cell for a nested function, which is scanned below.
        if action == "LOAD":
            yield span, _classify_load(code, instructions, index, is_parameter)
        elif is_parameter:
            yield span, Access(name, True, (), Mode.REBIND)
        else:
            target = Access(name, False, (), Mode.ASSIGN)
            yield span, _classify_store(code, instructions, index, index, target)
    for nested in get_nested_code(code):
        inherited = set(nested.co_freevars)
        yield from _scan_code(nested, free_variables & inherited, parameters & inherited)


def find_accesses(code: CodeType) -> list[Access]:
    """Return the distinct accesses of `code` and its nested functions, in source order."""
    accesses = _scan_code(code, set(code.co_freevars), set(get_parameter_names(code)))
    return list(dict.fromkeys(access for _, access in sorted(accesses, key=lambda x: x[0])))


def find_imports(code: CodeType) -> list[tuple[str, tuple[str, ...]]]:
    """Return each module that `code` imports, with leading dots, and the names taken from it."""
    imports = set()
    for nested in walk_code(code):
        instructions = read_instructions(nested)
        for index, instruction in enumerate(instructions):
            if instruction.operation == "IMPORT_NAME":
                level, names = (x.argument for x in instructions[index - 2 : index])
                names = names if isinstance(names, tuple) else ()
                imports.add(("." * level + instruction.argument, names))
    return sorted(imports)
