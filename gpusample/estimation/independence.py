"""Checks that an integrand on arrays is elementwise, as a fused one must be.

A sample's value within a chunk is compared with its value in a chunk of its own copies. There
every reduction gives that sample's own result, so max, any and all are detected as well as a sum.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusample.estimation import randomness
from gpusample.estimation.array_function import ArrayFunction, Chunk, download_outputs
from gpusample.estimation.code_names import collect_names
from gpusample.estimation.job import Job
from gpusample.estimation.sign_test import SignTest
from gpusample.util import arrays

type Values = NDArray[np.float64]  # (outputs, samples)
type Outputs = Sequence[NDArray[Any]]

_MIXING_MESSAGE = (
    "f mixes different samples: its value at one changes with the other samples or with its index "
    "among them. Each component is an array of many samples, so give reductions an axis, as in "
    "np.linalg.norm([x, y, z], axis=0), or use np.maximum, & and |. If f runs an adaptive solver "
    "on all samples at once, tighten its tolerances, as in solve_ivp(..., rtol=1e-8, atol=1e-10). "
    "Give np.vectorize otypes=[float], or it takes its dtype from the first sample. For random "
    "numbers, add a gpusample.UnitCube to dist"
)
_MIN_ISOLATED_SAMPLES, _MAX_ISOLATED_SAMPLES = 16, 1024
_MIN_RELATIVE_TOLERANCE = 1e-5
#: The range of the absolute tolerance, as a fraction of an output's mean absolute deviation.
_MIN_TOLERANCE_FRACTION, _MAX_TOLERANCE_FRACTION = 1e-3, 1e-2
_SIGN_TEST_TRIAL_COUNT = 32
_SHORT_TRIAL_LENGTH, _MAX_TRIAL_LENGTH, _MAX_TRIAL_VALUES = 128, 2**16, 2**22
#: Independent draws do not change this many values between two calls, and none between the next.
_MIN_SCALAR_DIFFERENCES = 40


class Tolerance(NamedTuple):
    """Bounds (outputs, 1) on the differences that rounding and adaptive solvers may cause."""

    absolute: Values
    relative: Values


def _compute_tolerance(job: Job, values: Values, outputs: Outputs) -> Tolerance:
    """The absolute tolerance is about the job's standard error, within fixed limits."""
    max_n = max(job.stride // job.integrand.draws_per_sample, job.min_samples_per_stream)
    fraction = 0 if job.sequence.replicated else max_n**-0.5  # Sobol's error is far smaller.
    fraction = min(max(fraction, _MIN_TOLERANCE_FRACTION), _MAX_TOLERANCE_FRACTION)
    finite = np.where(np.isfinite(values), values, 0)
    deviation = abs(finite - np.median(finite, axis=1, keepdims=True)).mean(axis=1, keepdims=True)
    epsilons = np.array([[np.finfo(x.dtype).eps if x.dtype.kind == "f" else 0] for x in outputs])
    return Tolerance(fraction * deviation, np.maximum(8.0 * epsilons, _MIN_RELATIVE_TOLERANCE))


def _select_evenly(length: int, count: int) -> NDArray[np.int64]:
    return np.linspace(length - 1, 0, min(count, length)).astype(np.int64)


class IndependenceCheck:
    """Raises if f mixes samples, or has randomness that the job cannot allow."""

    _tolerance: Tolerance
    _probe_dtypes: list[np.dtype[Any]]

    def __init__(self, job: Job, function: ArrayFunction) -> None:
        self._job, self._function = job, function
        self._has_array_randomness = False  # whether f is known to draw a number for each sample
        self._chunk_count = 0
        self._isolated_length = function.choose_length(2)  # the shortest that needs no padding
        # A branch of probability p biases the estimate by about p, which matters above 1 / √n.
        repeat_count = max(10 * math.isqrt(job.min_sample_count), _SIGN_TEST_TRIAL_COUNT)
        self._repeat_count = min(repeat_count, randomness.MAX_REPEAT_COUNT)

    def check_probe(self, chunk: Chunk, outputs: Outputs) -> None:
        """Test many samples of a small chunk."""
        values, names = download_outputs(outputs), collect_names(self._job.integrand.user_code)
        self._tolerance = _compute_tolerance(self._job, values, outputs)
        self._probe_dtypes = [output.dtype for output in outputs]
        # A conjunction that seldom holds is visible only at the few samples where it does.
        is_constant = (values == values[:, :1]).all(axis=1).any()
        is_suspect = is_constant or names & {"all", "any"}
        count = self._job.min_sample_count // (256 if is_suspect else 2**16)
        count = min(max(count, _MIN_ISOLATED_SAMPLES), _MAX_ISOLATED_SAMPLES)
        extremes = [*values.argmax(axis=1)[:4], *values.argmin(axis=1)[:4]]
        indices = np.union1d(_select_evenly(len(chunk), count), extremes)
        self._compare_isolated(chunk, values, indices)
        if not self._has_array_randomness:
            self._check_repeated_calls(chunk, values, names)

    def check_chunk(self, chunk: Chunk, outputs: Outputs) -> None:
        """Test an extreme value of one output, since a rare sample may change all the others."""
        output = outputs[self._chunk_count // 2 % len(outputs)]
        with arrays.use_device_of(output):
            if self._chunk_count % 2 == 0:
                self._check_sample(chunk, outputs, int(output.argmax()))
            if self._chunk_count % 2 or self._chunk_count == 0:
                self._check_sample(chunk, outputs, int(output.argmin()))
        self._chunk_count += 1
        # np.vectorize casts a chunk to the dtype of its first value, which may truncate the rest.
        if [x.dtype for x in outputs] != self._probe_dtypes and not self._has_array_randomness:
            indices = _select_evenly(len(chunk), _MIN_ISOLATED_SAMPLES)
            self._compare_isolated(chunk, download_outputs(outputs), indices)

    def _check_repeated_calls(self, chunk: Chunk, values: Values, names: frozenset[str]) -> None:
        """Call code that names a generator many times, since a random branch may be rare."""
        history = randomness.RepeatHistory(has_passed=names.isdisjoint(randomness.GENERATOR_NAMES))
        if history.has_passed and names & randomness.AMBIGUOUS_NAMES:
            history = randomness.get_repeat_history((names, self._repeat_count))
        min_count = 1 if self._job.determinism_required_by else 0
        for _ in randomness.generate_repeats(
            min_count if history.has_passed else self._repeat_count
        ):
            if self._detect_randomness(chunk, values, self._evaluate(chunk)):
                return
        history.has_passed = True

    def _check_sample(self, chunk: Chunk, outputs: Outputs, index: int) -> None:
        if self._has_array_randomness:
            return
        expected = download_outputs(outputs, slice(index, index + 1))
        if not np.isfinite(expected).all():  # `explain_non_finite` reports that.
            return
        isolated = self._evaluate_isolated(chunk, index)
        if (abs(isolated - expected) <= _MIN_RELATIVE_TOLERANCE * abs(expected)).all():
            return
        values = download_outputs(outputs)
        self._tolerance = _compute_tolerance(self._job, values, outputs)
        self._compare_isolated(chunk, values, np.array([index]))

    def _evaluate(self, chunk: Chunk) -> Values:
        return download_outputs(self._function.evaluate(chunk))

    def _evaluate_copies(self, chunk: Chunk, index: int, count: int) -> Values:
        return self._evaluate(chunk.select(np.full(count, index)))

    def _evaluate_isolated(self, chunk: Chunk, index: int) -> Values:
        return self._evaluate_copies(chunk, index, self._isolated_length)[:, :1]

    def _find_differences(self, a: Values, b: Values) -> NDArray[np.bool_]:
        absolute, relative = self._tolerance
        with np.errstate(all="ignore"):
            is_close = abs(a - b) <= absolute + relative * np.minimum(abs(a), abs(b))
        return np.asarray(~(is_close | (a == b) | (np.isnan(a) & np.isnan(b))))

    def _compute_signs(self, a: Values, b: Values) -> NDArray[np.int64]:
        return np.asarray(self._find_differences(a, b) * ((a > b).astype(np.int64) - (a < b)))

    def _compare_isolated(self, chunk: Chunk, values: Values, indices: NDArray[np.int64]) -> None:
        for index in indices.tolist():
            expected = values[:, index : index + 1]
            isolated = self._evaluate_isolated(chunk, index)
            if not self._find_differences(isolated, expected).any():
                continue
            if self._is_rounding_noise(chunk, index, isolated, expected):
                continue
            if self._detect_randomness(chunk, values, self._evaluate(chunk), index):
                return
            # A rare random event may have occurred in the isolated call alone.
            copies = chunk.select(np.full(_SHORT_TRIAL_LENGTH, index))
            copy_values = self._evaluate(copies)
            for _ in randomness.generate_repeats(self._repeat_count):
                if self._find_differences(self._evaluate(copies), copy_values).any():
                    self._accept_randomness(chunk, index)
                    return
            repeated = self._evaluate_isolated(chunk, index)
            is_random = self._find_differences(repeated, isolated).any()
            raise ValueError(randomness.SCALAR_RANDOMNESS_MESSAGE if is_random else _MIXING_MESSAGE)

    def _is_rounding_noise(
        self, chunk: Chunk, index: int, isolated: Values, expected: Values
    ) -> bool:
        """BLAS rounds differently for another length, which matters if f cancels to nearly 0."""
        if not (abs(isolated - expected) <= 64 * np.finfo(self._function.sample_dtype).eps).all():
            return False
        same_length = self._evaluate_copies(chunk, index, len(chunk))[:, index : index + 1]
        return not self._find_differences(same_length, expected).any()

    def _detect_randomness(
        self, chunk: Chunk, first: Values, second: Values, index: int | None = None
    ) -> bool:
        """Return whether two calls on `chunk` differ. Raise if the cause is not allowed."""
        differs = self._find_differences(first, second).any(axis=0)
        if not differs.any():
            return False
        if np.count_nonzero(differs) >= _MIN_SCALAR_DIFFERENCES:
            third = self._evaluate(chunk)
            if not all(self._find_differences(third, x).any() for x in (first, second)):
                raise ValueError(randomness.SCALAR_RANDOMNESS_MESSAGE)
        self._accept_randomness(chunk, int(differs.argmax()) if index is None else index)
        return True

    def _accept_randomness(self, chunk: Chunk, index: int) -> None:
        """Raise unless f's own random numbers are independent for each sample, and allowed.

        If they are, two calls on copies of one sample differ upwards as often as downwards. A
        scalar offset matters from about 1 / √(chunk size) of the noise, so trials grow with n.
        """
        indices = [index, *_select_evenly(len(chunk), 3).tolist()]
        max_length = min(_MAX_TRIAL_LENGTH, _MAX_TRIAL_VALUES // len(self._probe_dtypes))
        length = max(min(self._job.min_sample_count // 64, max_length), _SHORT_TRIAL_LENGTH)
        # Long trials detect a small scalar, and many short ones a rare scalar.
        self._check_no_scalar_shift(chunk, indices, length, _SIGN_TEST_TRIAL_COUNT)
        self._check_no_scalar_shift(chunk, indices, _SHORT_TRIAL_LENGTH, self._repeat_count // 2)
        self._check_no_mixing_shift(chunk, indices, min(length, 4096))
        if option := self._job.determinism_required_by:
            raise ValueError(
                f"f draws its own random numbers, which cannot be used with {option}: each worker "
                "or resumed run would repeat them. Take uniforms from a UnitCube: "
                "mean(lambda d, u: u[0] < d.z, (dist, gpusample.UnitCube(1)), n)"
            )
        self._has_array_randomness = True

    def _check_no_scalar_shift(
        self, chunk: Chunk, indices: list[int], length: int, trial_count: int
    ) -> None:
        test = SignTest(len(self._probe_dtypes))
        copies = [chunk.select(np.full(length, index)) for index in indices]
        is_time_limited = trial_count > _SIGN_TEST_TRIAL_COUNT
        for trial in (randomness.generate_repeats if is_time_limited else range)(trial_count):
            first, second = (self._evaluate(copies[trial % len(copies)]) for _ in range(2))
            test.add_trial(self._compute_signs(first, second))
        if test.is_significant:
            raise ValueError(randomness.SCALAR_RANDOMNESS_MESSAGE)

    def _check_no_mixing_shift(self, chunk: Chunk, indices: list[int], length: int) -> None:
        test, others = SignTest(len(self._probe_dtypes)), np.resize(np.arange(len(chunk)), length)
        for index in indices * 4:
            among_others = self._evaluate(chunk.select(np.append(np.full(length, index), others)))
            isolated = self._evaluate_copies(chunk, index, length)
            test.add_trial(self._compute_signs(isolated, among_others[:, :length]))
        if test.is_significant:
            raise ValueError(_MIXING_MESSAGE)
