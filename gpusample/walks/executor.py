"""Running one job's walks on one device: in a kernel if they trace, and otherwise on arrays."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gpusample.backends.base import Backend, CompiledBackend
from gpusample.compiler.dtypes import DType
from gpusample.estimation.compile_budget import CompileBudget
from gpusample.estimation.fused import explain_trace_failure, needs_float64
from gpusample.estimation.randomness import is_trace_repeatable
from gpusample.kernel.formula import Formula
from gpusample.kernel.loop import LoopKernel
from gpusample.sequences.base import Sequence as DrawSequence
from gpusample.util.arrays import Indices, asnumpy
from gpusample.walks.accumulator import AccumulatorLayout
from gpusample.walks.array_checks import check_walks_are_independent
from gpusample.walks.array_loop import ArrayLoop, Population
from gpusample.walks.job import Segments
from gpusample.walks.model import OWN_RANDOMNESS, Walk
from gpusample.walks.traced_loop import Output, TracedWalk

_PROBE_SIZE, _PROBE_ROW_COUNT = 64, 8
_ASSUMED_STEPS_PER_WALK = 30  # to weigh the compile time against the job


class WalkExecutor:
    """Walk i of a row has the id `position + row · row_stride + i`.

    `prepare` must be called first.
    """

    def __init__(
        self,
        walk: Walk,
        backend: Backend,
        sequence: DrawSequence,
        float_dtype: DType,
        position: int,
        row_stride: int,
    ) -> None:
        self._walk, self._backend, self._sequence = walk, backend, sequence
        self._float_dtype, self._position, self._row_stride = float_dtype, position, row_stride
        self.array_loop = ArrayLoop(walk, sequence, float_dtype)

    def prepare(self, output: Output, index_stride: int, count: int) -> str | None:
        """Get ready for `count` walks in each row. Return why they run on arrays, if they do."""
        walk = self._walk
        self.traced = TracedWalk(walk, self._sequence, self._float_dtype, index_stride)
        try:
            kernel = None if walk.host else self.traced.trace_kernel(output)
            reason = "host=True"
        except Exception as error:
            kernel, reason = None, explain_trace_failure(error, "the walk")
        if kernel is None:
            self._check_on_arrays(count)
            return reason
        self._formula, self._loop = kernel
        self._check_trace(output)
        self.array_loop.field_dtypes = self.traced.field_dtypes
        step_count = _ASSUMED_STEPS_PER_WALK * count * walk.arguments.row_count
        self._budget = CompileBudget(self._loop.kernel, self._backend)
        return self._budget.find_fallback_reason("the walk", step_count)

    def _check_trace(self, output: Output) -> None:
        walk, trace = self._walk, self._formula.trace
        if not is_trace_repeatable(
            trace,
            lambda: self.traced.trace_kernel(output)[0].trace,
            walk.collect_code_names(),
            walk.step,
        ):
            raise ValueError(OWN_RANDOMNESS)
        arguments = [(), (), (), (), *walk.arguments.operand_values]
        if self._float_dtype is DType.FLOAT32 and needs_float64(trace, arguments):
            raise ValueError(
                "a constant or an argument of the walk is outside the range of float32, 1.2e-38 "
                "to 3.4e38: change its units, or use dtype='float64'"
            )

    def _check_on_arrays(self, count: int) -> None:
        if row_count := self._walk.arguments.row_count:
            rows = np.linspace(0, row_count - 1, min(row_count, _PROBE_ROW_COUNT)).astype(np.int64)
            indices = np.arange(min(count, _PROBE_SIZE // len(rows)))
            population = self.create_population(
                rows.repeat(len(indices)), np.tile(indices, len(rows))
            )
            check_walks_are_independent(self.array_loop, population)

    def _compute_offsets(self, rows: Indices, indices: Indices) -> NDArray[np.uint64]:
        offsets: NDArray[np.uint64] = rows.astype(np.uint64) * np.uint64(self._row_stride)
        return offsets + indices.astype(np.uint64)

    def create_population(self, rows: Indices, indices: Indices) -> Population:
        ids = self._compute_offsets(rows, indices) + np.uint64(self._position)
        return Population(np.arange(len(rows)), ids, indices, rows)

    @property
    def _compiled_backend(self) -> CompiledBackend:
        assert isinstance(self._backend, CompiledBackend)
        return self._backend

    @property
    def loop_kernel(self) -> LoopKernel:
        return self._loop

    def launch_kernel(
        self,
        segments: Segments,
        outputs: Sequence[NDArray[np.generic]],
        layout: AccumulatorLayout | None = None,
        recorded_steps: int = 0,
    ) -> None:
        """Run the segments' walks, which write to `outputs`. Raise if one fails."""
        values = self.traced.build_values(segments, layout, recorded_steps)
        self._budget.compile_once(lambda: self._compiled_backend.compile_loop(self._loop))
        item_id = self._launch(self._formula, self._loop, values, segments, outputs)
        if item_id is not None:
            segment, item = divmod(item_id, int(segments.counts.max()))
            raise self._explain_failure(
                segments.select(np.s_[segment : segment + 1]).slice_items(item, 1)
            )

    def _launch(
        self,
        formula: Formula,
        loop: LoopKernel,
        values: Sequence[object],
        segments: Segments,
        outputs: Sequence[NDArray[np.generic]],
    ) -> int | None:
        offsets = self._compute_offsets(segments.rows, segments.first)
        count = int(segments.counts.max())
        backend = self._compiled_backend
        bound = backend.bind(formula, values, offsets)
        return backend.launch_loop(loop, bound, self._position, count, outputs)

    def _explain_failure(self, segment: Segments) -> ValueError:
        """Replay one walk on the device, and its last step on arrays, which know the cause."""
        formula, loop = self.traced.trace_kernel(Output.FAILED_STATE)
        outputs = [self._backend.xp.zeros(1, dtype.numpy) for dtype in loop.write_dtypes]
        self._launch(formula, loop, self.traced.build_values(segment), segment, outputs)
        step_index, stream_state, *variables = map(asnumpy, outputs)
        population = self.create_population(segment.rows, segment.first)
        self.array_loop.check_call(population, 0)
        fields = self.traced.rebuild_fields(variables)
        population = population._replace(stream_state=[stream_state], fields=fields)
        self.array_loop.check_call(population, int(step_index[0]))
        cause = "a score, a stop condition or its state is NaN, though not with NumPy's rounding"
        return self.array_loop.explain_failure(population, int(step_index[0]), cause)
