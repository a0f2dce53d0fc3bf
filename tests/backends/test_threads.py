"""The thread pool, and calls from threads and streams that a host program controls."""

import io
import os
import sys
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpusample as gs
from gpusample.backends.cpu import pool
from gpusample.backends.cpu.backend import _plan_batches
from tests.support.helpers import draw, run_python

SPHERE = gs.UniformSphere()


def test_each_batch_runs_once():
    batches = []
    pool.parallel_for(lambda x: (time.sleep(0.001), batches.append(x)), range(99), 6)
    assert sorted(batches) == [*range(99)]


@pytest.mark.parametrize("task_size", [1, 1000, 16384])
@pytest.mark.parametrize(("task_count", "thread_count"), [(1, 1), (7, 2), (5000, 1), (99_991, 16)])
def test_batches_cover_the_tasks_and_stay_interruptible(task_count, task_size, thread_count):
    batches = list(_plan_batches(task_count, task_size, thread_count))
    assert [task for batch in batches for task in batch] == [*range(task_count)]
    assert max(map(len, batches)) * task_size <= 2**21


@pytest.mark.parametrize("in_worker", [False, True])
def test_error_is_raised_after_all_threads_stop(in_worker):
    barrier, finished = threading.Barrier(3), []
    caller = threading.current_thread()

    def run(begin):
        barrier.wait(60)
        time.sleep(0.01 * begin)
        finished.append(begin)
        if (threading.current_thread() is not caller) == in_worker:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pool.parallel_for(run, range(3), 3)
    assert sorted(finished) == [0, 1, 2]


def test_tasks_run_in_caller_if_no_thread_can_start(monkeypatch):
    def fail_to_start(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(pool, "_get_pool", pool._ThreadPool)
    monkeypatch.setattr(threading.Thread, "start", fail_to_start)
    assert_array_equal(draw(SPHERE, 10**5, threads=4), draw(SPHERE, 10**5, threads=1))


SHUTDOWN_PROGRAM = """
import atexit, threading

def run():
    import gpusample as gs
    from gpusample import cli

    sampler = gs.Sampler(1, threads=3)
    print(sampler.mean(lambda d: 2, gs.UniformSphere(), 10**6, progress=True).value)
    print(cli.main("sample uniform-sphere -n 1e6 --seed 1 --threads 3 -o d.npy".split()))
    if "gpusample" in globals():  # Otherwise SciPy's own import fails.
        print(sampler.mean(lambda d: d.z, gs.Axial(lambda t: t), 10**5).interval()[1] < 0)

def run_after_main_thread():
    threading.main_thread().join()
    run()
"""


@pytest.mark.parametrize(
    "entry_point",
    [
        "threading.Thread(target=run_after_main_thread).start()",
        "import gpusample; threading.Thread(target=run_after_main_thread).start()",
        "import gpusample; atexit.register(run)",
    ],
)
def test_calls_after_the_main_thread_has_ended(tmp_path, entry_point):
    result = run_python("-c", SHUTDOWN_PROGRAM + entry_point, cwd=tmp_path)
    expected = ["2.0", "0", "True"] if "gpusample" in entry_point else ["2.0", "0"]
    assert result.stdout.split() == expected, result.stderr
    assert_array_equal(np.load(tmp_path / "d.npy"), draw(SPHERE, 10**6))


class WriteOnlyStream:
    def write(self, text):
        return len(text)


def create_closed_stream():
    with io.StringIO() as stream:
        return stream


@pytest.mark.parametrize("progress", [None, True, False])
@pytest.mark.parametrize("stream", [WriteOnlyStream(), create_closed_stream(), None])
def test_any_standard_error_stream_is_accepted(monkeypatch, stream, progress):
    monkeypatch.setattr(sys, "stderr", stream)
    assert gs.Sampler(1).mean(lambda d: 2, SPHERE, 10**5, progress=progress).value == 2


@pytest.mark.skipif(sys.platform != "linux", reason="it needs sched_setaffinity")
def test_pool_threads_use_the_callers_other_cores():
    allowed, barrier, caller = os.sched_getaffinity(0), threading.Barrier(2), threading.get_ident()
    worker_cores = []

    def run_tasks(index):
        barrier.wait(30)  # Each thread takes one task.
        if threading.get_ident() != caller:
            worker_cores.append(os.sched_getaffinity(0))

    for _ in range(5):  # A thread that is new in one call has its cores set in the next.
        pool.parallel_for(run_tasks, range(2), 2)
    cores = min(worker_cores, key=len)
    assert cores <= allowed == os.sched_getaffinity(0)
    assert len(cores) == max(len(allowed) - 1, 1)
