"""The NumPy target: it evaluates a program on scalars and on a batch's rows."""

from collections.abc import Callable, Sequence
from operator import itemgetter

import numpy as np

from gpusample.compiler.dtypes import DType
from gpusample.compiler.emitter import Emitter, InputReader
from gpusample.compiler.ir import Node, Program
from gpusample.compiler.ops import Value


class HostProgram(Emitter[int], InputReader[int]):
    """A program as a list of NumPy calls. A handle is the index of a register."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._initial_registers: list[Value] = []
        self._argument_loads: list[tuple[int, int, int]] = []
        self._captured_loads: list[tuple[int, int]] = []
        self._steps: list[tuple[int, Callable[..., Value], Callable[..., Sequence[Value]]]] = []
        self._outputs = self.emit_program(program, self)

    def _allocate_register(self, value: Value = None) -> int:
        self._initial_registers.append(value)
        return len(self._initial_registers) - 1

    def _add_step(self, function: Callable[..., Value], args: list[int]) -> int:
        # A slice for one operand, since itemgetter would return that without a tuple.
        get_args = itemgetter(*args) if len(args) > 1 else itemgetter(slice(args[0], args[0] + 1))
        self._steps.append((register := self._allocate_register(), function, get_args))
        return register

    def read_argument(self, index: int, component: int) -> int:
        self._argument_loads.append((register := self._allocate_register(), index, component))
        return register

    def read_captured(self, index: int) -> int:
        self._captured_loads.append((register := self._allocate_register(), index))
        return register

    def emit_literal(self, dtype: DType, value: Value) -> int:
        return self._allocate_register(value)

    def emit_cast(self, node: Node, operand: Node, arg: int) -> int:
        return self._add_step(node.dtype.numpy.type, [arg])

    def emit_operation(self, node: Node, operands: list[Node], args: list[int]) -> int:
        return self._add_step(node.op.evaluate, args)

    def __call__(self, arguments: Sequence[Value], captured: Sequence[Value]) -> list[Value]:
        """Each argument is a tuple of scalars, or an array (rows, components)."""
        registers = self._initial_registers.copy()
        for register, index, component in self._argument_loads:
            value = arguments[index]
            registers[register] = value[component] if type(value) is tuple else value[:, component]
        for register, index in self._captured_loads:
            registers[register] = captured[index]
        if self._steps:
            self._run_steps(registers)
        return [registers[register] for register in self._outputs]

    @np.errstate(all="ignore")
    def _run_steps(self, registers: list[Value]) -> None:
        for register, function, get_args in self._steps:
            registers[register] = function(*get_args(registers))
