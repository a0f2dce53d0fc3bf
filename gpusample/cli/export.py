"""Streaming samples to a file or a pipe, in bounded memory."""

import errno
import functools
import math
import os
import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from gpusample.backends.cpu import pool
from gpusample.cli.distribution_options import get_column_names
from gpusample.distributions import Distribution
from gpusample.distributions.evaluation import get_sample_dtype
from gpusample.sampler import Sampler
from gpusample.util.arrays import asnumpy
from gpusample.util.atomic_file import open_atomic
from gpusample.util.progress import Progress, is_terminal

type Chunk = NDArray[np.floating | np.int64]


def _get_progress(sample_count: int) -> tuple[int, str]:
    return sample_count, ""


def _generate_chunks(
    sampler: Sampler,
    distribution: Distribution,
    n: int,
    scalar_count: int,
    show_progress: bool | None,
) -> Iterator[Chunk]:
    """Yield host arrays of about `scalar_count` scalars. Each is overwritten two chunks later."""
    chunk_size = max(1, min(n, scalar_count // math.prod(distribution.event_shape)))
    buffers: list[Chunk] = []
    with Progress(show_progress, n) as progress:
        for start in range(0, n, chunk_size):
            progress.update(functools.partial(_get_progress, start))
            reused = buffers.pop(0)[: n - start] if len(buffers) == 2 else None
            buffers.append(sampler.sample(distribution, min(chunk_size, n - start), out=reused))
            yield asnumpy(buffers[-1])
        progress.update(functools.partial(_get_progress, n), final=True)


def _write_npy(
    file: BinaryIO, sampler: Sampler, distribution: Distribution, n: int, show_progress: bool | None
) -> None:
    header = {
        "descr": get_sample_dtype(distribution, sampler.dtype).str,
        "fortran_order": False,
        "shape": (n, *distribution.event_shape),
    }
    np.lib.format.write_array_header_1_0(file, header)
    pending_write: Future[None] | None = None

    def write_chunk(chunk: Chunk) -> None:
        file.write(chunk.data)
        if sys.platform == "linux":  # Start writeback now, and do not fill the page cache.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    try:  # Double buffering: one chunk is written while the next is sampled.
        for chunk in _generate_chunks(sampler, distribution, n, 2**21, show_progress):
            if pending_write:
                pending_write.result()
            pending_write = pool.submit(functools.partial(write_chunk, chunk))
        if pending_write:
            pending_write.result()
    finally:
        if pending_write:
            wait([pending_write])  # The caller closes the file next.


def _write_csv(
    file: BinaryIO, sampler: Sampler, distribution: Distribution, n: int, show_progress: bool | None
) -> None:
    names = get_column_names(distribution)
    file.write(",".join(names).encode() + b"\n")
    # These precisions round-trip exactly.
    scalar_format = b"%.9g" if sampler.dtype == np.float32 else b"%.17g"
    line_format = b",".join([scalar_format] * len(names)) + b"\n"
    for chunk in _generate_chunks(sampler, distribution, n, 2**16, show_progress):
        file.write(line_format * len(chunk) % tuple(chunk.ravel().tolist()))


def export_samples(
    sampler: Sampler, distribution: Distribution, n: int, output: str, show_progress: bool | None
) -> None:
    """Write n samples to a .npy or .csv file, or for "-" as CSV to standard output."""
    if output == "-":
        # By default, hide the progress bar if the samples go to the terminal too.
        show_progress = bool(show_progress) if is_terminal(sys.stdout) else show_progress
        _write_csv(sys.stdout.buffer, sampler, distribution, n, show_progress)
        sys.stdout.buffer.flush()
        return
    path = Path(output).expanduser()
    write = {".npy": _write_npy, ".csv": _write_csv}.get(path.suffix.lower())
    if write is None or (path.exists() and not path.is_file()):
        raise ValueError(
            f"-o must name a .npy or .csv file, or be - for standard output, not {output!r}"
        )
    dtype = get_sample_dtype(distribution, sampler.dtype)
    min_bytes = n * math.prod(distribution.event_shape) * dtype.itemsize
    with open_atomic(path) as file:
        if min_bytes > (free_bytes := shutil.disk_usage(path.resolve().parent).free):
            raise OSError(
                errno.ENOSPC,
                f"-n {n} needs {min_bytes / 1e9:.3g} GB, and {free_bytes / 1e9:.3g} GB are free",
            )
        write(file, sampler, distribution, n, show_progress)
