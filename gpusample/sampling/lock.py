"""Mutual exclusion for a sampler, between threads and across forks."""

import os
import threading


class SamplerLock:
    """Lets one call at a time use a sampler, and only in the process that owns it."""

    def __init__(self, owner_pid: int | None) -> None:
        self.owner_pid = owner_pid  # None for a spawned child that has not drawn yet
        self._lock, self._holder_thread_id = threading.Lock(), 0

    def __enter__(self) -> None:
        pid, thread_id = os.getpid(), threading.get_ident()
        if self.owner_pid not in (pid, None):
            raise RuntimeError(
                "this Sampler was inherited through a fork, so it would repeat the samples of "
                "other processes. Call sampler.spawn(k) before the workers start and give each "
                "one child, or make a Sampler with a seed of its own in each worker"
            )
        if self._holder_thread_id == thread_id:
            raise RuntimeError("an integrand cannot draw from the Sampler that is integrating it")
        self._lock.acquire()
        self.owner_pid, self._holder_thread_id = pid, thread_id

    def __exit__(self, *exception_info: object) -> None:
        self._holder_thread_id = 0
        self._lock.release()
