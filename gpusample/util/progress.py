"""The progress bar of a long call."""

import math
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, Self

if TYPE_CHECKING:
    from tqdm import tqdm

_DISPLAY_DELAY_SECONDS = 1.0  # Applies when `show` is None.
_REFRESH_INTERVAL_SECONDS = 0.25


def is_terminal(stream: Any) -> bool:
    """Return whether `stream` is a terminal. It may be None or closed, or have only `write`."""
    try:
        return bool(stream.isatty())
    except (AttributeError, ValueError, OSError, NotImplementedError):
        return False


def _is_stderr_interactive() -> bool:
    """Return whether standard error is a terminal or a notebook's cell."""
    return is_terminal(sys.stderr) or type(sys.stderr).__module__.startswith("ipykernel")


class Progress:
    """A progress bar. If `show` is None, it appears after a delay, on an interactive stderr."""

    def __init__(self, show: bool | None, total: int | None, unit: str = "samples") -> None:
        self._total, self._unit = total, unit
        self._bar: tqdm[NoReturn] | None = None
        self._show = show
        self._next_refresh_time = time.monotonic() + (0 if show else _DISPLAY_DELAY_SECONDS)

    def _is_enabled(self) -> bool:
        is_open = sys.stderr is not None and not getattr(sys.stderr, "closed", False)
        return is_open and (_is_stderr_interactive() if self._show is None else self._show)

    def update(self, get_status: Callable[[], tuple[int, str]], *, final: bool = False) -> None:
        """Redraw if it is time to. Only then is `get_status` called, for (sample count, note)."""
        if time.monotonic() < self._next_refresh_time and not (final and self._bar is not None):
            return
        if self._bar is None and not self._is_enabled():
            self._next_refresh_time = math.inf
            return
        sample_count, note = get_status()
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(
                total=self._total,
                initial=sample_count,
                postfix=note,
                unit=f" {self._unit}",
                unit_scale=True,
            )
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(sample_count - self._bar.n)
        self._next_refresh_time = time.monotonic() + _REFRESH_INTERVAL_SECONDS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        if self._bar is not None:
            self._bar.close()
