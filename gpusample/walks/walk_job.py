"""`simulate_walks` as a job that fills tallies."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpusample.backends.base import Backend
from gpusample.estimation.checkpoint.digest import Call
from gpusample.estimation.checkpoint.references import UNDEFINED
from gpusample.propagation.sources import Draws
from gpusample.util.arrays import Indices
from gpusample.walks.accumulator import AccumulatorLayout
from gpusample.walks.evaluation import ScoreBuffer, TallyEvaluator, iterate_chunks
from gpusample.walks.executor import WalkExecutor
from gpusample.walks.job import Segments, TallyJob, TallySums
from gpusample.walks.model import Walk
from gpusample.walks.traced_loop import Output


@dataclass
class WalkJob(TallyJob):
    """Walk i is in group i mod `group_count`. Rows start `row_stride` walks apart."""

    method = "simulate_walks"
    item_name = "walks"
    min_remote_task_size = 2**14

    walk: Walk
    row_stride: int

    def locate_groups(self, start: int, stop: int) -> tuple[Indices, Indices, int]:
        first = start + (np.arange(self.group_count) - start) % self.group_count
        return first, np.maximum(-((first - stop) // self.group_count), 0), self.group_count

    def describe_draws(self, max_n: int, check_schedule: tuple[int, ...]) -> Draws:
        count = max_n if self.shared or self.row_count == 1 else self.row_count * self.row_stride
        stream = (f"walks of {self.sequence.name.removesuffix('*')}", self.sequence.key)
        return Draws(stream, self.position, self.position + count, (self.row_stride,), self.shared)

    def create_evaluator(self, backend: Backend) -> "_WalkEvaluator":
        return _WalkEvaluator(self, backend)

    def list_identifying_values(self) -> dict[str, object]:
        walk, args = self.walk, self.walk.arguments.args
        return {
            "max_steps": walk.max_steps,
            "args": (args, walk.arguments.operand_values),
            "start": Call(walk.start, [UNDEFINED] * 2 + args),
            "step": Call(walk.step, [UNDEFINED] * 3 + args),
        }


class _WalkEvaluator(TallyEvaluator):
    def __init__(self, job: WalkJob, backend: Backend) -> None:
        super().__init__(job, backend)
        self._executor = WalkExecutor(
            job.walk, backend, job.sequence, job.float_dtype, job.position, job.row_stride
        )
        self.fallback_reason = self._executor.prepare(Output.SCORES, job.group_count, job.min_count)
        if not self.fallback_reason:
            self.adds_per_step = max(Counter(self._executor.traced.score_names).values(), default=1)

    def launch_kernel(
        self, segments: Segments, layout: AccumulatorLayout, accumulators: NDArray[np.int64]
    ) -> None:
        self._executor.launch_kernel(segments, [accumulators], layout)

    def run_arrays(self, segments: Segments) -> TallySums:
        buffer, step_count = ScoreBuffer(self._job), 0
        for owners, indices in iterate_chunks(segments):
            population = self._executor.create_population(segments.rows[owners], indices)
            for record in self._executor.array_loop.iterate_steps(population):
                step_count += 0 if record.frame.is_start else record.count
                buffer.add_scores(record.scores, owners[record.population.items])
        return TallySums(step_count, buffer.flush_sums())
