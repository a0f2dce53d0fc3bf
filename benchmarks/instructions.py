"""Count each CUDA kernel's machine instructions per sample, and compare with the bandwidth limit.

It needs no GPU: all figures are modelled. The counts are those of the main loop's hot path.
"""

import argparse

from tests.support import offline
from tests.support.sass import CARDS, LOOP_CALLS, build_calls, find_main_loop, profile_kernel


def print_loop_table(card):
    """An iteration's count includes the refill and the atomics, which many iterations skip."""
    print("\n| Loop | dtype | Instructions, at most | Registers |\n|---|---|--:|--:|")
    for dtype in ("float32", "float64"):
        for name, call in LOOP_CALLS.items():
            code = offline.capture_source(call, dtype=dtype)
            compiled = offline.compile_offline(code, card.architecture)
            count = len(find_main_loop(compiled.cubin))
            print(f"| {name} | {dtype} | {count} | {compiled.register_count} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--all", action="store_true", help="all distributions, not only the main four"
    )
    include_all = parser.parse_args().all
    columns = ["Instructions", "Integer", "FP64", "Registers", "Occupancy"]
    columns += ["Compute limit, G/s", "Bandwidth limit, G/s"]
    for card in CARDS:
        print(f"\n{card.name} (sm_{card.architecture}), modelled\n")
        print(f"| Kernel | dtype | {' | '.join(columns)} |\n|---|---|{'--:|' * len(columns)}")
        for dtype in ("float32", "float64"):
            for name, call in build_calls(dtype, include_all).items():
                result = profile_kernel(call, card, dtype=dtype)
                cells = [f"{result.counts[pipe]:.0f}" for pipe in ("all", "int", "fp64")]
                cells += [
                    str(result.register_count),
                    f"{result.occupancy:.0%}",
                    f"{result.compute_limit / 1e9:.0f}",
                ]
                cells += [f"{result.bandwidth_limit / 1e9:.0f}" if result.bandwidth_limit else ""]
                print(f"| {name} | {dtype} | {' | '.join(cells)} |")
        print_loop_table(card)


if __name__ == "__main__":
    main()
