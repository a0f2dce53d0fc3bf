"""Helpers that several test files use."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gpusample as gs
from gpusample.backends.cuda import source

ROOT = Path(__file__).parents[2]
SEQUENCES = ["xorshift64*", "xorshift64", "philox", "sobol"]


def import_or_skip(module):
    """Import a module of the `dev` extra. Without it the test skips, except in CI."""
    if os.environ.get("GPUSAMPLE_NO_SKIPS"):
        return importlib.import_module(module)
    return pytest.importorskip(module)


def get_epsilon(dtype):
    return float(np.finfo(dtype).eps)


def draw(distribution, size=None, seed=1, **options):
    """Return samples as a NumPy array."""
    return gs.asnumpy(gs.Sampler(seed, **options).sample(distribution, size))


def assert_within(estimate, expected, errors=4.5):
    assert np.all(abs(estimate.value - expected) <= errors * estimate.stderr), (estimate, expected)


def start_python(*args, **options):
    """Start an interpreter that imports this tree's gpusample."""
    path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    env = os.environ | {"PYTHONPATH": path} | options.pop("env", {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, args)], env=env, **(pipes | options))


def run_python(*args, **options):
    with start_python(*args, **options) as process:
        stdout, stderr = process.communicate(timeout=240)
    return subprocess.CompletedProcess(args, process.returncode, stdout, stderr)


VECTORS = json.loads((ROOT / "tests/data/vectors.json").read_text())


def patch_kernel_file(monkeypatch, file_name, original_text, new_text):
    """Replace text in one of the hand-written CUDA sources."""
    read_file = source.read_kernel_file
    assert original_text in read_file(file_name)
    monkeypatch.setattr(
        source, "read_kernel_file", lambda name: read_file(name).replace(original_text, new_text)
    )


def summarize_estimate(estimate):
    return [
        np.ravel(getattr(estimate, name)).tolist() for name in ("value", "stderr", "n", "converged")
    ]
