"""Tracing an integrand into the reduction kernel."""

import math
import traceback
from collections.abc import Sequence

import numpy as np

from gpusample.backends.base import BoundFormula
from gpusample.compiler.dtypes import DType
from gpusample.compiler.errors import MisuseError, UntraceableError
from gpusample.compiler.ops import Op, Value
from gpusample.compiler.tracer import apply_op, as_tracer
from gpusample.estimation.code_names import collect_names
from gpusample.estimation.compile_budget import CompileBudget
from gpusample.estimation.integrand import divide_by_density
from gpusample.estimation.job import Task
from gpusample.estimation.job_sampler import JobSampler
from gpusample.estimation.layout import OutputLayout
from gpusample.estimation.randomness import SCALAR_RANDOMNESS_MESSAGE, is_trace_repeatable
from gpusample.kernel.failures import FailureCollector
from gpusample.kernel.formula import Formula, Inputs, SampleContext, Trace
from gpusample.kernel.reducers import REDUCTION_BLOCK_SIZE, Moments
from gpusample.util import arrays

_MAX_OUTPUTS_PER_LAUNCH = 2**34  # over all samples: their blocks' records take 40 MiB
_MAX_INSPECTED_ENTRIES = 4096  # of a table
_FLOAT32_MIN, _FLOAT32_MAX = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
_COMPILER_MODULES = ("gpusample.compiler.", "gpusample.kernel.formula")


def explain_trace_failure(error: Exception, subject: str = "f") -> str:
    """Return why f cannot be traced. Re-raise an error that the chunked path would not avoid."""
    if isinstance(error, UntraceableError):
        return f"{subject} uses {error.args[0]}, which cannot be traced"
    frames = traceback.walk_tb(error.__traceback__)
    modules = [frame.f_globals.get("__name__") or "" for frame, _ in frames]
    raising_module = next(name for name in reversed(modules) if not name.startswith("numpy"))
    if isinstance(error, MisuseError) or raising_module.startswith(_COMPILER_MODULES):
        raise error
    # If f itself has a bug, the chunked path raises the error again.
    return f"tracing {subject} raised {type(error).__name__}: {error}"


def _exceeds_float32(values: Value) -> bool:
    """`values` is a scalar or an array. Zeros, infinities and NaNs stay as they are."""
    x = abs(values)
    return arrays.contains_true(
        ((x > 0) & (x < _FLOAT32_MIN)) | ((x > _FLOAT32_MAX) & (x < math.inf))
    )


def needs_float64(trace: Trace, arguments: Sequence[Value]) -> bool:
    """Whether a constant, an argument or a table's peak would become 0 or inf in float32."""
    values = trace.narrowed(arguments, trace.captured)
    for table, _ in trace.tables:
        if not table.persistent and table.array.dtype == np.float64:
            step = -(-table.array.size // _MAX_INSPECTED_ENTRIES)
            with arrays.use_device_of(table.array):
                entries = arrays.asnumpy(table.array[::step])
            values.append(abs(entries[np.isfinite(entries)]).max(initial=0))
    return any(map(_exceeds_float32, values))


def _divide_outputs(values: Sequence[Value]) -> list[Value]:
    """The last of `values` is the density."""
    return divide_by_density(values[:-1], values[-1])


def _divide_and_flag_outputs(values: Sequence[Value]) -> list[Value]:
    return [*_divide_outputs(values), values[-1] <= 0]


class _IntegrandFunction:
    """The function of a fused formula. It holds no formula, so that no cycle keeps f alive."""

    layout: OutputLayout  # of the latest trace

    def __init__(self, sampler: JobSampler, float_dtype: DType) -> None:
        self._sampler, self._float_dtype = sampler, float_dtype

    def build_formula(self) -> Formula:
        integrand, epilogue = self._sampler.integrand, None
        if integrand.needs_pdf:
            epilogue = _divide_and_flag_outputs if integrand.checks_density else _divide_outputs
        return self._sampler.build_formula(self._trace_outputs, self._float_dtype, epilogue)

    def _trace_outputs(self, context: SampleContext, inputs: Inputs) -> Sequence[Value]:
        """Return the outputs of f, and then the density if they are divided by it."""
        integrand, graph = self._sampler.integrand, context.index.graph
        components = self._sampler.trace_samples(context, inputs)
        if self._float_dtype is not self._sampler.job.float_dtype:
            components = [x.cast(self._float_dtype) for x in components]
        points, args = integrand.build_points(components), inputs[1 + integrand.parameter_count :]
        graph.is_capturing = True
        with FailureCollector() as failures:
            leaves, self.layout = integrand.trace_outputs(points, args)
        outputs = [as_tracer(graph, leaf).cast(graph.float_dtype) for leaf in leaves]
        graph.is_capturing = False
        for mask in [x.mask for x in failures if getattr(x.mask, "graph", None) is graph]:
            outputs = [apply_op(Op.SELECT, mask, np.nan, x) for x in outputs]
        return [*outputs, as_tracer(graph, components[-1])] if integrand.needs_pdf else outputs


class FusedIntegrand:
    """Draws, evaluates and sums in one kernel. The constructor traces f, and raises if it cannot.

    Attributes:
        is_widened: Whether f runs in float64 on float32 samples, as its constants require.
    """

    def __init__(self, sampler: JobSampler) -> None:
        self._sampler, float_dtype = sampler, sampler.job.float_dtype
        self._trace_integrand(float_dtype)
        self.is_widened = float_dtype is DType.FLOAT32 and needs_float64(
            self._formula.trace, [(), *sampler.integrand.operand_values]
        )
        if self.is_widened:
            self._trace_integrand(DType.FLOAT64)
        self.max_task_size = max(
            REDUCTION_BLOCK_SIZE, _MAX_OUTPUTS_PER_LAUNCH // len(self.kernel.program.outputs)
        )
        self._budget = CompileBudget(self.kernel, sampler.backend)
        self._binding: tuple[bytes, BoundFormula] | None = None

    def _trace_integrand(self, float_dtype: DType) -> None:
        self._function = _IntegrandFunction(self._sampler, float_dtype)
        self._formula = self._function.build_formula()
        self.kernel = self._formula.trace.kernel
        self.layout = self._function.layout

    def check_repeatable(self) -> None:
        def retrace() -> Trace:
            return self._function.build_formula().trace

        integrand = self._sampler.integrand
        names = collect_names(integrand.user_code)
        if not is_trace_repeatable(self._formula.trace, retrace, names, integrand.f):
            raise ValueError(SCALAR_RANDOMNESS_MESSAGE)

    def find_fallback_reason(self) -> str | None:
        """Return why the chunked path should run although f traces, or None to compile it."""
        return self._budget.find_fallback_reason("f", self._sampler.job.min_sample_count)

    def reduce(self, task: Task) -> Moments:
        self._budget.compile_once(lambda: self.reduce(Task(task.substreams[:1], 0, 1)))
        # Consecutive tasks mostly have the same rows. Dask's threads may replace `_binding`.
        binding, key = self._binding, task.substreams.tobytes()
        if binding is None or binding[0] != key:
            bound_formula = self._sampler.bind_formula(self._formula, task.substreams)
            binding = self._binding = key, bound_formula
        return self._sampler.reduce_bound_formula(binding[1], task)
