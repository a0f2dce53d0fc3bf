"""Mitsuba's warps, and formulas written by hand in Dr.Jit, its compiler.

Inputs and results are in Dr.Jit's own layout, one array for each component, which favours it.
"""

import math

import numpy as np

from benchmarks.peers.formulas import (
    compute_components,
    compute_normal_pair,
    count_draws,
    tabulate_cosine,
)

_SOBOL_KEYS = (0x9E3779B9, 0xBB67AE85)


class DrJit:
    """Dr.Jit under NumPy's names, for one dtype."""

    def __init__(self, dtype, gpu=False):
        import drjit as dr

        if not dr.has_backend(dr.JitBackend.CUDA if gpu else dr.JitBackend.LLVM):
            raise ImportError(f"Dr.Jit could not load its {'CUDA' if gpu else 'LLVM'} back end")
        self.dr, self.dtype, self.types = dr, dtype, dr.cuda.ad if gpu else dr.llvm.ad
        self.float_type = self.types.Float if dtype == "float32" else self.types.Float64
        self.sqrt, self.cbrt, self.floor, self.maximum = dr.sqrt, dr.cbrt, dr.floor, dr.maximum
        self.sin, self.cos, self.exp, self.log = dr.sin, dr.cos, dr.exp, dr.log
        self.copysign, self.where, self.log1p = dr.copysign, dr.select, lambda x: dr.log(1 + x)
        self._tables = {}

    def gather_neighbors(self, name, position):
        if name not in self._tables:
            self._tables[name] = self.float_type(tabulate_cosine(name, self.dtype))
        index = self.types.UInt32(position)
        return [self.dr.gather(self.float_type, self._tables[name], x) for x in (index, index + 1)]

    def draw_pcg32(self, n, count):
        rng = self.types.PCG32(n)
        draw = rng.next_float32 if self.dtype == "float32" else rng.next_float64
        return [draw() for _ in range(count)]

    def draw_philox(self, n, count):
        """Return two uniforms from Philox4x32 with 10 rounds, as gpusample and cuRAND use it."""
        counter = self.dr.arange(self.types.UInt32, n)
        rng = self.types.Philox4x32(self.dr.opaque(self.types.UInt64, 1), counter, iterations=10)
        block = rng.next_float32x4() if self.dtype == "float32" else rng.next_float64x2()
        return [block[i] for i in range(count)]

    def draw_sobol(self, n, count):
        """Return the first two Sobol dimensions, with a hash-based Owen scramble of 32 bits."""
        first = second = self.dr.arange(self.types.UInt32, n)
        # The second dimension's matrix is Pascal's triangle modulo 2.
        for shift in (1, 2, 4, 8, 16):
            second = second ^ (second >> shift & 0xFFFFFFFF // (2**shift + 1))
        uniforms = []
        for x, key in zip((first, second)[:count], _SOBOL_KEYS, strict=False):
            x = x ^ x * 0x3D20ADEA
            x = (x + key) * (key >> 16 | 1)
            x = x ^ x * 0x05526C56
            x = x ^ x * 0x53A22864
            uniforms.append(self.float_type(self.dr.brev(x)) * 2.0**-32)
        return uniforms

    def convert_columns(self, array):
        return [self.float_type(np.ascontiguousarray(column)) for column in array.T]

    def evaluate(self, components):
        self.dr.eval(components := tuple(components))
        self.dr.sync_thread()
        return components


def make_drjit_sampler(name, n, dtype, normals=None, *, sequence="pcg32", gpu=False):
    xp = DrJit(dtype, gpu)
    draw_uniforms = getattr(xp, f"draw_{sequence}")
    if name == "normal":  # Each pair of uniforms gives two samples. The first half is returned.
        return lambda: xp.evaluate(compute_normal_pair(xp, draw_uniforms(n // 2, 2)))[:1]
    axes = None if normals is None else xp.convert_columns(normals)
    return lambda: xp.evaluate(
        compute_components(xp, name, draw_uniforms(n, count_draws(name)), axes)
    )


def make_uncached_sampler(name, n, dtype):
    """As `make_drjit_sampler`, but each job first frees the memory that Dr.Jit would reuse."""
    dr, draw_samples = DrJit(dtype).dr, make_drjit_sampler(name, n, dtype)
    return lambda: (dr.flush_malloc_cache(), draw_samples())[1]


def load_mitsuba():
    import mitsuba as mi

    mi.set_variant("llvm_ad_rgb")
    return mi


def make_mitsuba_sampler(name, n, dtype, normals=None):
    """Mitsuba's warps are built for float32 only."""
    xp, mi = DrJit(dtype), load_mitsuba()
    warp = {
        "sphere": mi.warp.square_to_uniform_sphere,
        "hemisphere": mi.warp.square_to_uniform_hemisphere,
        "cosine": mi.warp.square_to_cosine_hemisphere,
        "cosine by sum": mi.warp.square_to_cosine_hemisphere,
        "cone": lambda u: mi.warp.square_to_uniform_cone(u, math.cos(0.37)),
        "von Mises-Fisher": lambda u: mi.warp.square_to_von_mises_fisher(u, 11.0),
    }.get(name)
    if warp is None or dtype != "float32":
        return None
    axes = None if normals is None else mi.Vector3f(*xp.convert_columns(normals))

    def draw_samples():
        local = warp(mi.Point2f(*xp.draw_pcg32(n, 2)))
        return xp.evaluate(local if axes is None else mi.Frame3f(axes).to_world(local))

    return draw_samples


def make_drjit_integrator(f, name, n, dtype, *, sequence="pcg32", gpu=False):
    xp = DrJit(dtype, gpu)
    draw_uniforms = getattr(xp, f"draw_{sequence}")
    return lambda: xp.dr.sum(f(xp, name, draw_uniforms(n, 2)))[0] / n


def make_drjit_function(formula, *arrays):
    """Return a job that applies `formula` to the columns of `arrays`, which are converted first."""
    xp = DrJit(arrays[0].dtype.name)
    columns = [column for array in arrays for column in xp.convert_columns(array)]
    return lambda: xp.evaluate(formula(xp, *columns))
