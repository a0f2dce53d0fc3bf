"""Run one walk in this new process, and print its times and peak memory as JSON."""

import json
import re
import sys
import time
from pathlib import Path

import gpusample as gs
from benchmarks.walks.cases import CASES


def read_peak_memory():
    """In bytes. getrusage would include the parent's peak, which a process inherits across exec."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def main(case_name, device, n):
    walk = next(case.walk for case in CASES if case.name == case_name)
    start_time = time.perf_counter()
    walk.simulate(gs.Sampler(1, device=device, dtype="float32"), int(n), progress=False)
    report = {"seconds": time.perf_counter() - start_time}
    report["host_bytes"] = read_peak_memory()
    if device == "cuda":
        import cupy

        report["device_bytes"] = cupy.get_default_memory_pool().total_bytes()
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
