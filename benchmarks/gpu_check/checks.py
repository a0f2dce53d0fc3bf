"""The short steps of gpu_check, each run in a separate process."""

import argparse
import io
import itertools
import sys
from contextlib import redirect_stdout

import gpusample as gs
from benchmarks import gpu
from benchmarks.gpu_check import kernel_cases, mesh_cases, walk_cases
from benchmarks.gpu_check.step import EXIT_NO_GPU
from benchmarks.meshes import bounces
from benchmarks.records import record_outcome
from benchmarks.workload import EMULATED, scale_count, select_cases
from gpusample import cli
from gpusample.util import arrays
from tests.support.distributions import WideCube, build_distributions
from tests.support.walks import LONG_HALF_SPACE, SLAB

#: The uniform estimate, its standard error and the cosine estimate, the same on every device.
REPORT_VALUES = ("1.571269934161", "1.7814e-03", "1.570435100840")


def run_command(*arguments):
    with redirect_stdout(io.StringIO()) as output:
        status = cli.main(arguments)
    assert status == 0, f"gpusample {' '.join(arguments)} exited with status {status}"
    return output.getvalue()


def exit_without_gpu():
    try:
        arrays.load_cupy().cuda.runtime.getDeviceCount()
    except (ImportError, OSError, RuntimeError) as error:
        print(f"CuPy finds no GPU: {' '.join(str(error).split())}")
        sys.exit(EXIT_NO_GPU)


def check_report(options):
    with record_outcome("gpusample info"):
        print(info := run_command("info"))
        assert EMULATED or "auto    uses cuda" in info, info
    with record_outcome("gpusample report"):
        print(actual := run_command("report", "--device", "cuda"))
        for expected_text in REPORT_VALUES:
            assert expected_text in actual, (
                f"{expected_text} is not in {actual.splitlines()[-5:-3]}"
            )
        expected = run_command("report", "--device", "numpy", "-n", "100")
        assert actual.splitlines()[:11] == expected.splitlines()[:11], "the first points differ"


def check_kernels(options):
    index, shard_count = options.shard
    cases = list(itertools.product(gpu.DTYPES, kernel_cases.list_cases()))
    for dtype, (name, call, sampler_options) in cases[index::shard_count]:
        with record_outcome(f"{name}, {dtype}"):
            kernel_cases.compare_with_reference(name, call, dtype, sampler_options)


def check_walks(options):
    index, shard_count = options.shard
    for dtype in gpu.DTYPES[index::shard_count]:
        for name, check in walk_cases.CHECKS.items():
            with record_outcome(f"walks, {name}, {dtype}"):
                check(dtype)


def check_meshes(options):
    for dtype, (name, check) in itertools.product(gpu.DTYPES, mesh_cases.CHECKS.items()):
        with record_outcome(f"meshes, {name}, {dtype}"):
            check(dtype)


def measure_mesh_speed(options):
    table = gpu.create_table("Diffuse bounces in a torus, with a tally for each face")
    for face_count in select_cases(bounces.FACE_COUNTS):
        with record_outcome(f"speed of bounces, {face_count} faces"):
            bounces.compare_bounces(table, scale_count(face_count), scale_count(3e8, 3200), "cuda")
    for row in table.rows:
        rates = (f"{name} {x / 1e6:,.0f}" for name, x in row.get("bounces_per_second", {}).items())
        print(f"\nMillion bounces a second, {row['work']}: {', '.join(rates)}")


def measure_walk_speed(options):
    table = gpu.create_table("Walks and histograms")
    jobs = {
        "slab, 10^8 walks": lambda s: SLAB.simulate(s, scale_count(10**8), progress=False),
        "half-space, 10^7 walks": lambda s: LONG_HALF_SPACE.simulate(
            s, scale_count(10**7, 32), progress=False
        ),
        "512 bins, 10^9 samples": lambda s: walk_cases.compute_histogram(s, scale_count(10**9)),
    }
    for (dtype, sampler), (name, job) in itertools.product(gpu.create_samplers(), jobs.items()):
        with record_outcome(f"speed of {name}, {dtype}"):
            table.compare(name, dtype, lambda: job(sampler), {})


def measure_speed(options):
    table = gpu.create_table("10^8 samples")
    distributions = build_distributions()
    n = gpu.LARGE_COUNT
    samplers = {name: gpu.SAMPLERS[name] for name in ("CuPy, XORWOW", "CuPy, fused with PCG32")}
    for name, (dtype, sampler) in itertools.product(gpu.CORE_DISTRIBUTIONS, gpu.create_samplers()):
        with record_outcome(f"speed of {name}, {dtype}"):
            distribution = distributions[name]
            fill = gpu.make_fill_jobs((n, *distribution.event_shape), dtype)
            table.compare(name, dtype, lambda: sampler.sample(distribution, n), fill)
            del fill
            gpu.compare_sampling(table, name, sampler, name, n, samplers)
    for dtype, sampler in gpu.create_samplers():
        with record_outcome(f"speed of the integral, {dtype}"):
            gpu.compare_integral(table, "cos³ by cosine", sampler, {"JAX": gpu.INTEGRATORS["JAX"]})


def exercise_kernels(options):
    """Run each kernel path at sizes that suit compute-sanitizer, without the memory pool."""
    arrays.load_cupy().cuda.set_allocator(None)
    cases = [(dtype, "xorshift64*") for dtype in gpu.DTYPES]
    for dtype, sequence in cases if EMULATED else [*cases, ("float32", "sobol")]:
        sampler = gs.Sampler(1, device="cuda", dtype=dtype, sequence=sequence)
        normals = sampler.sample(gs.UniformSphere(), scale_count(2_500_001, 2001))
        sampler.sample(gs.CosineHemisphere(axis=normals[:999]), out=normals[1001:2000])
        sampler.sample(gs.UniformRotation(), 1001)
        sampler.sample(WideCube(25), 101)
        sampler.integrate(lambda d: (d.z, 1e-30 * d.x), gs.GGX([0.1, 0.5]), scale_count(600_001))
        sampler.mean(lambda d: d.array, gs.Axial(lambda t: t), 20_001)
    for dtype in gpu.DTYPES:
        walk_cases.exercise_loops(dtype)
    for dtype in gpu.DTYPES:
        mesh_cases.exercise_meshes(dtype)


STEPS = {
    "report": check_report,
    "kernels": check_kernels,
    "walks": check_walks,
    "meshes": check_meshes,
    "speed": measure_speed,
    "mesh-speed": measure_mesh_speed,
    "walk-speed": measure_walk_speed,
    "sanitizer": exercise_kernels,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=STEPS)
    parser.add_argument("--shard", nargs=2, type=int, default=(0, 1), metavar=("INDEX", "COUNT"))
    options = parser.parse_args()
    exit_without_gpu()
    STEPS[options.step](options)
