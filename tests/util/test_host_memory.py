"""Host results are aligned, and a pooled buffer is reused only when nothing refers to it."""

import multiprocessing
import pickle
import sys
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest

import gpusample as gs
from gpusample.backends.cpu import pool
from gpusample.util import host_memory
from gpusample.util.arrays import get_address
from tests.support.helpers import import_or_skip

SPHERE = gs.UniformSphere()
POOLED_COUNT = 50_000
BYTE = np.dtype(np.uint8)


@pytest.fixture
def sampler():
    host_memory.release_idle_buffers()
    return gs.Sampler(1, device="cpu", dtype="float64")


def reference_buffer(array):
    return weakref.ref(array.base._reference.buffer)


def test_address_matches_numpy():
    array = np.arange(12.0).reshape(4, 3)
    for view in (array, array[1:, ::-1], np.broadcast_to(array[2], (5, 3)), array[:0]):
        assert get_address(view) == view.ctypes.data


@pytest.mark.parametrize("size", [(), 0, 1, 7, 1000, POOLED_COUNT])
def test_results_are_aligned_plain_arrays(sampler, size):
    for _ in range(3):
        samples = sampler.sample(SPHERE, size)
        assert type(samples) is np.ndarray
        assert samples.size == 0 or samples.ctypes.data % 64 == 0
        samples.setflags(write=False)
        samples.setflags(write=True)
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(samples)), samples)


def test_released_buffer_is_reused(sampler):
    samples = sampler.sample(SPHERE, POOLED_COUNT)
    buffer = reference_buffer(samples)
    del samples
    assert np.shares_memory(sampler.sample(SPHERE, POOLED_COUNT - 100), buffer())


def test_job_that_no_thread_started_keeps_no_buffer(sampler, monkeypatch):
    jobs = []
    monkeypatch.setattr(pool, "submit", lambda job: jobs.append(job) or Future())
    samples = gs.Sampler(1, device="cpu", threads=2).sample(SPHERE, 2 * POOLED_COUNT)
    lease = weakref.ref(samples.base)
    del samples
    assert jobs
    assert lease() is None


def convert_with(module_name, convert):
    return lambda x: convert(import_or_skip(module_name), x)


@pytest.mark.parametrize(
    "make_view",
    [
        lambda x: x[10:][::2].T,
        lambda x: x.view(np.uint64).reshape(-1)[5:],
        lambda x: np.broadcast_to(x[3], (2, 3)),
        lambda x: np.frombuffer(x.data)[1:],
        lambda x: np.ndarray((9,), float, memoryview(x))[1:],
        lambda x: np.from_dlpack(x[1:]),
        lambda x: gs.Vec3(x).z,
        memoryview,
        convert_with("torch", lambda torch, x: torch.from_dlpack(x)[1:]),
        convert_with("torch", lambda torch, x: torch.from_numpy(x[1:])),
        convert_with("jax", lambda jax, x: jax.dlpack.from_dlpack(x.view(np.int32))),
        convert_with("jax", lambda jax, x: jax.device_put(x.view(np.int32))),
    ],
)
def test_live_view_is_never_overwritten(sampler, make_view):
    view = make_view(sampler.sample(SPHERE, POOLED_COUNT))
    expected = np.asarray(view).copy()
    for _ in range(2):
        sampler.sample(SPHERE, POOLED_COUNT)
    np.testing.assert_array_equal(np.asarray(view), expected)


@pytest.mark.parametrize("count", [1, 1000, POOLED_COUNT * 2])
def test_jax_shares_memory_of_results(count):
    jax = import_or_skip("jax")
    samples = gs.Sampler(1, device="cpu", dtype="float32").sample(SPHERE, count)
    for array in (samples, SPHERE.pdf(samples), SPHERE.pdf(samples)):
        assert jax.dlpack.from_dlpack(array).unsafe_buffer_pointer() == array.ctypes.data


def test_idle_memory_is_bounded(sampler):
    sizes = [2**20 * x for x in (1, 2, 30, 31, 32, 32, 32, 33, 300, 384, 385)]
    arrays = [host_memory.allocate_array((size,), BYTE) for size in sizes]
    buffers = list(map(reference_buffer, arrays[:-1]))
    while arrays:
        del arrays[0]
    assert [x().size >> 20 for x in buffers if x() is not None] == [31, 32, 32, 32, 384]
    host_memory.allocate_array((400 * 2**20,), BYTE)
    assert all(x() is None for x in buffers)


def test_threads_never_share_a_buffer(sampler):
    def write_and_verify(value):
        for _ in range(200):
            array = host_memory.allocate_array((2**20,), BYTE)[:: 2**12]
            array[:] = value
            host_memory.allocate_array((2**20,), BYTE)[:: 2**12] = 0
            assert (array == value).all()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as executor:
            list(executor.map(write_and_verify, range(1, 5)))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_writes_its_own_copy_of_an_idle_buffer(sampler):
    host_memory.allocate_array((2**20,), BYTE).fill(1)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: host_memory.allocate_array((2**20,), BYTE).fill(2)
    )
    child.start()
    child.join()
    assert child.exitcode == 0
    assert (host_memory.allocate_array((2**20,), BYTE) == 1).all()
