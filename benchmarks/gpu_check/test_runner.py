"""gpu_check assigns each failure to the correct cause, and saves it."""

import json
import os
import signal
import sys

import pytest

from benchmarks.gpu_check import runner

IMPORTS = """
import os, signal, sys, time
from benchmarks.records import record_outcome
from benchmarks.timing import Table
"""


@pytest.fixture
def run_check(monkeypatch, tmp_path, capsys):
    """Run the check with one step, and return its exit status and its lines of output."""
    monkeypatch.setattr(runner, "read_command_output", lambda *_: "mock")
    monkeypatch.setattr(os, "environ", os.environ.copy())
    handlers = {
        signal_number: signal.getsignal(signal_number)
        for signal_number in (signal.SIGTERM, signal.SIGHUP)
    }

    def run(*arguments, timeout=120):
        phase = runner.Phase(timeout, {"tests": (sys.executable, *arguments)})
        monkeypatch.setattr(runner, "plan_phases", lambda emulated: [phase])
        status = runner.main(["--out", str(tmp_path)])
        output = capsys.readouterr().out
        assert output.endswith((tmp_path / "gpu-check.txt").read_text())
        verdict = json.loads((tmp_path / "gpu-check.json").read_text())["verdict"]
        assert f"Verdict: {verdict}" in output
        return status, output.splitlines()

    yield run
    for signal_number, handler in handlers.items():
        signal.signal(signal_number, handler)


@pytest.mark.parametrize(
    ("code", "expected_status", "expected_line"),
    [
        ("with record_outcome('a'): pass", 0, "Verdict: PASSED"),
        ("with record_outcome('a'): raise KeyError(1)", 1, "FAILED a: KeyError: 1"),
        ("with record_outcome('a'): os._exit(9)", 1, "FAILED step tests: exit status 9, while"),
        ("typo", 1, "FAILED step tests: exit status 1: NameError"),
        ("with record_outcome('a', peer=True): typo", 0, "PEER FAILED a (NameError)"),
        ("with record_outcome('a', peer=True): os._exit(9)", 0, "PEER FAILED step tests"),
        ("Table('t').compare('w', 'f', int, {'a': lambda: typo})", 0, "PEER FAILED a"),
        ("Table('t').compare('w', 'f', lambda: typo, {'a': int})", 1, "FAILED step tests"),
        ("os.kill(os.getppid(), signal.SIGTERM); time.sleep(600)", 3, "Verdict: INCOMPLETE"),
    ],
)
def test_outcome_classification(run_check, code, expected_status, expected_line):
    status, lines = run_check("-c", IMPORTS + code)
    assert status == expected_status
    assert any(line.startswith(expected_line) for line in lines)


def test_timeout_is_reported_as_incomplete(run_check):
    status, lines = run_check("-c", "import time; time.sleep(600)", timeout=0.1)
    assert (status, lines[-1]) == (3, "Verdict: INCOMPLETE")
    assert lines[-2].startswith("TIMED OUT step tests")


def test_output_ends_with_failing_tests(run_check, tmp_path):
    (tmp_path / "test_mock.py").write_text(
        "import os, pytest, time\n"
        "def test_passes(): pass\n"
        "def test_fails(): raise ValueError('two\\nlines')\n"
        "def test_crashes(): os._exit(1)\n"
        "@pytest.mark.timeout(0.1)\n"
        "def test_hangs(): time.sleep(600)\n"
    )
    (tmp_path / "test_broken.py").write_text("typo")
    plugins = ("-n", "1", "-p", "benchmarks.gpu_check.pytest_records")
    status, lines = run_check("-m", "pytest", *plugins, f"--rootdir={tmp_path}", str(tmp_path))
    assert (status, lines[-4]) == (1, "Verdict: FAILED")
    assert lines[-5].startswith("TIMED OUT test_mock.py::test_hangs")
    broken, crashed, failed = sorted(lines[-3:])
    assert broken.startswith("FAILED test_broken.py: NameError")
    assert crashed.startswith("FAILED test_mock.py::test_crashes: worker 'gw0' crashed")
    assert failed == "FAILED test_mock.py::test_fails: ValueError: two lines"
