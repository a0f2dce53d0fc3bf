"""The intermediate representation: typed nodes, the graph that records them, and programs."""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpusample.compiler.dtypes import DType
from gpusample.compiler.errors import UntraceableError
from gpusample.compiler.ops import Op, Value

if TYPE_CHECKING:
    from gpusample.compiler.lookup_table import LookupTable

MAX_NODES = 20_000


class Stage(IntEnum):
    """What a value depends on, which decides where and in what precision it is computed."""

    HOST = 0  # scalars and batch rows only: on the host, in float64
    ARRAY = 1  # per-sample arrays too: in the kernel, in the arrays' precision
    SAMPLE = 2  # the draws too: in the kernel, in the sampler's precision


class Node(NamedTuple):
    """An operation on the earlier nodes whose ids are `args`.

    `attributes` is any hashable value that `op` defines, and every pass copies it unread. So it
    can hold a `Program`, for an operation with a body.
    """

    op: Op
    dtype: DType
    args: tuple[int, ...] = ()
    attributes: Any = None


class Program(NamedTuple):
    """Straight-line code with no dead nodes. Equal programs share one compiled kernel."""

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    @property
    def output_dtype(self) -> DType:
        return self.nodes[self.outputs[0]].dtype

    @property
    def depth(self) -> int:
        """The length of the longest dependency chain."""
        depths: list[int] = []
        for node in self.nodes:
            depths.append(max((depths[arg] + 1 for arg in node.args), default=0))
        return max(depths)


def encode_literal(value: Value, dtype: DType) -> int:
    """The `attributes` of a literal: an integer's value, or a float's bits."""
    if dtype.is_float:
        return _encode_float(float(value).hex(), dtype)  # As a key, -0.0 would equal 0.0.
    minimum = -(256**dtype.itemsize // 2) if dtype.is_signed_integer else 0
    if not minimum <= value < minimum + 256**dtype.itemsize:
        raise UntraceableError(f"{dtype.value} arithmetic with {value}")
    return int(value)


@functools.lru_cache(1024)
def _encode_float(hex_digits: str, dtype: DType) -> int:
    with np.errstate(over="ignore"):
        return int(dtype.numpy.type(float.fromhex(hex_digits)).view(dtype.unsigned.numpy))


def decode_literal(node: Node) -> Value:
    storage = node.dtype.unsigned if node.dtype.is_float else node.dtype
    return storage.numpy.type(node.attributes).view(node.dtype.numpy)


class Graph:
    """Nodes in creation order, each stored once, and the scalars and tables that they read.

    Attributes:
        float_dtype: The precision of samples.
        captured: The values of the CAPTURED nodes.
        narrowed: Host nodes of users' code that a kernel reads as float32, so possibly as 0 or inf.
        table_snapshots: For each user's `Table`, its contents as this trace read them.
        prefix: Identifies the graph that the leading nodes were copied from, and counts them.
        get_live_condition: Returns where the code being traced has any effect, so that a nested
            loop can skip the other samples.
    """

    def __init__(self, float_dtype: DType) -> None:
        self.float_dtype = float_dtype
        self.nodes: list[Node] = []
        self.stages: list[Stage] = []
        self.captured: list[np.float64] = []
        self.narrowed: list[int] = []
        self.tables: list[tuple[LookupTable, DType]] = []
        self.table_snapshots: dict[Hashable, LookupTable] = {}
        self.is_capturing = False
        self.prefix: tuple[object, int] = (None, 0)
        self.get_live_condition: Callable[[], Value] | None = None
        self._node_ids: dict[Node, int] = {}

    def add_node(self, node: Node, stage: Stage) -> int:
        node_id = self._node_ids.get(node)
        if node_id is None:
            node_id = self._node_ids[node] = len(self.nodes)
            if node_id == MAX_NODES and self.is_capturing:
                raise UntraceableError(f"more than {MAX_NODES} operations")
            self.nodes.append(node)
            self.stages.append(stage)
        return node_id

    def add_constant(self, value: Value, dtype: DType) -> int:
        """Add a scalar: a literal in library code, and a kernel parameter in users' code."""
        if not (self.is_capturing and dtype.is_float):
            literal = Node(Op.LITERAL, dtype, (), encode_literal(value, dtype))
            return self.add_node(literal, Stage.HOST)
        captured = Node(Op.CAPTURED, DType.FLOAT64, (), len(self.captured))
        self.captured.append(np.float64(float(value)))
        node_id = self.add_node(captured, Stage.HOST)
        if dtype is DType.FLOAT64:
            return node_id
        self.record_narrowing(node_id)
        return self.add_node(Node(Op.CAST, dtype, (node_id,)), Stage.HOST)

    def record_narrowing(self, node_id: int) -> None:
        if self.is_capturing:
            self.narrowed.append(node_id)

    def add_table(self, table: "LookupTable", dtype: DType) -> int:
        if (table, dtype) not in self.tables:
            self.tables.append((table, dtype))
        return self.tables.index((table, dtype))

    def copy_from(self, other: "Graph") -> None:
        """Replace the nodes and tables by those of a graph that has the same inputs."""
        self.nodes, self.stages = other.nodes.copy(), other.stages.copy()
        self.tables, self._node_ids = other.tables.copy(), other._node_ids.copy()
        self.prefix = other.prefix

    @contextmanager
    def capture_constants(self, enabled: bool = True) -> Iterator[None]:
        """Make scalars kernel parameters inside the block, so that a sweep compiles once."""
        previous, self.is_capturing = self.is_capturing, enabled
        try:
            yield
        finally:
            self.is_capturing = previous
