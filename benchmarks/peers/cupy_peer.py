"""CuPy: as array code, under `cupy.fuse`, and as a hand-written kernel."""

from pathlib import Path

import numpy as np

from benchmarks.peers.formulas import compute_components, count_draws
from gpusample.util import arrays
from tests.support.offline import CORE_DISTRIBUTIONS

_BLOCK_SIZE, _BLOCKS_PER_MULTIPROCESSOR = 256, 8


def _create_generator(name):
    cupy = arrays.load_cupy()
    return cupy.random.Generator(getattr(cupy.random, name)(1))


def make_cupy_sampler(name, n, dtype, generator="XORWOW"):
    cupy, rng = arrays.load_cupy(), _create_generator(generator)
    return lambda: cupy.stack(
        compute_components(cupy, name, rng.random((count_draws(name), n), dtype)), -1
    )


def build_fused_source(name, dtype, use_curand):
    macros = {
        "FLOAT_TYPE": "float" if dtype == "float32" else "double",
        "DISTRIBUTION": CORE_DISTRIBUTIONS.index(name),
        "USE_CURAND": int(use_curand),
    }
    header = "".join(f"#define {macro} {value}\n" for macro, value in macros.items())
    return header + Path(__file__).with_name("fused.cu").read_text()


def make_fused_sampler(name, n, dtype, use_curand):
    """Return a job of one kernel, whose generator is cuRAND's Philox or an inlined PCG32."""
    cupy, options = arrays.load_cupy(), ()
    if use_curand:
        from cuda.pathfinder import find_nvidia_header_directory

        options = (f"-I{find_nvidia_header_directory('curand')}",)
    kernel = cupy.RawKernel(build_fused_source(name, dtype, use_curand), "fused", options)
    multiprocessor_count = cupy.cuda.Device().attributes["MultiProcessorCount"]
    block_count = min(-(-n // _BLOCK_SIZE), _BLOCKS_PER_MULTIPROCESSOR * multiprocessor_count)

    def draw_samples():
        out = cupy.empty((n, 4 if name == "rotation" else 3), dtype)
        kernel((block_count,), (_BLOCK_SIZE,), (out, np.uint64(n)))
        return out

    return draw_samples


def make_fused_integrator(f, name, n, dtype):
    cupy, rng = arrays.load_cupy(), _create_generator("XORWOW")
    evaluate = cupy.fuse(lambda first, second: f(cupy, name, (first, second)))
    return lambda: float(evaluate(*rng.random((2, n), dtype)).mean())


def make_fused_function(formula, *inputs):
    """Return a job that applies `formula` to the columns of `inputs`, and does not stack them."""
    cupy = arrays.load_cupy()
    function = cupy.fuse(lambda *columns: formula(cupy, *columns))
    columns = [array[:, i] for array in inputs for i in range(array.shape[1])]
    return lambda: function(*columns)
