"""Waiting for a long kernel, and stopping it after Ctrl-C."""

import time
from collections.abc import Callable
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

_CUDA_ERROR_NOT_READY = 600
_MAX_POLL_SECONDS = 0.01
_SLEEP_FRACTION = 1 / 64  # of the time waited so far, which bounds the relative overhead


def _wait_for_stream(cupy: ModuleType, on_poll: Callable[[], None] = lambda: None) -> None:
    """Poll, because Python handles no signal during `synchronize`."""
    event, start = cupy.cuda.get_current_stream().record(), time.monotonic()
    # `event.done` would stay False forever after a device error, which the next call raises.
    while cupy.cuda.runtime.eventQuery(event.ptr) == _CUDA_ERROR_NOT_READY:
        on_poll()
        time.sleep(min((time.monotonic() - start) * _SLEEP_FRACTION, _MAX_POLL_SECONDS))


def run_abortable(cupy: ModuleType, launch: Callable[[], None], flag: NDArray[np.uint64]) -> None:
    """Launch a kernel that ends once `flag` is set, and wait. On any exception, set `flag`."""
    try:
        launch()
        _wait_for_stream(cupy)
    except BaseException:
        # A copy on another stream overlaps the kernel. A fill would queue for a multiprocessor.
        stream, one = cupy.cuda.Stream(non_blocking=True), np.ones(1, np.uint64)

        def set_flag() -> None:
            flag.set(one, stream)  # type: ignore[attr-defined]
            stream.synchronize()

        # On every poll, since the current stream may not have zeroed the flag yet.
        _wait_for_stream(cupy, set_flag)
        raise
