"""Large jobs on the CPU: Dask scaling, monitoring overhead, Ctrl-C latency and file export."""

import argparse
import contextlib
import io
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from scipy import special

import gpusample as gs
from benchmarks.suites import select_suites
from benchmarks.timing import format_duration

DISTRIBUTION = gs.CosineHemisphere()


def time_job(job):
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def time_integral(n, threads=None, **options):
    sampler = gs.Sampler(1, device="cpu", threads=threads)
    return time_job(
        lambda: sampler.integrate(
            lambda d: d.z**3, DISTRIBUTION, n, **{"progress": False} | options
        )
    )


def measure_scaling():
    from distributed import Client, LocalCluster

    time_integral(10**6)
    n, seconds = int(20 * 10**9 / time_integral(10**9, threads=1)), []
    for worker_count in (1, 2):
        options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
        with LocalCluster(n_workers=worker_count, **options) as cluster, Client(cluster) as client:
            time_integral(10**8, client=client)
            seconds.append(time_integral(n, client=client))
    print(
        f"Dask: one worker {format_duration(seconds[0])}, two {format_duration(seconds[1])}: "
        f"{seconds[0] / seconds[1]:.2f}x"
    )


def measure_monitoring():
    plain, monitored = [], []
    for _ in range(4):
        plain.append(time_integral(4 * 10**9))
        with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stderr(io.StringIO()):
            monitored.append(
                time_integral(4 * 10**9, progress=True, checkpoint=Path(directory) / "job.json")
            )
    overhead = min(monitored) / min(plain) - 1
    print(f"Progress and checkpoints: {overhead:+.1%} on {format_duration(min(plain))}")


def measure_interrupt():
    sampler, max_latency = gs.Sampler(1, device="cpu"), 0
    for job in (
        lambda: sampler.mean(lambda d: np.exp(d.x), DISTRIBUTION, 10**14, progress=False),
        lambda: sampler.mean(lambda d: special.jv(0.3, d.z), DISTRIBUTION, 10**14, progress=False),
        lambda: sampler.mean(lambda d: d.z, gs.GGX(np.ones(10**6)), 10**6, progress=False),
        lambda: sampler.sample(gs.Axial(np.cosh), 3 * 10**8),
    ):
        threading.Timer(1.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        start = time.perf_counter()
        with contextlib.suppress(KeyboardInterrupt):
            job()
        max_latency = max(max_latency, time.perf_counter() - start - 1.5)
    print(f"Ctrl-C: at most {format_duration(max_latency)}")


def measure_export():
    """Write to the current directory, because the temporary directory may be in memory."""
    with tempfile.TemporaryDirectory(dir=".") as directory:
        for suffix, n in ((".npy", 10**8), (".npy", 10**9), (".csv", 3 * 10**6)):
            path = Path(directory) / f"samples{suffix}"
            code = "from gpusample.cli import main; main(); print(open('/proc/self/status').read())"
            arguments = f"sample uniform-sphere --dtype float32 --device cpu -n {n} -o".split()
            start = time.perf_counter()
            status = subprocess.run(
                [sys.executable, "-c", code, *arguments, path],
                check=True,
                stdout=subprocess.PIPE,
                text=True,
            ).stdout
            seconds, size = time.perf_counter() - start, path.stat().st_size
            peak_megabytes = int(status.partition("VmHWM:")[2].split()[0]) / 1000
            path.unlink()

            def write_baseline():
                if suffix == ".csv":
                    return np.savetxt(path, np.random.default_rng(1).random((n, 3)), "%.9g", ",")
                with path.open("wb") as file:
                    block = os.urandom(2**23)
                    for _ in range(size // len(block)):
                        file.write(block)
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                    return os.fsync(file.fileno())

            speedup = time_job(write_baseline) / seconds
            baseline_name = "numpy.savetxt" if suffix == ".csv" else "a plain write"
            print(
                f"{n:,} samples to {suffix}: {size / seconds / 1e6:.0f} MB/s "
                f"in {peak_megabytes:.0f} MB, {speedup:.2f}x {baseline_name}"
            )
            path.unlink()


SUITES = (measure_scaling, measure_monitoring, measure_interrupt, measure_export)

if __name__ == "__main__":
    _, selected = select_suites(argparse.ArgumentParser(description=__doc__), SUITES)
    for suite in selected.values():
        suite()
