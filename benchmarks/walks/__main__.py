"""Random walks and histograms against Numba, Dr.Jit and MCX, with all cores allowed.

Numba and Dr.Jit run the same estimator, with a 3D direction and the same tallies, but compute no
standard errors. Each answer is checked. A peer that is not installed is skipped. The `bench`
extra has Numba and Dr.Jit. With `--device cuda`, Numba needs libNVVM (set CUDA_HOME), and MCX
needs the package pmcx.
"""

import functools
import importlib
import sys
from types import SimpleNamespace

import numpy as np

import gpusample as gs
from benchmarks import records
from benchmarks.suites import create_device_parser, run_suites
from benchmarks.timing import Table, format_duration, run_probe
from benchmarks.walks import cases
from benchmarks.workload import DTYPES

PEER_MODULES = {
    "cpu": {"Numba": "numba_peer", "Dr.Jit": "drjit_peer"},
    "cuda": {"Numba-CUDA": "numba_cuda_peer", "Dr.Jit": "drjit_peer", "MCX": "mcx_peer"},
}


def _build_peers(case, dtype, device, notes):
    """Return each available peer's function of n. Add the reason for each omission to `notes`."""
    simulators = {}
    for name, module_name in PEER_MODULES[device].items():
        if name == "MCX" and (case is not cases.CUBE or dtype != "float32"):
            continue
        try:
            module = importlib.import_module(f"benchmarks.walks.{module_name}")
            simulators[name] = module.build_simulator(case.medium, dtype, device)
        except Exception as error:
            notes.add(f"{name} was skipped: {records.format_error(error)}")
        else:
            if name == "MCX":
                notes.add(module.ESTIMATOR_NOTE)
    return simulators


def _time_case(table, case, n, dtype, device, notes, **options):
    """Add a row to `table`, and check each program's last answer."""
    sampler, answers = gs.Sampler(1, device=device, dtype=dtype), {}
    simulators = _build_peers(case, dtype, device, notes)
    simulators["gpusample"] = functools.partial(
        case.walk.simulate, sampler, progress=False, **options
    )

    def run_simulator(name):
        answers[name] = simulators[name](n)

    jobs = {name: functools.partial(run_simulator, name) for name in simulators}
    times = table.compare(f"{case.name}, {n:,} walks", dtype, jobs.pop("gpusample"), jobs)
    result = answers["gpusample"]
    deviations = {x: cases.compute_peer_deviation(result, answers[x]) for x in jobs if x in times}
    deviations["gpusample"] = cases.compute_reference_deviation(case, result)
    table.rows[-1]["deviations"] = deviations
    for name, deviation in deviations.items():
        if deviation is not None and not deviation <= cases.MAX_STANDARD_ERRORS:
            raise AssertionError(
                f"The answer of {name} for {case.name} in {dtype} deviates by {deviation:.1f} "
                f"standard errors. The limit is {cases.MAX_STANDARD_ERRORS}."
            )
    table.rows[-1]["walk_count"] = n


def _compare_walks(title, workloads, device, **options):
    table, notes = Table(title, budget_seconds=1), set()
    for case, n in workloads:
        for dtype in DTYPES:
            _time_case(table, case, n, dtype, device, notes, **options)
    for note in sorted(notes):
        print(f"\n{note}")
    return table


def measure_throughput(options):
    workloads = [(case, case.walk_counts[options.device]) for case in cases.CASES]
    if options.device == "cpu":  # The statistics of a large grid take a fixed time.
        workloads.append((cases.CUBE, 4 * 10**6))
    table = _compare_walks("Walks", workloads, options.device)
    names = list(dict.fromkeys(name for row in table.rows for name in row["seconds"]))
    print(
        "\n### Million walks per second\n\nIn parentheses is the largest deviation in standard "
        "errors (their upper bound for a score in [0, 1]): gpusample's from the reference values, "
        "and a peer's from gpusample.\n\n"
        f"| Work | dtype | {' | '.join(names)} |\n|---|---|{'--:|' * len(names)}"
    )
    for row in table.rows:
        cells = dict.fromkeys(names, "")
        for name, seconds in row["seconds"].items():
            cells[name] = f"{float(f'{row["walk_count"] / seconds / 1e6:.3g}'):g}"
            if (deviation := row["deviations"][name]) is not None:
                cells[name] += f" ({deviation:.1f})"
        print(f"| {row['work']} | {row['dtype']} | {' | '.join(cells.values())} |")
    return table


def measure_small(options):
    return _compare_walks("A small call", [(cases.SLAB, 1000)], options.device)


def measure_arrays(options):
    workloads = [(cases.SLAB, 2 * 10**5)]
    return _compare_walks("The array path, `host=True`", workloads, options.device, host=True)


def measure_histogram(options):
    table, n = Table("`histogram`, 10^7 samples, 512 bins", budget_seconds=1), 10**7
    array_module = importlib.import_module("cupy") if options.device == "cuda" else np
    bin_options = {"bins": 512, "range": (-4, 4)}
    peer_name = f"`sample` and `{array_module.__name__}.histogram`"
    for dtype in DTYPES:

        def create_sampler():
            return gs.Sampler(1, device=options.device, dtype=dtype)

        def compute_fused():
            return create_sampler().histogram(lambda x: x, gs.Normal(), n, **bin_options).value

        def compute_from_samples():
            samples = create_sampler().sample(gs.Normal(), n)
            return gs.asnumpy(array_module.histogram(samples, **bin_options)[0]) / n

        # The draws are equal, so only a sample within rounding of an edge can change its bin.
        np.testing.assert_allclose(compute_fused(), compute_from_samples(), atol=20 / n)
        table.compare("`Normal()`", dtype, compute_fused, {peer_name: compute_from_samples})
    return table


def _probe_case(case, device, n):
    report = run_probe("benchmarks.walks.probe", case.name, device, n)
    return {"work": case.name, "walk_count": n} | report


def measure_startup(options):
    print(
        "\n### The first result of a new step function\n\n10,000 walks in float32, in a new "
        "process after `import gpusample`.\n\n| Work | Time |\n|---|--:|"
    )
    rows = [_probe_case(case, options.device, 10**4) for case in cases.CASES]
    for row in rows:
        print(f"| {row['work']} | {format_duration(row['seconds'])} |")
    return SimpleNamespace(rows=rows)


def measure_memory(options):
    print(
        "\n### Peak memory of a process, slab, float32\n\n"
        "| Walks | Time | Host | GPU memory pool |\n|--:|--:|--:|--:|"
    )
    rows = [_probe_case(cases.SLAB, options.device, int(n)) for n in (10**7, options.memory_walks)]
    for row in rows:
        sizes = [
            f"{row[key] / 2**20:.1f} MiB" if key in row else ""
            for key in ("host_bytes", "device_bytes")
        ]
        print(
            f"| {row['walk_count']:,} | {format_duration(row['seconds'])} | {' | '.join(sizes)} |"
        )
    return SimpleNamespace(rows=rows)


SUITES = (
    measure_throughput,
    measure_small,
    measure_arrays,
    measure_histogram,
    measure_startup,
    measure_memory,
)


def main():
    parser = create_device_parser()
    parser.add_argument(
        "--memory-walks",
        type=float,
        default=3e8,
        metavar="N",
        help="the larger walk count of the memory suite, such as 1e10 (default: 3e8)",
    )
    return run_suites(__doc__, SUITES, parser)


if __name__ == "__main__":
    sys.exit(main())
