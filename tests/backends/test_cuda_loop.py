"""What is particular to the CUDA loop kernel: its tuning, its abort flag, and its emulation."""

import numpy as np
import pytest

import gpusample as gs
from gpusample.backends.cuda.abort import run_abortable
from gpusample.backends.cuda.backend import CudaBackend
from gpusample.backends.cuda.tuning import Tuning, plan_loop
from tests.support.helpers import patch_kernel_file
from tests.support.walks import SLAB

NOT_READY, ILLEGAL_ADDRESS = 600, 700


def simulate_slab(tuning):
    sampler = gs.Sampler(1, device="cuda", dtype="float32")
    sampler._backend = CudaBackend(0, tuning)
    result = SLAB.simulate(sampler, 20_011)
    assert result.fused
    return result.step_count, [np.asarray([x.value, x.stderr]).tobytes() for x in result.values()]


def test_walks_are_independent_of_tuning():
    tuning = Tuning(
        loop_block_size=32, shared_cell_count=1, max_buffered_writes=1, max_claim_size=5
    )
    assert simulate_slab(tuning) == simulate_slab(Tuning())


@pytest.mark.parametrize(
    ("row_count", "count", "expected"),
    [(1, 1, (1, 32)), (10**4, 2**40, (1, 1024)), (32, 10**6, (50, 64)), (1, 10**6, (400, 32))],
)
def test_grid_is_bounded_by_the_items_and_by_the_device(row_count, count, expected):
    assert plan_loop(row_count, count, 400, Tuning()) == expected


def test_interrupt_sets_the_abort_flag_and_waits(emulator, monkeypatch):
    flag, polled_flags = emulator.zeros(1, np.uint64), []

    def query_event(event):
        polled_flags.append(int(flag[0]))
        if len(polled_flags) == 2:
            raise KeyboardInterrupt
        if len(polled_flags) == 4:  # The stream zeroes the flag only now.
            flag[0] = 0
        return NOT_READY if len(polled_flags) < 5 else 0

    monkeypatch.setattr(emulator.cuda.runtime, "eventQuery", query_event)
    with pytest.raises(KeyboardInterrupt):
        run_abortable(emulator, lambda: None, flag)
    assert polled_flags == [0, 0, 0, 1, 1]


def test_device_error_ends_the_wait(emulator, monkeypatch):
    statuses = [ILLEGAL_ADDRESS, NOT_READY]
    monkeypatch.setattr(emulator.cuda.runtime, "eventQuery", lambda event: statuses.pop())
    run_abortable(emulator, lambda: None, emulator.zeros(1, np.uint64))
    assert not statuses


@pytest.mark.parametrize(
    ("original_text", "faulty_text", "message"),
    [
        ("= 0;\n        }\n        __syncthreads();", "= 0;}", "order of the threads"),
        ("[i]);\n        }\n        __syncthreads();", "[i]);}", "order of the threads"),
        ("idle_mask == FULL_MASK", "!is_active", "some threads never reach"),
        ("atomicAdd(cells + i, sum)", "atomicAdd(cells + i - 1, sum)", "before the start"),
    ],
)
def test_emulator_detects_loop_fault(emulator, monkeypatch, original_text, faulty_text, message):
    patch_kernel_file(monkeypatch, "loop.cu", original_text, faulty_text)
    with pytest.raises(AssertionError, match=message):
        simulate_slab(Tuning())
