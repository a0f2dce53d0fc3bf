"""Atomic replacement of a file."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def _use_temporary_path(path: Path) -> Iterator[Path]:
    """Yield an unused sibling of `path`, and remove it afterwards. Errors name `path`."""
    target = path.resolve()
    temporary = target.with_name(f".{target.name[:200]}.{os.urandom(4).hex()}.partial")
    try:
        yield temporary
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        with suppress(OSError):  # It must not replace the error above.
            temporary.unlink()


@contextmanager
def _create_synced(path: Path) -> Iterator[BinaryIO]:
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` if the block succeeds, and is removed if it raises."""
    target = path.resolve()  # A symbolic link keeps pointing at the new contents.
    with _use_temporary_path(path) as temporary:
        with _create_synced(temporary) as file:
            yield file
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)


def check_writable(path: Path) -> None:
    """Raise an OSError unless a file can be created in the directory of `path`."""
    with _use_temporary_path(path) as temporary, _create_synced(temporary) as file:
        file.write(b"\0")
