"""The checks accept a correct peer, and `Table` omits one whose output is wrong."""

import numpy as np
import pytest
from scipy import stats

import gpusample as gs
from benchmarks import peer_checks
from benchmarks.timing import Table

COUNT = peer_checks.MAX_ROW_COUNT


def draw_samples(distribution, seed=1, dtype="float64"):
    return gs.Sampler(seed, device="numpy", dtype=dtype).sample(distribution, COUNT)


def test_distribution_check_accepts_arrays_and_components():
    check = peer_checks.make_distribution_check(draw_samples(gs.VonMisesFisher(11)))
    samples = stats.vonmises_fisher([0, 0, 1], 11, seed=2).rvs(2 * COUNT)
    check(samples)
    check(tuple(samples.T))


@pytest.mark.parametrize(
    ("make_output", "message"),
    [
        (lambda x: draw_samples(gs.VonMisesFisher(13)), "distance of component"),
        (lambda x: x * (1 - 1e-3), "distance of the length"),
        (lambda x: np.column_stack([np.copysign(x[:, 0], x[:, 1]), x[:, 1:]]), "of projection"),
        (lambda x: x.astype(np.float32), "of float32, not 3 of float64"),
        (lambda x: x[:, :2], "has 2 components"),
        (lambda x: np.where(x == x.max(), np.nan, x), "NaN"),
    ],
)
def test_distribution_check_rejects_wrong_samples(make_output, message):
    check = peer_checks.make_distribution_check(draw_samples(gs.VonMisesFisher(11)))
    with pytest.raises(peer_checks.PeerOutputError, match=message):
        check(make_output(draw_samples(gs.VonMisesFisher(11), seed=2)))


def test_distribution_check_rejects_samples_that_ignore_their_axes():
    axes = draw_samples(gs.UniformSphere(), seed=3)
    check = peer_checks.make_distribution_check(draw_samples(gs.CosineHemisphere(axis=axes)), axes)
    check(draw_samples(gs.CosineHemisphere(axis=axes), seed=2))
    with pytest.raises(peer_checks.PeerOutputError, match="cosine to the axis"):
        check(draw_samples(gs.UniformSphere(), seed=2))


@pytest.mark.parametrize(
    ("check", "correct", "wrong"),
    [
        (peer_checks.make_value_check(np.ones(3)), np.ones(3), np.array([1, 1, 1.01])),
        (peer_checks.make_mean_check(1.0, 0.001), 1.002, 1.02),
    ],
)
def test_table_omits_a_peer_with_wrong_output(check, correct, wrong, capsys):
    peers = {"correct": lambda: correct, "wrong": lambda: wrong}
    times = Table("title", budget_seconds=0).compare("work", "float64", int, peers, check)
    assert list(times) == ["gpusample", "correct"]
    assert "wrong cannot run: PeerOutputError" in capsys.readouterr().out
