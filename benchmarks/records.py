"""Outcomes that a step of gpu_check appends to a file, so that they survive a crash or a kill."""

import json
import os
import traceback
from contextlib import contextmanager

from benchmarks.workload import EMULATED

PATH_VARIABLE = "GPUSAMPLE_RECORDS"
RUNNING, PASSED, SKIPPED = "running", "passed", "skipped"
FAILED, PEER_FAILED, TIMED_OUT, NOT_RUN = "failed", "peer failed", "timed out", "not run"


def write_record(name, status, detail="", **fields):
    """Append a record, if gpu_check started this process. It supersedes others of that name."""
    if path := os.environ.get(PATH_VARIABLE):
        with open(path, "a", encoding="utf-8") as file:
            print(
                json.dumps({"name": name, "status": status, "detail": detail} | fields), file=file
            )


def read_records(path):
    """Return the latest record of each name, in write order. Ignore a partial last line."""
    records = {}
    for record in map(json.loads, path.read_text(encoding="utf-8").split("\n")[:-1]):
        records.pop(record["name"], None)
        records[record["name"]] = record
    return list(records.values())


def format_error(error):
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


def record_peer_failure(name, error):
    detail = format_error(error)
    print(f"{name} cannot run: {detail}")
    # On the emulator, an installed peer can fail only by a mistake in the benchmark's own code.
    status = FAILED if EMULATED and not isinstance(error, ImportError) else PEER_FAILED
    write_record(name, SKIPPED, peer=True)
    write_record(f"{name} ({type(error).__name__})", status, detail, peer=True)


@contextmanager
def record_outcome(name, *, peer=False):
    """Record whether the block raises, and suppress the exception. `peer` marks foreign code."""
    write_record(name, RUNNING, peer=peer)
    try:
        yield
    except Exception as error:
        if peer:
            record_peer_failure(name, error)
        else:
            print(f"{name} failed:\n{traceback.format_exc()}")
            write_record(name, FAILED, format_error(error))
    else:
        write_record(name, PASSED, peer=peer)
