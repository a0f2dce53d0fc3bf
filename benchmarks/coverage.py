"""How often 95% intervals contain the exact value: the tables of docs/error-bars.md."""

import argparse

import numpy as np

from tests.support.coverage_cases import (
    EVENT_CASES,
    MILD_CASES,
    ORDINARY_CASES,
    SAMPLE_COUNT,
    TAIL_CASES,
    compute_coverage,
    estimate_repeatedly,
)

DIAGNOSTIC_COLUMNS = {
    "`xorshift64*`": {},
    "`philox`, float32": {"sequence": "philox", "dtype": "float32"},
    "`sobol`": {"sequence": "sobol"},
    "`rtol`": {"rtol": 0.1, "min_n": 2**12},
}


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def print_ordinary_table(run_count):
    print_row("Sequence", "Rule", *ORDINARY_CASES)
    print(f"|---|---|{'--:|' * len(ORDINARY_CASES)}")
    for sequence in ("xorshift64*", "xorshift64", "philox", "sobol"):
        fixed, adaptive = [], []
        for case in ORDINARY_CASES.values():
            fixed_run = estimate_repeatedly(case, run_count, sequence, n=SAMPLE_COUNT)
            fixed.append(compute_coverage(fixed_run, case.expected))
            # A tolerance that is met near twice min_n, so that the rule decides where to stop.
            rtol = estimate_repeatedly(case, 1, sequence, n=2**21).stderr[0] / case.expected
            adaptive_run = estimate_repeatedly(case, run_count, sequence, rtol=rtol)
            adaptive.append(compute_coverage(adaptive_run, case.expected))
        for rule, coverages in (("n = 2^16", fixed), ("`rtol`", adaptive)):
            print_row(f"`{sequence}`", rule, *(f"{x:.1%}" for x in coverages))


def print_diagnostic_table(run_count):
    print_row("Integrand", *DIAGNOSTIC_COLUMNS, "Widened", "Unbounded")
    print(f"|---|{'--:|' * (len(DIAGNOSTIC_COLUMNS) + 2)}")
    for name, case in (MILD_CASES | TAIL_CASES | EVENT_CASES).items():
        runs = [
            estimate_repeatedly(case, run_count, n=SAMPLE_COUNT, **options)
            for options in DIAGNOSTIC_COLUMNS.values()
        ]
        fractions = [compute_coverage(run, case.expected) for run in runs]
        is_unbounded = np.isinf(runs[0].stderr)
        fractions += [np.mean((runs[0].diagnosis_code > 0) & ~is_unbounded), np.mean(is_unbounded)]
        print_row(name, *(f"{x:.1%}" for x in fractions))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    run_count = parser.parse_args().runs
    print_diagnostic_table(run_count)
    print()
    print_ordinary_table(run_count)


if __name__ == "__main__":
    main()
