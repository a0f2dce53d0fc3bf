"""When an integral shows a progress bar."""

import io
import sys

import pytest

import gpusample as gs
from gpusample.util import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


class NotebookStream(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize(
    ("stream_class", "is_long", "option", "is_shown"),
    [
        (Terminal, True, None, True),
        (NotebookStream, True, None, True),
        (Terminal, False, None, False),
        (io.StringIO, True, None, False),
        (io.StringIO, False, True, True),
        (Terminal, True, False, False),
    ],
)
def test_progress_bar_visibility(monkeypatch, stream_class, is_long, option, is_shown):
    monkeypatch.setattr(sys, "stderr", stream_class())
    monkeypatch.setattr(progress, "_DISPLAY_DELAY_SECONDS", 0 if is_long else 1000)
    estimate = gs.Sampler(1, device="cpu").mean(
        lambda d: d.z**3, gs.VonMisesFisher(2.0), 10**6, progress=option
    )
    text = sys.stderr.getvalue()
    assert (str(estimate) in text and "100%" in text) if is_shown else text == ""
