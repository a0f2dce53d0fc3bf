"""The product's CUDA sources, and NVRTC to compile them, with no GPU."""

import re
from typing import NamedTuple

import gpusample as gs
from gpusample.backends.base import CompiledBackend, KernelType
from gpusample.backends.cuda import source
from gpusample.backends.cuda.tuning import Tuning

ARCHITECTURES = (75, 80, 89, 90, 100, 120)
CORE_DISTRIBUTIONS = ("sphere", "hemisphere", "cosine", "rotation")


class _KernelLaunched(Exception):
    pass


class _RecordingBackend(CompiledBackend):
    name, max_chunk_size, initial_task_size = "recorder", 2**16, 2**16
    loop_lane_count = 2**10

    def launch_fill(self, bound, sample_range, out):
        raise _KernelLaunched(KernelType.FILL, bound.kernel)

    def launch_reduce(self, bound, sample_range, node_length):
        raise _KernelLaunched(KernelType.REDUCE, bound.kernel)

    def compile_loop(self, loop):
        pass

    def launch_loop(self, loop, bound, origin, count, outputs):
        raise _KernelLaunched(None, loop)


def capture_kernel(call, **options):
    """Return the kernel type and the kernel that `call(sampler)` would launch first.

    A loop has the type None.
    """
    sampler = gs.Sampler(0, **options)
    sampler._backend = _RecordingBackend()
    try:
        call(sampler)
    except _KernelLaunched as launch:
        return launch.args
    raise AssertionError("nothing was launched")


def capture_source(call, **options):
    kernel_type, kernel = capture_kernel(call, **options)
    if kernel_type is None:
        return source.build_loop_source(kernel, Tuning())
    return source.build_kernel_source(kernel_type, kernel, Tuning())


class CompiledKernel(NamedTuple):
    cubin: bytes
    register_count: int
    shared_bytes: int
    spilled_bytes: int


def compile_offline(code, architecture, options=source.COMPILE_OPTIONS):
    """Compile with the options that CuPy adds to ours."""
    from cupy.cuda import nvrtc

    flags = (*options, "-ftz=true", f"-arch=sm_{architecture}", "--ptxas-options=-v")
    flags += ("--device-as-default-execution-space",)
    if nvrtc.getVersion() >= (12, 9):  # A hit in NVRTC's cache would leave the log empty.
        flags += ("--no-cache",)
    program = nvrtc.createProgram(code, "kernel.cu", (), ())
    try:
        try:
            nvrtc.compileProgram(program, flags)
        except nvrtc.NVRTCError:
            raise RuntimeError(nvrtc.getProgramLog(program)) from None
        # CuPy drops the cubin's last byte, without which the disassembler rejects it.
        cubin, log = nvrtc.getCUBIN(program) + b"\0", nvrtc.getProgramLog(program)
    finally:
        nvrtc.destroyProgram(program)
    return CompiledKernel(
        cubin,
        max(map(int, re.findall(r"Used (\d+) registers", log))),
        max(map(int, re.findall(r"(\d+) bytes smem", log)), default=0),
        sum(map(int, re.findall(r"(\d+) bytes spill stores", log))),
    )
