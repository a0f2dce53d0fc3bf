"""Saving a checkpoint file, and resuming from it."""

import errno
import itertools
import json
import os
import shutil
import signal
import textwrap
import time
from types import SimpleNamespace

import numpy as np
import pytest

import gpusample as gs
from gpusample.estimation import call, runners
from gpusample.estimation.checkpoint import file, format2
from gpusample.estimation.evaluation import Evaluator
from gpusample.estimation.plan import make_plan
from tests.support.checkpoint_jobs import JOBS
from tests.support.helpers import ROOT, get_epsilon, start_python, summarize_estimate

DISTRIBUTION = gs.VonMisesFisher(2.0)


def cube_z(d):
    return d.z**3


def read_state(path):
    return json.loads(path.read_text())["state"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "job.json"


@pytest.fixture
def interrupt(monkeypatch):
    """Use small tasks. `interrupt(k)` raises KeyboardInterrupt after k more of them."""
    remaining, run = [0], Evaluator.__call__

    def run_or_interrupt(self, task):
        if self.job.position != 100:  # Position 100 is the checkpoint's probe.
            remaining[0] -= 1
            if remaining[0] == 0:
                raise KeyboardInterrupt
        return run(self, task)

    monkeypatch.setattr(Evaluator, "__call__", run_or_interrupt)
    monkeypatch.setattr(runners.Runner, "get_task_size", lambda *_: 2**15)
    return lambda tasks: remaining.__setitem__(0, tasks + 1)


@pytest.mark.parametrize(
    ("sequence", "options"),
    [
        ("xorshift64*", {"n": 150_001}),
        ("philox", {"rtol": 1.5e-3, "min_n": 2**14}),
        ("sobol", {"rtol": 2e-5, "min_n": 2**14}),
    ],
)
def test_resumed_result_is_bit_identical(device, path, interrupt, sequence, options):
    def run(sampler, **extra_options):
        return sampler.mean(
            lambda d, a: (a + d.z, d.z > 0),
            DISTRIBUTION,
            args=([0, 1, 9],),
            **options,
            **extra_options,
        )

    uninterrupted, interrupted = (gs.Sampler(1, device=device, sequence=sequence) for _ in "ab")
    expected, interruption_count = run(uninterrupted), 0
    while interrupted.position == 0:
        interrupt(2)
        try:
            result = run(interrupted, checkpoint=path)
        except KeyboardInterrupt:
            interruption_count += 1
    assert interruption_count >= 3
    assert (summarize_estimate(result), interrupted.position) == (
        summarize_estimate(expected),
        uninterrupted.position,
    )
    assert os.listdir(path.parent) == [path.name]
    assert path.stat().st_size < 100_000


def test_resume_after_sigkill(path):
    code = textwrap.dedent("""
        import sys, gpusample as gs
        from gpusample.estimation.checkpoint import file
        file.SAVE_INTERVAL_SECONDS = 0.05
        s = gs.Sampler(device="cpu", threads=1)
        s.mean(lambda d: d.z**3, gs.VonMisesFisher(2.0), 1e8, checkpoint=sys.argv[1])
    """)
    with start_python("-c", code, path) as process:
        while not (path.exists() and read_state(path)["samples_per_stream"]):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    assert 0 < read_state(path)["samples_per_stream"] < 1e8
    resumed = gs.Sampler(device="cpu")
    result = resumed.mean(cube_z, DISTRIBUTION, 1e8, checkpoint=path)
    assert summarize_estimate(result) == summarize_estimate(
        gs.Sampler(resumed.seed, device="cpu").mean(cube_z, DISTRIBUTION, 1e8)
    )


def test_resume_on_other_device(path, interrupt, dtype):
    for device in ("cuda", "numpy"):
        interrupt(2)
        with pytest.raises(KeyboardInterrupt):
            gs.Sampler(1, device=device, dtype=dtype).mean(
                cube_z, DISTRIBUTION, 200_000, checkpoint=path
            )
    resumed, expected = (
        gs.Sampler(1, device="cpu", dtype=dtype).mean(cube_z, DISTRIBUTION, 200_000, checkpoint=x)
        for x in (path, None)
    )
    assert resumed.value == pytest.approx(expected.value, rel=4 * get_epsilon(dtype))


def make_chunked(power):
    return lambda d: d.array[:, 2] ** power


JOB = {
    "seed": 1,
    "dtype": "float64",
    "sequence": "xorshift64*",
    "f": cube_z,
    "distribution": DISTRIBUTION,
    "n": 1000,
    "method": "mean",
}


def run_job(path, skip=0, **changes):
    job = JOB | changes
    sampler = gs.Sampler(job["seed"], device="cpu", dtype=job["dtype"], sequence=job["sequence"])
    sampler.skip(skip)
    return getattr(sampler, job["method"])(job["f"], job["distribution"], job["n"], checkpoint=path)


@pytest.mark.parametrize(
    ("first", "second", "field"),
    [
        ({}, {"seed": 2}, "seed"),
        ({}, {"skip": 2}, "position"),
        ({}, {"dtype": "float32"}, r"dtype \(stored float64, requested float32\)"),
        ({}, {"sequence": "philox"}, "sequence"),
        ({}, {"n": 1001}, "n "),
        ({}, {"method": "integrate"}, "method"),
        ({}, {"distribution": gs.GGX(2.0)}, "distribution "),
        ({}, {"distribution": gs.VonMisesFisher(2 + 1e-12)}, "distribution_parameters"),
        ({}, {"f": lambda d: d.z**2}, "integrand"),
        ({"f": lambda d: d.z > 0.9999999}, {"f": lambda d: d.z > 0.99999999}, "integrand"),
        ({"f": make_chunked(2)}, {"f": make_chunked(4)}, "integrand"),
        ({"f": make_chunked(2.0)}, {"f": make_chunked(2.0 * 2)}, "integrand"),
        (
            {"distribution": gs.Axial(np.exp)},
            {"distribution": gs.Axial(np.cosh)},
            "distribution: the density of an Axial",
        ),
    ],
)
def test_mismatched_file_is_rejected_and_unchanged(path, first, second, field):
    original = run_job(path, **first)
    saved = path.read_bytes()
    with pytest.raises(ValueError, match=f"job.json' is from a job with another {field}"):
        run_job(path, **second)
    assert path.read_bytes() == saved
    assert summarize_estimate(run_job(path, **first)) == summarize_estimate(original)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: b"", "not valid JSON"),
        (lambda text: text[:-40], "not valid JSON"),
        (lambda text: b"\xff\x00\x93NUMPY", "not valid JSON"),
        (lambda text: b'{"notes": 1}', "not a gpusample checkpoint"),
        (lambda text: b"[]", "not a gpusample checkpoint"),
        (lambda text: text.replace(b'stream": 1000', b'stream": 1001'), "checksum"),
        (lambda text: text.replace(b'"version": 2', b'"version": 3'), "version 3.*upgrade"),
    ],
)
def test_corrupt_file_is_rejected_and_unchanged(path, damage, message):
    run_job(path)
    path.write_bytes(damaged := damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        run_job(path)
    assert path.read_bytes() == damaged


def test_bom_and_crlf_are_accepted(path):
    expected = run_job(path)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert summarize_estimate(run_job(path)) == summarize_estimate(expected)


def test_full_disk_preserves_previous_checkpoint(path, interrupt, monkeypatch):
    interrupt(2)
    with pytest.raises(KeyboardInterrupt):
        run_job(path, n=10**6)
    saved = path.read_bytes()

    def fail_fsync(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_fsync)
        with pytest.raises(OSError, match=r"No space left.*job\.json"):
            run_job(path, n=10**6)
    assert (os.listdir(path.parent), path.read_bytes()) == ([path.name], saved)
    assert summarize_estimate(run_job(path, n=10**6)) == summarize_estimate(run_job(None, n=10**6))


def test_invalid_path_fails_before_sampling(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        run_job(tmp_path / "nowhere/job.json", n=10**15)
    with pytest.raises(ValueError, match="is not a gpusample checkpoint"):
        run_job(tmp_path)


@pytest.fixture
def block_rename(monkeypatch):
    """`block_rename(predicate)` fails each rename whose index satisfies `predicate`."""
    monkeypatch.setattr(file, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(file, "RETRY_DELAYS_SECONDS", (0, 0))
    monkeypatch.setattr(file, "time", SimpleNamespace(monotonic=lambda: 0.0, sleep=time.sleep))
    replace, indices = os.replace, itertools.count()

    def install(predicate):
        def replace_or_fail(*paths):
            if predicate(next(indices)):
                raise PermissionError(errno.EACCES, "Access is denied")
            replace(*paths)

        monkeypatch.setattr(os, "replace", replace_or_fail)

    return install


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("failing_indices", [{0}, {1}, {2, 3, 4}, {8, 9}])
def test_failed_save_is_retried(path, interrupt, block_rename, failing_indices):
    block_rename(failing_indices.__contains__)  # There are 7 tasks, so index 8 is the final save.
    assert summarize_estimate(run_job(path, n=7 * 2**15)) == summarize_estimate(
        run_job(None, n=7 * 2**15)
    )
    assert read_state(path)["results"]
    assert os.listdir(path.parent) == [path.name]


def test_failed_final_save_returns_result(path, interrupt, block_rename):
    block_rename(lambda index: index > 0)
    with pytest.warns(RuntimeWarning, match="job.json.*Access is denied") as caught:
        estimate = run_job(path, n=2**18)
    assert [warning.filename for warning in caught] == [__file__] * 2
    assert summarize_estimate(estimate) == summarize_estimate(run_job(None, n=2**18))


@pytest.mark.filterwarnings("error")
def test_failed_save_is_logged_if_warnings_are_errors(path, block_rename, caplog):
    block_rename(lambda index: index > 0)
    assert summarize_estimate(run_job(path)) == summarize_estimate(run_job(None))
    assert "could not be saved" in caplog.text


def test_blocked_rename_allows_resume_and_interrupt(path, interrupt, block_rename):
    interrupt(2)
    with pytest.raises(KeyboardInterrupt):
        run_job(path, n=10**6)
    block_rename(lambda index: True)
    interrupt(2)
    with pytest.raises(KeyboardInterrupt), pytest.warns(RuntimeWarning, match="not be saved"):
        run_job(path, n=10**6)


def test_blocked_first_save_fails_before_sampling(path, block_rename):
    block_rename(lambda index: True)
    with pytest.raises(PermissionError, match=r"job\.json"):
        run_job(path, n=10**15)


def test_finished_file_is_not_rewritten(path, block_rename):
    expected = run_job(path)
    block_rename(lambda index: pytest.fail("the file was written"))
    assert summarize_estimate(run_job(path)) == summarize_estimate(expected)


def run_to_tolerance(path):
    sampler = gs.Sampler(1, device="cpu")
    return sampler.mean(cube_z, DISTRIBUTION, rtol=2e-3, min_n=2**14, checkpoint=path)


def test_stored_check_schedule_is_used(path, interrupt, monkeypatch):
    expected = run_to_tolerance(None)
    interrupt(3)
    with pytest.raises(KeyboardInterrupt):
        run_to_tolerance(path)

    def make_coarser_plan(*arguments):
        plan = make_plan(*arguments)
        return plan._replace(check_schedule=(*plan.check_schedule[3:-1:7], plan.check_schedule[-1]))

    monkeypatch.setattr(call, "make_plan", make_coarser_plan)
    assert run_to_tolerance(None).n != expected.n
    assert summarize_estimate(run_to_tolerance(path)) == summarize_estimate(expected)


@pytest.mark.parametrize("name", ["tolerance", "sobol-tolerance"])
def test_stored_format2_file_resumes(path, name):
    shutil.copyfile(ROOT / f"tests/data/checkpoints/format-2/{name}.json", path)
    resumed, expected = JOBS[name].run(path, seed=None), JOBS[name].run(None)
    np.testing.assert_allclose(resumed.value, expected.value, rtol=1e-12)


def test_other_reduction_block_size_is_rejected(path, interrupt, monkeypatch):
    interrupt(3)
    with pytest.raises(KeyboardInterrupt):
        run_to_tolerance(path)
    monkeypatch.setattr(format2, "REDUCTION_BLOCK_SIZE", 2**15)
    with pytest.raises(ValueError, match="reduction_block_size=16384, and this release uses 32768"):
        run_to_tolerance(path)


def test_probe_covers_multiple_rows(path, monkeypatch):
    def run():
        return gs.Sampler(1, device="cpu").mean(
            lambda d, x: x * d.z * float(os.environ["SCALE"]),
            DISTRIBUTION,
            1000,
            args=(np.arange(20.0),),
            checkpoint=path,
        )

    monkeypatch.setenv("SCALE", "2")
    run()
    monkeypatch.setenv("SCALE", "3")
    with pytest.raises(ValueError, match="their values differ"):
        run()
