"""Batches, tolerances, checkpoints, Dask and Ctrl-C for walks and histograms."""

import copy
import json
import os
import pickle
import signal
import time

import numpy as np
import pytest

import gpusample as gs
from gpusample.estimation import runners
from gpusample.walks.tracker import TallyTracker
from tests.support.helpers import assert_within, import_or_skip, start_python, summarize_estimate
from tests.support.walks import SLAB, build_slab


def summarize_result(result):
    return [result.step_count, *map(summarize_estimate, result.values())]


def start(p, rng, survival):
    p.survival = survival


def count_steps(p, rng, tallies, survival):
    tallies.steps.add(1)
    tallies.rare.add(1, where=rng.random() < 1e-15)
    p.stop(rng.random() >= p.survival)


def run_geometric(sampler, survival, n=None, **options):
    tallies = {"steps": gs.Tally(), "rare": gs.Tally()}
    return sampler.simulate_walks(start, count_steps, n, tallies=tallies, args=survival, **options)


@pytest.mark.parametrize("shared", [False, True])
def test_rows_are_separate_calls(device, shared):
    batched, single = (gs.Sampler(1, device=device) for _ in "ab")
    result = run_geometric(batched, [[0.2], [0.6]], 333, shared=shared)["steps"]
    for row, survival in enumerate([0.2, 0.6]):
        single = gs.Sampler(1, device=device) if shared else single
        assert summarize_estimate(result[row, 0]) == summarize_estimate(
            run_geometric(single, survival, 333)["steps"]
        )
    assert batched.position == single.position


def test_empty_batch_and_one_walk(device):
    sampler = gs.Sampler(1, device=device)
    assert run_geometric(sampler, np.zeros((0, 2)), 10)["steps"].value.shape == (0, 2)
    assert run_geometric(sampler, 0.0, 1)["steps"].stderr == np.inf
    assert sampler.position == 1


def test_each_row_stops_at_its_tolerance():
    sampler, survival = gs.Sampler(1, device="cpu"), np.array([0.05, 0.9])
    result = run_geometric(sampler, survival, rtol=2e-3, min_n=4096, converge_on="steps")
    assert_within(result["steps"], 1 / (1 - survival))
    assert (result["steps"].stderr <= 2e-3 * result["steps"].value).all()
    assert result.converged.all()
    assert 3 * result.n[0] < result.n[1] < 10**6
    assert "no hits" in result["rare"].diagnosis


def test_tally_without_hits_does_not_converge():
    sampler = gs.Sampler(1, device="cpu")
    result = run_geometric(sampler, 0.5, 10**4, rtol=0.1, min_n=100, converge_on=["rare"])
    assert (result.converged, result.n, sampler.position) == (False, 10**4, 10**4)
    assert result["rare"].stderr == pytest.approx(3e-4)


def test_tally_without_misses_has_a_bounded_error():
    result = run_geometric(gs.Sampler(1, device="cpu"), 1e-9, 1001)["steps"]
    assert (result.value, result.stderr) == (1, pytest.approx(3 / 1001))


def test_empty_bin_does_not_delay_convergence():
    case = build_slab(depth=4.0)
    result = case.simulate(
        gs.Sampler(1, device="cpu"), rtol=0.02, min_n=1024, converge_on="absorbed"
    )
    assert result.converged
    assert result.n < 10**6


def test_result_can_be_pickled():
    result = SLAB.simulate(gs.Sampler(1, device="numpy"), 100)
    restored = pickle.loads(pickle.dumps(result))
    assert summarize_result(restored) == summarize_result(result)
    assert np.array_equal(restored["absorbed"].edges, np.linspace(0, 2, 101))


def run_walks(sampler, **options):
    result = SLAB.simulate(sampler, rtol=3e-3, min_n=2**13, converge_on="transmitted", **options)
    return summarize_result(result), sampler.position


def run_histogram(sampler, **options):
    dist = gs.GGX([0.3, 0.8])
    estimate = sampler.histogram(lambda d: d.z, dist, 40_001, bins=5, range=(0, 1), **options)
    return summarize_estimate(estimate), sampler.position


@pytest.mark.parametrize("device", ["numpy", "cpu"])
@pytest.mark.parametrize("run", [run_walks, run_histogram])
def test_resumed_job_has_the_same_bits(device, run, tmp_path, monkeypatch):
    expected, counts = run(gs.Sampler(1, device=device)), []
    add_result = TallyTracker.add_result

    def add_result_and_interrupt(self, result):
        add_result(self, result)
        counts.append(self.get_status()[0])
        if len(counts) in (1, 3, 4):
            raise KeyboardInterrupt

    monkeypatch.setattr(runners.Runner, "get_task_size", lambda *_: 3000)
    monkeypatch.setattr(TallyTracker, "add_result", add_result_and_interrupt)
    sampler = gs.Sampler(1, device=device)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            run(sampler, checkpoint=tmp_path / "job")
    assert run(sampler, checkpoint=tmp_path / "job") == expected
    assert counts == sorted(set(counts))
    task_count = len(counts)
    assert run(gs.Sampler(device=device), checkpoint=tmp_path / "job") == expected
    assert len(counts) == task_count


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda s, **options: build_slab(g=0.7501).simulate(s, 100, **options), "another step"),
        (lambda s, **options: build_slab(depth=3).simulate(s, 100, **options), "another bins"),
        (lambda s, **options: SLAB.simulate(s, 101, **options), "another n"),
        (lambda s, **options: s.mean(lambda d: d.z, gs.UniformSphere(), 100, **options), "method"),
    ],
)
def test_checkpoint_of_another_job_is_refused(run, message, tmp_path):
    path = tmp_path / "job"
    SLAB.simulate(gs.Sampler(1, device="numpy"), 100, checkpoint=path)
    contents = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        run(gs.Sampler(1, device="numpy"), checkpoint=path)
    assert path.read_bytes() == contents


def test_killed_process_resumes_with_the_same_bits(tmp_path):
    path, n = tmp_path / "job", 10**7
    program = f"""
import sys, gpusample as gs
from gpusample.estimation.checkpoint import file
from tests.support.walks import SLAB
save = file.Checkpoint.save
file.Checkpoint.save = lambda self, encode, now: save(self, encode, now=True)
SLAB.simulate(gs.Sampler(1, device="cpu", dtype="float32", threads=1), {n}, checkpoint=sys.argv[1])
"""
    with start_python("-c", program, path) as process:
        while not (path.exists() and json.loads(path.read_text())["state"]["item_count"]):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.005)
        process.kill()
    assert json.loads(path.read_text())["state"]["active_rows"]["shape"] == [1]
    resumed, expected = (
        SLAB.simulate(gs.Sampler(1, device="cpu", dtype="float32"), n, checkpoint=x)
        for x in (path, None)
    )
    assert summarize_result(resumed) == summarize_result(expected)


def test_ctrl_c_interrupts_a_launch():
    """Without the interrupt, the first task would take hours."""

    def step(p, rng, tallies):
        tallies.steps.add(1)
        p.stop(p.step_index == limit)

    sampler, limit = gs.Sampler(1, device="cpu"), 0
    options = {"tallies": {"steps": gs.Tally()}, "max_steps": 10**9}
    sampler.simulate_walks(lambda p, rng: None, step, 1, **options)
    limit, previous = 10**9 - 1, signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 1.0)
    try:
        with pytest.raises(KeyboardInterrupt):
            sampler.simulate_walks(lambda p, rng: None, step, 10**6, **options)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert sampler.position == 1
    assert_within(SLAB.simulate(sampler, 1000)["reflected"], SLAB.expected["reflected"])


@pytest.mark.xdist_group("dask")
def test_cluster_with_a_killed_worker_has_the_same_bits(monkeypatch):
    distributed = import_or_skip("distributed")
    expected = [run(gs.Sampler(1, device="cpu")) for run in (run_walks, run_histogram)]
    options = {"threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=2, **options, silence_logs=50) as cluster,
        distributed.Client(cluster) as client,
    ):
        worker_pids, add_result = list(client.run(os.getpid).values()), TallyTracker.add_result

        def add_result_and_kill_worker(self, result):
            if len(worker_pids) == 2:
                os.kill(worker_pids.pop(), signal.SIGKILL)
            add_result(self, result)

        monkeypatch.setattr(runners.DaskRunner, "get_task_size", lambda *_: 1000)
        monkeypatch.setattr(TallyTracker, "add_result", add_result_and_kill_worker)
        actual = [
            run(gs.Sampler(1, device="cpu"), client=client) for run in (run_walks, run_histogram)
        ]
    assert (len(worker_pids), actual) == (1, expected)


def test_checkpoint_runs_no_walk_outside_the_job(tmp_path):
    sampler = gs.Sampler(1, device="numpy")
    state = copy.copy(sampler).sample_walks(
        lambda p, rng: setattr(p, "u", rng.random()), lambda p, rng, tallies: p.stop(), 40
    )

    def step(p, rng, tallies):
        tallies.total.add(np.sqrt(state["u"].max() - p.u))  # A larger draw gives NaN.
        p.stop()

    def start(p, rng):
        p.u = rng.random()

    options = {"tallies": {"total": gs.Tally()}, "checkpoint": tmp_path / "job"}
    assert sampler.simulate_walks(start, step, 40, **options).n == 40
