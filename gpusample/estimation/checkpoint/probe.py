"""Comparing the integrand's values between runs, with a tolerance for the device's rounding."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from gpusample.compiler.dtypes import DType
from gpusample.estimation.checkpoint.encoding import MismatchError
from gpusample.estimation.evaluation import IntegralRunner
from gpusample.estimation.job import Job
from gpusample.estimation.state import State
from gpusample.kernel.reducers import Moments, merge_tree, split_fields
from gpusample.sequences import SEQUENCES
from gpusample.util.arrays import Indices

type RunnerFactory = Callable[[Job], IntegralRunner]

VALUES_DIFFER = "is from a job with another integrand or distribution: their values differ"

#: Stored files depend on these.
_PROBE_KEY, _PROBE_POSITION = (1,), 100

_RELATIVE_TOLERANCE = {DType.FLOAT32: 1e-4, DType.FLOAT64: 1e-7}


def select_evenly(indices: Indices, max_count: int) -> Indices:
    """Return at most `max_count` of `indices`, evenly spaced. They include the last."""
    count = min(max_count, len(indices))
    return indices[np.linspace(len(indices) - 1, 0, count).round().astype(np.int64)[::-1]]


def compute_moments(runner: IntegralRunner, substreams: Indices, first: int, count: int) -> Moments:
    """Return the moments of `count` samples from index `first`, in tasks that Ctrl-C can stop."""
    state = State(substreams, samples_per_stream=first)
    tasks = state.generate_tasks(
        1, first + count, True, lambda: runner.get_task_size(count * len(substreams))
    )
    with closing(runner.run(tasks)) as results:
        records = np.concatenate(list(results))
    return merge_tree(records.reshape(-1, len(substreams), *records.shape[1:]))


def start_probe(job: Job, start_runner: RunnerFactory) -> IntegralRunner:
    """Return a runner with a substream for each row, all on the same draws for any seed."""
    sequence = SEQUENCES["xorshift64*"](_PROBE_KEY)
    return start_runner(
        replace(job, sequence=sequence, position=_PROBE_POSITION, stride=0, replicate_count=1)
    )


def get_mean_tolerance(moments: Moments, float_dtype: DType) -> NDArray[np.float64]:
    count, mean, std, minimum, maximum = split_fields(moments)
    tolerance = _RELATIVE_TOLERANCE[float_dtype] * (abs(mean) + std)
    if float_dtype is DType.FLOAT32:
        # On another device a sample or two may cross a step. Rare hits get no such allowance.
        step = maximum - minimum
        with np.errstate(all="ignore"):
            tolerance += np.where(count * (std / step) ** 2 > 100, 2 * step / count, 0)
    return np.asarray(tolerance)


def check_moments(stored: Moments, current: Moments, float_dtype: DType) -> None:
    """Raise unless both are the moments of one integrand on the same samples."""
    if stored.shape != current.shape:
        raise MismatchError(VALUES_DIFFER)
    _, mean_error, std_error, minimum_error, maximum_error = split_fields(abs(stored - current))
    _, _, std, minimum, maximum = split_fields(stored)
    tolerance = get_mean_tolerance(stored, float_dtype)
    with np.errstate(all="ignore"):
        # An outlier's rounding moves the standard deviation more than it moves the mean.
        std_tolerance = tolerance * np.fmax((maximum - minimum) / std / 2, 1)
    # Extremes show a bright, rare feature, but near a pole they amplify rounding.
    extreme_tolerance = _RELATIVE_TOLERANCE[float_dtype] ** 0.5 * (abs(minimum) + abs(maximum))
    if not (
        np.all(mean_error <= tolerance)
        and np.all(std_error <= std_tolerance)
        and np.all(np.maximum(minimum_error, maximum_error) <= extreme_tolerance)
    ):
        raise MismatchError(VALUES_DIFFER)
