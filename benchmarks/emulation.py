"""Run the GPU benchmarks on the emulator, with the parts of CuPy that only their peers use."""

from types import SimpleNamespace

import cupy
import numpy as np

from gpusample.util import arrays
from tests.support.emulator import cupy as emulator
from tests.support.emulator import memory


def _get_numpy_function(name):
    """Wrap NumPy's `name` for emulated arrays. Raise if CuPy itself has no such function."""
    getattr(cupy, name)
    function = getattr(np, name)
    return lambda *args: memory.upload(np.asarray(function(*memory.unwrap(args))))


def _create_generator(bit_generator):
    generator = np.random.default_rng(bit_generator)
    return SimpleNamespace(random=lambda *args: memory.upload(generator.random(*args)))


_SINCOSPI_SOURCE = """
void sincospi(double x, double* s, double* c) { __builtin_sincos(3.141592653589793 * x, s, c); }
void sincospif(float x, float* s, float* c) {
    *s = __builtin_sin(3.141592653589793 * double(x));
    *c = __builtin_cos(3.141592653589793 * double(x));
}
"""


def _create_kernel(code, name, options=(), create=emulator.RawKernel):
    """The emulator has no cuRAND, so the fused peer always uses its other generator."""
    if "USE_CURAND" in code:
        code = _SINCOSPI_SOURCE + code.replace("#if USE_CURAND", "#if 0")
    return create(code, name, options)


def _fuse_function(function):
    """Return `function` unfused. Raise if CuPy itself has no `fuse`."""
    cupy.fuse(function)
    return function


def install_emulator():
    for name in ("memset_async", "copy_from_device_async"):
        getattr(cupy.cuda.MemoryPointer, name)
        setattr(memory.MemoryPointer, name, lambda self, source, size: None)
    memory.METHODS.add("fill")
    emulator.RawKernel, emulator.fuse = _create_kernel, _fuse_function
    emulator.random = SimpleNamespace(Generator=_create_generator)
    for name in ("XORWOW", "Philox4x3210"):
        getattr(cupy.random, name)
        setattr(emulator.random, name, np.random.SFC64)
    emulator.get_default_memory_pool = lambda: SimpleNamespace(free_all_blocks=lambda: None)
    emulator.cuda.set_allocator = lambda allocator: None
    emulator.__getattr__ = _get_numpy_function
    arrays.load_cupy = lambda: emulator
