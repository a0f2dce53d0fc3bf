"""`histogram` as a job that fills one tally, from the samples that `mean` would draw."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpusample.backends.base import Backend, CompiledBackend
from gpusample.compiler.dtypes import DType
from gpusample.compiler.errors import MisuseError
from gpusample.compiler.lookup_table import LookupTable
from gpusample.compiler.ops import Value
from gpusample.compiler.tracer import Tracer, as_tracer
from gpusample.distributions.base import Distribution
from gpusample.estimation.checkpoint.digest import Call
from gpusample.estimation.checkpoint.format2 import list_identifying_values
from gpusample.estimation.checkpoint.references import UNDEFINED
from gpusample.estimation.chunked import ChunkedIntegrand
from gpusample.estimation.compile_budget import CompileBudget
from gpusample.estimation.fused import FusedIntegrand, explain_trace_failure
from gpusample.estimation.invalid_samples import describe_sample
from gpusample.estimation.job import Job, Task
from gpusample.estimation.job_sampler import JobSampler
from gpusample.estimation.layout import OutputLayout
from gpusample.geometry.vectors import Point
from gpusample.kernel.formula import Inputs, SampleContext
from gpusample.kernel.loop import Loop, Step, create_state_tracers, trace_loop
from gpusample.kernel.signature import InputRole, InputSpec
from gpusample.propagation.sources import Draws
from gpusample.sequences import xorshift_jumps
from gpusample.sequences.walk_streams import multiply_state
from gpusample.util.arrays import Indices, asnumpy
from gpusample.walks.accumulator import (
    AccumulatorLayout,
    count_parameters,
    encode_count,
    encode_scores,
)
from gpusample.walks.evaluation import ScoreBuffer, TallyEvaluator
from gpusample.walks.frame import Score
from gpusample.walks.job import Segments, TallyJob, TallySums
from gpusample.walks.tally import Location

TALLY_NAME = "histogram"
_MIN_RUN_LENGTH = 64  # consecutive samples of one lane, which share a jump of the stream


def _validate_output_layout(layout: OutputLayout) -> None:
    if layout.is_complex or len(layout.shape) > 1:
        raise TypeError("f and weights must give one real number for each sample and axis")


def list_coordinates_and_weight(
    f: Callable[..., Value], weights: Callable[..., Value] | None, axis_count: int, *args: Value
) -> tuple[Value, ...]:
    """The function of a sample whose outputs a histogram bins."""
    result = f(*args)
    if isinstance(result, tuple | list | Point):
        coordinates = list(result)
    else:
        coordinates = list(result.T) if getattr(result, "ndim", 0) == 2 else [result]
    if len(coordinates) != axis_count:
        raise MisuseError(
            f"f returned {len(coordinates)} coordinates, but bins has {axis_count} axes: give bins "
            "a tuple with one entry for each coordinate"
        )
    return (*coordinates, 1.0 if weights is None else weights(*args))


@dataclass
class HistogramJob(TallyJob):
    """The groups are Sobol's replicates, or consecutive parts of the samples between checks."""

    method = "histogram"
    item_name = "samples"
    min_remote_task_size = Job.min_remote_task_size

    sampling: Job
    user_functions: tuple[Callable[..., object], Callable[..., object] | None]  # f and weights

    @property
    def distributions(self) -> list[Distribution]:
        return self.sampling.distributions

    def locate_groups(self, start: int, stop: int) -> tuple[Indices, Indices, int]:
        groups = np.arange(self.group_count)
        if self.sequence.replicated:
            return np.full_like(groups, start), np.full_like(groups, stop - start), 1
        size, remainder = divmod(stop - start, self.group_count)
        return start + size * groups + np.minimum(groups, remainder), size + (groups < remainder), 1

    def describe_draws(self, max_n: int, check_schedule: tuple[int, ...]) -> Draws:
        draws = self.sampling.describe_draws(max_n)
        return draws._replace(grouping=(*draws.grouping, check_schedule))

    def create_evaluator(self, backend: Backend) -> "_HistogramEvaluator":
        return _HistogramEvaluator(self, backend)

    def list_identifying_values(self) -> dict[str, object]:
        integrand = self.sampling.integrand
        args = [*[UNDEFINED] * len(integrand.distributions), *integrand.args]
        calls = [function and Call(function, args) for function in self.user_functions]
        return list_identifying_values(integrand) | {"integrand": calls}


class _RunContext:
    """The `SampleContext` of the next sample of a lane's run."""

    def __init__(self, origin: Value, index: Value, draws: list[Value], multiplier: int) -> None:
        self.origin, self.index, self._states, self._multiplier = origin, index, draws, multiplier

    def get_draw(self, draw_index: int, dtype: DType) -> Value:
        return multiply_state(self._states[draw_index], self._multiplier, dtype)


class _HistogramEvaluator(TallyEvaluator):
    """A kernel's item is a run of consecutive samples, and its step is one sample."""

    def __init__(self, job: HistogramJob, backend: Backend) -> None:
        super().__init__(job, backend)
        self._sampling = job.sampling
        self._sampler = JobSampler(self._sampling, backend)
        self._tally = job.tallies[TALLY_NAME]
        self._is_weighted = self._needs_pilot = job.user_functions[1] is not None
        if not self._is_weighted:
            self._layout = self._layout.fit_to_counts()
        with backend.use_device():
            self.fallback_reason, is_traceable = self._trace_kernel()
            if self.fallback_reason and job.row_count:
                self._chunked = ChunkedIntegrand(self._sampler, is_traceable, False)
            layout = self._chunked.layout if self.fallback_reason and job.row_count else None
        if layout:
            _validate_output_layout(layout)

    @property
    def initial_task_size(self) -> int:
        """As large as an integral's, since each launch must jump the streams."""
        fused_size = 0 if self.fallback_reason else self.backend.initial_task_size
        return max(super().initial_task_size, fused_size)

    def _trace_kernel(self) -> tuple[str | None, bool]:
        """Return why the samples are binned on arrays, if they are, and whether f traces."""
        if self._sampling.integrand.host:
            return "host=True", False
        try:
            traced = FusedIntegrand(self._sampler)
        except Exception as error:
            return explain_trace_failure(error), False
        traced.check_repeatable()
        _validate_output_layout(traced.layout)
        if traced.is_widened:
            raise ValueError(
                "a constant or an argument of f or weights is outside the range of float32, "
                "1.2e-38 to 3.4e38: change its units, or use dtype='float64'"
            )
        inputs = (
            *self._sampler.input_specs,
            InputSpec(InputRole.SCALAR, DType.UINT32, count_parameters(self._job.tallies)),
            InputSpec(InputRole.SCALAR, DType.UINT32, 1),
            InputSpec(InputRole.ROW, DType.UINT64, 4),
        )
        self._start_states = LookupTable(np.zeros(1, np.uint64), DType.UINT64, persistent=False)
        self._formula, self._loop = trace_loop(
            self._build_loop, inputs, self._job.float_dtype, True
        )
        self._budget = CompileBudget(self._loop.kernel, self.backend)
        return self._budget.find_fallback_reason("f", self._sampling.min_sample_count), True

    def _score_sample(self, enabled: Value, outputs: list[Value]) -> tuple[Score, Location, Value]:
        """The sample's score and cell, and whether it is invalid."""
        *coordinates, weight = outputs
        location = self._tally.locate_cell(coordinates)
        is_invalid = location.is_invalid
        if self._is_weighted:
            is_invalid = is_invalid | ~np.isfinite(weight)
        score = Score(TALLY_NAME, enabled, weight, tuple(coordinates))
        return score, location, enabled & is_invalid

    def _build_loop(self, context: SampleContext, inputs: Inputs) -> Loop:
        *sample_inputs, layout, (run_length,), (first, count, first_item, first_id) = inputs
        graph, integrand = context.index.graph, self._sampling.integrand
        item = context.index.astype(np.uint32)
        start = item * run_length
        initial_state = [start, np.minimum(start + run_length, count.astype(np.uint32))]
        if generator := self._sampler.generator_spec:
            table_index = item + first_item.astype(np.uint32)
            initial_state.append(self._start_states.take(table_index, DType.UINT64.numpy))
        offset, stop, *states = create_state_tracers(initial_state)
        for _ in range(generator.draws if generator else 0):
            states.append(xorshift_jumps.step_states(states[-1]))
        multiplier = generator.multiplier if generator else 1
        run = _RunContext(context.origin, first + offset, states[1:], multiplier)
        points = integrand.build_points(self._sampler.draw_samples(run, sample_inputs))
        with graph.capture_constants():
            args = sample_inputs[1 + integrand.parameter_count :]
            leaves = integrand.trace_outputs(points, args)[0]
            outputs: list[Tracer] = [as_tracer(graph, x).cast(graph.float_dtype) for x in leaves]
            score, location, failed = self._score_sample(offset < stop, outputs)
        if self._is_weighted:
            writes = list(encode_scores([(score, location)], self._job.tallies, layout))
        else:
            writes = [encode_count(score.enabled, location)]
        next_state = [offset + 1, stop, *states[-1:]]
        return Loop(
            initial_state, Step(next_state, offset + 1 >= stop, failed, first_id + offset, writes)
        )

    def _get_sampling_substreams(self, segments: Segments) -> Indices:
        return segments.substreams if self._job.sequence.replicated else segments.rows

    def launch_kernel(
        self, segments: Segments, layout: AccumulatorLayout, accumulators: NDArray[np.int64]
    ) -> None:
        job, count = self._sampling, int(segments.counts.max())
        segment_indices = np.arange(len(segments.rows))
        lanes = -(-self.backend.loop_lane_count // len(segment_indices) // 64) * 64
        run_length = max(_MIN_RUN_LENGTH, -(-count // lanes))
        run_count = -(-count // run_length)
        substreams = self._get_sampling_substreams(segments)
        offsets, formula = job.compute_offsets(substreams), self._formula
        if generator := self._sampler.generator_spec:
            draws = (
                offsets
                + np.uint64(job.position)
                + segments.first.astype(np.uint64) * generator.draws
            )
            states = xorshift_jumps.jump_by_each(job.sequence.state, draws)
            states = xorshift_jumps.generate_spaced_states(
                states, run_count, run_length * generator.draws
            )
            table = LookupTable(states.ravel(), DType.UINT64, persistent=False)
            tables = [(table if x is self._start_states else x, y) for x, y in formula.trace.tables]
            formula = copy.copy(formula)  # Dask's threads share the original.
            formula.trace = formula.trace._replace(tables=tables)
        columns = (
            segments.first,
            segments.counts,
            segment_indices * run_count,
            segment_indices * count,
        )
        values = [
            *self._sampler.list_values(substreams, offsets),
            layout.get_parameters(),
            (np.uint32(run_length),),
            np.stack(columns, axis=1).astype(np.uint64),
        ]
        backend = self.backend
        assert isinstance(backend, CompiledBackend)
        self._budget.compile_once(lambda: backend.compile_loop(self._loop))
        bound = backend.bind(formula, values, offsets)
        sample_id = backend.launch_loop(self._loop, bound, job.position, run_count, [accumulators])
        if sample_id is not None:
            segment, offset = divmod(sample_id, count)
            raise self._explain_invalid(
                int(substreams[segment]), int(segments.first[segment]) + offset
            )

    def _explain_invalid(self, substream: int, index: int) -> ValueError:
        sample = describe_sample(self._sampler, Task(np.array([substream]), index, 1))
        return ValueError(
            f"f is NaN or a fractional index, or the weight is not finite, at {sample}. Without a "
            "range, bins counts integer indices: for real values pass range=(low, high). Guard a "
            "NaN with np.where"
        )

    @np.errstate(all="ignore")
    def run_arrays(self, segments: Segments) -> TallySums:
        buffer, limit = ScoreBuffer(self._job), self._chunked.max_task_size
        substreams, dtype = self._get_sampling_substreams(segments), self._job.float_dtype.numpy
        for segment, (first, count) in enumerate(np.c_[segments.first, segments.counts].tolist()):
            for start in range(first, first + count, limit):
                task = Task(substreams[[segment]], start, min(limit, first + count - start))
                outputs = self._chunked.function.evaluate(chunk := self._chunked.store_chunk(task))
                self._chunked.check_outputs(chunk, outputs)
                outputs = [asnumpy(x).astype(dtype) for x in outputs]
                enabled = np.ones(task.sample_count, np.bool_)
                score, location, is_invalid = self._score_sample(enabled, outputs)
                if is_invalid.any():
                    raise self._explain_invalid(
                        int(substreams[segment]), start + int(is_invalid.argmax())
                    )
                buffer.add_scores([(score, location)], np.full(task.sample_count, segment))
        return TallySums(0, buffer.flush_sums())
