"""Export a distribution as CUDA C++ device functions, for users' own kernels."""

import copy
import math
import re
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from gpusample.array_ops.constraints import NONZERO
from gpusample.backends.cuda.codegen import emit_statements, format_draw, format_literal
from gpusample.backends.cuda.source import read_kernel_file
from gpusample.backends.cuda.spellings import CUDA_OPS, CUDA_TYPES
from gpusample.compiler.dtypes import IR_DTYPES, DType
from gpusample.compiler.emitter import InputReader
from gpusample.compiler.lookup_table import LookupTable
from gpusample.compiler.numerics import get_epsilon
from gpusample.compiler.ops import Value
from gpusample.compiler.passes.lower import lower_program
from gpusample.distributions import (
    AxialLaw,
    Distribution,
    GGXVisibleNormals,
    Kent,
    Mixture,
    Reflected,
    UniformSphere,
)
from gpusample.distributions.base import validate_distribution
from gpusample.distributions.binding import bind_parameters, make_template
from gpusample.distributions.evaluation import (
    draw_sample,
    evaluate_density,
    pack_sample,
    unpack_sample,
)
from gpusample.distributions.parameters import declare_parameter, get_operands, guard_all_parameters
from gpusample.kernel.formula import Formula, SampleContext
from gpusample.kernel.operands import Operand
from gpusample.kernel.signature import InputRole, InputSpec
from gpusample.sequences.base import draw_uniforms
from gpusample.sequences.xorshift64 import XorShift64, XorShift64Star
from gpusample.util.arrays import asnumpy
from gpusample.util.validation import validate_choice, validate_float_dtype

_SEQUENCE_CLASSES = {cls.name: cls for cls in (XorShift64Star, XorShift64)}


def _expose_parameters[D: Distribution](dist: D) -> D:
    """Return a copy whose axes, even +z, are parameters, all range-checked in the kernel."""
    if isinstance(dist, Mixture):
        components = [_expose_parameters(component) for component in dist.laws]
        layout = {name: getattr(dist, name, None) for name in ("scalar_first", "form")}
        dist = cast(D, Mixture(components, np.ones(len(components)), **layout))
    elif isinstance(dist, Reflected):
        dist = cast(D, Reflected(_expose_parameters(dist.normals), (0.0, 0.0, 1.0)))
    else:
        dist = copy.copy(dist)
        has_axis = (
            isinstance(dist, AxialLaw | GGXVisibleNormals | Kent)
            and type(dist) is not UniformSphere
        )
        if has_axis and getattr(dist, "axis", None) is None:
            declare_parameter(dist, Operand("axis", (0.0, 0.0, 1.0), (3,)), NONZERO)
    guard_all_parameters(dist)
    return dist


def _make_argument_names(operands: Sequence[Operand]) -> list[str]:
    """Return a unique C++ identifier for each operand, whatever characters its name contains."""
    return [
        f"p{i}_{re.sub(r'[^A-Za-z0-9]+', '_', x.name).strip('_')}" for i, x in enumerate(operands)
    ]


class _FunctionInputs(InputReader[str]):
    """Reads inputs from an exported function's arguments, each a pair (name, is_array)."""

    def __init__(self, arguments: Sequence[tuple[str, bool]], constants: Sequence[Value]) -> None:
        self._arguments, self._constants = arguments, constants

    def read_parameter(self, index: int, dtype: DType) -> str:
        return format_literal(dtype, self._constants[index])

    def read_draw(self, index: int, dtype: DType) -> str:
        return format_draw(dtype, "draw")

    def read_array_element(self, index: int, component: int) -> str:
        name, is_array = self._arguments[index]
        return f"{name}[{component}]" if is_array else name


class _SourceBuilder:
    """Emits the function bodies for one distribution, and collects the tables that they read."""

    def __init__(self, distribution: Distribution, prefix: str, float_dtype: DType) -> None:
        self.template = make_template(distribution)
        self.prefix = prefix
        self.float_dtype = float_dtype
        self.cuda_type = CUDA_TYPES[float_dtype]
        self.operands = get_operands(distribution)
        self.argument_names = _make_argument_names(self.operands)
        self.tables: dict[tuple[LookupTable, DType], str] = {}
        pairs = zip(self.argument_names, self.operands, strict=True)
        self.parameter_list = "".join(
            f", const {self.cuda_type} {n}[{x.width}]"
            if x.event_shape
            else f", {self.cuda_type} {n}"
            for n, x in pairs
        )

    def emit_body(
        self,
        function: Callable[[Distribution, SampleContext, tuple[Value, ...]], Sequence[Value]],
        input_name: str,
        input_width: int,
        targets: Sequence[str],
    ) -> str:
        """Emit statements that assign `function(distribution, context, input)` to `targets`."""
        inputs = tuple(
            InputSpec(InputRole.SAMPLE_ARRAY, self.float_dtype, width)
            for width in (input_width, *(x.width for x in self.operands))
        )
        trace = Formula(
            lambda context, x: function(bind_parameters(self.template, iter(x[1:])), context, x[0]),
            inputs,
            self.float_dtype,
            self.float_dtype,
        ).trace
        arguments = [
            (input_name, True),
            *zip(self.argument_names, (bool(x.event_shape) for x in self.operands), strict=True),
        ]
        reader = _FunctionInputs(arguments, trace.host([], trace.captured))
        table_pointers = []
        for table in trace.tables:
            name = self.tables.setdefault(table, f"{self.prefix}_table{len(self.tables)}")
            table_pointers.append(f"((const {CUDA_TYPES[table[1]]}*){name})")
        return emit_statements(
            lower_program(trace.kernel.program, CUDA_OPS), reader, targets, table_pointers
        )

    def emit_tables(self) -> str:
        """Define the tables as bit patterns, because a static initialiser cannot express NaN."""
        lines = []
        for (table, dtype), name in self.tables.items():
            with np.errstate(over="ignore"):
                bits = asnumpy(table.array).astype(dtype.numpy).view(dtype.unsigned.numpy)
            entries = list(map(hex, bits.tolist()))
            rows = ",\n".join(", ".join(entries[i : i + 5]) for i in range(0, len(entries), 5))
            cuda_type = CUDA_TYPES[dtype.unsigned]
            lines.append(
                f"alignas(16) static __device__ const {cuda_type} {name}[] = {{\n{rows}}};\n"
            )
        return "".join(lines)


def cuda_source(
    dist: Distribution,
    *,
    name: str = "law",
    dtype: DTypeLike = "float64",
    sequence: str = "xorshift64*",
) -> str:
    """Return self-contained CUDA C++ that samples a distribution inside your own kernel.

    With T for float or double, it defines these device functions:

        void name_sample(unsigned long long& state, parameters..., T* out)
        T    name_pdf(const T* x, parameters...)
        void name_warp(const T* u, parameters..., T* out)
        T    name_uniform(unsigned long long& state)
        unsigned long long gpusample::jump(unsigned long long state, unsigned long long draws)

    The parameters are the distribution's numeric ones in the order of its `repr`, as a `T` or a
    `const T[3]`; every distribution with an axis takes one. Their values in `dist` are not used,
    and a value that is out of range in the kernel gives NaN. `Sampler.thread_states` gives states.
    `Discrete` and `Tabulated` take arrays of up to 16 constant entries as `const T[k]`, and embed
    longer ones in the source. An index is a `T`.
    Sources with different names can share a translation unit, under NVRTC or nvcc.

    Args:
        dist: The distribution.
        name: The prefix of the functions' names: a C++ identifier.
        dtype: float32 or float64.
        sequence: "xorshift64*" or "xorshift64", as in the sampler that gives the states.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise ValueError(f"name must be a C++ identifier, such as 'lambert', not {name!r}")
    distribution = _expose_parameters(validate_distribution("dist", dist))
    float_dtype = IR_DTYPES[validate_float_dtype(dtype)]
    sequence_class = _SEQUENCE_CLASSES[validate_choice("sequence", sequence, _SEQUENCE_CLASSES)]
    bit_generator = sequence_class((0,)).get_bit_generator(1, 0)
    builder = _SourceBuilder(distribution, name, float_dtype)
    width = math.prod(distribution.event_shape)
    cuda_type = CUDA_TYPES[float_dtype]

    uniform = builder.emit_body(
        lambda _, context, x: draw_uniforms(bit_generator, context, (), float_dtype),
        "",
        0,
        ["result"],
    )
    warp = builder.emit_body(
        lambda bound, _, u: pack_sample(bound, draw_sample(bound, u, False)[0]),
        "u",
        distribution.draws,
        [f"out[{i}]" for i in range(width)],
    )
    pdf = builder.emit_body(
        lambda bound, _, x: [evaluate_density(bound, unpack_sample(bound, x), get_epsilon(x[0]))],
        "x",
        width,
        ["result"],
    )
    multiplier = format_literal(DType.UINT64, bit_generator.generator_spec.multiplier)
    arguments = "".join(f", {x}" for x in builder.argument_names)
    parameters = builder.parameter_list
    return f"""{read_kernel_file("xorshift64.cuh")}
{read_kernel_file("subnormal.cuh")}
{builder.emit_tables()}
__device__ inline {cuda_type} {name}_uniform(unsigned long long& state) {{
    state = gpusample::step(state);
    const unsigned long long draw = state * {multiplier};
    {cuda_type} result;
{uniform}    return result;
}}

__device__ inline void {name}_warp(const {cuda_type}* u{parameters}, {cuda_type}* out) {{
{warp}}}

__device__ inline void {name}_sample(unsigned long long& state{parameters}, {cuda_type}* out) {{
    {cuda_type} u[{distribution.draws}];
#pragma unroll
    for (int i = 0; i < {distribution.draws}; ++i) u[i] = {name}_uniform(state);
    {name}_warp(u{arguments}, out);
}}

__device__ inline {cuda_type} {name}_pdf(const {cuda_type}* x{parameters}) {{
    {cuda_type} result;
{pdf}    return result;
}}
"""
