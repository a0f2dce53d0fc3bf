"""Files that release 0.1.0 wrote."""

import json
import shutil

import numpy as np
import pytest

import gpusample as gs
from gpusample.estimation.checkpoint import format1
from gpusample.estimation.runners import LocalRunner
from tests.support.checkpoint_jobs import JOBS
from tests.support.helpers import ROOT


@pytest.fixture
def copy_file(tmp_path):
    def copy(name):
        source = ROOT / f"tests/data/checkpoints/format-1/{name}.json"
        return shutil.copyfile(source, tmp_path / "job.json")

    return copy


@pytest.fixture
def tasks(monkeypatch):
    """The tasks that have run, the probe's included."""
    recorded, run = [], LocalRunner.run

    def record_tasks(runner, tasks):
        return run(runner, (recorded.append(task) or task for task in tasks))

    monkeypatch.setattr(LocalRunner, "run", record_tasks)
    return recorded


def assert_resumes(name, path, device):
    job = JOBS[name]
    resumed, expected = job.run(path, seed=None, device=device), job.run(None)
    rtol = 1e-5 if job.sampler_options == {"dtype": "float32"} else 1e-8
    np.testing.assert_allclose(resumed.value, expected.value, rtol=rtol)
    # Release 0.1.0 ran an identically zero row to its atol, and the file keeps that row's n.
    is_exact_zero = ~np.reshape(expected.stderr, (*np.shape(expected.n), -1)).any(axis=-1)
    assert np.all((resumed.n == expected.n) | is_exact_zero)
    assert np.array_equal(resumed.converged, expected.converged)
    return resumed


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("device", ["cpu", "numpy"])
@pytest.mark.parametrize("name", JOBS)
def test_every_state_resumes(name, device, copy_file):
    path = copy_file(name)
    resumed = assert_resumes(name, path, device)
    assert json.loads(path.read_text())["version"] == (1 if "finished" in name else 2)
    assert np.array_equal(JOBS[name].run(path, device=device).value, resumed.value)


@pytest.mark.parametrize("name", ["float32", "finished-sobol"])
def test_resume_on_cuda(name, copy_file):
    assert_resumes(name, copy_file(name), "cuda")


@pytest.mark.parametrize("name", [name for name in JOBS if name != "started"])
def test_other_integrand_is_rejected(name, copy_file):
    path = copy_file(name)
    contents = path.read_bytes()
    with pytest.raises(ValueError, match="another integrand"):
        JOBS[name].run(path, k=1.05)
    assert path.read_bytes() == contents


@pytest.mark.parametrize("name", ["shared", "tolerance"])
def test_arithmetic_on_a_resumed_job(name, copy_file):
    estimates = (JOBS[name].run(path) for path in (copy_file(name), None))
    resumed, expected = (x[2, 0] - x[2, 1] for x in estimates)
    assert resumed.stderr == pytest.approx(expected.stderr, rel=1e-6)


def test_arithmetic_is_refused_without_stored_groups(copy_file):
    estimate = JOBS["sobol-tolerance"].run(copy_file("sobol-tolerance"))
    with pytest.raises(ValueError, match="resumed from a checkpoint of format 1"):
        estimate[2, 0] - estimate[2, 1]


def test_file_without_samples_uses_current_integrand(copy_file):
    job = JOBS["started"]
    assert np.array_equal(job.run(copy_file("started"), k=2).value, job.run(None, k=2).value)


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"seed": 8}, "seed"),
        ({"n": 10**6}, "n "),
        ({"args": ([0.0, 1.0, 3.0],)}, "args"),
        ({"args": ([0.0, 1.0],)}, "batch_shape"),
        ({"min_n": 2**15}, "min_n"),
        ({"rtol": 1e-2}, "rtol"),
        ({"shared": True}, "shared"),
    ],
)
def test_other_fields_must_match(options, field, copy_file):
    with pytest.raises(ValueError, match=f"another {field}"):
        JOBS["tolerance"].run(copy_file("tolerance"), **options)


def test_only_smallest_informative_part_is_recomputed(copy_file, tasks):
    JOBS["chunked"].run(copy_file("chunked"))
    # Rows 0 and 1 have a pending part of 2**14 samples after the first 2**15.
    first_tasks = [task for task in tasks[3:] if task.first_sample == 0]
    assert {int(row) for task in first_tasks for row in task.substreams} == {0, 2}


@pytest.mark.parametrize("name", ["finished", "finished-sun", "finished-sobol"])
def test_long_finished_job_has_bounded_verification_cost(name, copy_file, tasks, monkeypatch):
    monkeypatch.setitem(format1._SAMPLE_BUDGET, True, 2**15)
    with pytest.warns(RuntimeWarning, match="first 32,768 samples"):
        estimate = JOBS[name].run(copy_file(name))
    max_sample_count = 5 * 2**14 + 2**15  # the probes and the budget
    assert sum(task.sample_count for task in tasks) <= max_sample_count
    np.testing.assert_allclose(estimate.value, JOBS[name].run(None).value, rtol=1e-12)


@pytest.mark.parametrize("name", ["finished", "finished-sobol"])
def test_long_finished_job_rejects_large_change(name, copy_file, monkeypatch):
    monkeypatch.setitem(format1._SAMPLE_BUDGET, True, 2**15)
    with pytest.raises(ValueError, match="another integrand"):
        JOBS[name].run(copy_file(name), k=1.2)


def test_parameterized_distribution_resumes(tmp_path):
    def f(d, a):
        return np.where(d.z > a, np.exp(d.x) * d.y**2, 0.5 * np.sqrt(1 + d.z))

    def run(seed, kappa, path):
        return gs.Sampler(seed, device="cpu").integrate(
            f, gs.VonMisesFisher(kappa), 10**5, args=([0.1, 0.2, 0.3],), checkpoint=path
        )

    path = shutil.copyfile(ROOT / "tests/data/checkpoint-format-1.json", tmp_path / "job.json")
    with pytest.raises(ValueError, match="another distribution_parameters"):
        run(None, 2 + 1e-12, path)
    np.testing.assert_allclose(run(None, 2.0, path).value, run(7, 2.0, None).value, rtol=1e-13)


def test_finished_job_is_diagnosed(copy_file):
    def run(path):
        sampler = gs.Sampler(1, device="cpu", sequence="sobol")
        return sampler.mean(lambda d: (1 - d.z) ** -0.7, gs.UniformSphere(), 10**5, checkpoint=path)

    resumed, expected = run(copy_file("finished-heavy-tail")), run(None)
    assert resumed.diagnosis == expected.diagnosis is not None
    assert resumed.stderr == pytest.approx(expected.stderr)
