"""The complete source of a kernel: generated definitions, then a template from kernels/."""

import functools
from pathlib import Path

from gpusample.backends.base import KernelType
from gpusample.backends.cuda.codegen import emit_statements, format_draw, format_literal
from gpusample.backends.cuda.spellings import CUDA_OPS, CUDA_TYPES
from gpusample.backends.cuda.tuning import Tuning, choose_unroll_factor, plan_staging
from gpusample.compiler.dtypes import IR_DTYPES, DType
from gpusample.compiler.emitter import ArgumentReader, InputReader
from gpusample.compiler.ir import Program
from gpusample.compiler.passes.lower import lower_program
from gpusample.kernel import reducers
from gpusample.kernel.loop import LoopKernel, Step, Write
from gpusample.kernel.signature import GeneratorSpec, Kernel

#: Products are fused when the program is lowered, and nowhere else.
COMPILE_OPTIONS = ("--std=c++17", "--fmad=false")
_MAX_ARGUMENT_BYTES = 4000  # CUDA before 12.1 takes 4096 bytes of arguments.


@functools.cache
def read_kernel_file(name: str) -> str:
    """Read a file of kernels/, which a wheel puts inside the package and a clone has beside it."""
    package = Path(__file__).parents[2]
    directory = (
        package / "kernels" if (package / "kernels").is_dir() else package.parent / "kernels"
    )
    return (directory / name).read_text(encoding="utf-8")


def needs_buffer(kernel: Kernel) -> bool:
    """Whether the constants are too large for an argument, and are passed in device memory."""
    return kernel.constants_layout.itemsize > _MAX_ARGUMENT_BYTES


def _format_struct(name: str, fields: list[str], size: int) -> str:
    body = "".join(f"    {field};\n" for field in fields)
    assertion = f'static_assert(sizeof({name}) == {size}, "the host packs another layout");'
    return f"struct {name} {{\n{body}}};\n{assertion}\n"


def _format_argument_structs(kernel: Kernel) -> str:
    arrays = [f"const {CUDA_TYPES[x.dtype]}* array{i}" for i, x in enumerate(kernel.sample_arrays)]
    arrays += [f"const {CUDA_TYPES[dtype]}* table{i}" for i, dtype in enumerate(kernel.tables)]
    structs = []
    for name, layout, pointers in (
        ("Buffer" if needs_buffer(kernel) else "Constants", kernel.constants_layout, arrays),
        ("Row", kernel.row_layout, []),
    ):
        scalar_names = (layout.names or ())[len(pointers) :]
        scalars = [f"{CUDA_TYPES[IR_DTYPES[layout[x]]]} {x}" for x in scalar_names]
        structs.append(_format_struct(name, pointers + scalars, layout.itemsize))
    if needs_buffer(kernel):
        # Volatile, or every load is hoisted out of the loop and spilled.
        structs.append(_format_struct("Constants", ["const volatile Buffer* buffer"], 8))
    return "".join(structs)


class _KernelInputs(InputReader[str]):
    """The inputs of the generated functions that the templates call."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._constants = "constants.buffer->" if needs_buffer(kernel) else "constants."
        self.tables = [f"{self._constants}table{i}" for i in range(len(kernel.tables))]

    def read_draw(self, index: int, dtype: DType) -> str:
        return format_draw(dtype, f"draws[{index}]")

    def read_array_element(self, index: int, component: int) -> str:
        width = self._kernel.sample_arrays[index].width
        return f"{self._constants}array{index}[element * {width} + {component}]"

    def read_parameter(self, index: int, dtype: DType) -> str:
        return f"{self._constants}parameter{index}"

    def read_row_parameter(self, index: int) -> str:
        return f"row.parameter{index}"

    def read_sample_index(self) -> str:
        return "index"

    def read_origin(self) -> str:
        return "origin"

    def read_state(self, index: int) -> str:
        return f"state.variable{index}"


def _format_constexprs(constants: dict[str, object]) -> str:
    """Each key of `constants` is a C++ type and a name."""
    return "".join(f"constexpr {name} = {value};\n" for name, value in constants.items())


def _format_sample_definitions(kernel: Kernel, tuning: Tuning) -> str:
    """Return the definitions that kernels/sample.cuh requires."""
    program, inputs = lower_program(kernel.program, CUDA_OPS), _KernelInputs(kernel)
    generator_spec = kernel.generator_spec or GeneratorSpec(0, 1)
    targets = [f"out[{i}]" for i in range(len(program.outputs))]
    constants = {
        "int BLOCK_SIZE": tuning.block_size,
        "int OUTPUT_COUNT": len(targets),
        "int DRAW_COUNT": generator_spec.draws,
        "unsigned long long MULTIPLIER": format_literal(DType.UINT64, generator_spec.multiplier),
        "bool IS_BATCHED": format_literal(DType.BOOL, kernel.batched),
        "int UNROLL_FACTOR": choose_unroll_factor(program, tuning),
    }
    return (
        f"typedef {CUDA_TYPES[program.output_dtype]} Output;\n"
        f"{_format_constexprs(constants)}{_format_argument_structs(kernel)}"
        "__device__ __forceinline__ void evaluate(\n"
        "    const Constants& constants, const Row& row, unsigned long long origin,\n"
        "    unsigned long long index, unsigned long long element,\n"
        "    const unsigned long long* draws, Output* out) {\n"
        f"{emit_statements(program, inputs, targets, inputs.tables)}}}\n"
    )


def _format_function(name: str, program: Program) -> str:
    """Return a program from `trace_function` as the device function `name(in, out)`."""
    arguments = ArgumentReader([f"in[{i}]" for i in range(2 * len(reducers.FIELDS))])
    body = emit_statements(program, arguments, [f"out[{i}]" for i in range(len(program.outputs))])
    cuda_type = CUDA_TYPES[program.output_dtype]
    parameters = f"const {cuda_type}* in, {cuda_type}* out"
    return f"__device__ __forceinline__ void {name}({parameters}) {{\n{body}}}\n"


def _format_fill_definitions(kernel: Kernel, tuning: Tuning) -> str:
    plan = plan_staging(kernel, tuning)
    constants = {
        "int ITEMS_PER_GROUP": plan.items_per_group,
        "int ITEMS_PER_THREAD": plan.items_per_thread,
        "bool IS_STAGED": format_literal(DType.BOOL, plan.is_staged),
    }
    return _format_constexprs(constants)


def _format_reduce_definitions(kernel: Kernel, tuning: Tuning) -> str:
    programs = reducers.trace_reducers(kernel.program.output_dtype)
    return (
        _format_constexprs({"int REDUCTION_BLOCK_SIZE": reducers.REDUCTION_BLOCK_SIZE})
        + _format_function("compute_block_scale", programs["rescale"])
        + _format_function("compute_mean_and_std", programs["summarise"])
    )


def _format_merge_definitions(tuning: Tuning) -> str:
    program = reducers.trace_reducers(DType.FLOAT64)["merge"]
    constants = _format_constexprs({"int BLOCK_SIZE": tuning.block_size})
    return constants + _format_function("merge_fields", program)


#: For each template that evaluates a formula, the definitions that only it requires.
_TEMPLATE_DEFINITIONS = {
    KernelType.FILL: _format_fill_definitions,
    KernelType.REDUCE: _format_reduce_definitions,
}


def build_kernel_source(kernel_type: KernelType, kernel: Kernel | None, tuning: Tuning) -> str:
    """Return the source of the kernel named `kernel_type.value`. `kernel` is None for MERGE.

    Headers are inlined, because CuPy's cache does not detect a change in an included file.
    """
    template = read_kernel_file(f"{kernel_type.value}.cu")
    if kernel is None:
        return _format_merge_definitions(tuning) + read_kernel_file("common.cuh") + template
    return (
        read_kernel_file("subnormal.cuh")
        + _format_sample_definitions(kernel, tuning)
        + _TEMPLATE_DEFINITIONS[kernel_type](kernel, tuning)
        + read_kernel_file("common.cuh")
        + read_kernel_file("xorshift64.cuh")
        + read_kernel_file("sample.cuh")
        + template
    )


def _format_output_struct(name: str, program: Program, fields: list[str], first: int = 0) -> str:
    """Return a struct whose `fields` hold the outputs of `program` from index `first` on."""
    types = (CUDA_TYPES[program.nodes[node_id].dtype] for node_id in program.outputs[first:])
    body = "".join(f"    {x} {field};\n" for x, field in zip(types, fields, strict=True))
    return f"struct {name} {{\n{body}}};\n"


def _format_loop_functions(loop: LoopKernel) -> str:
    """`step_item` reads the whole state into constants before it assigns: a parallel copy.

    It must not be a template: there, NVRTC takes exponential time over chains of constants.
    """
    (start, step), inputs = loop.lower_programs(CUDA_OPS), _KernelInputs(loop.kernel)
    variables = [f"variable{i}" for i in range(loop.state_count)]
    writes = [Write(*(f"{name}{i}" for name in Write._fields)) for i in range(loop.write_count)]
    fields = Step([], "has_ended", "has_failed", "item_id", writes).flatten()
    state = [f"state.{variable}" for variable in variables]
    targets = [*state, *(f"step.{field}" for field in fields)]
    calls = "".join(
        f"    if (step.{enabled}) writer.write({i}, step.{offset}, step.{value});\n"
        for i, (enabled, offset, value) in enumerate(writes)
    )
    parameters = "const Constants& constants, const Row& row, unsigned long long origin"
    return (
        f"{_format_output_struct('State', start, variables)}"
        f"{_format_output_struct('Step', step, fields, loop.state_count)}"
        f"__device__ __forceinline__ void start_item(\n    {parameters},\n"
        "    unsigned long long index, State& state) {\n"
        f"{emit_statements(start, inputs, state, inputs.tables)}}}\n"
        "__device__ __forceinline__ void step_item(\n"
        f"    {parameters}, State& state, Step& step) {{\n"
        f"{emit_statements(step, inputs, targets, inputs.tables)}}}\n"
        "template <class Writer>\n"
        "__device__ __forceinline__ void apply_writes(const Step& step, Writer& writer) {\n"
        f"{calls}}}\n"
    )


def build_loop_source(loop: LoopKernel, tuning: Tuning) -> str:
    """Return the source of the kernel named `loop`."""
    constants = {
        "bool ACCUMULATES": format_literal(DType.BOOL, loop.accumulates),
        "int OUTPUT_COUNT": 1 if loop.accumulates else max(loop.write_count, 1),
        "int BLOCK_SIZE": tuning.loop_block_size,
        "int SHARED_CELL_COUNT": tuning.shared_cell_count,
        "int BUFFERED_WRITE_COUNT": max(min(loop.write_count, tuning.max_buffered_writes), 1),
    }
    return (
        _format_constexprs(constants)
        + _format_argument_structs(loop.kernel)
        + _format_loop_functions(loop)
        + read_kernel_file("common.cuh")
        + read_kernel_file("loop.cu")
    )
