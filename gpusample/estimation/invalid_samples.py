"""Finding and explaining a sample whose value is not finite, or whose own density is 0."""

import functools
import io
import itertools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from gpusample.array_ops.constraints import format_row_label
from gpusample.compiler.numerics import get_epsilon
from gpusample.compiler.ops import Value
from gpusample.distributions.base import Distribution
from gpusample.distributions.binding import get_structure_key
from gpusample.distributions.evaluation import draw_sample
from gpusample.estimation.array_function import ArrayFunction, CallMode, Chunk
from gpusample.estimation.job import Task
from gpusample.estimation.job_sampler import JobSampler
from gpusample.geometry.vectors import Point
from gpusample.kernel.formula import Inputs, SampleContext
from gpusample.kernel.reducers import MAX, MEAN, MIN, Moments
from gpusample.util import arrays

type Reducer = Callable[[Task], Moments]


def _find_first_sample(
    task: Task, reduce: Reducer, predicate: Callable[[Moments], NDArray[np.bool_]], moments: Moments
) -> Task:
    """Bisect for the first sample whose moments satisfy `predicate`, at the cost of one task."""
    task = task._replace(substreams=task.substreams[predicate(moments).any(axis=1)][:1])
    while task.samples_per_stream > 1:
        left, right = task.split_range()
        task = left if predicate(reduce(left)).any() else right
    return task


def describe_sample(sampler: JobSampler, task: Task) -> str:
    job = sampler.job
    points = job.integrand.build_points(arrays.asnumpy(sampler.store_samples(task))[0].tolist())
    row, replicate = divmod(int(task.substreams[0]), job.replicate_count)
    replicate_label = f" of replicate {replicate}" if job.sequence.replicated else ""
    row_label = format_row_label(row, job.integrand.batch_shape)
    coordinates = ", ".join(str(tuple(x) if isinstance(x, Point) else x) for x in points)
    return f"sample {task.first_sample}{replicate_label}{row_label}, which is {coordinates}"


def _find_cause(sampler: JobSampler, task: Task, traced_ops: set[str]) -> str:
    """Call f on the one sample, with the range checks and NumPy's warnings on."""
    job, log = sampler.job, io.StringIO()
    chunk = Chunk(sampler.store_samples(task), task.substreams // job.replicate_count, 1)
    function = ArrayFunction(job.integrand, False, job.float_dtype.numpy)
    for keeps_arg_dtypes in (False, True):
        try:
            with np.errstate(all="ignore", invalid="log", call=log):
                function.call_in_mode(
                    chunk.select(np.zeros(7, int)), CallMode(True, keeps_arg_dtypes)
                )
        except Exception as error:  # Others may be from NumPy arrays given to a CuPy function.
            if isinstance(error, ValueError) and " must be " in str(error):
                return f"There, {str(error).partition(' in row ')[0]}"
    if any(name in traced_ops or name in log.getvalue() for name in ("arccos", "arcsin")):
        return (
            "Rounding can take the argument of arccos or arcsin past 1: for the angle between two "
            "vectors write a.angle_to(b). Otherwise guard that case with np.clip or np.where"
        )
    return "Guard that case with np.where"


def explain_non_finite(
    sampler: JobSampler, reduce: Reducer, task: Task, moments: Moments, traced_ops: set[str]
) -> ValueError:
    task = _find_first_sample(task, reduce, lambda x: ~np.isfinite(x[..., MEAN]), moments)
    (records,) = reduce(task)
    values = np.where(records[:, MIN] == records[:, MAX], records[:, MIN], np.nan)
    if np.isfinite(values).all():
        return ValueError("the sum of f overflows, or f is not repeatable: scale it down")
    return ValueError(
        f"f{' / pdf' * sampler.integrand.needs_pdf} is {values[~np.isfinite(values)][0]} at "
        f"{describe_sample(sampler, task)}. {_find_cause(sampler, task, traced_ops)}"
    )


def _perturb(values: Sequence[Value], step: float) -> list[list[Value]]:
    """Return copies of `values`, each with one of them moved up or down by `step`."""
    return [
        [x + sign * step if i == index else x for i, x in enumerate(values)]
        for index, sign in itertools.product(range(len(values)), (1, -1))
    ]


def _is_outside_support(distribution: Distribution, u: Sequence[Value]) -> Value:
    """Whether the density is 0 at the sample, and at its neighbours within rounding."""
    point, density = draw_sample(distribution, u, True)
    # A square root in the map turns a rounding error of ε into one of √ε.
    nearby_uniforms = _perturb(u, math.sqrt(get_epsilon(u[0])) / 8)
    nearby_densities = [
        draw_sample(distribution, [np.clip(x, 0, 1) for x in v], True)[1] for v in nearby_uniforms
    ]
    nearby_densities += [
        distribution.density(point.of(*x))
        for x in _perturb(point.components, 8 * get_epsilon(u[0]))
    ]
    return functools.reduce(
        operator.and_, (np.logical_not(x > 0) for x in nearby_densities), density <= 0
    )


class SupportCheck:
    """Raises for a sample that a user's distribution gives no density, unless it is on the edge."""

    def __init__(self, sampler: JobSampler) -> None:
        self._sampler, self._has_passed = sampler, False
        self._formula = sampler.build_formula(self._flag_samples)

    def _flag_samples(self, context: SampleContext, inputs: Inputs) -> list[Value]:
        uniforms = iter(self._sampler.draw_uniforms(context, inputs))
        flags = []
        for distribution in self._sampler.integrand.bind_distributions(inputs[1:]):
            u = list(itertools.islice(uniforms, distribution.draws))
            if get_structure_key(distribution) is None:
                flags.append(_is_outside_support(distribution, u))
        return flags

    def _reduce(self, task: Task) -> Moments:
        return self._sampler.reduce_formula(self._formula, task)

    def check_task(self, task: Task, zero_density_rate: float) -> None:
        rounding_rate = 16 * self._sampler.job.float_dtype.epsilon
        if zero_density_rate <= (rounding_rate if self._has_passed else 0):
            return
        moments = self._reduce(task)
        if moments[..., MAX].any():
            task = _find_first_sample(task, self._reduce, lambda x: x[..., MAX] > 0, moments)
            raise ValueError(
                f"dist's density is not positive at its own {describe_sample(self._sampler, task)}"
                ". The density must be that of the samples: test it with gpusample.check"
            )
        self._has_passed = True
