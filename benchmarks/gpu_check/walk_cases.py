"""Checks of the loop kernel, through walks and histograms."""

import _thread
import threading
import time

import numpy as np

import gpusample as gs
from benchmarks.workload import EMULATED, scale_count
from gpusample.backends.cuda.backend import CudaBackend
from gpusample.backends.cuda.tuning import Tuning
from tests.support.walks import SLAB, build_cube60

#: Small blocks and claims, with nearly every addition in global memory.
OTHER_TUNING = Tuning(
    loop_block_size=64, shared_cell_count=1, max_buffered_writes=1, max_claim_size=5
)
#: Rounding separates a few walks of two devices, so this fraction of them must agree.
MIN_AGREEING_FRACTION = 0.99
MAX_STEPS = scale_count(10**6)


def create_sampler(dtype, device="cuda"):
    return gs.Sampler(1, device=device, dtype=dtype)


def compute_histogram(sampler, n):
    return sampler.histogram(
        lambda d: d.z, gs.UniformSphere(), n, bins=512, range=(-1, 1), progress=False
    )


def check_slab(dtype):
    result = SLAB.simulate(create_sampler(dtype), scale_count(10**8, 10**4), progress=False)
    print(result)
    assert result.fused, "the walk ran on arrays"
    for name, expected in SLAB.expected.items():
        estimate = result[name]
        assert abs(estimate.value - expected) < 5 * estimate.stderr, f"{name} is not {expected}"


def check_launch_shapes(dtype):
    samplers, count = [create_sampler(dtype) for _ in range(2)], scale_count(4_000_037, 3001)
    samplers[1]._backend = CudaBackend(0, OTHER_TUNING)
    actual, expected = (SLAB.simulate(x, count, progress=False) for x in samplers)
    assert actual.step_count == expected.step_count, "the step counts differ"
    for name in SLAB.tallies:
        np.testing.assert_array_equal(actual[name].value, expected[name].value, name)
        np.testing.assert_array_equal(actual[name].stderr, expected[name].stderr, name)


def check_final_states(dtype):
    actual, expected = (
        create_sampler(dtype, device).sample_walks(SLAB.start, SLAB.step, scale_count(200_003))
        for device in ("cuda", "numpy")
    )
    for name in expected:
        fraction = np.isclose(gs.asnumpy(actual[name]), expected[name], 1e-3, 1e-3).mean()
        assert fraction >= MIN_AGREEING_FRACTION, f"only {fraction:.1%} of {name} agree with NumPy"


def check_histogram(dtype):
    count = scale_count(4_000_037, 20_011)
    actual = compute_histogram(create_sampler(dtype), count)
    samples = gs.asnumpy(create_sampler(dtype).sample(gs.UniformSphere(), count))
    expected = np.histogram(samples[:, 2], actual.edges)[0]
    # A sample within rounding of an edge may fall in either bin.
    np.testing.assert_allclose(actual.value * count, expected, 0, 2)
    assert round((actual.value.sum() + actual.outside.value) * count) == count, "samples were lost"


def check_large_grid(dtype):
    """Most cells are beyond shared memory."""
    case, count = build_cube60(bins=20), scale_count(2000, 40)
    actual, expected = (
        case.simulate(create_sampler(dtype, device), count, progress=False)["absorbed"].value
        for device in ("cuda", "numpy")
    )
    error = abs(actual - expected).sum() / expected.sum()
    assert error < 0.05, f"{error:.1%} of the tally differs from NumPy's"


def simulate_endless_walks(dtype, max_steps):
    def start(p, rng):
        p.x = 0.0

    def step(p, rng, tallies):
        p.x += rng.random()
        tallies.total.add(p.x)
        p.stop(p.x < 0)

    options = {"tallies": {"total": gs.Tally()}, "max_steps": max_steps, "progress": False}
    create_sampler(dtype).simulate_walks(start, step, 10**12, **options)


def check_max_steps(dtype, max_steps=MAX_STEPS):
    try:
        simulate_endless_walks(dtype, max_steps)
    except ValueError as error:
        if "max_steps" in str(error):
            return
        raise
    raise AssertionError("an endless walk raised no error")


def check_interrupt(dtype):
    """It follows `check_max_steps`, which compiles the kernel, so the interrupt meets a launch."""
    delay = 0.5
    timer, start = threading.Timer(delay, _thread.interrupt_main), time.monotonic()
    try:
        timer.start()
        simulate_endless_walks(dtype, 2 * 10**8)
    except KeyboardInterrupt:
        latency = time.monotonic() - start - delay
    finally:
        timer.cancel()
    assert latency < 1, f"Ctrl-C took {latency:.1f} s"
    check_max_steps(dtype)


CHECKS = {
    "slab": check_slab,
    "launch shapes": check_launch_shapes,
    "final states": check_final_states,
    "histogram": check_histogram,
    "large grid": check_large_grid,
    "max_steps": check_max_steps,
}
if not EMULATED:  # An emulated launch cannot be interrupted.
    CHECKS["Ctrl-C"] = check_interrupt


def exercise_loops(dtype):
    """Run each path of kernels/loop.cu at sizes that suit compute-sanitizer."""
    sampler = create_sampler(dtype)
    SLAB.simulate(sampler, scale_count(20_011), progress=False)
    sampler.sample_walks(SLAB.start, SLAB.step, scale_count(1001))
    build_cube60(bins=20).simulate(sampler, 33, progress=False)
    compute_histogram(sampler, scale_count(50_021))
    check_max_steps(dtype, 200)
