"""Time jobs in interleaved rounds, and print the results as Markdown."""

import compileall
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import records
from benchmarks.workload import scale_count

#: A timed batch repeats a short job for this long.
_MIN_BATCH_SECONDS = 0.003
_MIN_ROUND_COUNT, _MAX_ROUND_COUNT = 2, 8
#: Batches are consecutive, because a virtual machine reclaims pages that are briefly free.
_BATCHES_PER_ROUND = 3
#: A peer that takes this many times as long as the fastest is timed only once.
_MAX_PEER_TIME_RATIO = 3
_IDLE_POLL_SECONDS, _IDLE_TIMEOUT_SECONDS = 0.01, 0.5


class JobError(Exception):
    """A timed job raised the `__cause__` of this error. Its argument is the job's name."""


def wait_until_idle():
    """Wait until no thread of this process is running. Dr.Jit's threads spin after a job."""
    deadline = time.perf_counter() + scale_count(_IDLE_TIMEOUT_SECONDS, 0)
    while time.perf_counter() < deadline:
        start = time.process_time()
        time.sleep(_IDLE_POLL_SECONDS)
        if time.process_time() - start < _IDLE_POLL_SECONDS / 10:
            return


def _time_job(name, job, repeat_count, synchronize):
    """Return the seconds per call."""
    try:
        start = time.perf_counter()
        for _ in range(repeat_count):
            job()
        synchronize()
        return (time.perf_counter() - start) / repeat_count
    except Exception as error:
        raise JobError(name) from error


def _time_once(name, job, synchronize, check=lambda output: None):
    """Make a warm-up call, which compiles the job, and check its output. Time a second call."""
    wait_until_idle()
    _time_job(name, lambda: check(job()), 1, synchronize)
    return _time_job(name, job, 1, synchronize)


def _time_in_rounds(jobs, estimates, budget_seconds, synchronize):
    """Return each job's median time. Jobs are interleaved, so that load affects them equally."""
    times, elapsed = {name: [] for name in jobs}, dict.fromkeys(jobs, 0.0)
    for round_index in range(scale_count(_MAX_ROUND_COUNT, 1)):
        for name, job in jobs.items():
            if round_index >= _MIN_ROUND_COUNT and elapsed[name] > budget_seconds / 2:
                continue
            start = time.perf_counter()
            wait_until_idle()
            repeat_count = scale_count(max(1, int(_MIN_BATCH_SECONDS / estimates[name])), 1)
            for _ in range(scale_count(_BATCHES_PER_ROUND if estimates[name] < 0.2 else 1, 1)):
                times[name].append(_time_job(name, job, repeat_count, synchronize))
            elapsed[name] += time.perf_counter() - start
    # A slow job has too few batches for a median without its first timed call.
    return {name: statistics.median([estimates[name], *times[name]]) for name in jobs}


def measure_median_times(jobs, budget_seconds=0.6, synchronize=lambda: None):
    """Return each job's median time. `synchronize` waits for work that a job leaves on a GPU."""
    estimates = {name: _time_once(name, job, synchronize) for name, job in jobs.items()}
    return _time_in_rounds(jobs, estimates, budget_seconds, synchronize)


def build_peer_jobs(factories, *arguments):
    """Return each peer's job. Report and omit a peer that cannot build one."""
    jobs = {}
    for peer, factory in factories.items():
        with records.record_outcome(peer, peer=True):
            jobs[peer] = factory(*arguments)
    return jobs


def make_process_job(*arguments):
    return lambda: subprocess.run(
        [sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL
    )


def run_probe(module, *arguments):
    """Run `module` in a new process, and return the JSON that it prints."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def make_cold_start_jobs(device):
    compileall.compile_dir(Path(__file__).parents[1] / "gpusample", quiet=1)  # as pip does
    code = f"gs.asnumpy(gs.Sampler(1, device={device!r}).sample(gs.UniformSphere(), 1000))"
    command = f"-m gpusample sample uniform-sphere -n 1000 --device {device}"
    return {
        "a new process, to 1000 samples": make_process_job("-c", f"import gpusample as gs; {code}"),
        "`gpusample sample -n 1000`": make_process_job(*command.split()),
    }


def format_duration(seconds):
    unit, factor = ("µs", 1e6) if seconds < 1e-3 else ("ms", 1e3) if seconds < 1 else ("s", 1)
    return f"{float(f'{seconds * factor:.3g}'):g} {unit}"


def _omit_slow_peers(jobs, estimates):
    """Omit the slow peers that cannot be the fastest, since they would take most of a run."""
    fastest = min((estimates[name] for name in jobs if name != "gpusample"), default=0)
    limit = max(_MAX_PEER_TIME_RATIO * fastest, 10 * _MIN_BATCH_SECONDS)
    return {x: job for x, job in jobs.items() if x == "gpusample" or estimates[x] <= limit}


class Table:
    """Prints each row when it is measured, and stores it in `rows` for the JSON output."""

    def __init__(self, title, synchronize=lambda: None, budget_seconds=0.6):
        self.title, self.rows = title, []
        self.synchronize, self.budget_seconds = synchronize, budget_seconds
        print(f"\n### {title}\n")
        print("| Work | dtype | gpusample | Fastest peer | Ratio |\n|---|---|--:|--:|--:|")

    def _time_with_peers(self, job, peers, check):
        """Report and omit a peer that raises. Propagate an exception from gpusample."""
        jobs = {"gpusample": job} | {name: x for name, x in peers.items() if x is not None}
        estimates = {}
        while True:
            try:
                for name in [x for x in jobs if x not in estimates]:
                    checks = [check] if check and name != "gpusample" else []
                    estimates[name] = _time_once(name, jobs[name], self.synchronize, *checks)
                fast_jobs = _omit_slow_peers(jobs, estimates)
                return estimates | _time_in_rounds(
                    fast_jobs, estimates, self.budget_seconds, self.synchronize
                )
            except JobError as error:
                if (name := error.args[0]) == "gpusample":
                    raise error.__cause__ from None
                records.record_peer_failure(name, error.__cause__)
                del jobs[name]
                estimates.pop(name, None)

    def compare(self, label, dtype, job, peers, check=None):
        """Time `job` and `peers`, a dict of jobs or None. Add a row, and return the median times.

        `check`, from `peer_checks`, is applied to each peer's output before that peer is timed.
        """
        times = self._time_with_peers(job, peers, check)
        peer = min(times.keys() - {"gpusample"}, key=times.get, default=None)
        ratio = times[peer] / times["gpusample"] if peer else None
        row = {"work": label, "dtype": dtype, "seconds": times, "peer": peer, "ratio": ratio}
        self.rows.append(row)
        records.write_record(f"{self.title}: {label}, {dtype}, {peer}", records.PASSED, **row)
        comparison = "none ran |"
        if peer:
            digit_count = 1 if ratio >= 2 else 2 if ratio >= 0.1 else 4
            comparison = f"{peer}, {format_duration(times[peer])} | {ratio:.{digit_count}f}x"
        print(
            f"| {label} | {dtype} | {format_duration(times['gpusample'])} | {comparison} |",
            flush=True,
        )
        return times
