"""Dividing the host's array operations on a large tally among threads. NumPy releases the GIL."""

from collections.abc import Callable

from gpusample.backends.cpu import pool


def map_slices[R](
    function: Callable[[slice], R], length: int, step: int, thread_count: int
) -> list[R]:
    """Return `function(slice)` for each slice of `step` indices in [0, length), in order."""
    results: dict[int, R] = {}

    def run_slice(start: int) -> None:
        results[start] = function(slice(start, min(start + step, length)))

    starts = range(0, length, step)
    pool.parallel_for(run_slice, starts, min(thread_count, len(starts)))
    return [results[start] for start in starts]
