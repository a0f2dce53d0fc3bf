"""What a back end is asked to compute for each sample, and its traced form."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from gpusample.compiler.dtypes import DType, promote_dtypes
from gpusample.compiler.host_program import HostProgram
from gpusample.compiler.ir import Graph, Node, Stage
from gpusample.compiler.lookup_table import LookupTable
from gpusample.compiler.ops import Op, Value
from gpusample.compiler.passes.dead_code import eliminate_dead_code
from gpusample.compiler.passes.partition import partition_program
from gpusample.compiler.tracer import Tracer, get_node_id, get_tracer
from gpusample.kernel.signature import GeneratorSpec, InputRole, InputSpec, Kernel
from gpusample.util.cache import LRUCache

#: One tuple of components for each of a formula's inputs.
type Inputs = list[tuple[Value, ...]]
type Epilogue = Callable[[Sequence[Value]], Sequence[Value]]
type _Programs = tuple[Kernel, HostProgram, HostProgram]

_SAMPLE_INDEX, _ORIGIN = Node(Op.SAMPLE_INDEX, DType.UINT64), Node(Op.ORIGIN, DType.UINT64)
#: By graph. An integrand is traced on every call, and mostly to the same nodes.
_programs: LRUCache[_Programs] = LRUCache(64)


class SampleContext(Protocol):
    """One sample's position in its sequence, as tracers or as arrays."""

    @property
    def index(self) -> Value: ...

    @property
    def origin(self) -> Value: ...

    def get_draw(self, draw_index: int, dtype: DType) -> Value:
        """A draw of the XorShift64 stream: all of it as UINT64, or its high half as UINT32."""


class TracedSampleContext:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.index = Tracer(graph, _SAMPLE_INDEX, Stage.SAMPLE)
        self.origin = Tracer(graph, _ORIGIN, Stage.SAMPLE)

    def get_draw(self, draw_index: int, dtype: DType) -> Value:
        return Tracer(self.graph, Node(Op.DRAW, dtype, (), draw_index), Stage.SAMPLE)


class Trace(NamedTuple):
    kernel: Kernel
    host: HostProgram  # computes the kernel's parameters, then its row parameters
    narrowed: HostProgram  # computes the values of `Graph.narrowed`
    captured: list[np.float64]
    tables: list[tuple[LookupTable, DType]]


def _cast_outputs(graph: Graph, outputs: Sequence[Value], dtype: DType | None) -> list[int]:
    return [get_node_id(graph, x, dtype or x.ir_dtype) for x in outputs]


@dataclass(eq=False)
class Formula:
    """`function(context, inputs)` returns one sample's outputs, from tracers or from arrays.

    The NumPy back end calls it. The others trace it once and compile the trace.

    Attributes:
        output_dtype: None keeps the type of each output, which must be a tracer.
        epilogue: For a formula that is only traced, a pure function that maps the tracers from
            `function` to the outputs. It is not called again for a trace that repeats.
    """

    function: Callable[[SampleContext, Inputs], Sequence[Value]]
    inputs: tuple[InputSpec, ...]
    float_dtype: DType
    output_dtype: DType | None
    generator_spec: GeneratorSpec | None = None
    batched: bool = False
    epilogue: Epilogue | None = None

    @functools.cached_property
    @np.errstate(all="ignore")
    def trace(self) -> Trace:
        graph = Graph(self.float_dtype)
        results = self.function(TracedSampleContext(graph), self._create_input_tracers(graph))
        node_ids = _cast_outputs(graph, results, None if self.epilogue else self.output_dtype)
        prefix_key, start = graph.prefix
        key = (
            (prefix_key, tuple(graph.nodes[start:]), tuple(graph.stages[start:]), tuple(node_ids)),
            (tuple(graph.narrowed), tuple([dtype for _, dtype in graph.tables])),
            (self.inputs, self.float_dtype, self.output_dtype),
            (self.generator_spec, self.batched, self.epilogue),
        )
        if (programs := _programs.get(key)) is None:
            if self.epilogue:
                results = self.epilogue([get_tracer(graph, x) for x in node_ids])
                node_ids = _cast_outputs(graph, results, self.output_dtype)
            programs = _programs.put(key, self._build_programs(graph, node_ids))
        return Trace(*programs, graph.captured, graph.tables)

    def _create_input_tracers(self, graph: Graph) -> Inputs:
        inputs, array_count = [], 0
        for index, (role, dtype, width) in enumerate(self.inputs):
            if role is InputRole.SAMPLE_ARRAY:
                nodes = [Node(Op.ARRAY_ELEMENT, dtype, (), (array_count, i)) for i in range(width)]
                wider = promote_dtypes(dtype, self.float_dtype) if dtype.is_float else dtype
                inputs.append(tuple([Tracer(graph, x, Stage.ARRAY).cast(wider) for x in nodes]))
                array_count += 1
            else:
                nodes = [Node(Op.ARGUMENT, dtype, (), (index, i)) for i in range(width)]
                inputs.append(tuple([Tracer(graph, x, Stage.HOST) for x in nodes]))
        return inputs

    def _build_programs(self, graph: Graph, outputs: Sequence[int]) -> _Programs:
        row_arguments = {i for i, spec in enumerate(self.inputs) if spec.role is InputRole.ROW}
        partition = partition_program(graph.nodes, graph.stages, outputs, row_arguments)
        kernel = Kernel(
            partition.kernel,
            self.generator_spec,
            self.batched,
            partition.parameters,
            partition.row_parameters,
            tuple(spec for spec in self.inputs if spec.role is InputRole.SAMPLE_ARRAY),
            tuple(dtype for _, dtype in graph.tables),
        )
        narrowed = eliminate_dead_code(graph.nodes, graph.narrowed)
        return kernel, HostProgram(partition.host), HostProgram(narrowed)


_formulas: LRUCache[Formula] = LRUCache(512)


def get_cached_formula(key: Hashable | None, build: Callable[[], Formula]) -> Formula:
    """Return `build()`, cached by `key` so that it is traced once; `key=None` disables caching."""
    return _formulas.get_or_build(key, build)
