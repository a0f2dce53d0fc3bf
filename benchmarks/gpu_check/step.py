"""One step of gpu_check: a child process, its timeout, its output and its records."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from benchmarks import records
from benchmarks.records import FAILED, NOT_RUN, PASSED, PEER_FAILED, RUNNING, TIMED_OUT

ROOT = Path(__file__).parents[2]
#: The exit status of a step that finds no GPU, which is not a failure of gpusample.
EXIT_NO_GPU = 69


class Step:
    """A child process, started on construction. `status` is RUNNING until it ends or is killed."""

    def __init__(self, name, command, timeout, directory):
        self.name, self.timeout, self.seconds = name, timeout, 0.0
        self.status, self.detail = RUNNING, ""
        self._log_path, self._records_path = directory / f"{name}.log", directory / f"{name}.jsonl"
        self._log_path.touch()
        self._records_path.touch()
        self._start_time = time.monotonic()
        if timeout <= 0:
            self.status, self.detail = NOT_RUN, "earlier steps used up the total timeout"
            return
        try:
            with self._log_path.open("wb") as log:
                self._process = subprocess.Popen(
                    command,
                    cwd=ROOT,
                    env=os.environ | {records.PATH_VARIABLE: str(self._records_path)},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    process_group=0,  # so that `stop` also ends pytest's workers
                )
        except OSError as error:
            self.status, self.detail = NOT_RUN, records.format_error(error)

    def poll(self):
        if self.status != RUNNING:
            return
        self.seconds = time.monotonic() - self._start_time
        if self._process.poll() is not None:
            self.stop(*self._classify_exit())
        elif self.seconds > self.timeout:
            self.stop(TIMED_OUT, f"killed after {self.timeout:.0f} s{self._describe_running()}")

    def stop(self, status, detail):
        if self.status == RUNNING:
            with suppress(ProcessLookupError, PermissionError):  # macOS raises for a zombie.
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self.status, self.detail = status, detail

    def _describe_running(self):
        names = [x["name"] for x in self.read_records() if x["status"] == RUNNING]
        return f", while running {'; '.join(names[:4])}" if names else ""

    def _classify_exit(self):
        outcomes, exit_status = self.read_records(), self._process.returncode
        statuses = {x["status"] for x in outcomes}
        if exit_status == 0 or (exit_status == 1 and RUNNING not in statuses):
            for status in (FAILED, TIMED_OUT):
                if status in statuses:
                    return status, ""  # The records hold the details.
        if exit_status == 0:
            return PASSED, ""
        last_line = self.read_output().strip().rpartition("\n")[2][:300]
        if exit_status == EXIT_NO_GPU:
            return NOT_RUN, last_line
        in_peer = any(x["status"] == RUNNING and x.get("peer") for x in outcomes[-1:])
        detail = f"exit status {exit_status}{self._describe_running()}: {last_line}"
        return PEER_FAILED if in_peer else FAILED, detail

    def read_output(self):
        return self._log_path.read_text("utf-8", errors="replace").replace(str(ROOT), ".")

    def read_records(self):
        return records.read_records(self._records_path)

    def get_result(self):
        return {
            "status": self.status,
            "detail": self.detail,
            "seconds": round(self.seconds),
            "output": self.read_output()[-200_000:],
            "records": self.read_records(),
        }
