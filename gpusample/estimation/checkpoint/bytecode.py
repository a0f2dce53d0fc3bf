"""Instructions without the details that depend on line layout or on interpreter optimizations."""

import dis
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_IGNORED = {"COPY_FREE_VARS", "EXTENDED_ARG", "NOP", "NOT_TAKEN", "PUSH_NULL", "RESUME"}
_ALIASES = {
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "LOAD_NAME": "LOAD_GLOBAL",
    "LOAD_SMALL_INT": "LOAD_CONST",
}


class Instruction(NamedTuple):
    """`argument` is a name, a constant, an operator's symbol or the index of a jump's target."""

    operation: str
    argument: Any
    stack_effect: int
    span: tuple[int, ...]  # line, column, end line, end column


def _normalize(raw: dis.Instruction) -> list[Instruction]:
    position = raw.positions or dis.Positions()
    bounds = position.lineno, position.col_offset, position.end_lineno, position.end_col_offset
    span = tuple(bound or 0 for bound in bounds)
    operation = raw.opname.replace("_BORROW", "")
    if pair := re.fullmatch(r"(\w+_FAST)_(\w+_FAST)", operation):
        return [
            Instruction(part, name, 1 if part == "LOAD_FAST" else -1, span)
            for part, name in zip(pair.groups(), raw.argval, strict=True)
        ]
    argument = raw.argrepr if operation == "BINARY_OP" else raw.argval
    if operation == "BINARY_OP" and argument == "[]":
        operation, argument = "BINARY_SUBSCR", None
    elif operation == "LOAD_COMMON_CONSTANT" and raw.argrepr == repr(argument):
        operation = "LOAD_CONST"  # Python 3.15 has a shorter form for -1, "" and None.
    effect = dis.stack_effect(raw.opcode, raw.arg, jump=False)
    return [Instruction(_ALIASES.get(operation, operation), argument, effect, span)]


def read_instructions(code: CodeType) -> list[Instruction]:
    instructions: list[Instruction] = []
    index_of_offset, jumps = {}, []
    for raw in dis.get_instructions(code):
        index_of_offset[raw.offset] = len(instructions)
        if raw.opcode in dis.hasjrel:
            jumps.append(len(instructions))
        if raw.opname not in _IGNORED:
            instructions += _normalize(raw)
        elif raw.opname == "PUSH_NULL" and instructions:
            previous = instructions[-1]
            instructions[-1] = previous._replace(stack_effect=previous.stack_effect + 1)
    for index in jumps:
        jump = instructions[index]
        instructions[index] = jump._replace(argument=index_of_offset[jump.argument])
    return instructions


def get_nested_code(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def walk_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and every code object nested in it."""
    yield code
    for nested in get_nested_code(code):
        yield from walk_code(nested)


def get_parameter_names(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def flatten_constant(constant: object) -> Iterator[object]:
    """Yield the scalars in a constant, in an order that is independent of the hash seed."""
    if isinstance(constant, slice):
        constant = constant.start, constant.stop, constant.step
    elif isinstance(constant, frozenset):
        constant = tuple(sorted(constant, key=repr))
    if isinstance(constant, tuple):
        for item in constant:
            yield from flatten_constant(item)
    else:
        yield constant


def get_constants(instruction: Instruction) -> list[object]:
    loads_constant = instruction.operation in ("LOAD_CONST", "RETURN_CONST", "KW_NAMES")
    return list(flatten_constant(instruction.argument)) if loads_constant else []
