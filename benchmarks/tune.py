"""Sweep the CUDA back end's tuning constants. Put the best into `Tuning`, in tuning.py."""

import argparse
import json
import math
from functools import partial
from pathlib import Path

import gpusample as gs
from benchmarks import records
from benchmarks.gpu import create_samplers, synchronize
from benchmarks.peers.integrals import INTEGRALS
from benchmarks.timing import measure_median_times
from benchmarks.workload import scale_count, select_cases
from gpusample.backends.cuda.backend import CudaBackend
from gpusample.backends.cuda.tuning import Tuning
from tests.support.distributions import build_distributions
from tests.support.walks import LONG_HALF_SPACE, SLAB

FILL_DISTRIBUTIONS = ("sphere", "rotation", "von Mises-Fisher")
#: Each constant is varied alone, with the others at their defaults.
VARIANTS = (
    *(Tuning(block_size=x) for x in (64, 256)),
    *(Tuning(vectors_per_thread=x) for x in (8, 16)),
    *(Tuning(short_vectors_per_thread=x) for x in (3, 9)),
    *(Tuning(min_grid_strides=x) for x in (3, 6, 24, 1000)),
    *(Tuning(max_unrolled_instructions=x) for x in (300, 600, 1200)),
)
LOOP_VARIANTS = (
    *(Tuning(loop_block_size=x) for x in (128, 512)),
    *(Tuning(shared_cell_count=x) for x in (512, 6000)),
    Tuning(max_buffered_writes=1),
    *(Tuning(max_claim_size=x) for x in (128, 8192)),
)


def format_tuning(tuning):
    """List the fields of `tuning` that differ from their defaults."""
    defaults = Tuning._field_defaults
    changes = [f"{name}={x}" for name, x in tuning._asdict().items() if x != defaults[name]]
    return ", ".join(changes) or "default"


def build_jobs(tuning, n):
    jobs, backend, distributions = {}, CudaBackend(0, tuning), build_distributions()
    for dtype, sampler in create_samplers():
        sampler._backend = backend
        fills = {name: distributions[name] for name in select_cases(FILL_DISTRIBUTIONS)}
        fills["axes"] = gs.CosineHemisphere(axis=sampler.sample(gs.UniformSphere(), n))
        for name, distribution in fills.items():
            jobs[f"{name} {dtype}"] = partial(sampler.sample, distribution, n)
        for name, (distribution_name, f, _) in select_cases(INTEGRALS.items()):
            distribution = distributions[distribution_name]
            jobs[f"{name} {dtype}"] = partial(sampler.mean, f, distribution, 10 * n)
    return jobs


def build_loop_jobs(tuning, n):
    """`n` is scaled so that each case has about the steps of the slab."""
    sampler = gs.Sampler(1, device="cuda", dtype="float32")
    sampler._backend = CudaBackend(0, tuning)
    cases = {"slab": (SLAB, n), "half-space": (LONG_HALF_SPACE, n // 70 + 1)}
    return {
        f"{name} float32": partial(case.simulate, sampler, count, progress=False)
        for name, (case, count) in select_cases(cases.items())
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", type=float, default=1e8, help="the sample count of a fill")
    parser.add_argument("--json", type=Path, help="also save every time here")
    options = parser.parse_args()
    times, n = {}, scale_count(int(options.n))
    for build, variants in ((build_loop_jobs, LOOP_VARIANTS), (build_jobs, VARIANTS)):
        for tuning in (Tuning(), *select_cases(variants)):
            name, seconds = (
                format_tuning(tuning),
                measure_median_times(build(tuning, n), 0.03, synchronize),
            )
            times.setdefault(name, {}).update(seconds)
            records.write_record(f"tuning {name}", records.PASSED, seconds=seconds)
            if options.json:
                options.json.write_text(json.dumps(times, indent=1))
    print("The best change for each job, and its speedup over the default:")
    for job, default in times["default"].items():
        best = min(times, key=lambda name: times[name].get(job, math.inf))
        print(f"{job}: {best}, {default / times[best][job]:.2f}x")


if __name__ == "__main__":
    main()
