"""Running a function on tracers: to a program, through a cache, or with its constants captured."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

from gpusample.compiler.dtypes import DType
from gpusample.compiler.ir import Graph, Node, Program, Stage
from gpusample.compiler.ops import Op, Value
from gpusample.compiler.passes.dead_code import eliminate_dead_code
from gpusample.compiler.tracer import Tracer, as_tracer, get_node_id, get_tracer
from gpusample.util.cache import LRUCache

_cached_traces: LRUCache[tuple[Graph, list[int]]] = LRUCache(64)


def trace_function(function: Callable[..., Sequence[Value]], dtypes: Sequence[DType]) -> Program:
    """Trace a function of scalars. Its results have the type of its first argument."""
    graph = Graph(dtypes[0])
    arguments = (
        Tracer(graph, Node(Op.ARGUMENT, dtype, (), (index, 0)), Stage.SAMPLE)
        for index, dtype in enumerate(dtypes)
    )
    outputs = [get_node_id(graph, value, dtypes[0]) for value in function(*arguments)]
    return eliminate_dead_code(graph.nodes, outputs)


def trace_cached(
    graph: Graph, key: Hashable | None, trace: Callable[[], list[Value]]
) -> list[Value]:
    """Return `trace()`, cached by `key`; `key=None` disables caching.

    A cache hit overwrites `graph`, which must contain only its inputs.
    """
    if key is None:
        return trace()
    if not (cached := _cached_traces.get(key)):
        node_ids = [as_tracer(graph, value).node_id for value in trace()]
        graph.prefix, snapshot = (object(), len(graph.nodes)), Graph(graph.float_dtype)
        snapshot.copy_from(graph)
        cached = _cached_traces.put(key, (snapshot, node_ids))
    graph.copy_from(cached[0])
    return [get_tracer(graph, i) for i in cached[1]]


def capture_constants(
    values: Iterable[Value], is_user_code: bool = True
) -> AbstractContextManager[None]:
    """`Graph.capture_constants` around users' code, if `values` are traced."""
    tracer = next((value for value in values if isinstance(value, Tracer)), None)
    if tracer is None or not is_user_code:
        return nullcontext()
    return tracer.graph.capture_constants()
