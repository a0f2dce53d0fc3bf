"""A pytest plugin that records each outcome at once: a killed run prints no summary of its own."""

import os

from benchmarks import records

# Under xdist the controller receives every report, including that of a crashed worker.
IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ


def _record_failure(report):
    crash = getattr(report.longrepr, "reprcrash", None)
    message = crash.message if crash else report.longreprtext.strip().rpartition("\n")[2]
    status = records.TIMED_OUT if message.startswith("Failed: Timeout") else records.FAILED
    name = f"{report.nodeid} (teardown)" if report.when == "teardown" else report.nodeid
    detail = " ".join(message.split())[:400]
    records.write_record(name, status, detail, traceback=report.longreprtext[-6000:])


def pytest_runtest_logreport(report):
    if IS_WORKER:
        return
    if report.failed:
        _record_failure(report)
    elif report.skipped:
        records.write_record(report.nodeid, records.SKIPPED)
    elif report.when != "teardown":
        status = records.RUNNING if report.when == "setup" else records.PASSED
        records.write_record(report.nodeid, status, seconds=round(report.duration, 2))


def pytest_collectreport(report):
    if report.failed and not IS_WORKER:
        _record_failure(report)
