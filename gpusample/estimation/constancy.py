"""Static analysis of f: whether an output whose samples all agree can take another value.

The moments cannot tell `1` from `u > 1e-9`, so this interprets f's operations on a few samples.
"""

import functools
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from gpusample.compiler.dtypes import DType
from gpusample.compiler.emitter import Emitter, InputReader
from gpusample.compiler.ir import Graph, Node, Stage
from gpusample.compiler.loop_evaluation import evaluate_loop
from gpusample.compiler.ops import Op, TypeRule, Value
from gpusample.compiler.packs import load_pack
from gpusample.compiler.tracer import Tracer
from gpusample.estimation.integrand import Integrand
from gpusample.util import arrays


class Constancy(IntEnum):
    """How closely an output's samples agree. Each level implies those below it."""

    VARYING = 0
    WITHIN_ROUNDING = 1
    EQUAL = 2
    ZERO = 3
    UNREACHABLE = 4


#: Operations that underflow or overflow away from a narrow peak.
_EXPONENTIAL_OPS = (Op.EXP, Op.EXP2, Op.POWER, Op.COSH, Op.SINH)
#: Discontinuous: the other side of the step may not have been sampled.
STEP_OPS = (
    *(op for op in Op if op.type_rule is TypeRule.COMPARISON),
    *(Op.FLOOR, Op.CEIL, Op.TRUNC, Op.RINT, Op.FMOD, Op.COPYSIGN, Op.GATHER, Op.LOAD_PACK),
)
#: Constant over part of the domain.
CLAMP_OPS = (Op.MINIMUM, Op.MAXIMUM, Op.FMIN, Op.FMAX)
#: The lowest level at which an operation on the sample may hide an event.
_OP_THRESHOLDS = {
    **dict.fromkeys(STEP_OPS, Constancy.WITHIN_ROUNDING),
    **dict.fromkeys((*CLAMP_OPS, Op.TANH, Op.EXPM1), Constancy.EQUAL),
    **dict.fromkeys(_EXPONENTIAL_OPS, Constancy.ZERO),
}
#: Operations in whose result rounding can absorb a small operand, as in 1 + x or exp(x).
_ABSORBING_OPS = {
    *(Op.ADD, Op.SUBTRACT, Op.HYPOT, Op.EXP, Op.EXP2, Op.POWER),
    *(Op.COS, Op.COSH, Op.ARCCOS),
}
#: The magnitude of a result from those of the operands. For any other operation it is 1.
_MAGNITUDE_RULES: dict[Op, Callable[..., Value]] = {
    **dict.fromkeys((Op.CAST, Op.NEGATIVE, Op.ABSOLUTE), np.abs),
    **dict.fromkeys((Op.ADD, Op.SUBTRACT, Op.HYPOT), np.maximum),
    Op.MULTIPLY: np.multiply,
    Op.SQRT: np.sqrt,
}
#: If an exponential is this far from 1 on all samples, they may have missed a peak.
_MISSED_PEAK_RATIO = 10


class NodeSummary(NamedTuple):
    """What is known about a node. Each field but `values` broadcasts to (rows,).

    Attributes:
        values: Its values, which broadcast to (samples, rows).
        is_constant: Whether it provably does not depend on the sample.
        threshold: The `Constancy` from which the samples may have missed an event.
        magnitude: The scale of its values, including those in such an event.
        has_missed_peak: Whether `values` may misrepresent that scale although they vary.
    """

    values: Value
    is_constant: Value
    threshold: Value
    magnitude: Value
    has_missed_peak: Value = np.False_


def _summarize_constant(value: Value) -> NodeSummary:
    return NodeSummary(value, np.True_, Constancy.UNREACHABLE, np.abs(value, dtype=float))


def _compute_peak(values: Value) -> Value:
    return np.fmax.reduce(np.abs(np.atleast_2d(values), dtype=float))


def _prove_constant(op: Op, args: Sequence[NodeSummary]) -> Value:
    is_constant = functools.reduce(np.logical_and, (x.is_constant for x in args))
    if op is Op.SELECT:
        condition, a, b = args
        is_true = _compute_peak(condition.values) > 0
        has_equal_branches = np.atleast_2d(a.values == b.values).all(axis=0)
        return (condition.is_constant & np.where(is_true, a.is_constant, b.is_constant)) | (
            a.is_constant & b.is_constant & has_equal_branches
        )
    factors = args if op in (Op.MULTIPLY, Op.BITWISE_AND) else args[:1] if op is Op.DIVIDE else ()
    for factor in factors:
        is_constant = is_constant | (factor.is_constant & (factor.magnitude == 0))
    return is_constant


def _get_branch_magnitude(node: Node, summary: NodeSummary) -> Value:
    """Ignore guards: inf, NaN, and library literals such as the factor of `compute_safe_scale`."""
    if node.op is Op.LITERAL and node.dtype.is_float:
        return np.minimum(summary.magnitude, 1)
    return np.where(np.isfinite(summary.magnitude), summary.magnitude, 0)


def _propagate_magnitude(op: Op, operands: list[Node], args: list[NodeSummary]) -> Value:
    if op is Op.SELECT:
        return np.maximum(*map(_get_branch_magnitude, operands[1:], args[1:]))
    if op is Op.DIVIDE:  # The magnitude of a clamp or a function may understate a divisor.
        dividend, divisor = args
        divisor_peak = np.where(divisor.has_missed_peak, 0, _compute_peak(divisor.values))
        return dividend.magnitude / np.fmax(divisor.magnitude, divisor_peak)
    rule = _MAGNITUDE_RULES.get(op)
    return rule(*(x.magnitude for x in args)) if rule else np.float64(1)


def make_arguments(graph: Graph, integrand: Integrand) -> list[tuple[Tracer, ...]]:
    """Return the components of the samples, and of each of the batch's operands."""

    def make_argument(index: int, width: int) -> tuple[Tracer, ...]:
        nodes = (Node(Op.ARGUMENT, DType.FLOAT64, (), (index, i)) for i in range(width))
        return tuple(Tracer(graph, node, Stage.HOST if index else Stage.SAMPLE) for node in nodes)

    widths = [integrand.component_count, *(spec.width for spec in integrand.input_specs)]
    return [make_argument(index, width) for index, width in enumerate(widths)]


class ConstancyAnalysis(Emitter[NodeSummary], InputReader[NodeSummary]):
    """Summarizes the nodes of a program from `graph`.

    Argument 0 is the samples, (components, samples, rows). The others are the batch's operands,
    each (components,) or (components, rows). `rounding` is the relative error of the values.
    """

    def __init__(self, graph: Graph, arguments: Sequence[Value], rounding: float) -> None:
        self._graph, self._arguments, self._rounding = graph, arguments, rounding

    def read_argument(self, index: int, component: int) -> NodeSummary:
        values = self._arguments[index][component]
        if index == 0:
            return NodeSummary(values, np.False_, Constancy.UNREACHABLE, np.float64(1))
        return _summarize_constant(values)

    def read_captured(self, index: int) -> NodeSummary:
        return _summarize_constant(self._graph.captured[index])

    def emit_literal(self, dtype: DType, value: Value) -> NodeSummary:
        return _summarize_constant(value)

    def emit_cast(self, node: Node, operand: Node, arg: NodeSummary) -> NodeSummary:
        return self._summarize(node.op, arg.values.astype(node.dtype.numpy), [operand], [arg])

    def emit_bitcast(self, node: Node, operand: Node, arg: NodeSummary) -> NodeSummary:
        return self._summarize(node.op, arg.values.view(node.dtype.numpy), [operand], [arg])

    def emit_gather(self, node: Node, index: NodeSummary) -> NodeSummary:
        table = self._graph.tables[node.attributes][0].array
        with arrays.use_device_of(table):
            entries = table.take(arrays.move_to_device_of(np.asarray(index.values), table))
            values = arrays.asnumpy(entries).astype(node.dtype.numpy)
        return self._summarize(node.op, values, [], [index])

    def emit_load_pack(self, node: Node, index: NodeSummary) -> list[NodeSummary]:
        pack = load_pack(self._graph.tables[node.attributes][0], index.values, node.dtype.numpy)
        return [self._summarize(Op.GATHER, values, [], [index]) for values in pack]

    def emit_nested_loop(self, node: Node, args: list[NodeSummary]) -> list[NodeSummary]:
        """Like a table's entries, its results may be discontinuous in the operands."""
        loop, table_indices = node.attributes
        tables = [self._graph.tables[index][0] for index in table_indices]
        results = evaluate_loop(loop, tables, *(x.values for x in args))
        return [self._summarize(Op.GATHER, values, [], args) for values in results]

    def emit_operation(
        self, node: Node, operands: list[Node], args: list[NodeSummary]
    ) -> NodeSummary:
        return self._summarize(node.op, node.op.evaluate(*(x.values for x in args)), operands, args)

    def _summarize(
        self, op: Op, values: Value, operands: list[Node], args: list[NodeSummary]
    ) -> NodeSummary:
        peak, is_constant = _compute_peak(values), _prove_constant(op, args)
        threshold: Value = _OP_THRESHOLDS.get(op, Constancy.UNREACHABLE)
        has_missed_peak: Value = np.False_
        if op in _EXPONENTIAL_OPS:
            has_missed_peak = np.minimum(peak, _compute_peak(1 / values)) < 1 / _MISSED_PEAK_RATIO
        for arg in args:
            threshold = np.minimum(threshold, arg.threshold)
            has_missed_peak = has_missed_peak | arg.has_missed_peak
            if op in _ABSORBING_OPS:
                is_absorbed = self._is_absorbed(arg, values, peak)
                threshold = np.where(is_absorbed, Constancy.WITHIN_ROUNDING, threshold)

        # The rules miss cancellation, as in v / |v|, so the values of a varying node cap them.
        # The values alone would not do: a branch that is never taken may be huge at the samples.
        samples = np.atleast_2d(values)
        is_varying = np.fmax.reduce(samples) > np.fmin.reduce(samples)
        magnitude = _propagate_magnitude(op, operands, args)
        magnitude = np.where(is_varying & ~has_missed_peak, np.fmin(magnitude, peak), magnitude)
        return NodeSummary(
            values,
            is_constant,
            np.where(is_constant, Constancy.UNREACHABLE, threshold),
            np.where(is_constant, peak, magnitude),
            has_missed_peak & ~is_constant,
        )

    def _is_absorbed(self, operand: NodeSummary, result: Value, result_peak: Value) -> Value:
        """Whether `operand` is below the rounding of `result`, but would not be in an event."""
        is_negligible = np.atleast_2d(abs(operand.values) <= self._rounding * abs(result))
        return (
            (operand.threshold < Constancy.UNREACHABLE)
            & is_negligible.all(axis=0)
            & (operand.magnitude > self._rounding * result_peak)
        )
