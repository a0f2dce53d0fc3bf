"""The dtypes of the benchmarks, and their size, which is tiny on the emulator."""

import os

EMULATE_VARIABLE = "GPUSAMPLE_EMULATE"
EMULATED = bool(os.environ.get(EMULATE_VARIABLE))
DTYPES = ("float32", "float64")


def scale_count(count, limit=300):
    return min(count, limit) if EMULATED else count


def select_cases(cases):
    """Return all `cases`, or only the first on the emulator, where each compiles a kernel."""
    return list(cases)[: 1 if EMULATED else None]
