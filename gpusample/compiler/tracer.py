"""The value that stands in for an array while a function is traced."""

import functools
from collections.abc import Hashable, Iterable, Sequence
from types import ModuleType
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from gpusample.compiler.dtypes import IR_DTYPES, DType, promote_dtypes
from gpusample.compiler.errors import BranchError, MisuseError, UntraceableError
from gpusample.compiler.ir import Graph, Node, Stage
from gpusample.compiler.ops import BOOLEAN_OPS, Op, TypeRule, Value

_UNSIGNED_DTYPES = (DType.UINT32, DType.UINT64)
ONE_NUMBER_HINT = (
    "A component, or an array in args=, is one number for each sample. To pass a vector, give "
    "args a tuple, or wrap an array of vectors in gpusample.Vec3, or of matrices in "
    "gpusample.Matrix"
)

#: A tracer's type and stage, or a Python scalar's class.
type _OperandType = tuple[DType, Stage] | type


@functools.cache
def _load_dispatch() -> ModuleType:
    """It is imported on first use, since the functions that it calls are written on `Tracer`."""
    from gpusample.compiler import dispatch

    return dispatch


class Traced(NDArrayOperatorsMixin):
    """The NumPy protocols that real and complex traced values share."""

    __slots__ = ("overwritten",)
    overwritten: bool  # by `+=` or the like

    def copy(self) -> "Traced":
        raise NotImplementedError

    def conjugate(self) -> Value:
        return np.conjugate(self)

    conj = conjugate

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return _load_dispatch().apply_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return _load_dispatch().apply_function(function, args, options)

    def __getitem__(self, index: Any) -> NoReturn:
        if isinstance(index, int):
            raise MisuseError(f"indexing would pick one sample out of many. {ONE_NUMBER_HINT}")
        raise UntraceableError("indexing")

    def __bool__(self) -> NoReturn:
        raise BranchError(
            "a sample stands for many values at once, so Python's if, and, or, not, min and max "
            "cannot test it. Write np.where(d.z > 0, a, b) for `a if d.z > 0 else b`, "
            "& | ~ for and, or and not, and np.minimum and np.maximum for min and max"
        )

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise UntraceableError("conversion to an array")


def is_float_operand(value: Value) -> bool:
    return not value.is_integral if type(value) is Tracer else type(value) in (float, int)


def _is_unsigned_operand(value: Value) -> bool:
    return value.ir_dtype in _UNSIGNED_DTYPES if type(value) is Tracer else type(value) is int


def _is_boolean_operand(value: Value) -> bool:
    return value.ir_dtype is DType.BOOL if type(value) is Tracer else type(value) is bool


def _build_operator(op: Op, name: str, is_swapped: bool = False) -> Value:
    """An operator that skips NumPy's dispatch, which is slow, where no integer rule applies."""
    dispatch = getattr(Traced, f"__{name}__")
    predicates = [] if op.type_rule is TypeRule.INTEGER else [is_float_operand]
    predicates += [] if op.type_rule is TypeRule.FLOAT else [_is_unsigned_operand]
    predicates += [_is_boolean_operand] if BOOLEAN_OPS.get(op) is op else []

    def apply_operator(self: "Tracer", other: Value) -> Value:
        for is_plain in predicates:
            if is_plain(self) and is_plain(other):
                return apply_op(op, other, self) if is_swapped else apply_op(op, self, other)
        return dispatch(self, other)

    return apply_operator


def _build_ufunc_operator(ufunc: np.ufunc, name: str) -> Value:
    """As `_build_operator`, for an operator that is unary or is traced as several operations."""
    dispatch = getattr(Traced, f"__{name}__")

    def apply_operator(*operands: Value) -> Value:
        if all(map(is_float_operand, operands)):
            return _load_dispatch().apply_float_function(ufunc.__name__, operands)
        return dispatch(*operands)

    return apply_operator


class Tracer(Traced):
    """One real number for each sample. Arithmetic on it adds nodes to its graph.

    Attributes:
        is_integral: Whether NumPy would give it an integer or Boolean dtype.
    """

    __slots__ = ("graph", "ir_dtype", "is_integral", "node_id", "stage")

    __add__ = _build_operator(Op.ADD, "add")
    __radd__ = _build_operator(Op.ADD, "radd", True)
    __sub__ = _build_operator(Op.SUBTRACT, "sub")
    __rsub__ = _build_operator(Op.SUBTRACT, "rsub", True)
    __mul__ = _build_operator(Op.MULTIPLY, "mul")
    __rmul__ = _build_operator(Op.MULTIPLY, "rmul", True)
    __truediv__ = _build_operator(Op.DIVIDE, "truediv")
    __rtruediv__ = _build_operator(Op.DIVIDE, "rtruediv", True)
    __lt__ = _build_operator(Op.LESS, "lt")
    __gt__ = _build_operator(Op.LESS, "gt", True)
    __le__ = _build_operator(Op.LESS_EQUAL, "le")
    __ge__ = _build_operator(Op.LESS_EQUAL, "ge", True)
    __and__ = _build_operator(Op.BITWISE_AND, "and")
    __or__ = _build_operator(Op.BITWISE_OR, "or")
    __xor__ = _build_operator(Op.BITWISE_XOR, "xor")
    __lshift__ = _build_operator(Op.LEFT_SHIFT, "lshift")
    __rshift__ = _build_operator(Op.RIGHT_SHIFT, "rshift")
    __pow__ = _build_ufunc_operator(np.power, "pow")
    __neg__ = _build_ufunc_operator(np.negative, "neg")
    __abs__ = _build_ufunc_operator(np.absolute, "abs")

    def __init__(self, graph: Graph, node: Node, stage: Stage) -> None:
        self.graph, self.ir_dtype, self.stage = graph, node.dtype, stage
        self.node_id = graph.add_node(node, stage)
        self.overwritten, self.is_integral = False, not node.dtype.is_float

    def copy(self) -> "Tracer":
        return self._copy_as(self.is_integral)

    def _copy_as(self, is_integral: bool) -> "Tracer":
        node = self.graph.nodes[as_tracer(self.graph, self).node_id]
        tracer = Tracer(self.graph, node, self.stage)
        tracer.is_integral = is_integral
        return tracer

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.ir_dtype.numpy

    @property
    def real(self) -> "Tracer":
        return self

    @property
    def imag(self) -> Value:
        return np.zeros_like(self)

    def apply_unary(self, op: Op, dtype: DType, attributes: Hashable = None) -> "Tracer":
        """Add a node of the given type. The host evaluates only casts among such nodes."""
        stage = as_tracer(self.graph, self).stage
        if op is not Op.CAST:
            stage = max(stage, Stage.ARRAY)
        return Tracer(self.graph, Node(op, dtype, (self.node_id,), attributes), stage)

    def cast(self, dtype: DType) -> "Tracer":
        if dtype is self.ir_dtype:
            return self
        if self.stage == Stage.HOST and (self.ir_dtype, dtype) == (DType.FLOAT64, DType.FLOAT32):
            self.graph.record_narrowing(self.node_id)
        return self.apply_unary(Op.CAST, dtype)

    def astype(self, dtype: DTypeLike, copy: bool = True) -> Value:
        target = np.dtype(dtype)
        if target.kind == "c":
            return self + 0j
        if target not in IR_DTYPES:
            raise UntraceableError(f"astype({target})")
        # Users' integers are whole float64s, which are exact to 2^53, never wrap, and keep a NaN.
        if target.kind == "i" and not self.ir_dtype.is_integer:
            return apply_op(Op.TRUNC, self.cast(DType.FLOAT64))._copy_as(is_integral=True)
        if target.kind == "b":
            return self != 0
        return self.cast(IR_DTYPES[target])._copy_as(is_integral=target.kind != "f")

    def view(self, dtype: DTypeLike) -> "Tracer":
        target = np.dtype(dtype)
        if target not in IR_DTYPES or target.itemsize != self.ir_dtype.itemsize:
            raise UntraceableError(f"view({target})")
        return self.apply_unary(Op.BITCAST, IR_DTYPES[target])

    def clip(self, min: Value = None, max: Value = None) -> Value:
        return np.clip(self, min, max)

    def __repr__(self) -> str:
        return f"<traced {self.dtype}>"


def is_boolean(value: Value) -> bool:
    return isinstance(value, bool) or getattr(value, "dtype", None) is DType.BOOL.numpy


def is_host_stage(value: Value) -> bool:
    """Whether `value` is traced, and computed once on the host in float64."""
    return isinstance(value, Tracer) and value.stage == Stage.HOST


def contains_tracer(values: Iterable[Value]) -> bool:
    return any(isinstance(value, Traced) for value in values)


def _get_default_float(float_dtype: DType, stage: Stage) -> DType:
    return float_dtype if stage == Stage.SAMPLE else DType.FLOAT64


def as_float(value: Value) -> Value:
    """A traced Boolean as 0 or 1, a constant as a float64, and any other tracer unchanged."""
    if not isinstance(value, Tracer):
        return np.float64(to_python_scalar(value))
    if value.ir_dtype is not DType.BOOL:
        return value
    return value.cast(_get_default_float(value.graph.float_dtype, value.stage))


def to_python_scalar(value: Value) -> Value:
    """The bool, int, float or complex that an untraced operand holds."""
    if type(value) in (float, int, bool, complex):
        return value
    if type(value) is np.float64:
        return float(value)
    is_array = hasattr(value, "item") and hasattr(value, "shape")
    if not is_array or any(hasattr(value, name) for name in ("unit", "units", "mask")):
        raise UntraceableError(f"arithmetic with a {type(value).__name__}")
    if any(length != 1 for length in value.shape):
        raise MisuseError(
            f"a sample was combined with a captured array of shape {tuple(value.shape)}. "
            "Pass the array in args= to get one integral for each of its elements, or wrap it "
            "in gpusample.Table to index it"
        )
    scalar = value.item()  # It returns a long double unchanged.
    return float(scalar) if isinstance(scalar, np.floating) else to_python_scalar(scalar)


def _infer_operand_dtype(
    op: Op, float_dtype: DType, operands: Sequence[_OperandType], stage: Stage
) -> DType:
    """The type that `op` works in. For floats, the latest stage sets the precision."""
    traced = [x for x in operands if isinstance(x, tuple)]
    scalar_types = {x for x in operands if not isinstance(x, tuple)}
    dtypes, rule = {dtype for dtype, _ in traced}, op.type_rule
    if dtypes == {float_dtype} and rule is not TypeRule.INTEGER and op is not Op.SELECT:
        return float_dtype
    if dtypes <= {DType.BOOL} and scalar_types <= {bool} and op in BOOLEAN_OPS:
        return DType.BOOL
    if dtypes and float not in scalar_types and rule is not TypeRule.FLOAT:
        common = promote_dtypes(*dtypes)
        if common.is_signed_integer or (common.is_integer and rule is not TypeRule.SIGNED):
            return common
    if rule is TypeRule.INTEGER:
        raise UntraceableError(f"{op.name.lower()} of floats")
    latest = [x for x, operand_stage in traced if operand_stage == stage and x.is_float]
    return promote_dtypes(*latest) if latest else _get_default_float(float_dtype, stage)


@functools.cache
def _infer_types(
    op: Op, float_dtype: DType, *operands: _OperandType
) -> tuple[Op, tuple[DType, ...], DType, Stage]:
    """Return the node's operation, the types of its operands, its own type and its stage."""
    assert len(operands) == op.arity
    stage = max(x[1] for x in operands if isinstance(x, tuple))
    conditions = (DType.BOOL,) if op is Op.SELECT else ()
    values = operands[len(conditions) :]
    dtype = _infer_operand_dtype(op, float_dtype, values, stage)
    if dtype is DType.BOOL:
        op = BOOLEAN_OPS[op]
    result_dtype = DType.BOOL if op.type_rule is TypeRule.COMPARISON else dtype
    return op, conditions + (dtype,) * len(values), result_dtype, stage


def apply_op(op: Op, *inputs: Value) -> Value:
    """Apply an operation to tracers, arrays or scalars."""
    for x in inputs:
        if type(x) is Tracer:
            graph = x.graph
            break
    else:
        return op.evaluate(*inputs)
    types: list[_OperandType] = []
    for x in inputs:
        if type(x) is not Tracer:
            types.append(type(to_python_scalar(x)))
        elif x.graph is graph and not x.overwritten:
            types.append((x.ir_dtype, x.stage))
        else:
            as_tracer(graph, x)  # It raises.
    op, dtypes, result_dtype, stage = _infer_types(op, graph.float_dtype, *types)
    args = [get_node_id(graph, x, dtypes[index]) for index, x in enumerate(inputs)]
    node = tuple.__new__(Node, (op, result_dtype, tuple(args), None))  # `Node(...)` is slower.
    return Tracer(graph, node, stage)


def get_node_id(graph: Graph, value: Value, dtype: DType) -> int:
    """The node that holds a tracer or a scalar as `dtype`."""
    if isinstance(value, Tracer):
        return (value if value.ir_dtype is dtype else value.cast(dtype)).node_id
    return graph.add_constant(to_python_scalar(value), dtype)


def get_tracer(graph: Graph, node_id: int) -> Tracer:
    return Tracer(graph, graph.nodes[node_id], graph.stages[node_id])


def reject_overwritten(value: Traced) -> None:
    if value.overwritten:
        raise MisuseError(
            "a value was changed by += or the like, and is used again under another name. "
            "Arrays would share that change and numbers would not: write `x = x + y`"
        )


def as_tracer(graph: Graph, value: Value) -> Tracer:
    if isinstance(value, Tracer):
        if value.graph is not graph:
            raise UntraceableError("a traced value kept from an earlier call")
        if value.overwritten:
            reject_overwritten(value)
        return value
    return Tracer(graph, graph.nodes[get_node_id(graph, value, DType.FLOAT64)], Stage.HOST)


def make_constant(value: Value, like: Value) -> Value:
    """A literal with the type and stage of `like`, so that it sets no precision of its own."""
    if not isinstance(like, Tracer):
        return like.dtype.type(value)
    with like.graph.capture_constants(False):
        node_id = like.graph.add_constant(value, like.ir_dtype)
    return Tracer(like.graph, like.graph.nodes[node_id], like.stage)
