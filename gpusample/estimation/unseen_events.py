"""The error bound for an output whose samples all agree, though f may have another value."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusample.backends.registry import open_backend
from gpusample.compiler.dtypes import DType
from gpusample.compiler.ir import Graph
from gpusample.compiler.ops import Op
from gpusample.compiler.passes.dead_code import eliminate_dead_code
from gpusample.compiler.tracer import as_tracer
from gpusample.estimation.array_function import ArrayFunction, Chunk
from gpusample.estimation.code_names import collect_names
from gpusample.estimation.constancy import Constancy, ConstancyAnalysis, make_arguments
from gpusample.estimation.integrand import Integrand
from gpusample.estimation.job import Job, Task
from gpusample.estimation.job_sampler import JobSampler
from gpusample.estimation.proportionality import PERTURBED_SAMPLE_COUNT, ProportionalityCheck
from gpusample.util.arrays import Floats, Indices

_PROBE_SAMPLES_PER_ROW = 32
_MAX_PROBE_VALUES = 2**23  # over all nodes, in one pass of the analysis
#: In epsilons. It exceeds the range of values that the convergence check counts as equal.
_ABSORPTION_MARGIN = 32
#: With these, f may return a scalar early for a chunk that has no hit.
_CHUNK_TEST_NAMES = {"any", "all", "count_nonzero", "nonzero", "flatnonzero", "size", "sum", "max"}


class PossibleEvents(NamedTuple):
    """Arrays (rows, outputs) of what the operations of f allow."""

    thresholds: NDArray[np.int8]  # the `Constancy` from which the samples may have missed an event
    heights: Floats  # the scale of such an event, or 0 if it is unknown


def _trace_integrand(integrand: Integrand) -> tuple[Graph, list[int]]:
    """Trace f without its distributions. Return the graph, and the nodes of the outputs."""
    graph = Graph(DType.FLOAT64)
    samples, *operands = make_arguments(graph, integrand)
    points, args = integrand.build_points(samples), operands[integrand.parameter_count :]
    with graph.capture_constants():
        outputs = integrand.trace_outputs(points, args)[0]
        return graph, [as_tracer(graph, output).node_id for output in outputs]


def _split_rows(rows: Indices, values_per_row: int) -> list[Indices]:
    block_size = max(1, _MAX_PROBE_VALUES // values_per_row)
    return [rows[start : start + block_size] for start in range(0, len(rows), block_size)]


class UnseenEvents:
    """Analyzes each row of a job at most once, on the host."""

    def __init__(self, job: Job, output_count: int, is_adaptive: bool) -> None:
        self._job, self._is_adaptive = job, is_adaptive
        self._sampler = JobSampler(job, open_backend("numpy"))
        shape = (job.integrand.row_count, output_count)
        self._events = PossibleEvents(
            np.full(shape, Constancy.WITHIN_ROUNDING, np.int8), np.zeros(shape)
        )
        self._rounding = _ABSORPTION_MARGIN * job.float_dtype.epsilon
        self._is_analyzed = np.zeros(job.integrand.row_count, bool)
        try:
            self._graph, self._output_ids = _trace_integrand(job.integrand)
            self._program = eliminate_dead_code(self._graph.nodes, self._output_ids)
            is_traced = len(self._output_ids) == output_count
        except Exception:  # f needs real arrays, so any array that it returns may have a step.
            is_traced = False
        if not is_traced:
            self._events.thresholds[:, self._find_scalar_outputs()] = Constancy.UNREACHABLE
            self._is_analyzed[:] = True

    def _draw_probe(self, rows: Indices) -> Chunk:
        task = Task(rows * self._job.replicate_count, 0, _PROBE_SAMPLES_PER_ROW)
        return Chunk(self._sampler.store_samples(task), rows, _PROBE_SAMPLES_PER_ROW)

    def _find_scalar_outputs(self) -> list[int]:
        """Return the outputs for which f returns one number beside arrays, as in `(x, 0.0)`."""
        integrand, output_count = self._job.integrand, self._events.heights.shape[1]
        if output_count == 1 or collect_names(integrand.user_code) & _CHUNK_TEST_NAMES:
            return []
        function = ArrayFunction(integrand, False, self._job.float_dtype.numpy)
        try:
            outputs = function.evaluate(self._draw_probe(np.zeros(1, np.int64)))
        except Exception:  # f needs a GPU, or a Dask worker's environment.
            return []
        assert function.layout is not None
        step = 2 if function.layout.is_complex else 1
        indices = [i for i in range(len(outputs)) if outputs[i - i % step].strides == (0,)]
        return indices if len(indices) < len(outputs) == output_count else []

    def _analyze_rows(self, rows: Indices) -> None:
        integrand = self._job.integrand
        samples = self._draw_probe(rows).samples.reshape(len(rows), _PROBE_SAMPLES_PER_ROW, -1)
        operands = integrand.get_row_values(rows)
        arguments = [np.asarray(x, np.float64).T for x in (samples, *operands)]
        analysis = ConstancyAnalysis(self._graph, arguments, self._rounding)
        for index, output in enumerate(analysis.emit_program(self._program, analysis)):
            self._events.thresholds[rows, index] = output.threshold
            self._events.heights[rows, index] = np.nan_to_num(output.magnitude, posinf=0)
        self._is_analyzed[rows] = True

    def _discount_shared_steps(self, rows: Indices) -> None:
        """Raise the thresholds of the outputs that are proportional to the density."""
        if any(node.op is Op.NESTED_LOOP for node in self._program.nodes):
            return  # No density has one, and it is slow to evaluate.
        integrand, thresholds = self._job.integrand, self._events.thresholds
        with suppress(Exception):  # A user's distribution may need real arrays, or a GPU.
            check = ProportionalityCheck(integrand, self._graph, self._output_ids, self._rounding)
            for block in _split_rows(rows, len(check.program.nodes) * PERTURBED_SAMPLE_COUNT):
                thresholds[block] = np.maximum(thresholds[block], check.compute_thresholds(block))

    def compute_stderr(
        self,
        moment_fields: Floats,
        is_constant: NDArray[np.bool_],
        rows: Indices,
    ) -> Floats:
        """Return the bound for each output that `is_constant` and may have an event, else 0."""
        count, mean, _, minimum, maximum = moment_fields
        constancy = np.select(
            [~is_constant, minimum != maximum, mean != 0],
            [Constancy.VARYING, Constancy.WITHIN_ROUNDING, Constancy.EQUAL],
            Constancy.ZERO,
        )
        is_pending = is_constant.reshape(len(rows), -1).any(axis=1) & ~self._is_analyzed[rows]
        if is_pending.any():
            value_count = len(self._program.nodes) * _PROBE_SAMPLES_PER_ROW
            for block in _split_rows(rows[is_pending], value_count):
                self._analyze_rows(block)
            levels = np.where(mean != 0, constancy, Constancy.VARYING).reshape(len(rows), -1)
            is_pending &= (levels >= self._events.thresholds[rows]).any(axis=1)
            if self._job.integrand.weighted and is_pending.any():
                self._discount_shared_steps(rows[is_pending])
        thresholds, heights = (x[rows].reshape(mean.shape) for x in self._events)

        # A tolerance run omits the floor of 1, which would keep a tiny constant from meeting rtol.
        min_height = (mean == 0) if self._is_adaptive else 1
        heights = np.maximum(np.maximum(abs(mean), min_height), heights)
        # The rule of three: at 95% confidence, n misses allow a probability of 3/n.
        return np.asarray(np.where(constancy >= thresholds, heights * (3 / count), 0), np.float64)
