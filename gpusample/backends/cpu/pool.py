"""The thread pool that runs a call's tasks."""

import ctypes
import functools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import SimpleQueue

# SciPy, which is imported on first use, needs this module, whose import fails after the main
# thread has ended.
with suppress(RuntimeError):
    import concurrent.futures.thread  # noqa: F401


class _ThreadPool:
    """Daemon threads, started when none is idle.

    `ThreadPoolExecutor` can be neither imported nor used once the main thread has ended.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], object], Future[None]]] = SimpleQueue()
        self._idle_threads = threading.Semaphore(0)
        self._thread_ids: list[int] = []
        self._affinity: tuple[int, set[int]] = 0, set()  # the thread count and their cores

    def avoid_current_core(self) -> None:
        """Keep the pool's threads on this thread's other cores.

        Linux often wakes a thread on its waker's core, where it then waits for milliseconds.
        """
        cores = os.sched_getaffinity(0)
        cores = cores - {_load_libc().sched_getcpu()} or cores
        if self._affinity != (affinity := (len(self._thread_ids), cores)):
            self._affinity = affinity
            with suppress(OSError):  # A sandbox may forbid it, and it only affects speed.
                for thread_id in self._thread_ids:
                    os.sched_setaffinity(thread_id, cores)

    def submit(self, function: Callable[[], object]) -> Future[None]:
        future: Future[None] = Future()
        if not self._idle_threads.acquire(blocking=False):
            try:
                threading.Thread(target=self._serve_jobs, name="gpusample", daemon=True).start()
            except RuntimeError:  # The interpreter is exiting, or the process has too many threads.
                function()
                future.set_result(None)
                return future
        self._jobs.put((function, future))
        return future

    def _serve_jobs(self) -> None:
        self._thread_ids.append(threading.get_native_id())
        while True:
            _run_job(*self._jobs.get())
            self._idle_threads.release()


def _run_job(function: Callable[[], object], future: Future[None]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            function()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)


_get_pool = functools.cache(_ThreadPool)
_load_libc = functools.cache(lambda: ctypes.PyDLL(None))
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_get_pool.cache_clear)


def submit(function: Callable[[], object]) -> Future[None]:
    """Run `function` in another thread, or at once in this one if no thread can start."""
    return _get_pool().submit(function)


def parallel_for[T](
    run_batch: Callable[[T], None],
    batches: Iterable[T],
    thread_count: int,
    stop_event: threading.Event | None = None,
) -> None:
    """Call `run_batch` for each of `batches`, on `thread_count` threads including this one.

    No thread is still running when this returns, or when Ctrl-C interrupts it. No batch starts once
    `stop_event` is set, as it is by an exception here, and a long `run_batch` should poll it.
    """
    pending, functions = deque(batches), [run_batch]

    def run_batches() -> None:
        while not (stop_event and stop_event.is_set()):
            try:
                batch = pending.popleft()
            except IndexError:
                return
            functions[0](batch)

    if thread_count > 1 and sys.platform == "linux":
        _get_pool().avoid_current_core()
    futures = []
    try:
        for _ in range(thread_count - 1):
            futures.append(submit(run_batches))
        run_batches()
        for future in futures:
            if not future.cancel():
                future.result()
        functions.clear()  # A pool thread may still hold its job, which must not keep the output.
    except BaseException:
        pending.clear()
        if stop_event:
            stop_event.set()
        wait([future for future in futures if not future.cancel()])
        raise
