"""gpusample on a GPU against CuPy, PyTorch, JAX and Dr.Jit, each fused or compiled where it can be.

The bandwidth limit is a plain fill of the same size. Each peer's output is checked, and a peer that
fails is reported and omitted.
"""

import math
import os
import sys
from functools import partial

import numpy as np

import gpusample as gs
from benchmarks import peer_checks, workload
from benchmarks.peers import cupy_peer, drjit_peer, formulas, jax_peer, torch_peer
from benchmarks.peers.integrals import INTEGRALS, make_integral_check
from benchmarks.records import record_outcome
from benchmarks.suites import run_suites
from benchmarks.timing import (
    Table,
    build_peer_jobs,
    make_cold_start_jobs,
    make_process_job,
)
from benchmarks.workload import EMULATED, scale_count, select_cases
from gpusample.util import arrays
from tests.support import offline
from tests.support.distributions import build_distributions

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if EMULATED:
    from benchmarks.emulation import install_emulator

    install_emulator()

CORE_DISTRIBUTIONS = select_cases(offline.CORE_DISTRIBUTIONS)
DTYPES = select_cases(workload.DTYPES)
LARGE_COUNT = scale_count(10**8)
SEQUENCES = ("philox", "sobol")
BANDWIDTH_COUNTS = (10**7 + 1, 2**27, 10**9 - 3)
BUDGET_SECONDS = 0.1  # per job
SAMPLERS = {
    "CuPy, XORWOW": cupy_peer.make_cupy_sampler,
    "CuPy, Philox": partial(cupy_peer.make_cupy_sampler, generator="Philox4x3210"),
    "CuPy, fused with PCG32": partial(cupy_peer.make_fused_sampler, use_curand=False),
    "CuPy, fused with cuRAND": partial(cupy_peer.make_fused_sampler, use_curand=True),
    "PyTorch": partial(torch_peer.make_torch_sampler, is_compiled=False),
    "torch.compile": partial(torch_peer.make_torch_sampler, is_compiled=True),
    "JAX": jax_peer.make_jax_sampler,
    "Dr.Jit": partial(drjit_peer.make_drjit_sampler, gpu=not EMULATED),
}
INTEGRATORS = {
    "cupy.fuse": cupy_peer.make_fused_integrator,
    "torch.compile": torch_peer.make_compiled_integrator,
    "JAX": jax_peer.make_jax_integrator,
    "Dr.Jit": partial(drjit_peer.make_drjit_integrator, gpu=not EMULATED),
}
FUNCTIONS = {
    "cupy.fuse": cupy_peer.make_fused_function,
    "torch.compile": torch_peer.make_compiled_function,
}


def synchronize():
    arrays.load_cupy().cuda.get_current_stream().synchronize()  # PyTorch's default stream too


def make_fill_jobs(shape, dtype):
    """Return CuPy's two plain fills. The faster one defines the bandwidth limit."""
    cupy, jobs = arrays.load_cupy(), {}
    with record_outcome("a plain fill", peer=True):
        out = cupy.empty(shape, dtype)
        vectors = out.ravel()[: out.size // 4 * 4].view(np.complex128)
        jobs["memset"] = lambda: out.data.memset_async(1, out.nbytes)
        jobs["fill"] = lambda: vectors.fill(1)
    return jobs


def exit_if_context_is_corrupt():
    """After a fault in a peer's kernel every CUDA call fails. Do not blame that on gpusample."""
    try:
        synchronize()
    except RuntimeError as error:
        sys.exit(f"a peer corrupted the CUDA context: {error}")


def _build_and_run(factory, *arguments):
    try:
        job = factory(*arguments)
        job()
    finally:
        exit_if_context_is_corrupt()
    return job


def build_gpu_jobs(factories, *arguments):
    """As `build_peer_jobs`, and run each job once, so that a fault is attributed to its peer."""
    synchronize()  # An earlier fault of gpusample must not surface in a peer.
    arrays.load_cupy().get_default_memory_pool().free_all_blocks()  # for the other libraries
    factories = {name: partial(_build_and_run, factory) for name, factory in factories.items()}
    return build_peer_jobs(factories, *arguments)


def make_copy_jobs(source):
    target = arrays.load_cupy().empty_like(source)
    return {"copy": lambda: target.data.copy_from_device_async(source.data, source.nbytes)}


def fits_in_memory(shape, dtype):
    """Whether the GPU holds the output arrays of both gpusample and the peer."""
    capacity = arrays.load_cupy().cuda.runtime.getDeviceProperties(0)["totalGlobalMem"]
    return 2 * math.prod(shape) * np.dtype(dtype).itemsize < 0.8 * capacity


def compare_sampling(table, label, sampler, name, n, factories=SAMPLERS):
    dtype = sampler.dtype.name
    job = partial(sampler.sample, build_distributions()[name], n)
    check = peer_checks.make_sample_check(name, dtype)
    table.compare(label, dtype, job, build_gpu_jobs(factories, name, n, dtype), check)


def compare_integral(table, label, sampler, factories=INTEGRATORS, repeat_counts=(1,)):
    """A peer is called `repeat_count` times, and gpusample takes as many samples in one call."""
    (name, integrand, peer_integrand), dtype = INTEGRALS[label], sampler.dtype.name
    integrate = partial(sampler.integrate, integrand, build_distributions()[name], progress=False)
    check = make_integral_check(name, integrate(LARGE_COUNT))
    jobs = build_gpu_jobs(factories, peer_integrand, name, LARGE_COUNT, dtype)
    for count in repeat_counts:
        n = count * LARGE_COUNT
        repeated = {x: lambda job=job: [job() for _ in range(count)][-1] for x, job in jobs.items()}
        table.compare(f"{label}, {n:.0e}", dtype, partial(integrate, n), repeated, check)


def create_table(title):
    return Table(title, synchronize, BUDGET_SECONDS)


def create_samplers(**options):
    return [(dtype, gs.Sampler(1, device="cuda", dtype=dtype, **options)) for dtype in DTYPES]


def measure_core():
    table = create_table("The four main distributions, 10^8 samples")
    for name in CORE_DISTRIBUTIONS:
        for _, sampler in create_samplers():
            compare_sampling(table, name, sampler, name, LARGE_COUNT)
    return table


def measure_bandwidth():
    table = create_table("Against a plain fill, 10^8 samples")
    distributions = build_distributions()
    cases = [
        (name, distribution, LARGE_COUNT, {})
        for name, distribution in select_cases(distributions.items())
    ]
    cases += [
        (f"sphere by `{x}`", distributions["sphere"], LARGE_COUNT, {"sequence": x})
        for x in SEQUENCES
    ]
    cases += [
        (f"sphere, {n:,}", distributions["sphere"], n, {})
        for n in map(scale_count, BANDWIDTH_COUNTS)
    ]
    for name, distribution, n, options in cases:
        for dtype, sampler in create_samplers(**options):
            if fits_in_memory(shape := (n, *distribution.event_shape), dtype):
                jobs = make_fill_jobs(shape, dtype)
                table.compare(name, dtype, lambda: sampler.sample(distribution, n), jobs)
                del jobs  # It holds the peer's array.
    return table


def measure_axes():
    table = create_table("An axis for each of 10^8 samples, against a copy of the axes")
    for dtype, sampler in create_samplers():
        normals = sampler.sample(gs.UniformSphere(), LARGE_COUNT)
        copy = make_copy_jobs(normals)
        for name, distribution in select_cases(build_distributions(normals).items()):
            table.compare(name, dtype, lambda: sampler.sample(distribution), copy)
        table.compare(
            "cosine, constructed and validated in each call",
            dtype,
            lambda: sampler.sample(gs.CosineHemisphere(axis=normals)),
            copy,
        )
    return table


def measure_sizes():
    table, sphere = create_table("Smaller calls"), gs.UniformSphere()
    for n in select_cases((1, 1000, 100_003, 2**20, 10**7)):
        for _, sampler in create_samplers():
            compare_sampling(table, f"sphere, {n:,}", sampler, "sphere", n)
    for dtype, sampler in create_samplers():
        jobs = build_gpu_jobs(SAMPLERS, "sphere", 1000, dtype)
        table.compare(
            "sphere, 1,000, waiting for each call",
            dtype,
            lambda: (sampler.sample(sphere, 1000), synchronize()),
            {name: lambda job=job: (job(), synchronize())[0] for name, job in jobs.items()},
            peer_checks.make_sample_check("sphere", dtype),
        )
    return table


def measure_integrals():
    table = create_table("Integrals")
    for label in select_cases(INTEGRALS):
        for _, sampler in create_samplers():
            compare_integral(table, label, sampler, repeat_counts=(1, scale_count(100, 2)))
    return table


def measure_batches():
    table = create_table("Batches, against one integral of equal size")
    cosine = gs.CosineHemisphere()

    def f(d, a):
        return (a + d.x) ** 2 * d.z

    for shape in select_cases(((10**6, 10**2), (10**5, 10**3), (10**5, 10**5), (10, 10**9))):
        row_count, n = (scale_count(count, 20) for count in shape)
        for dtype, sampler in create_samplers():
            args = (np.linspace(0, 1, row_count),)
            table.compare(
                f"{row_count:,} rows of {n:,}",
                dtype,
                lambda: sampler.mean(f, cosine, n, args=args, progress=False),
                {
                    "one row": lambda: sampler.mean(
                        f, cosine, row_count * n, args=0.5, progress=False
                    )
                },
            )
    return table


def measure_functions():
    """The peers neither validate nor normalize their inputs."""
    table, cupy = create_table("Functions of arrays"), arrays.load_cupy()
    cosine, fisher = gs.CosineHemisphere(), gs.VonMisesFisher(11, axis=(0.6, 0, 0.8))

    def evaluate_bessel(d):
        return cupy.i0(3 * cupy.asarray(d.x))

    for n in select_cases((1000, LARGE_COUNT)):
        for dtype, sampler in create_samplers():
            u, q = sampler.sample(gs.UnitCube(2), n), sampler.sample(gs.UniformRotation(), n)
            d = fisher.warp(u)
            for function, formula, inputs in (
                (cosine.warp, formulas.warp_cosine, (u,)),
                (fisher.pdf, formulas.evaluate_fisher_density, (d,)),
                (gs.rotate, formulas.rotate_vector, (q, d)),
            ):
                job, jobs = partial(function, *inputs), build_gpu_jobs(FUNCTIONS, formula, *inputs)
                check = peer_checks.make_value_check(job())
                table.compare(f"`{function.__name__}`, {n:,}", dtype, job, jobs, check)
            job = partial(sampler.mean, evaluate_bessel, cosine, n, progress=False)
            draw_samples, estimate = cupy_peer.make_cupy_sampler("cosine", n, dtype), job()
            table.compare(
                f"an untraced integral, {n:,}",
                dtype,
                job,
                {"CuPy": lambda: float(cupy.i0(3 * draw_samples()[:, 0]).mean())},
                peer_checks.make_mean_check(estimate.value, estimate.stderr),
            )
    return table


def measure_startup():
    table = Table(
        "From a cold start, with the kernels in CuPy's cache", budget_seconds=BUDGET_SECONDS
    )
    code = "x = cupy.random.default_rng(1).standard_normal((1000, 3))"
    code += "; (x / cupy.linalg.norm(x, axis=1)[:, None]).get()"
    # A new process has no emulator, so there the peer is only parsed and gpusample uses NumPy.
    cupy = make_process_job(
        "-c", f"compile({code!r}, '', 'exec')" if EMULATED else f"import cupy; {code}"
    )
    for label, job in make_cold_start_jobs("numpy" if EMULATED else "cuda").items():
        table.compare(label, "float64", job, {"CuPy": cupy})
    return table


# The peers never release GPU memory, so the suites that need the most run first.
SUITES = (
    measure_bandwidth,
    measure_axes,
    measure_batches,
    measure_startup,
    measure_functions,
    measure_core,
    measure_sizes,
    measure_integrals,
)

if __name__ == "__main__":
    sys.exit(run_suites(__doc__, SUITES))
