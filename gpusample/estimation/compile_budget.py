"""Deciding whether a traced kernel is worth its compile time."""

import functools
from collections.abc import Callable

from gpusample.backends.base import Backend
from gpusample.kernel.signature import Kernel
from gpusample.util.interruption import run_interruptibly

#: Modelled compile times. Up to the first, any job is fused; above the last, none is.
_FREE_COMPILE_SECONDS, _MAX_COMPILE_SECONDS = 3.0, 60.0


@functools.lru_cache(64)
def _count_instructions(kernel: Kernel) -> int:
    nodes, outputs = kernel.program
    return sum(node.op.cost for node in nodes) + 4 * len(outputs)


class CompileBudget:
    def __init__(self, kernel: Kernel, backend: Backend) -> None:
        self._kernel, self._backend = kernel, backend
        # LLVM and NVRTC both take about this long, and are quadratic in a long basic block.
        self._instruction_count = count = _count_instructions(kernel)
        self._compile_seconds = 4e-4 * count + 1e-7 * count**2
        self._compiles_slowly = self._compile_seconds > 1

    def find_fallback_reason(self, subject: str, sample_count: int) -> str | None:
        """Return why `subject` should run on arrays although it traces, or None to compile it."""
        backend = self._backend
        if not backend.compiles_kernels:
            return f"device={backend.name!r} compiles nothing"
        array_seconds = sample_count * self._instruction_count / backend.array_throughput
        limit = min(max(_FREE_COMPILE_SECONDS, array_seconds), _MAX_COMPILE_SECONDS)
        if self._compile_seconds <= limit:
            return None
        return (
            f"{subject} has {len(self._kernel.program.nodes):,} operations, which would take about "
            f"{self._compile_seconds:.0f} s to compile for {sample_count:,} samples"
        )

    def compile_once(self, compile_kernel: Callable[[], object]) -> None:
        """If compiling is slow, do it now, in a way that Ctrl-C can interrupt."""

        def compile_on_device() -> None:
            with self._backend.use_device():
                compile_kernel()

        if self._compiles_slowly:
            self._compiles_slowly = False
            run_interruptibly(compile_on_device)
