"""Detecting a scalar random number in an integrand, which would serve many samples at once."""

import functools
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpusample.kernel.formula import Trace
from gpusample.util import arrays
from gpusample.util.arrays import Floats
from gpusample.util.cache import LRUCache

type Comparison = Callable[[Floats, Floats], NDArray[np.bool_]]

SCALAR_RANDOMNESS_MESSAGE = (
    "f gives different values on each call, as if it drew a random number or used a second "
    "Sampler. One such number would serve many samples, and the error bar would be wrong. Take "
    "uniforms from a UnitCube: mean(lambda d, u: u[0] < d.z, (dist, gpusample.UnitCube(1)), n)"
)
GENERATOR_NAMES = {
    *("random", "rand", "randn", "randint", "randrange", "rvs", "rng", "default_rng"),
    *("standard_normal", "bernoulli", "getrandbits", "urandom", "secrets", "Generator"),
}
#: Methods of generators whose names are also common in deterministic code.
AMBIGUOUS_NAMES = {
    *("integers", "choice", "choices", "binomial", "poisson", "multinomial", "shuffle"),
    *("permutation", "sample", "bits", "normal", "uniform"),
}
#: A branch of probability 1% is missed in this many calls once in 30,000 times.
MAX_REPEAT_COUNT = 1024
_MAX_REPEAT_CPU_SECONDS = 0.5
#: In-place normalization reaches a fixed point or a short cycle within this many calls.
_MAX_SETTLING_TRACES = 8
_ROUNDING_MARGIN = 8  # in epsilons
_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
_repeatable_traces: LRUCache[tuple[object, ...]] = LRUCache(64)


@dataclass
class RepeatHistory:
    """Whether a function has passed the repeated calls, so that a loop pays for them once."""

    has_passed: bool = False


@functools.lru_cache(256)
def get_repeat_history(key: Hashable) -> RepeatHistory:
    return RepeatHistory()


def generate_repeats(max_count: int) -> Iterator[int]:
    """Yield `range(max_count)`, but stop early if the loop uses too much CPU time."""
    deadline = time.thread_time() + _MAX_REPEAT_CPU_SECONDS
    for index in range(max_count):
        yield index
        if time.thread_time() > deadline:
            return


def _is_within_rounding(a: Floats, b: Floats) -> NDArray[np.bool_]:
    """Compare in float32's precision if both values are float32, else in float64's."""
    is_float32 = (a.astype(np.float32) == a) & (b.astype(np.float32) == b)
    epsilon = np.where(is_float32, _FLOAT32_EPSILON, np.finfo(np.float64).eps)
    return np.asarray(abs(a - b) <= _ROUNDING_MARGIN * epsilon * np.minimum(abs(a), abs(b)))


def _is_within_cancellation(a: Floats, b: Floats) -> NDArray[np.bool_]:
    """Allow for values computed from rounded float32 values of order 1."""
    scale = np.maximum(np.minimum(abs(a), abs(b)), 1)
    return np.asarray(abs(a - b) <= _ROUNDING_MARGIN * _FLOAT32_EPSILON * scale)


def _are_traces_equal(a: Trace, b: Trace, is_close: Comparison = np.equal) -> bool:
    """Compare the operations exactly, and the constants and tables with `is_close`."""
    if (a.kernel, a.host.program) != (b.kernel, b.host.program):
        return False
    pairs = [(np.array(a.captured), np.array(b.captured))]
    for (table_a, _), (table_b, _) in zip(a.tables, b.tables, strict=True):
        if arrays.get_address(table_a.array) != arrays.get_address(table_b.array):
            pairs.append((arrays.asnumpy(table_a.array), arrays.asnumpy(table_b.array)))
    return all(x.tobytes() == y.tobytes() or _are_arrays_close(x, y, is_close) for x, y in pairs)


@np.errstate(all="ignore")
def _are_arrays_close(a: Floats, b: Floats, is_close: Comparison) -> bool:
    if a.shape != b.shape:
        return False
    a, b = a.astype(np.float64), b.astype(np.float64)
    return bool((is_close(a, b) | (a == b) | (np.isnan(a) & np.isnan(b))).all())


def _settles_within_rounding(trace: Trace, retrace: Callable[[], Trace]) -> bool:
    """Whether the traces stay near `trace` and then repeat one another exactly.

    After `v /= norm(v)`, a constant that cancels, such as `1 - v @ v`, has a large relative change.
    A tiny random number has one too, but it does not repeat.
    """
    traces: list[Trace] = []
    for _ in range(_MAX_SETTLING_TRACES):
        latest = retrace()
        if not _are_traces_equal(trace, latest, _is_within_cancellation):
            return False
        if any(_are_traces_equal(earlier, latest) for earlier in traces):
            return True
        traces.append(latest)
    return False


def is_trace_repeatable(
    trace: Trace, retrace: Callable[[], Trace], names: frozenset[str], function: object
) -> bool:
    """Whether tracing again gives the same operations, and constants within rounding.

    `names`, from `collect_names`, decide how many times it is traced. The previous trace of the
    user's `function` serves as the second one, unless it differs.
    """
    code, tables = getattr(function, "__code__", None), [table for table, _ in trace.tables]
    key = (code, names, trace.kernel) if code and all(x.persistent for x in tables) else None
    values = trace.host.program, b"".join(trace.captured), [*map(weakref.ref, tables)]
    if _repeatable_traces.get(key) == values:
        return True
    if is_repeatable := _compare_retraces(trace, retrace, names):
        _repeatable_traces.put(key, values)
    return is_repeatable


def _compare_retraces(trace: Trace, retrace: Callable[[], Trace], names: frozenset[str]) -> bool:
    names_generator = not names.isdisjoint(GENERATOR_NAMES)
    is_suspect = names_generator or not names.isdisjoint(AMBIGUOUS_NAMES)
    history = get_repeat_history((names, trace.kernel)) if is_suspect else RepeatHistory(True)
    for _ in range(1) if history.has_passed else generate_repeats(MAX_REPEAT_COUNT):
        latest = retrace()
        if _are_traces_equal(trace, latest, _is_within_rounding):
            continue
        if names_generator or not _are_traces_equal(trace, latest, _is_within_cancellation):
            return False
        if not _settles_within_rounding(trace, retrace):
            return False
        break
    history.has_passed = True
    return True
