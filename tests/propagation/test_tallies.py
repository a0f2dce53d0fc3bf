"""Arithmetic on tallies and histograms."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpusample as gs
from gpusample.walks import totals, tracker
from tests.support.replications import MULTIPLIERS, assert_coverage

TALLIES = {"steps": gs.Tally(), "ended": gs.Tally(), "bins": gs.Tally(bins=8, range=(0, 2))}


def start(p, rng, survival, multiplier):
    p.u = 0.0


def step(p, rng, tallies, survival, multiplier):
    """A walk takes 1 / (1 - survival) steps on average, and each scores in one of bins 0 to 3."""
    p.u = rng.random() * multiplier % 1
    tallies.steps.add(1.0)
    tallies.bins.add(1.0, at=p.u)
    tallies.ended.add(p.u, where=p.u >= survival)
    p.stop(p.u >= survival)


def simulate(survival=0.5, n=1024, multiplier=1.0, **options):
    sampler = gs.Sampler(2, device="cpu")
    return sampler.simulate_walks(
        start, step, n, tallies=TALLIES, args=(survival, multiplier), **options
    )


def test_intervals_of_tallies_cover():
    result = simulate(np.full(1000, 0.5))
    assert_coverage(result["steps"], 2)
    assert_coverage(result["bins"][:, 1], 0.5)
    assert_coverage(result["bins"][:, 1:].sum(axis=1), 1.5)
    assert_coverage(result["bins"][:, 0] / result["steps"], 0.25)
    assert_coverage(result["ended"] / result["steps"], 0.375)


def test_intervals_of_shared_walks_cover():
    steps = simulate(np.array([0.5, 0.6]), multiplier=MULTIPLIERS[:, None], shared=True)["steps"]
    assert_coverage(steps[:, 1] - steps[:, 0], 0.5)


def test_a_sum_of_bins_is_diagnosed_from_its_own_groups():
    result = pickle.loads(pickle.dumps(simulate()))
    bins, steps = result["bins"], result["steps"]
    for total in (bins.sum(), bins.cumsum()[-1], (2 * bins).mean() * 4):
        assert (total.stderr, total.dof) == (pytest.approx(steps.stderr, rel=1e-9), 31)
        assert total.diagnosis is None
        assert (total - steps).stderr < 1e-14
    empty = bins[4:].sum()
    assert (empty.value, empty.stderr) == (0, bins.stderr[4])
    assert "no hits" in str(empty)
    assert (bins / bins.sum()).sum().stderr < 1e-14
    assert (bins / steps).stderr[4] == pytest.approx(bins.stderr[4] / steps.value)


def test_a_sum_of_few_hits_is_widened():
    bins = gs.Sampler(1, device="cpu").histogram(
        lambda u: u, gs.Uniform(0, 1), 4000, bins=4, range=(0, 1e-3)
    )
    assert "too few hits" in str(bins.sum())
    assert bins.sum().stderr > (bins.value.sum() / 4000) ** 0.5


@pytest.mark.parametrize("sequence", ["philox", "sobol"])
def test_histogram_sums_keep_edges_and_allow_for_the_fixed_total(sequence):
    sampler, edges = gs.Sampler(1, device="cpu", sequence=sequence), [0, 0.3, 0.9, 1]
    options = {"bins": (edges, [0, 0.5, 1]), "density": True}
    grid = sampler.histogram(lambda u, v: (u, v), (gs.Uniform(0, 1),) * 2, 2**14, **options)
    marginal = grid.mean(axis=1) * np.diff(edges)
    assert marginal.edges.tolist() == marginal.cumsum().edges.tolist() == edges
    assert (grid.sum().edges, grid.cumsum().edges, grid.sum(0).edges[1]) == (None, None, 0.5)
    if sequence == "sobol":
        assert grid.sum(0).stderr.min() > 1e-5
    else:
        assert marginal.sum().stderr < 1e-14
        assert_allclose(marginal.stderr, np.sqrt(np.array([0.21, 0.24, 0.09]) / 2**14), 0.4)


def test_a_large_tally_has_groups_only_for_its_total(monkeypatch):
    monkeypatch.setattr(totals, "MAX_GROUPED_CELL_COUNT", 4)
    monkeypatch.setattr(tracker, "_MAX_CELLS_PER_TASK", 1)
    result = pickle.loads(pickle.dumps(simulate([0.5, 0.6], shared=True)))
    bins, steps = result["bins"], result["steps"]
    assert (bins.sum(axis=1) - steps).stderr.max() < 1e-14
    assert ((3 * bins[1]).sum() - 3 * steps[1] + bins.sum() - steps.sum()).stderr < 1e-13
    assert_allclose((2 * bins).stderr, 2 * bins.stderr)
    for operation in (bins[0, :3].sum, bins.cumsum, (bins * np.arange(1, 9)).sum):
        with pytest.raises(ValueError, match="only for the sum of all"):
            operation()


def test_walks_that_overlap_raise():
    with pytest.raises(ValueError, match="share draws"):
        simulate()["steps"] - simulate(n=2000)["steps"]
    assert (simulate()["steps"] - simulate()["steps"]).stderr < 1e-14
