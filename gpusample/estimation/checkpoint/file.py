"""The checkpoint file: reading it, and saving it."""

import json
import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from gpusample.estimation.checkpoint import format1, format2
from gpusample.estimation.checkpoint.encoding import (
    Document,
    MismatchError,
    compute_checksum,
)
from gpusample.estimation.checkpoint.libraries import PACKAGE
from gpusample.util.atomic_file import check_writable, open_atomic

FORMAT = "gpusample checkpoint"
SAVE_INTERVAL_SECONDS = 2.0
#: The first save and the last have no later save to fall back on.
RETRY_DELAYS_SECONDS = (0.05, 0.2, 0.75)
_FAILURES_BEFORE_WARNING = 5
_MAX_FILE_SIZE = 2**32


class CheckpointError(ValueError):
    """The file is damaged or belongs to another job. It is not modified."""


class StoredSeed(NamedTuple):
    sequence_name: str
    key: tuple[int, ...]
    seed: int | None


class Checkpoint:
    """The file at `path`. `saved` is what it held when the call began, if it existed.

    Once `is_finished` is set, because the file holds a finished job, it is not written again.
    """

    def __init__(self, path: object) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise TypeError(f"checkpoint must be a file's path, such as 'job.json', not {path!r}")
        self.path = Path(path).expanduser()
        self.saved = self._read_document() if self.path.exists() else None
        self._header: Document = {}
        self.is_finished = False
        self._next_save_time: float | None = None
        self._failure_count = 0

    def _make_error(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"checkpoint {str(self.path)!r} {reason}. The file is unchanged: pass another path, or "
            "delete it to restart the job"
        )

    def emit_warning(self, predicate: str) -> None:
        message = f"checkpoint {str(self.path)!r} {predicate}"
        package_directories = tuple(sys.modules[PACKAGE].__path__)
        try:
            warnings.warn(message, RuntimeWarning, skip_file_prefixes=package_directories)
        except RuntimeWarning:  # Under `-W error` it would discard the result.
            logging.getLogger(PACKAGE).warning(message)

    def _read_document(self) -> Document:
        if not self.path.is_file() or self.path.stat().st_size > _MAX_FILE_SIZE:
            raise self._make_error("is not a gpusample checkpoint")
        try:
            document = json.loads(self.path.read_bytes())
        except (ValueError, RecursionError):
            raise self._make_error(
                "is damaged, or not a checkpoint: it is not valid JSON"
            ) from None
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise self._make_error("is not a gpusample checkpoint")
        if document.get("version") not in (format1.VERSION, format2.VERSION):
            raise self._make_error(
                f"has format version {document.get('version')!r}, and this release reads "
                f"{format1.VERSION} and {format2.VERSION}: upgrade gpusample"
            )
        if document.pop("sha256", None) != compute_checksum(document):
            raise self._make_error("is damaged: its checksum is wrong")
        return document

    def get_seed(self) -> StoredSeed | None:
        if self.saved is None:
            return None
        job, seed = self.saved["job"], self.saved["seed"]
        key = tuple(int(word, 16) for word in job["seed"])
        return StoredSeed(job["sequence"], key, seed and int(seed))

    @contextmanager
    def build_header(self, job_fields: Document, seed: object) -> Iterator[Document]:
        """Yield what every save writes, for the job to extend and to compare with `saved`.

        A `MismatchError` in the block becomes a `CheckpointError`.
        """
        self._header = {
            "format": FORMAT,
            "version": format2.VERSION,
            "seed": str(seed) if isinstance(seed, int) else None,
            "job": job_fields,
        }
        try:
            yield self._header
        except MismatchError as error:
            raise self._make_error(str(error)) from None

    def save(self, encode_state: Callable[[], Document], *, now: bool = False) -> None:
        """Save if it is due, or `now`. Only the first save can raise, and only for a bad path."""
        start, due_time = time.monotonic(), self._next_save_time
        if self.is_finished or (due_time is not None and start < due_time and not now):
            return
        is_first = due_time is None
        document = self._header | {"state": encode_state()}
        contents = json.dumps(document | {"sha256": compute_checksum(document)}, indent=1).encode()
        encoding_seconds = time.monotonic() - start
        error, write_seconds = self._write_contents(contents, retry=now or is_first)
        # A large batch is saved less often, so that saving takes 1% of the time at most.
        interval = max(SAVE_INTERVAL_SECONDS, 100 * (encoding_seconds + write_seconds))
        self._next_save_time = start + interval
        self._failure_count = self._failure_count + 1 if error else 0
        if error and is_first:
            if self.saved is None:
                raise error
            check_writable(self.path)  # If this passes, a reader only blocked the rename.
        elif error and now:
            self.emit_warning(f"could not be saved, and keeps its earlier progress: {error}")
        elif self._failure_count == _FAILURES_BEFORE_WARNING:
            self.emit_warning(f"cannot be saved at present, and the job continues: {error}")

    def _write_contents(self, contents: bytes, retry: bool) -> tuple[OSError | None, float]:
        """Return the last attempt's error and duration."""
        delays = list(RETRY_DELAYS_SECONDS) if retry else []
        while True:
            start = time.monotonic()
            try:
                with open_atomic(self.path) as file:
                    file.write(contents)
            except OSError as error:
                if not delays or isinstance(error, FileNotFoundError):
                    return error, time.monotonic() - start
                time.sleep(delays.pop(0))
            else:
                return None, time.monotonic() - start
