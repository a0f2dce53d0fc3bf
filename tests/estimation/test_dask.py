"""Jobs on a real cluster of processes on this machine."""

import json
import os
import signal

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpusample as gs
from gpusample.estimation import runners, state
from tests.support.helpers import SEQUENCES, import_or_skip, summarize_estimate

pytestmark = pytest.mark.xdist_group("dask")
SPHERE = gs.UniformSphere()


@pytest.fixture(scope="module")
def client():
    distributed = import_or_skip("distributed")
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=2, **options, silence_logs=50) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def run_remote_and_local(client, run_job, **options):
    results = []
    for job_client in (client, None):
        sampler = gs.Sampler(1, device="cpu", **options)
        estimate = run_job(sampler, job_client)
        results.append((summarize_estimate(estimate), estimate.fused, sampler.position))
    return results


@pytest.mark.parametrize("sequence", SEQUENCES)
@pytest.mark.parametrize("options", [{"n": 9_000_001}, {"rtol": 3e-4}], ids=["n", "rtol"])
def test_cluster_result_is_bit_identical_to_local(client, sequence, options):
    table = gs.Table(np.arange(8.0))

    def run_job(sampler, client):
        distribution = gs.GGX([0.3, 0.8], axis=(0, 1, 1))
        return sampler.mean(
            lambda d, a: (table[8 * d.z] + a, d.y),
            distribution,
            args=([[1], [2]],),
            client=client,
            **options,
        )

    remote, local = run_remote_and_local(client, run_job, sequence=sequence)
    assert remote == local


@pytest.mark.parametrize("n", [5000, 3_000_001])
def test_arithmetic_is_bit_identical_to_local(client, n):
    def run_job(sampler, client):
        pair = sampler.mean(lambda d: (d.x, 2 + d.x**3), SPHERE, n, client=client)
        return pair[0] / pair[1]

    remote, local = run_remote_and_local(client, run_job)
    assert remote == local


def test_untraced_integrand_and_error_propagation(client):
    remote, local = run_remote_and_local(
        client, lambda s, client: s.mean(lambda d: d.array**2, SPHERE, 3_000_001, client=client)
    )
    assert remote == local
    with pytest.raises(ValueError, match="f is nan at sample"):
        gs.Sampler(1, device="cpu").mean(
            lambda d: np.sqrt(d.z + 0.9999), SPHERE, 10**7, client=client
        )


def test_array_randomness_is_refused(client):
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match=r"cannot be used with client=.*UnitCube"):
        gs.Sampler(1, device="cpu").mean(lambda d: rng.random(len(d.z)), SPHERE, 999, client=client)


def test_complex_matrix_result(client):
    remote, local = run_remote_and_local(
        client, lambda s, client: s.mean(lambda d: np.outer(d, 1j * d), SPHERE, 999, client=client)
    )
    assert remote == local


def count_mesh_constructions():
    """Return how many meshes this worker has constructed since the first call."""
    if not hasattr(gs.Mesh, "construction_count"):
        initialize, gs.Mesh.construction_count = gs.Mesh.__init__, 0

        def count_and_initialize(*args):
            gs.Mesh.construction_count += 1
            initialize(*args)

        gs.Mesh.__init__ = count_and_initialize
    return gs.Mesh.construction_count


def test_mesh_reaches_each_worker_once(client, monkeypatch, tmp_path):
    monkeypatch.setattr(runners.DaskRunner, "get_task_size", lambda *_: 2**16)
    surface = gs.UniformSurface(gs.Mesh(np.eye(4, 3), [[0, 1, 2], [0, 1, 3]]))

    def run_job(sampler, client):
        checkpoint = client and tmp_path / "job"
        return sampler.mean(lambda s: s.point, surface, 2**20, client=client, checkpoint=checkpoint)

    client.run(count_mesh_constructions)
    remote, local = run_remote_and_local(client, run_job)
    assert remote == local
    assert max(client.run(count_mesh_constructions).values()) == 1
    array = gs.Sampler(1, device="cpu").sample_dask(surface, 1000, chunks=50)
    assert_array_equal(array.compute(), gs.Sampler(1, device="cpu").sample(surface, 1000))
    assert max(client.run(count_mesh_constructions).values()) < 5


def run_long_job(sampler, client):
    return sampler.integrate(lambda d: d.z**3, gs.CosineHemisphere(), 2 * 10**8, client=client)


def test_job_survives_killed_worker(client, monkeypatch):
    monkeypatch.setattr(runners.DaskRunner, "get_task_size", lambda *_: 2**22)
    worker_pids, add_moments = list(client.run(os.getpid).values()), state.State.add_moments

    def add_moments_and_kill_worker(self, *args):
        if self.samples_per_stream > 2**24 and len(worker_pids) == 2:
            os.kill(worker_pids.pop(0), signal.SIGKILL)
        return add_moments(self, *args)

    monkeypatch.setattr(state.State, "add_moments", add_moments_and_kill_worker)
    remote, local = run_remote_and_local(client, run_long_job)
    assert (len(worker_pids), remote) == (1, local)
    client.wait_for_workers(2)


def test_tasks_in_flight_are_bounded(client, monkeypatch, tmp_path):
    counts, add_moments = [], state.State.add_moments

    def add_moments_and_count_tasks(self, *args):
        counts.append(len(client.cluster.scheduler.tasks))
        if len(counts) == 25:
            raise KeyboardInterrupt
        return add_moments(self, *args)

    monkeypatch.setattr(runners.DaskRunner, "get_task_size", lambda *_: 2**22)
    monkeypatch.setattr(state.State, "add_moments", add_moments_and_count_tasks)
    with pytest.raises(KeyboardInterrupt):
        gs.Sampler(1, device="cpu").mean(
            lambda d: d.z, SPHERE, 10**17, client=client, checkpoint=tmp_path / "job"
        )
    assert max(counts) < 20
    assert json.loads((tmp_path / "job").read_text())["state"]["samples_per_stream"] == 24 * 2**22


def test_sample_dask_is_lazy_and_runs_on_a_cluster(client):
    normals = np.random.default_rng(0).normal(size=(1000, 3))
    distribution, sampler = gs.CosineHemisphere(axis=normals), gs.Sampler(1, device="cpu")
    expected = gs.Sampler(1, device="cpu").skip(2 * (10**10 - 1000)).sample(distribution)
    array = sampler.sample_dask(distribution, (10**7, 1000))
    normals[:] = 1
    assert_array_equal(array[-1].compute(), expected)


def test_single_worker_cluster(client):
    client.retire_workers(list(client.nthreads())[1:], close_workers=True)
    assert len(client.nthreads()) == 1
    remote, local = run_remote_and_local(client, run_long_job)
    assert remote == local
