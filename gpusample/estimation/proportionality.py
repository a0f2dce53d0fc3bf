"""Whether f is proportional to the density, although it has steps that could hide an event.

A step (a comparison, a clamp or a table) hides none in two cases. It may lie on the boundary of the
support, as `d.z > 0` does. Or the density may have it too, as `k * dist.pdf(d)` has all of them,
and f / pdf stays constant when it is perturbed in both.
"""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusample.compiler.dtypes import DType
from gpusample.compiler.ir import Graph, Node, Program
from gpusample.compiler.ops import Op, TypeRule, Value
from gpusample.compiler.packs import ROW_BYTES, count_pack_rows
from gpusample.compiler.passes.dead_code import eliminate_dead_code
from gpusample.compiler.tracer import as_tracer
from gpusample.distributions.evaluation import evaluate_density, get_sample_class
from gpusample.estimation.constancy import (
    CLAMP_OPS,
    STEP_OPS,
    Constancy,
    ConstancyAnalysis,
    NodeSummary,
    make_arguments,
)
from gpusample.estimation.integrand import Integrand
from gpusample.util.arrays import Floats, Indices

_INTERIOR_SAMPLE_COUNT, _SAMPLES_PER_FACE = 32, 4
PERTURBED_SAMPLE_COUNT = 256
_FLIP_PROBABILITY = 0.2  # of a comparison, in each perturbed sample
_EPSILON = float(np.finfo(np.float64).eps)
_STEP_TOLERANCE, _RATIO_TOLERANCE = 64 * _EPSILON, 1e-6


class _StepAnalysis(ConstancyAnalysis):
    """Keeps each node's summary: a `NodeSummary`, or a list of them for a pack.

    Attributes:
        ignored_ids: The steps that hide no event.
        perturbations: For each step to perturb, a uniform for each sample.
    """

    def __init__(self, graph: Graph, arguments: Sequence[Value], rounding: float) -> None:
        super().__init__(graph, arguments, rounding)
        self.ignored_ids: Collection[int] = ()
        self.perturbations: dict[int, Floats] = {}
        self.summaries: list[Any] = []

    def emit_gather(self, node: Node, index: NodeSummary) -> NodeSummary:
        """A perturbation may move an index out of its table."""
        last = self._graph.tables[node.attributes][0].array.size - 1
        return super().emit_gather(node, index._replace(values=np.clip(index.values, 0, last)))

    def emit_load_pack(self, node: Node, index: NodeSummary) -> list[NodeSummary]:
        row_count = self._graph.tables[node.attributes][0].array.nbytes // ROW_BYTES
        last = row_count - count_pack_rows(node.dtype.numpy)
        return super().emit_load_pack(node, index._replace(values=np.clip(index.values, 0, last)))

    def define_value(self, node_id: int, node: Node, value: Any) -> Any:
        if node_id in self.ignored_ids:
            thresholds = (self.summaries[x].threshold for x in node.args)
            threshold = functools.reduce(np.minimum, thresholds)
            if node.op is Op.LOAD_PACK:
                value = [x._replace(threshold=threshold) for x in value]
            else:
                value = value._replace(threshold=threshold)
        if (u := self.perturbations.get(node_id)) is not None:
            if node.op.type_rule is TypeRule.COMPARISON:
                value = value._replace(values=value.values ^ (u > 1 - _FLIP_PROBABILITY))
            elif node.op is Op.GATHER and node.dtype.is_float:
                value = value._replace(values=value.values * (1 + u))
        self.summaries.append(value)
        return value


def _trace_density(graph: Graph, integrand: Integrand) -> int:
    """Add the joint density to the graph of f, and return its node."""
    samples, *operands = make_arguments(graph, integrand)
    components, densities = iter(samples), []
    distributions = integrand.bind_distributions(operands)
    for distribution, width in zip(distributions, integrand.sample_widths, strict=True):
        point = get_sample_class(distribution).of(*(next(components) for _ in range(width)))
        densities.append(evaluate_density(distribution, point, _EPSILON))
    return as_tracer(graph, math.prod(densities)).cast(DType.FLOAT64).node_id


def _find_steps(program: Program, output_ids: Sequence[int]) -> set[int]:
    """Return the steps that the nodes `output_ids` depend on."""
    live_ids = set(output_ids)
    for node_id in reversed(range(len(program.nodes))):
        if node_id in live_ids:
            live_ids.update(program.nodes[node_id].args)
    return {x for x in live_ids if program.nodes[x].op in (*STEP_OPS, *CLAMP_OPS)}


class _Step(NamedTuple):
    """A node, and its operands' values inside the unit cube and then on each of its faces."""

    node: Node
    operands: list[Value]

    def matches(self, other: "_Step") -> bool:
        return self.node._replace(args=()) == other.node._replace(args=()) and all(
            np.allclose(a, b, _STEP_TOLERANCE, 0, equal_nan=True)
            for a, b in zip(self.operands, other.operands, strict=True)
        )

    def is_on_boundary(self) -> bool:
        """Whether two operands keep one order inside the cube, and are equal on a whole face."""
        if not (self.node.op.type_rule is TypeRule.COMPARISON or self.node.op in CLAMP_OPS):
            return False
        a, b = np.broadcast_arrays(*(np.asarray(x, np.float64) for x in self.operands))
        interior, faces = np.split(a - b, [_INTERIOR_SAMPLE_COUNT])
        is_ordered = (interior > 0).all(axis=0) | (interior < 0).all(axis=0)
        scale = np.maximum(abs(a), abs(b))[:_INTERIOR_SAMPLE_COUNT].max(axis=0)
        gaps = abs(faces).reshape(-1, _SAMPLES_PER_FACE, faces.shape[1]).max(axis=1)
        return bool((is_ordered & (gaps < _STEP_TOLERANCE * scale).any(axis=0)).all())


class ProportionalityCheck:
    """Tests the outputs `output_ids` of f in `graph`. The constructor traces the density."""

    def __init__(
        self, integrand: Integrand, graph: Graph, output_ids: Sequence[int], rounding: float
    ) -> None:
        self._integrand, self._graph, self._rounding = integrand, graph, rounding
        density_id = _trace_density(graph, integrand)
        self.program = eliminate_dead_code(graph.nodes, [*output_ids, density_id])
        self._integrand_steps = _find_steps(self.program, self.program.outputs[:-1])
        self._density_steps = _find_steps(self.program, self.program.outputs[-1:])
        rng, draw_count = np.random.default_rng(0), integrand.draws_per_sample
        self._uniforms = rng.random((draw_count, PERTURBED_SAMPLE_COUNT))
        faces = rng.random((draw_count, draw_count, 2, _SAMPLES_PER_FACE))
        faces[range(draw_count), range(draw_count)] = [[0], [1]]
        self._face_uniforms = faces.reshape(draw_count, -1)

    def _create_analysis(self, rows: Indices, uniforms: Floats) -> _StepAnalysis:
        """`uniforms` has shape (draws, samples)."""
        samples = self._integrand.draw_row_samples(rows, uniforms[:, None])
        operands = (np.asarray(x, np.float64).T for x in self._integrand.get_row_values(rows))
        return _StepAnalysis(self._graph, [samples.swapaxes(1, 2), *operands], self._rounding)

    def _evaluate_steps(self, rows: Indices) -> dict[int, _Step]:
        """Return the steps that depend on the sample."""
        interior = self._uniforms[:, :_INTERIOR_SAMPLE_COUNT]
        analysis = self._create_analysis(rows, np.hstack([interior, self._face_uniforms]))
        analysis.emit_program(self.program, analysis)
        steps = {}
        for node_id in sorted(self._integrand_steps | self._density_steps):
            node = self.program.nodes[node_id]
            args = [analysis.summaries[x] for x in node.args]
            if not all(x.is_constant.all() for x in args):
                steps[node_id] = _Step(node, [x.values for x in args])
        return steps

    def _group_shared_steps(self, steps: dict[int, _Step]) -> list[set[int]]:
        """Return the groups of equal steps that have a member in f and one in the density."""
        groups: dict[int, set[int]] = {}
        for node_id, step in steps.items():
            first_id = next((x for x in groups if steps[x].matches(step)), node_id)
            groups.setdefault(first_id, set()).add(node_id)
        return [x for x in groups.values() if x & self._integrand_steps and x & self._density_steps]

    def _find_changed_ratios(self, rows: Indices, groups: list[set[int]]) -> NDArray[np.bool_]:
        """Return whether perturbing `groups` changes f / pdf, in shape (outputs, rows)."""
        noise = np.random.default_rng(1).random((len(groups), PERTURBED_SAMPLE_COUNT, 1))
        noise[:, 0] = 0  # The first sample is the unperturbed reference.
        analysis = self._create_analysis(rows, self._uniforms)
        analysis.perturbations = {x: u for ids, u in zip(groups, noise, strict=True) for x in ids}
        shape = (PERTURBED_SAMPLE_COUNT, len(rows))
        *outputs, density = (
            np.broadcast_to(x.values, shape) for x in analysis.emit_program(self.program, analysis)
        )
        ratios = np.array(outputs) / density
        is_changed = ~np.isclose(ratios, ratios[:, :1], _RATIO_TOLERANCE, 0) & ~np.isnan(ratios)
        return np.asarray((is_changed & (density > 0)).any(axis=1))

    def compute_thresholds(self, rows: Indices) -> NDArray[np.int8]:
        """Return the `Constancy` of f / pdf from which the samples may have missed an event."""
        steps = self._evaluate_steps(rows)
        groups = self._group_shared_steps(steps)
        analysis = self._create_analysis(rows, self._uniforms[:, :_INTERIOR_SAMPLE_COUNT])
        analysis.ignored_ids = {x for x in steps if steps[x].is_on_boundary()}.union(*groups)
        outputs = analysis.emit_program(self.program, analysis)[:-1]
        thresholds = np.array([np.broadcast_to(x.threshold, rows.shape) for x in outputs], np.int8)
        if groups and (thresholds > Constancy.WITHIN_ROUNDING).any():
            thresholds[self._find_changed_ratios(rows, groups)] = Constancy.WITHIN_ROUNDING
        return thresholds.T
