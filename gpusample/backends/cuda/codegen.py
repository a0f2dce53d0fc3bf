"""The CUDA target: a program as C++ statements."""

import math
from collections.abc import Sequence

from gpusample.backends.cuda.spellings import (
    BITS_TO_FLOAT,
    CUDA_OPS,
    CUDA_TYPES,
    FLOAT_TO_BITS,
    INTEGER_FIELDS,
    SIGNED_INTEGER_OPS,
)
from gpusample.compiler.dtypes import DType
from gpusample.compiler.emitter import Emitter, InputReader, StateReader
from gpusample.compiler.ir import Node, Program
from gpusample.compiler.nested_loop import EXIT, STACK_SENTINEL, Block
from gpusample.compiler.ops import Op
from gpusample.compiler.packs import PACK_SIZE, ROW_BYTES
from gpusample.compiler.passes.outline_rare import outline_rare_selections
from gpusample.compiler.passes.scalarize import scalarize_packs


def format_literal(dtype: DType, value: float) -> str:
    if dtype is DType.BOOL:
        return "true" if value else "false"
    if dtype.is_integer:  # A negative value converts back from its two's complement.
        return f"{int(value) % 256**dtype.itemsize:#x}{'u' if dtype.itemsize == 4 else 'ull'}"
    if math.isfinite(value):
        return f"{float(value)!r}{'f' if dtype is DType.FLOAT32 else ''}"
    # NVRTC defines neither INFINITY nor NAN.
    bits = 0x7FC00000 if math.isnan(value) else 0x7F800000 if value > 0 else 0xFF800000
    return f"({CUDA_TYPES[dtype]})__uint_as_float({bits:#x}u)"


def format_draw(dtype: DType, draw: str) -> str:
    """Return the 64-bit `draw` for UINT64, or its high half for UINT32."""
    return draw if dtype is DType.UINT64 else f"(unsigned int)({draw} >> 32)"


def _may_be_subnormal(node: Node) -> bool:
    """Whether the node reads a user's float32 array. See kernels/subnormal.cuh."""
    return node.op is Op.ARRAY_ELEMENT and node.dtype is DType.FLOAT32


class _CudaEmitter(Emitter[str]):
    """A handle is a C++ expression, and then the name of the constant that holds it."""

    def __init__(self, tables: Sequence[str], prefix: str = "v") -> None:
        self._tables, self._prefix = tables, prefix
        self.statements: list[str] = []

    def define_value(self, node_id: int, node: Node, value: str) -> str:
        if node.op in (Op.BRANCH, Op.NESTED_LOOP, Op.LOAD_PACK):
            return value
        name = f"{self._prefix}{node_id}"
        self.statements.append(f"const {CUDA_TYPES[node.dtype]} {name} = {value};")
        return name

    def _create_name(self, noun: str) -> str:
        return f"{self._prefix}_{noun}{len(self.statements)}"

    def emit_literal(self, dtype: DType, value: float) -> str:
        return format_literal(dtype, value)

    def emit_cast(self, node: Node, operand: Node, arg: str) -> str:
        if node.dtype is DType.FLOAT64 and _may_be_subnormal(operand):
            return f"gpusample::widen_no_ftz({arg})"
        return f"({CUDA_TYPES[node.dtype]}){arg}"

    def emit_bitcast(self, node: Node, operand: Node, arg: str) -> str:
        bits = FLOAT_TO_BITS.get(operand.dtype, "{}").format(arg)
        return BITS_TO_FLOAT.get(node.dtype, f"({CUDA_TYPES[node.dtype]}){{}}").format(bits)

    def emit_gather(self, node: Node, index: str) -> str:
        return f"{self._tables[node.attributes]}[{index}]"

    def emit_load_pack(self, node: Node, index: str) -> list[str]:
        """The alignment lets the compiler merge the elements' loads into 16-byte loads."""
        name, pointer_type = self._create_name("pack"), f"const {CUDA_TYPES[node.dtype]}*"
        row = f"(const char*){self._tables[node.attributes]} + {ROW_BYTES}ull * {index}"
        address = f"__builtin_assume_aligned({row}, {ROW_BYTES})"
        self.statements.append(f"{pointer_type} {name} = ({pointer_type}){address};")
        return [f"{name}[{element}]" for element in range(PACK_SIZE)]

    def emit_nested_loop(self, node: Node, args: list[str]) -> list[str]:
        """Each block has an inner loop, so that a warp's lanes reconverge before the next block."""
        loop, table_indices = node.attributes
        tables = [self._tables[index] for index in table_indices]
        name, (is_active, *initial_state) = self._create_name("loop"), args
        variables = [f"{name}_{variable}" for variable in loop.names]
        self.statements += [
            *(
                f"{CUDA_TYPES[dtype]} {variable} = {value};"
                for dtype, variable, value in zip(
                    loop.dtypes, variables, initial_state, strict=True
                )
            ),
            "{",
            f"    unsigned int stack[{loop.stack_size}];",
            f"    stack[0] = {format_literal(DType.UINT32, STACK_SENTINEL)};",
            f"    int block = {is_active} ? 0 : {EXIT};",
            f"    while (block != {EXIT}) {{",
        ]
        for index, block in enumerate(loop.blocks):
            self.statements += [
                "#pragma unroll 1",
                f"        while (block == {index}) {{",
                *(f"            {line}" for line in _emit_block(block, variables, tables)),
                "        }",
            ]
        self.statements += ["    }", "}"]
        return variables

    def emit_branch(self, body: Program, args: list[str]) -> list[str]:
        prefix = self._create_name("branch") + "_"
        results = [f"{prefix}result{index}" for index in range(len(body.outputs))]
        for node_id, result, usual in zip(body.outputs, results, args[1:], strict=False):
            self.statements.append(f"{CUDA_TYPES[body.nodes[node_id].dtype]} {result} = {usual};")
        emitter = _CudaEmitter(self._tables, prefix)
        outputs = emitter.emit_program(body, InputReader(), args)
        lines = emitter.statements + _format_assignments(results, outputs)
        self.statements += [f"if ({args[0]}) {{", *(f"    {line}" for line in lines), "}"]
        return results

    def emit_operation(self, node: Node, operands: list[Node], args: list[str]) -> str:
        if node.op is Op.LOAD_STACK:
            return f"stack[{args[0]}]"
        if node.op is Op.MULTIPLY and any(map(_may_be_subnormal, operands)):
            return f"gpusample::multiply_no_ftz({', '.join(args)})"
        spelling = CUDA_OPS[node.op]
        if node.dtype.is_signed_integer:
            spelling = SIGNED_INTEGER_OPS.get(node.op, spelling)
        return spelling.format(*args, **INTEGER_FIELDS.get(node.dtype, {}))


def _emit_block(block: Block, variables: Sequence[str], tables: Sequence[str]) -> list[str]:
    """Return the statements of one execution of `block`. They end with its assignments."""
    emitter = _CudaEmitter(tables, "b")
    outputs = emitter.emit_program(scalarize_packs(block.program), StateReader(variables))
    # The pack of `push` is the last output, and is now one output for each element.
    effects = block.unflatten_effects(outputs)
    statements = emitter.statements
    if effects.push:
        statements += [
            f"stack[{effects.push[0]} + {offset}] = {element};"
            for offset, element in enumerate(outputs[-PACK_SIZE:])
        ]
    statements += [f"{variables[index]} = {x};" for index, x in effects.assignments.items()]
    choices = "".join(f"{condition} ? {index} : " for index, condition in effects.jumps.items())
    return [*statements, f"block = {choices}{EXIT};"]


def _format_assignments(targets: Sequence[str], values: Sequence[str]) -> list[str]:
    return [f"{target} = {value};" for target, value in zip(targets, values, strict=True)]


def emit_statements(
    program: Program, inputs: InputReader[str], targets: Sequence[str], tables: Sequence[str] = ()
) -> str:
    """C++ statements for a lowered program, which assign its outputs to `targets`."""
    emitter = _CudaEmitter(tables)
    outputs = emitter.emit_program(outline_rare_selections(program), inputs)
    lines = emitter.statements + _format_assignments(targets, outputs)
    return "".join(f"    {line}\n" for line in lines)
