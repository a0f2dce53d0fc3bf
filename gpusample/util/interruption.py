"""Waiting for a long call into a C library in a way that Ctrl-C can interrupt."""

import atexit
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future


def _join_at_exit(thread: threading.Thread) -> None:
    """A normal exit would destroy the library's globals while the thread uses them.

    After an unhandled Ctrl-C, Python exits by the signal, which destroys nothing.
    """
    if not isinstance(getattr(sys, "last_exc", None), KeyboardInterrupt):
        thread.join()


def run_interruptibly(function: Callable[[], object]) -> None:
    """Call `function` on another thread. After Ctrl-C it finishes in the background."""
    if threading.current_thread() is not threading.main_thread():  # Only that one gets signals.
        function()
        return
    outcome: Future[object] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        outcome.result()
    except KeyboardInterrupt:
        atexit.register(_join_at_exit, thread)
        raise
