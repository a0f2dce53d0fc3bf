"""`launch_loop` on each compiled back end, against plain Python loops."""

import _thread
import functools
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpusample.backends.cpu import jit, loop_launch
from gpusample.backends.cpu.backend import CpuBackend
from gpusample.backends.cpu.processor import Processor
from gpusample.backends.registry import open_backend
from gpusample.compiler.dtypes import DType
from gpusample.compiler.lookup_table import LookupTable
from gpusample.kernel.loop import Loop, Step, Write, create_state_tracers, trace_loop
from gpusample.kernel.signature import InputRole, InputSpec
from gpusample.util.arrays import asnumpy

INPUTS = (InputSpec(InputRole.SCALAR, DType.UINT32, 1), InputSpec(InputRole.ROW, DType.UINT32, 1))
ORIGIN = 2**40 + 5
ROW_STRIDE = 10**6
TABLE_VALUES = np.arange(13.0) ** 2 - 40
TABLE = LookupTable(TABLE_VALUES)


@pytest.fixture(params=[("cpu", 1), ("cpu", 3), ("cuda", None)], ids=["cpu", "threads", "cuda"])
def backend(request):
    return open_backend(*request.param)


def launch(backend, traced, parameter, row_values, count, outputs):
    """Return the failed id and host copies of `outputs`. Row r has offset r · ROW_STRIDE."""
    formula, loop = traced
    offsets = np.arange(len(row_values), dtype=np.uint64) * ROW_STRIDE
    values = [(np.uint32(parameter),), np.array(row_values, np.uint32)[:, None]]
    with backend.use_device():
        outputs = [backend.asarray(output) for output in outputs]
        backend.compile_loop(loop)
        bound = backend.bind(formula, values, offsets)
        failed_id = backend.launch_loop(loop, bound, ORIGIN, count, outputs)
        return failed_id, [asnumpy(output) for output in outputs]


@functools.cache
def trace_accumulating_loop(float_dtype):
    """Each item takes 1 to 8 steps of a recurrence in which `previous = current`."""

    def build(context, inputs):
        (size,), (increment,) = inputs
        item_id = context.origin + context.index
        seed = item_id.astype(np.uint32)
        initial_state = [seed * 2654435761 >> 29, seed, seed + increment, item_id]
        remaining, previous, current, item_id = create_state_tracers(initial_state)
        ended = remaining == 0
        weight = TABLE.take(remaining, np.dtype(np.float32)).cast(DType.INT32)
        cell = (current.astype(np.uint64) * size.astype(np.uint64) >> 32).astype(np.uint32)
        wide_value = (item_id + context.origin).view(np.int64)
        writes = [
            Write(ended, remaining & 0, weight),
            Write(current & 3 != 0, cell, previous.view(np.int32)),
            Write(remaining == 2, size - 1, wide_value),
            Write(remaining < 8, cell, remaining.view(np.int32)),  # enabled in every lane
        ]
        state = [remaining - 1, current, previous * 69069 + current + increment, item_id]
        return Loop(initial_state, Step(state, ended, remaining > 7, item_id, writes))

    return trace_loop(build, INPUTS, float_dtype, accumulates=True)


def accumulate_in_python(size, increments, count):
    sums = np.zeros((len(increments), size), np.int64)
    for row, increment in enumerate(increments):
        origin = ORIGIN + row * ROW_STRIDE
        for item_id in range(origin, origin + count):
            previous, current = item_id % 2**32, (item_id + increment) % 2**32
            for remaining in range(previous * 2654435761 % 2**32 >> 29, -1, -1):
                sums[row, current * size >> 32] += remaining
                if remaining == 0:
                    sums[row, 0] += int(TABLE_VALUES[0])
                if current & 3:
                    sums[row, current * size >> 32] += (previous + 2**31) % 2**32 - 2**31
                if remaining == 2:
                    sums[row, -1] += item_id + origin
                previous, current = current, (previous * 69069 + current + increment) % 2**32
    return sums


@pytest.mark.parametrize(
    ("row_count", "count", "size"),
    [(1, 1, 1), (1, 64, 100), (2, 65, 100), (150, 3, 7), (3, 1500, 100), (2, 3000, 2**20 + 3)],
)
def test_accumulates_every_enabled_write(backend, row_count, count, size):
    increments = range(11, 11 + row_count)
    outputs = [np.zeros((row_count, size), np.int64)]
    traced = trace_accumulating_loop(DType.FLOAT32)
    failed_id, (sums,) = launch(backend, traced, size, increments, count, outputs)
    assert failed_id is None
    assert_array_equal(sums, accumulate_in_python(size, increments, count))


@functools.cache
def trace_storing_loop():
    """Item j takes (j & mask) + 1 steps, and stores its final state unless j % 4 == 3."""

    def build(context, inputs):
        (mask,), (first_offset,) = inputs
        index = context.index.astype(np.uint32)
        initial_state = [index & mask, index.cast(DType.FLOAT64), index]
        remaining, total, index = create_state_tracers(initial_state)
        ended, offset = remaining == 0, (first_offset + index).astype(np.uint64)
        values = [total, total.cast(DType.FLOAT32), mask, context.origin]
        writes = [Write(ended & (index & 3 != 3), offset, value) for value in values]
        state = [remaining - 1, total + remaining.cast(DType.FLOAT64), index]
        return Loop(initial_state, Step(state, ended, remaining > mask, offset, writes))

    return trace_loop(build, INPUTS, DType.FLOAT64, accumulates=False)


@pytest.mark.parametrize(("count", "mask"), [(1, 5), (200, 0), (203, 29)])
def test_stores_only_enabled_writes(backend, count, mask):
    traced = trace_storing_loop()
    outputs = [np.full(2 * count + 70, 7, dtype.numpy) for dtype in traced[1].write_dtypes]
    expected = [output.copy() for output in outputs]
    for row, index in np.ndindex(2, count):
        if index % 4 != 3:
            total = index + sum(range((index & mask) + 1))
            values = [total, total, mask, ORIGIN + row * ROW_STRIDE]
            for array, value in zip(expected, values, strict=True):
                array[row * count + index] = value
    failed_id, actual = launch(backend, traced, mask, [0, count], count, outputs)
    assert failed_id is None
    for pair in zip(actual, expected, strict=True):
        assert_array_equal(*pair, strict=True)


def advance_hashes(first, second):
    return first * 0x2545F4914F6CDD1D + 1, (second ^ first >> 7) * 0x9E3779B97F4A7C15


@pytest.mark.parametrize("is_arm", [False, True], ids=["vector", "scalar"])
def test_cpu_multiplies_64_bit_state_on_either_path(is_arm, monkeypatch):
    """Vector code reads the old `second`, but not the old `first`."""

    def build(context, inputs):
        index = context.index
        initial_state = [*advance_hashes(index + context.origin, index), index, index & 7]
        first, second, index, remaining = create_state_tracers(initial_state)
        hashes, ended = advance_hashes(first, second), remaining == 0
        writes = [Write(ended, index, np.where(index & 8 == 0, second, hashes[0]))]
        state = [*hashes, index, remaining - 1]
        return Loop(initial_state, Step(state, ended, remaining > 7, index, writes))

    expected = []
    for index in range(203):
        hashes = index + ORIGIN, index
        for _ in range(index % 8 + 2):
            second, hashes = hashes[1], [x % 2**64 for x in advance_hashes(*hashes)]
        expected.append(hashes[0] if index & 8 else second)
    monkeypatch.setattr(jit, "PROCESSOR", Processor(is_arm, is_arm))
    monkeypatch.setattr(loop_launch, "compile_loop", loop_launch.compile_loop.__wrapped__)
    traced = trace_loop(build, INPUTS, DType.FLOAT32, accumulates=False)
    failed_id, (actual,) = launch(CpuBackend(1), traced, 0, [0], 203, [np.zeros(203, np.uint64)])
    assert (failed_id, actual.tolist()) == (None, expected)


@functools.cache
def trace_endless_loop():
    """Items from the row's `first_endless` on fail after `max_steps`. Others end at once."""

    def build(context, inputs):
        (max_steps,), (first_endless,) = inputs
        initial_state = [context.index & 0, context.index]
        step_index, index = create_state_tracers(initial_state)
        ended, item_id = index < first_endless, context.origin + index
        failed = ~ended & (step_index == max_steps)
        writes = [Write(ended, max_steps & 0, (index + 1).view(np.int64))]
        return Loop(initial_state, Step([step_index + 1, index], ended, failed, item_id, writes))

    return trace_loop(build, INPUTS, DType.FLOAT32, accumulates=True)


def launch_endless_loop(backend, max_steps, first_endless, count):
    outputs = [np.zeros((len(first_endless), 1), np.int64)]
    failed_id, (sums,) = launch(
        backend, trace_endless_loop(), max_steps, first_endless, count, outputs
    )
    return failed_id, sums.ravel().tolist()


def test_reports_the_only_item_that_fails(backend):
    failed_id, _ = launch_endless_loop(backend, 300, [500, 499, 500], 500)
    assert failed_id == ORIGIN + ROW_STRIDE + 499


def test_lanes_without_an_item_do_not_fail(backend):
    assert launch_endless_loop(backend, 0, [37, 37], 37) == (None, [37 * 38 // 2] * 2)


def test_failure_stops_the_launch(backend):
    failed_id, _ = launch_endless_loop(backend, 20, [0], 2**40)
    assert ORIGIN <= failed_id < ORIGIN + 2**40


def test_cpu_resumes_an_item_across_native_calls():
    assert launch_endless_loop(CpuBackend(1), 10**6, [5], 8)[0] == ORIGIN + 5


@pytest.mark.parametrize("thread_count", [1, 3])
def test_cpu_launch_is_interruptible(thread_count):
    backend = CpuBackend(thread_count)
    backend.compile_loop(trace_endless_loop()[1])
    timer = threading.Timer(0.1, _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        timer.start()
        launch_endless_loop(backend, 2**32 - 1, [0], 10**6)
    assert launch_endless_loop(backend, 0, [300], 300) == (None, [300 * 301 // 2])
