"""The `gpusample` command."""

import os
import signal
import sys
import threading
from collections.abc import Sequence
from types import FrameType
from typing import NoReturn

from gpusample.backends.base import DeviceError
from gpusample.cli.commands import NotConvergedError
from gpusample.cli.options import build_parser


def _raise_interrupt(signal_number: int, frame: FrameType | None) -> NoReturn:
    """Make a job scheduler's termination signal run the same cleanup as Ctrl-C."""
    raise KeyboardInterrupt(signal_number)


def _install_signal_handlers() -> None:
    if threading.current_thread() is not threading.main_thread():  # Only it may install them.
        return
    for signal_number in (x for x in signal.Signals if x.name in ("SIGTERM", "SIGHUP")):
        if signal.getsignal(signal_number) == signal.SIG_DFL:  # nohup ignores SIGHUP.
            signal.signal(signal_number, _raise_interrupt)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    _install_signal_handlers()
    try:
        options = build_parser().parse(sys.argv[1:] if argv is None else argv)
        options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141  # what a shell reports for SIGPIPE
    except NotConvergedError as error:
        print(f"gpusample: {error}", file=sys.stderr)
        return 3
    except KeyboardInterrupt as interrupt:
        print("gpusample: interrupted", file=sys.stderr)
        return 128 + int(interrupt.args[0] if interrupt.args else signal.SIGINT)
    except (ValueError, TypeError, OSError, MemoryError, DeviceError) as error:
        print(f"gpusample: error: {' '.join(str(error).split())}", file=sys.stderr)
        return 2 if isinstance(error, ValueError | TypeError) else 1
    return 0
