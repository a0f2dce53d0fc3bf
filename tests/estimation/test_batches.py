"""Batches of integrals, and the independence of results from the task size."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import gpusample as gs
from gpusample.estimation import fused, runners
from tests.support.helpers import SEQUENCES, assert_within

SPHERE = gs.UniformSphere()


@pytest.mark.parametrize("sequence", SEQUENCES)
def test_batch_equals_separate_calls(device, dtype, sequence):
    def f(d, a, v):
        return np.sqrt(a + 1) * d.dot(v), d.z > a

    kappas, levels, vectors = np.array([[0.5], [20.0]]), np.array([0.1, 0.7, 0.2]), np.eye(3) + 1
    batch, loop = (
        gs.Sampler(1, device=device, dtype=dtype, sequence=sequence).skip(7) for _ in "ab"
    )
    combined = batch.integrate(
        f, gs.VonMisesFisher(kappas), 17_001, args=(levels, gs.Vec3(vectors))
    )
    assert combined.value.shape == (2, 3, 2)
    tolerance = 0 if device != "numpy" else 40 * np.finfo(dtype).eps
    for i, j in np.ndindex(2, 3):
        distribution = gs.VonMisesFisher(kappas[i, 0])
        separate = loop.integrate(f, distribution, 17_001, args=(levels[j], gs.Vec3(vectors[j])))
        assert_allclose(combined.value[i, j], separate.value, rtol=tolerance)
        assert_allclose(combined.stderr[i, j], separate.stderr, rtol=100 * tolerance)
    assert batch.position == loop.position


@pytest.mark.parametrize("sequence", SEQUENCES)
def test_shared_rows_use_common_random_numbers(device, sequence):
    batch, single = (gs.Sampler(1, device=device, sequence=sequence) for _ in "ab")
    combined = batch.mean(lambda d, a: a * d.z, SPHERE, 999, args=([1, 2, -4],), shared=True)
    separate = single.mean(lambda d: d.z, SPHERE, 999)
    assert_array_equal(combined.value, separate.value * np.array([1, 2, -4]))
    assert batch.position == single.position


def test_many_short_rows_are_independent():
    g = np.linspace(-0.9, 0.9, 100_000)
    estimate = gs.Sampler(1, device="cpu").mean(lambda d: d.z, gs.HenyeyGreenstein(g), 1000)
    scores = (estimate.value - g) / estimate.stderr
    assert abs(scores.std() - 1) < 0.02
    assert abs(np.corrcoef(scores[1:], scores[:-1])[0, 1]) < 0.015


def test_constant_pdf_scales_each_row_by_its_measure(device, dtype):
    angles = np.array([1e-3, 1, np.pi])
    areas = gs.Sampler(1, device=device, dtype=dtype).integrate(
        lambda d: 1, gs.UniformCone(angles), 5
    )
    assert_allclose(areas.value, 4 * np.pi * np.sin(angles / 2) ** 2, rtol=1e-15)


def test_unbatched_args_are_passed_unchanged(device):
    def f(d, power, function, name, table, q):
        return function(sum(d.z**2 for _ in range(power))) + len(name) + table[0] + q.apply(d).x * 0

    args = (3, np.negative, "ab", gs.Table([5.0]), gs.Quat(np.eye(4)))
    estimate = gs.Sampler(1, device=device).mean(f, SPHERE, 9000, args=args)
    assert estimate.value.shape == (4,)
    assert_within(estimate, 6)


def test_empty_batch():
    sampler = gs.Sampler(1)
    assert sampler.mean(lambda d, a: a, SPHERE, 10, args=(np.ones((0, 2)),)).value.shape == (0, 2)
    assert sampler.position == 0


def test_broadcast_error_names_args():
    with pytest.raises(ValueError, match=r"alpha of shape \(2,\) and args\[1\] of shape \(3,\)"):
        gs.Sampler().mean(lambda d, a, b: b, gs.GGX([1, 2]), 10, args=(1, np.ones(3)))


@pytest.mark.parametrize(
    "options", [{"n": 700_003}, {"rtol": 2e-3, "min_n": 1000}], ids=["n", "rtol"]
)
def test_result_is_bit_identical_for_any_task_size(device, dtype, options, monkeypatch):
    def run():
        sampler = gs.Sampler(1, device=device, dtype=dtype)
        e = sampler.mean(lambda d, a: np.exp(a * d.z), SPHERE, args=([0.5, 1.5],), **options)
        return e.value.tolist(), e.stderr.tolist(), np.ravel(e.n).tolist(), sampler.position

    expected = run()
    sizes = np.random.default_rng(0)
    monkeypatch.setattr(runners.Runner, "get_task_size", lambda *_: int(2 ** sizes.uniform(13, 19)))
    monkeypatch.setattr(fused, "_MAX_OUTPUTS_PER_LAUNCH", 2**16)
    assert run() == expected


@given(n=st.integers(2, 40_000), skip=st.integers(0, 2**60))
def test_reduction_matches_moments_of_stored_samples(device, n, skip):
    first, second = (gs.Sampler(1, device=device).skip(skip) for _ in "ab")
    estimate = first.mean(lambda q: q.z, gs.UniformRotation(), n)
    z = gs.asnumpy(second.sample(gs.UniformRotation(), n))[:, 3]
    assert estimate.value == pytest.approx(z.mean(), abs=1e-15)
    assert estimate.stderr == pytest.approx(z.std(ddof=1) / np.sqrt(n), rel=1e-12)


@pytest.mark.parametrize("host", [False, True])
@pytest.mark.parametrize("shape", [(3, 3), (2, 1, 3, 3), (3, 2, 3)])
@pytest.mark.parametrize("factor", [1, 1 + 2j])
def test_batch_of_matrices(shape, factor, host):
    matrices = np.random.default_rng(0).normal(size=shape) * factor
    estimate = gs.Sampler(1, device="cpu").mean(
        lambda d, m: m @ d, SPHERE, 100, args=gs.Matrix(matrices), shared=True, host=host
    )
    mean_direction = gs.Sampler(1, device="numpy").sample(SPHERE, 100).mean(axis=0)
    assert_allclose(estimate.value, matrices @ mean_direction, rtol=1e-9, strict=True)
    assert estimate.fused != host


def test_plain_array_of_matrices_names_the_wrapper():
    with pytest.raises(TypeError, match=r"gpusample\.Matrix"):
        gs.Sampler(1, device="cpu").mean(lambda d, m: m @ d, SPHERE, 9, args=np.ones((2, 3, 3)))
