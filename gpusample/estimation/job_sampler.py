"""A job's samples on one device, inside a formula or as stored arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpusample.backends.base import Backend, BoundFormula
from gpusample.compiler.dtypes import DType
from gpusample.compiler.ops import Value
from gpusample.compiler.tracing import trace_cached
from gpusample.estimation.job import Job, Task
from gpusample.kernel.formula import Epilogue, Formula, Inputs, SampleContext
from gpusample.kernel.reducers import Moments
from gpusample.kernel.signature import SampleRange
from gpusample.sequences.base import draw_uniforms


class JobSampler:
    """Builds formulas whose inputs are the sequence's key and then the integrand's operands."""

    def __init__(self, job: Job, backend: Backend) -> None:
        self.job, self.integrand, self.backend = job, job.integrand, backend
        sequence = job.sequence  # A plan gives a replicate at most `MAX_SHORT_COUNT` samples.
        get_generator = (
            sequence.get_short_bit_generator if sequence.replicated else sequence.get_bit_generator
        )
        self._generator = get_generator(self.integrand.draws_per_sample, job.position)
        self.generator_spec = self._generator.generator_spec
        self._is_batched = bool(self.integrand.batch_shape) or job.sequence.replicated
        # Only replicates have a key for each row.
        origins = np.zeros(1, np.uint64) if sequence.replicated else None
        key_spec, self._key = sequence.get_key_input(self.integrand.draws_per_sample, origins)
        self.input_specs = (key_spec, *self.integrand.input_specs)

    @functools.cached_property
    def _sampling_formula(self) -> Formula:
        return self.build_formula(self.draw_samples)

    def build_formula(
        self,
        function: Callable[[SampleContext, Inputs], Sequence[Value]],
        float_dtype: DType | None = None,
        epilogue: Epilogue | None = None,
    ) -> Formula:
        dtype, spec = float_dtype or self.job.float_dtype, self.generator_spec
        return Formula(function, self.input_specs, dtype, dtype, spec, self._is_batched, epilogue)

    def draw_uniforms(self, context: SampleContext, inputs: Inputs) -> list[Value]:
        return draw_uniforms(self._generator, context, inputs[0], self.job.float_dtype)

    def draw_samples(self, context: SampleContext, inputs: Inputs) -> list[Value]:
        """Return each distribution's components, then the density if the integrand needs it."""
        return self.integrand.draw_samples(self.draw_uniforms(context, inputs), inputs[1:])

    def trace_samples(self, context: SampleContext, inputs: Inputs) -> list[Value]:
        """Trace `draw_samples` on an empty graph, from a cache for built-in distributions."""
        graph, integrand = context.index.graph, self.integrand
        structures, dtypes = integrand.structure_keys, (self.job.float_dtype, graph.float_dtype)
        key = (structures, self._generator, self.input_specs, dtypes, integrand.weighted)
        return trace_cached(
            graph, None if None in structures else key, lambda: self.draw_samples(context, inputs)
        )

    def reduce_formula(self, formula: Formula, task: Task) -> Moments:
        return self.reduce_bound_formula(self.bind_formula(formula, task.substreams), task)

    def reduce_bound_formula(self, bound_formula: BoundFormula, task: Task) -> Moments:
        return bound_formula.reduce(self._locate_samples(task), task.block_node_length)

    def list_values(
        self, substreams: NDArray[np.int64], offsets: NDArray[np.uint64]
    ) -> list[Value]:
        """Return the values of `input_specs`. `offsets` are those of `substreams`."""
        job, integrand = self.job, self.integrand
        key = self._key
        if job.sequence.replicated:
            positions = offsets + np.uint64(job.position)
            key = job.sequence.get_key_input(integrand.draws_per_sample, positions)[1]
        return [key, *integrand.get_row_values(substreams // job.replicate_count)]

    def bind_formula(self, formula: Formula, substreams: NDArray[np.int64]) -> BoundFormula:
        if not self._is_batched:
            return self.backend.bind(formula, [self._key, *self.integrand.operand_values])
        offsets = self.job.compute_offsets(substreams)
        return self.backend.bind(formula, self.list_values(substreams, offsets), offsets)

    def _locate_samples(self, task: Task) -> SampleRange:
        state, position = self.job.sequence.state, self.job.position
        return SampleRange(state, position, task.first_sample, task.samples_per_stream)

    def store_samples(self, task: Task) -> NDArray[Any]:
        """Return the outputs of `draw_samples` as a device array (samples, outputs)."""
        shape = (task.sample_count, self.integrand.component_count + self.integrand.needs_pdf)
        samples: NDArray[Any] = self.backend.empty(shape, self.job.float_dtype.numpy)
        bound_formula = self.bind_formula(self._sampling_formula, task.substreams)
        bound_formula.fill(self._locate_samples(task), samples)
        return samples
