"""Evaluating an integrand on stored chunks of samples, for those that are not fused."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpusample.compiler.dtypes import DType
from gpusample.compiler.ops import Value
from gpusample.estimation.array_function import ArrayFunction, Chunk, download_outputs
from gpusample.estimation.independence import IndependenceCheck
from gpusample.estimation.integrand import divide_by_density
from gpusample.estimation.job import Task
from gpusample.estimation.job_sampler import JobSampler
from gpusample.estimation.layout import OutputLayout
from gpusample.kernel.formula import Formula, Inputs, SampleContext
from gpusample.kernel.reducers import REDUCTION_BLOCK_SIZE, Moments
from gpusample.kernel.signature import InputRole, InputSpec, SampleRange

_OUTPUTS_PER_REDUCTION = 8
_MAX_CHUNK_VALUES = 2**25  # in the samples and outputs of one chunk
#: It keeps f's temporaries as small on a GPU machine as on the CPU back end.
_MAX_HOST_CHUNK_SIZE = 4 * REDUCTION_BLOCK_SIZE
_PROBE_SIZE, _PROBE_SUBSTREAM_COUNT = 1024, 16
_FLOAT32_UNDERFLOW_RISK = 1e-30  # Below this peak, smaller values may have underflowed.


@functools.lru_cache(64)
def _build_reduction(output_count: int, needs_pdf: bool, float_dtype: DType) -> Formula:
    """Return the formula that divides stored outputs by a stored density, if `needs_pdf`."""

    def divide(context: SampleContext, inputs: Inputs) -> Sequence[Value]:
        outputs = [x for (x,) in inputs[:output_count]]
        return divide_by_density(outputs, inputs[-1][0]) if needs_pdf else outputs

    inputs = (InputSpec(InputRole.SAMPLE_ARRAY, float_dtype, 1),) * (output_count + needs_pdf)
    return Formula(divide, inputs, float_dtype, float_dtype, batched=True)


@np.errstate(all="ignore")
def _compute_node_means(
    outputs: list[Value], divisor: list[Value], task: Task
) -> NDArray[np.float64]:
    """Return the means of nodes that are shorter than a block: (streams, outputs, nodes)."""
    starts = np.arange(0, task.samples_per_stream, task.node_length)
    if divisor and divisor[0].min() > 0:  # The usual case needs no mask, which is slow.
        outputs = [x / divisor[0] for x in outputs]
    elif divisor:
        outputs = divide_by_density(outputs, divisor[0])
    sums = [
        np.add.reduceat(x.reshape(len(task.substreams), -1), starts, 1, np.float64) for x in outputs
    ]
    lengths = np.minimum(task.node_length, task.samples_per_stream - starts)
    return np.asarray(np.stack(sums, axis=1) / lengths)


class ChunkedIntegrand:
    """Stores samples, calls f on them, and reduces the stored outputs.

    The constructor calls f on a fixed probe, so every worker makes the same decisions. If f
    `is_traceable`, its trace has already shown that it is deterministic and elementwise.
    """

    def __init__(self, sampler: JobSampler, is_traceable: bool, is_widened: bool) -> None:
        self._sampler, self._backend, job = sampler, sampler.backend, sampler.job
        dtype = (DType.FLOAT64 if is_widened else job.float_dtype).numpy
        self.function = ArrayFunction(job.integrand, self._backend.gpu_index is not None, dtype)
        self._check = None if is_traceable else IndependenceCheck(job, self.function)

        substream_count = min(job.substream_count, _PROBE_SUBSTREAM_COUNT)
        substreams = np.linspace(0, job.substream_count - 1, substream_count).astype(np.int64)
        samples_per_stream = min(job.min_samples_per_stream, _PROBE_SIZE // substream_count)
        probe = self.store_chunk(Task(substreams, 0, samples_per_stream))
        outputs = self.function.evaluate(probe)
        if self._check:
            if dtype == np.float32:
                outputs = self._widen_if_out_of_range(probe, outputs)
            self._check.check_probe(probe, outputs)
        self._values_per_sample = job.integrand.component_count + len(outputs)

    @property
    def layout(self) -> OutputLayout:
        assert self.function.layout is not None
        return self.function.layout

    @property
    def max_task_size(self) -> int:
        limit = _MAX_HOST_CHUNK_SIZE if self.function.on_host else self._backend.max_chunk_size
        return max(REDUCTION_BLOCK_SIZE, min(limit, _MAX_CHUNK_VALUES // self._values_per_sample))

    def _widen_if_out_of_range(
        self, probe: Chunk, outputs: list[NDArray[Any]]
    ) -> list[NDArray[Any]]:
        """Give f float64 samples if its float32 values underflow or overflow on the probe."""
        peaks = abs(download_outputs(outputs)).max(axis=1)
        is_suspect = ~((peaks > _FLOAT32_UNDERFLOW_RISK) & (peaks < np.inf))
        if not is_suspect.any():
            return outputs
        self.function.sample_dtype = DType.FLOAT64.numpy
        try:
            wide_outputs = self.function.evaluate(probe)
        except Exception:  # f takes only float32, as a neural network may.
            pass
        else:
            wide_peaks = abs(download_outputs(wide_outputs)).max(axis=1)
            if (is_suspect & (wide_peaks > 0) & (wide_peaks < np.inf)).any():
                return wide_outputs
        self.function.sample_dtype = DType.FLOAT32.numpy
        return outputs

    def store_chunk(self, task: Task) -> Chunk:
        rows = task.substreams // self._sampler.job.replicate_count
        return Chunk(self._sampler.store_samples(task), rows, task.samples_per_stream)

    def reduce(self, task: Task) -> Moments:
        chunk, integrand = self.store_chunk(task), self._sampler.integrand
        outputs = self.function.evaluate(chunk)
        is_float64 = np.float64 in (self.function.sample_dtype, *(x.dtype for x in outputs))
        float_dtype = DType.FLOAT64 if is_float64 else DType.FLOAT32
        dtype = float_dtype.numpy
        density = (
            [self._backend.asarray(chunk.samples[:, -1], dtype)] if integrand.needs_pdf else []
        )
        groups = [
            (outputs[start : start + _OUTPUTS_PER_REDUCTION], density)
            for start in range(0, len(outputs), _OUTPUTS_PER_REDUCTION)
        ]
        if integrand.checks_density:
            groups.append(([density[0] <= 0], []))
        offsets, moments = np.zeros(len(task.substreams), np.uint64), []
        for group, divisor in groups:
            formula = _build_reduction(len(group), bool(divisor), float_dtype)
            inputs = [self._backend.asarray(x, dtype) for x in group] + divisor
            bound_formula = self._backend.bind(formula, inputs, offsets)
            sample_range = SampleRange(0, 0, 0, task.samples_per_stream)
            if 0 < task.node_length < REDUCTION_BLOCK_SIZE and self._backend.gpu_index is None:
                means = _compute_node_means(inputs[: len(group)], divisor, task)
                moments.append(np.concatenate([bound_formula.reduce(sample_range), means], axis=-1))
            else:
                moments.append(bound_formula.reduce(sample_range, task.block_node_length))
        self.check_outputs(chunk, outputs)
        return np.concatenate(moments, axis=1)

    def check_outputs(self, chunk: Chunk, outputs: list[NDArray[Any]]) -> None:
        if self._check:
            self._check.check_chunk(chunk, outputs)
