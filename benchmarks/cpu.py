"""gpusample on the CPU against NumPy, SciPy, JAX, Mitsuba and Dr.Jit, with all cores allowed.

Times are medians, and include the allocation of the result, for which gpusample and Dr.Jit reuse
released memory. Each peer's output is checked first. Mitsuba and Dr.Jit need LLVM
(Debian's libllvm19).
"""

import itertools
import math
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import methodcaller
from types import SimpleNamespace

import numpy as np
from scipy import special, stats
from scipy.spatial.transform import Rotation

import gpusample as gs
from benchmarks import peer_checks
from benchmarks.peers import drjit_peer, formulas, jax_peer, numpy_peer
from benchmarks.peers.integrals import INTEGRALS, make_integral_check
from benchmarks.suites import run_suites
from benchmarks.timing import (
    Table,
    build_peer_jobs,
    format_duration,
    make_cold_start_jobs,
    make_process_job,
    measure_median_times,
)
from benchmarks.workload import DTYPES
from gpusample.backends.cpu.backend import count_usable_cores
from gpusample.backends.cpu.fill import FillTemplate
from gpusample.backends.cpu.jit import PROCESSOR
from gpusample.compiler.ops import Op
from gpusample.util.host_memory import release_idle_buffers
from tests.support import offline
from tests.support.distributions import build_distributions
from tests.support.offline import CORE_DISTRIBUTIONS

LARGE_COUNT = 10**7
NUMPY_SAMPLERS = {"NumPy": numpy_peer.make_numpy_sampler, "SciPy": numpy_peer.make_scipy_sampler}
#: For large fills these are the fastest peers, so the others run only in the main rows.
DRJIT_SAMPLERS = {
    "Mitsuba": drjit_peer.make_mitsuba_sampler,
    "Dr.Jit": drjit_peer.make_drjit_sampler,
}
ALL_SAMPLERS = NUMPY_SAMPLERS | {"JAX": jax_peer.make_jax_sampler} | DRJIT_SAMPLERS
INTEGRATORS = {
    "NumPy": numpy_peer.make_numpy_integrator,
    "JAX": jax_peer.make_jax_integrator,
    "Dr.Jit": drjit_peer.make_drjit_integrator,
}


def _create_sampler(dtype="float64", **options):
    return gs.Sampler(1, dtype=dtype, **{"device": "cpu"} | options)


def _compare_sampling(table, names, n, factories, label="{}", dtypes=DTYPES, **options):
    for name, dtype in itertools.product(names, dtypes):
        sampler = _create_sampler(dtype, **options)
        job = partial(sampler.sample, peer_checks.build_distribution(name), n)
        jobs = build_peer_jobs(factories, name, n, dtype)
        table.compare(
            label.format(name), dtype, job, jobs, peer_checks.make_sample_check(name, dtype)
        )


def measure_core():
    table = Table("The four main distributions, 10^7 samples")
    _compare_sampling(table, CORE_DISTRIBUTIONS, LARGE_COUNT, ALL_SAMPLERS)
    return table


def _count_operations(call, dtype):
    """Count the vector operations per sample in the kernel that `call(sampler)` launches."""
    program = FillTemplate(offline.capture_kernel(call, dtype=dtype)[1], PROCESSOR, True).program
    # A rare branch counts as one operation.
    free_ops = (Op.BITCAST, Op.NEGATIVE, Op.EXTRACT, Op.ASSUME_RANGE)
    return sum(bool(x.args) and x.op not in free_ops for x in program.nodes)


def _measure_operation_seconds():
    """Measure peak vector throughput: the time that one multiply adds to 10^7 float32 samples."""
    sampler = _create_sampler("float32")

    def make_job(length):  # Four independent chains hide the latency.
        return lambda: sampler.mean(
            lambda u: sum(math.prod([1 - u[0] / 2**i] * (length // 4)) for i in range(20, 24)),
            gs.UnitCube(1),
            3 * LARGE_COUNT,
        )

    times = measure_median_times({length: make_job(length) for length in (200, 400)}, 3)
    return (times[400] - times[200]) / (3 * 200)


def measure_lower_bounds():
    """Measure the unavoidable costs: page clearing, the generator and the formula's arithmetic."""
    print("\n### Lower bounds, 10^7 samples\n\n| Work | dtype | Time |\n|---|---|--:|")
    rows, distributions, float32_seconds = [], build_distributions(), _measure_operation_seconds()
    for dtype in DTYPES:
        sampler, out = _create_sampler(dtype), np.empty((LARGE_COUNT, 3), dtype)

        def touch_pages():
            with ThreadPoolExecutor(core_count := count_usable_cores()) as pool:
                pages = np.empty_like(out).ravel()[:: 4096 // out.itemsize]
                list(pool.map(lambda part: part.fill(0), np.array_split(pages, core_count)))

        jobs = {
            "the kernel clears the pages of a new (n, 3) array": touch_pages,
            "two draws per sample, and the mean of the second": lambda: sampler.mean(
                lambda u: u[1], gs.UnitCube(2), LARGE_COUNT
            ),
            "two draws per sample, and the mean of their sum": lambda: sampler.mean(
                sum, gs.UnitCube(2), LARGE_COUNT
            ),
        }
        times, operation_seconds = measure_median_times(jobs), float32_seconds * out.itemsize / 4
        times["one vector operation per sample"] = operation_seconds
        calls = {name: methodcaller("sample", x, 2) for name, x in distributions.items()}
        for name, (distribution_name, f, _) in INTEGRALS.items():
            calls[name] = methodcaller("integrate", f, distributions[distribution_name], 2)
        oriented = build_distributions(np.ones((2, 3), dtype))["cosine"]
        calls["cosine, an axis each"] = methodcaller("sample", oriented)
        for name, call in calls.items():
            count = _count_operations(call, dtype)
            times[f"{name}: {count} operations at that rate (modelled)"] = count * operation_seconds
        for label, seconds in times.items():
            print(f"| {label} | {dtype} | {format_duration(seconds)} |")
            rows.append({"work": label, "dtype": dtype, "seconds": seconds})
    return SimpleNamespace(rows=rows)


def measure_distributions():
    table = Table("The other distributions, 10^7 samples")
    names = [name for name in formulas.DISTRIBUTION_NAMES if name not in CORE_DISTRIBUTIONS]
    _compare_sampling(table, names, LARGE_COUNT, DRJIT_SAMPLERS)
    return table


def measure_axes():
    table = Table("An axis for each of 10^7 samples")
    for dtype in DTYPES:
        sampler = _create_sampler(dtype)
        normals = sampler.sample(gs.UniformSphere(), LARGE_COUNT)
        rows = [
            (name, name, partial(sampler.sample, distribution))
            for name, distribution in build_distributions(normals).items()
            if name in formulas.DISTRIBUTION_NAMES
        ]
        rows.append(
            (
                "cosine, constructed and validated in each call",
                "cosine",
                lambda: sampler.sample(gs.CosineHemisphere(axis=normals)),
            )
        )
        for label, name, job in rows:
            jobs = build_peer_jobs(DRJIT_SAMPLERS, name, LARGE_COUNT, dtype, normals)
            table.compare(
                label, dtype, job, jobs, peer_checks.make_sample_check(name, dtype, normals)
            )
    return table


def _compare_small_calls(table, n):
    _compare_sampling(table, ["sphere", "rotation"], n, ALL_SAMPLERS, f"{{}}, {n}", ["float64"])
    sampler, rng, axis = _create_sampler(), np.random.default_rng(1), (0.6, 0, 0.8)
    kappas = itertools.cycle(np.linspace(11, 11.01, 10**4).tolist())
    reference = sampler.sample(gs.VonMisesFisher(11, axis=axis), peer_checks.MAX_ROW_COUNT)
    table.compare(
        f"von Mises-Fisher with a new κ, {n}",
        "float64",
        lambda: sampler.sample(gs.VonMisesFisher(next(kappas), axis=axis), n),
        {"SciPy": lambda: stats.vonmises_fisher.rvs(axis, next(kappas), n, rng)},
        peer_checks.make_distribution_check(reference),
    )


def measure_sizes():
    table = Table("Other sizes")
    for n in (1, 1000):
        _compare_small_calls(table, n)
    for n in (100_003, 2**20):
        _compare_sampling(table, ["sphere"], n, ALL_SAMPLERS, f"{{}}, {n:,}")
    _compare_sampling(table, ["sphere"], 10**8, DRJIT_SAMPLERS, "{}, 10^8")
    for dtype in DTYPES:
        sampler, out = _create_sampler(dtype), np.empty((LARGE_COUNT, 3), dtype)
        table.compare(
            "sphere into `out=`, 10^7",
            dtype,
            partial(sampler.sample, gs.UniformSphere(), out=out),
            build_peer_jobs(DRJIT_SAMPLERS, "sphere", LARGE_COUNT, dtype),
            peer_checks.make_sample_check("sphere", dtype),
        )
        table.compare(
            "sphere into new pages, as in a first call, 10^7",
            dtype,
            lambda: (release_idle_buffers(), sampler.sample(gs.UniformSphere(), LARGE_COUNT)),
            build_peer_jobs(
                {"Dr.Jit": drjit_peer.make_uncached_sampler}, "sphere", LARGE_COUNT, dtype
            ),
            peer_checks.make_sample_check("sphere", dtype),
        )
    label, names = '{} on `device="numpy"`, 10^7', ["sphere", "rotation"]
    _compare_sampling(table, names, LARGE_COUNT, NUMPY_SAMPLERS, label, ["float64"], device="numpy")
    return table


def measure_sequences():
    table = Table("Other sequences, 10^7 samples")
    for sequence in ("philox", "sobol"):
        same_sequence = {
            f"Dr.Jit with {sequence}": partial(drjit_peer.make_drjit_sampler, sequence=sequence)
        }
        for suffix, factories in (("", same_sequence), (", against any generator", DRJIT_SAMPLERS)):
            label = f"{{}} by `{sequence}`{suffix}"
            _compare_sampling(table, ["sphere"], LARGE_COUNT, factories, label, sequence=sequence)
    return table


def _compare_integral(table, label, dtype, integral, factories, n=LARGE_COUNT, **options):
    name, integrand, peer_integrand = integral
    sampler = _create_sampler(dtype, **options)
    job = partial(sampler.integrate, integrand, build_distributions()[name], n)
    jobs = build_peer_jobs(factories, peer_integrand, name, n, dtype)
    table.compare(label, dtype, job, jobs, make_integral_check(name, job()))


def measure_integrals():
    table = Table("Integrals, 10^7 samples")
    for (name, integral), dtype in itertools.product(INTEGRALS.items(), DTYPES):
        _compare_integral(table, name, dtype, integral, INTEGRATORS)
    integral = INTEGRALS["cos³ by cosine"]
    _compare_integral(table, "cos³ by cosine, 1000", "float64", integral, INTEGRATORS, 1000)
    integral = (
        "hemisphere",
        lambda d: special.j0(3 * d.x),
        lambda xp, name, u: special.j0(3 * formulas.compute_components(xp, name, u)[0]),
    )
    factories = {"NumPy": numpy_peer.make_numpy_integrator}
    _compare_integral(table, "untraced (`scipy.special.j0`)", "float64", integral, factories)

    def evaluate_exponential(xp, name, u):
        x, y, _ = formulas.compute_components(xp, name, u)
        return xp.exp(x + 2 * y)

    integral = ("hemisphere", lambda d: np.exp(d.x + 2 * d.y), evaluate_exponential)
    factories = {"Dr.Jit with sobol": partial(drjit_peer.make_drjit_integrator, sequence="sobol")}
    label = "exp(x + 2y) by `sobol`, 2^24"
    _compare_integral(table, label, "float64", integral, factories, 2**24, sequence="sobol")
    return table


def measure_batches():
    table, sampler = Table("Batches, against one integral of equal size"), _create_sampler()

    def f(d, a):
        return (a + d.x) ** 2 * d.z

    for row_count, n in ((10**5, 10**3), (10, 10**8)):
        args = (np.linspace(0, 1, row_count),)
        table.compare(
            f"{row_count:,} rows of {n:,}",
            "float64",
            lambda: sampler.mean(f, gs.CosineHemisphere(), n, args=args, progress=False),
            {
                "one row": lambda: sampler.mean(
                    f, gs.CosineHemisphere(), row_count * n, args=(0.5,), progress=False
                )
            },
        )
    return table


def _make_numpy_function(formula, *arrays):
    return partial(formulas.apply_to_columns, np, formula, *arrays)


def measure_functions():
    """Only gpusample and SciPy validate or normalize their inputs."""
    table, sampler = Table("Functions of arrays", budget_seconds=0.3), _create_sampler()
    fisher, cosine = gs.VonMisesFisher(11, axis=(0.6, 0, 0.8)), gs.CosineHemisphere()
    scipy_fisher = stats.vonmises_fisher((0.6, 0, 0.8), 11)
    factories = {
        "NumPy": _make_numpy_function,
        "JAX": jax_peer.make_jax_function,
        "Dr.Jit": drjit_peer.make_drjit_function,
    }
    for n in (1, 1000, 10**5, LARGE_COUNT):
        u, d = sampler.sample(gs.UnitCube(2), n), sampler.sample(fisher, n)
        p, q = sampler.sample(gs.UniformRotation(), (2, n))
        scipy_p, scipy_q = (Rotation.from_quat(x, scalar_first=True) for x in (p, q))
        scipy_jobs = {
            "pdf": partial(scipy_fisher.pdf, d),
            "rotate": partial(scipy_q.apply, d),
            "compose": lambda: (scipy_p * scipy_q).as_quat(scalar_first=True),
        }
        for function, formula, inputs in (
            (cosine.warp, formulas.warp_cosine, (u,)),
            (fisher.pdf, formulas.evaluate_fisher_density, (d,)),
            (gs.rotate, formulas.rotate_vector, (q, d)),
            (gs.compose, formulas.multiply_quaternions, (p, q)),
        ):
            job, name = partial(function, *inputs), function.__name__
            jobs = build_peer_jobs(factories, formula, *inputs) | {"SciPy": scipy_jobs.get(name)}
            table.compare(
                f"`{name}`, {n:,}", "float64", job, jobs, peer_checks.make_value_check(job())
            )
    return table


def measure_startup():
    table = Table("From a cold start", budget_seconds=4)

    scipy_job = make_process_job(
        "-c", "from scipy.stats import uniform_direction as u; u.rvs(3, 1000, 1)"
    )
    for label, job in make_cold_start_jobs("cpu").items():
        table.compare(label, "float64", job, {"SciPy": scipy_job})
    for name in ("algebraic", "transcendental"):
        f = INTEGRALS[name][1]
        start_time = time.perf_counter()
        _create_sampler().integrate(lambda d: f(d) + d.y, gs.GGX(0.3, axis=(0, 0.001, 1)), 10**6)
        print(
            f"| first answer of a new {name} integrand | float64 | "
            f"{format_duration(time.perf_counter() - start_time)} | | |"
        )
    return table


SUITES = (
    measure_core,
    measure_lower_bounds,
    measure_distributions,
    measure_axes,
    measure_sizes,
    measure_sequences,
    measure_integrals,
    measure_batches,
    measure_functions,
    measure_startup,
)

if __name__ == "__main__":
    sys.exit(run_suites(__doc__, SUITES))
