"""Test and time gpusample on a GPU, from a bare copy of the tree.

--quick checks the report's numbers, each kernel, the walks and the meshes, and measures the main
speed ratios, in under 2 minutes. The full check adds the speed of bounces in a mesh, the tests,
compute-sanitizer, the benchmark and the tuning sweep, in under 9. Both keep gpu-check.json and
gpu-check.txt up to date as they run.

The exit status is 0 for a pass, 1 for a failure of gpusample, and 3 if a step could not finish.
"""

import argparse
import datetime
import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import workload
from benchmarks.gpu_check import verdict
from benchmarks.gpu_check.step import ROOT, Step
from benchmarks.records import NOT_RUN, RUNNING

PYTHON = (sys.executable, "-u", "-m")
QUICK_TIMEOUT, FULL_TIMEOUT = 110, 525
SAVE_INTERVAL = 2
QUICK_GROUPS = ("report", "kernels", "walks", "meshes", "speed")
GROUPS = (*QUICK_GROUPS, "bounces", "tests", "memcheck", "racecheck", "benchmark", "tuning")
PRINTED_GROUPS = ("report", "speed", "bounces", "tuning")


class Phase(NamedTuple):
    """Commands that run concurrently. A step's name starts with the name of its group."""

    timeout: float
    commands: dict


def plan_phases(emulated):
    checks, benchmark = (*PYTHON, "benchmarks.gpu_check.checks"), (*PYTHON, "benchmarks.gpu")
    shard_count = 1 if emulated else min(6, os.cpu_count())
    correctness = {"report": (*checks, "report")} | {
        f"kernels {i + 1}": (*checks, "kernels", "--shard", str(i), str(shard_count))
        for i in range(shard_count)
    }
    dtype_count = 1 if emulated else 2
    correctness |= {
        f"walks {i + 1}": (*checks, "walks", "--shard", str(i), str(dtype_count))
        for i in range(dtype_count)
    }
    correctness["meshes"] = (*checks, "meshes")
    speed, tuning = {"speed": (*checks, "speed")}, {"tuning": (*PYTHON, "benchmarks.tune")}
    walk_speed = {"speed of walks": (*checks, "walk-speed")}
    mesh_speed = {"bounces": (*checks, "mesh-speed")}
    if emulated:  # Emulated timings are meaningless, so all steps can run concurrently.
        others = {"benchmark": benchmark, "memcheck": (*checks, "sanitizer")}
        return [
            Phase(FULL_TIMEOUT, correctness | speed | walk_speed | mesh_speed | tuning | others)
        ]
    # test_nvrtc.py uses no GPU, and needs a recent NVRTC and a disassembler.
    pytest = (*PYTHON, "pytest", "-n", "auto", "--ignore", "tests/backends/test_nvrtc.py")
    pytest += ("-p", "benchmarks.gpu_check.pytest_records", "--timeout", "120", "--tb=short")
    sanitizer = ("compute-sanitizer", "--error-exitcode", "99", "--tool")
    sanitizers = {x: (*sanitizer, x, *checks, "sanitizer") for x in ("memcheck", "racecheck")}
    # A process for each suite with peers, so that a crash of one loses no other results.
    suites = {
        "bandwidth axes batches startup": 100,
        "core": 90,
        "integrals": 90,
        "functions": 60,
        "sizes": 90,
    }
    return [
        Phase(65, correctness),
        Phase(40, walk_speed),
        Phase(60, speed),
        Phase(45, mesh_speed),
        Phase(270, {"tests": pytest} | sanitizers),
        *(Phase(t, {f"benchmark {x}": (*benchmark, *x.split())}) for x, t in suites.items()),
        Phase(120, tuning),
    ]


def read_command_output(*command):
    try:
        result = subprocess.run(command, cwd=ROOT, timeout=5, capture_output=True, text=True)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return result.stdout.strip() if result.returncode == 0 else None


def compute_source_digest():
    files = sorted([*ROOT.glob("gpusample/**/*.py"), *ROOT.glob("kernels/*")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]


def save_report(report, steps, output_directory):
    report["steps"] |= {step.name: step.get_result() for step in steps}
    report["verdict"] = verdict.get_verdict(report)
    texts = {"json": json.dumps(report, indent=1), "txt": verdict.format_summary(report)}
    for suffix, text in texts.items():
        # Not gpusample.util.atomic_file: this process must work when gpusample does not import.
        temporary = output_directory / "gpu-check.tmp"
        temporary.write_text(text, encoding="utf-8")
        temporary.replace(output_directory / f"gpu-check.{suffix}")


def run_phase(phase, report, output_directory):
    steps, next_save = [], 0
    with tempfile.TemporaryDirectory() as directory:
        try:
            for name, command in phase.commands.items():
                steps.append(Step(name, command, phase.timeout, Path(directory)))
            while any(step.status == RUNNING for step in steps):
                if time.monotonic() >= next_save:
                    save_report(report, steps, output_directory)
                    next_save = time.monotonic() + SAVE_INTERVAL
                time.sleep(0.1)
                for step in steps:
                    step.poll()
        finally:
            for step in steps:
                step.stop(NOT_RUN, "interrupted")
            save_report(report, steps, output_directory)
        for step in steps:
            print(f"== {step.name}: {step.status} in {step.seconds:.0f} s", flush=True)
            if step.name.split()[0] in PRINTED_GROUPS:
                print(step.read_output()[-4000:], flush=True)


def parse_options(arguments):
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu_check",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--quick", action="store_true", help="run " + ", ".join(QUICK_GROUPS))
    parser.add_argument("--only", nargs="+", choices=GROUPS, help="the steps to run")
    parser.add_argument("--out", type=Path, default=Path("."), help="the output directory")
    parser.add_argument("--commit", help="the commit, if this copy has no .git")
    parser.add_argument(
        "--emulate", action="store_true", help="run the check's own code on the CUDA emulator"
    )
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse_options(arguments)
    deadline = time.monotonic() + (QUICK_TIMEOUT if options.quick else FULL_TIMEOUT)
    groups = options.only or (QUICK_GROUPS if options.quick else GROUPS)
    query = ("nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader")
    os.environ[workload.EMULATE_VARIABLE] = "1" if options.emulate else ""
    report = {
        "card": "the emulator" if options.emulate else read_command_output(*query),
        "commit": options.commit or read_command_output("git", "describe", "--always", "--dirty"),
        "sources": compute_source_digest(),
        "date": datetime.date.today().isoformat(),
        "unfinished": "killed",  # stays in the saved report until the last phase ends
        "steps": {},
    }
    if report["card"] is None:
        print("nvidia-smi shows no GPU. Pass --emulate to run the check on the CUDA emulator.")
        return verdict.EXIT_STATUSES["INCOMPLETE"]
    options.out.mkdir(parents=True, exist_ok=True)
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.default_int_handler)
    try:
        for timeout, commands in plan_phases(options.emulate):
            selected = {x: command for x, command in commands.items() if x.split()[0] in groups}
            phase = Phase(min(timeout, deadline - time.monotonic()), selected)
            run_phase(phase, report, options.out)
            if report["steps"].get("report", {}).get("status") == NOT_RUN:
                break  # There is no usable GPU.
        report["unfinished"] = ""
    except KeyboardInterrupt:
        report["unfinished"] = "interrupted"
    save_report(report, [], options.out)
    print(verdict.format_summary(report), end="")
    return verdict.EXIT_STATUSES[report["verdict"]]
